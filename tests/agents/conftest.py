import dataclasses

import numpy as np
import pytest
import torch

import allweather as aw
from allweather.agents.registry import get_agent
from allweather.agents.setup import Setup
from allweather.compute.acceleration import Acceleration
from allweather.envs.make import find_task
from allweather.envs.task import EnvConfig
from allweather.rollout.interface import Actions
from allweather.training.replay import Replay


@pytest.fixture
def build():
    """Builds an agent's learner as the trainer does, by default from its debug preset."""

    def build(
        agent, preset="debug", size=32, actions=None, device="cpu", acceleration=None, **changes
    ):
        entry, spec = get_agent(agent), aw.PolicySpec("toy-dot", (size, size), "full", 1, 1)
        setup = Setup(
            find_task("toy-dot"),
            EnvConfig(),
            spec,
            actions or Actions(2),
            50,
            device=torch.device(device),
        )
        setup = dataclasses.replace(setup, acceleration=acceleration or Acceleration())
        settings = dataclasses.replace(entry.presets[preset], **changes).for_task(setup)
        torch.manual_seed(0)
        return next(iter(entry.stages(settings, setup))).make_learner()

    return build


@pytest.fixture
def windows():
    """Samples a batch for a learner from one episode, whose columns are random unless given."""

    def windows(learner, rows=12, seed=0, count=4, **columns):
        rng, actions = np.random.default_rng(seed), learner.setup.actions
        episode = {
            "frames": rng.integers(256, size=(rows, *learner.net.size, 3), dtype=np.uint8),
            "actions": rng.uniform(-1, 1, (rows, actions.size)).astype(np.float32),
            "rewards": rng.random(rows, np.float32),
            "terminated": np.zeros(rows, bool),
        }
        if actions.discrete:
            episode["actions"] = rng.integers(actions.size, size=rows).astype(np.float32)
        replay = Replay(rows, learner.setup.device)
        if learner.sampler.latents:
            episode["h"] = np.zeros((rows, learner.settings.deter), np.float16)
            episode["z"] = np.zeros((rows, learner.settings.latents), np.int16)
        replay.add(episode | columns)
        return learner.sampler.sample(replay, rng, count)

    return windows
