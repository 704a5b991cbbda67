"""FTR (Wang et al. 2025): a frozen DrQ-v2 acts on the segments that a small network selects."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from allweather.agents import drqv2
from allweather.agents.base import Agent, Stage, stored_spec
from allweather.agents.ftr.learner import Ftr
from allweather.agents.ftr.plugins import register_segmenter
from allweather.agents.ftr.policy import FtrPolicy
from allweather.agents.ftr.sam2 import Sam2
from allweather.agents.ftr.settings import BASE_STEPS, PRESETS
from allweather.agents.schedule import Schedule
from allweather.agents.setup import Setup
from allweather.compute.weights import Weights, weights_file
from allweather.core.errors import InputError
from allweather.core.imports import require
from allweather.corruptions.suites import get_suite
from allweather.rollout.interface import Actions

__all__ = ["FTR", "Sam2", "register_segmenter"]


def stages(settings: Any, setup: Setup) -> Iterator[Stage]:
    """Lists DrQ-v2's stage, unless a run of it is given, and then the selector's."""
    settings.user_code()  # refuses a name that it cannot find
    if settings.segmenter == "sam2":
        require("transformers", "The segmenter sam2", "use --segmenter colour")
    has_oracle = settings.labeller == "oracle"
    if "foreground" not in setup.task.scenes and (has_oracle or not settings.base):
        raise InputError(
            f"{setup.task.name} has no foreground scene, so give ftr a drqv2 run that saw the "
            "agent on black as --base, and a --labeller of your own, or none."
        )
    if settings.base:
        load_base(settings, setup)  # refuses one that does not suit
    else:
        yield base_stage(settings, setup)
    schedule = Schedule(
        env_steps=settings.env_steps,
        envs=settings.envs,
        episode_steps=settings.episode_steps,
        eval_every=settings.eval_every,
        eval_episodes=settings.eval_episodes,
        batch_size=1,
        replay_rows=1,
        warmup_steps=0,
        updates_per_step=1 / settings.interval,
        log_every=1,
    )
    yield Stage(
        "policy",
        lambda: Ftr(settings, setup, load_base(settings, setup)),
        setup.env_factory(masks=has_oracle),
        schedule,
        4 * setup.actions.size + 5,
        setup.transforms(),
    )


def base_stage(settings: Any, setup: Setup) -> Stage:
    """DrQ-v2 on the clean foreground scene."""
    clean = dataclasses.replace(
        setup.config, suite=get_suite("clean"), scene="foreground", clips=None
    )
    spec = dataclasses.replace(setup.spec, scene="foreground")
    setup = dataclasses.replace(setup, config=clean, spec=spec, adapter=None)
    preset = drqv2.PRESETS[settings.base_preset]
    steps = settings.base_env_steps or preset.env_steps
    steps = steps or BASE_STEPS * (spec.action_repeat or 1)
    (stage,) = drqv2.DRQV2.stages(
        dataclasses.replace(preset, env_steps=steps).for_task(setup), setup
    )
    return dataclasses.replace(stage, name="base")


def load_base(settings: Any, setup: Setup) -> Weights:
    """Reads the frozen policy, and checks that it suits."""
    if not settings.base:
        return Weights.load(setup.folder / "base.safetensors", "base")
    base = Weights.load(weights_file(Path(settings.base), "policy"), "policy")
    if (agent := base.config.get("agent")) != "drqv2":
        raise InputError(f"{settings.base} was trained by {agent}. The base must be drqv2's.")
    made_for = stored_spec(base)
    if "foreground" in setup.task.scenes and made_for.scene != "foreground":
        raise InputError(
            f"{settings.base} was trained on the full scene, and will be shown segments on black. "
            "Train it with --scene foreground, or leave --base out."
        )
    for key in ("task", "size", "action_repeat"):
        if (value := getattr(made_for, key)) != getattr(setup.spec, key):
            raise InputError(f"The base {settings.base} has the {key} {value}. Use the same.")
    if Actions(**base.config["actions"]) != setup.actions:
        raise InputError(f"The base {settings.base} has other actions than {setup.task.name}.")
    return base


FTR = Agent(PRESETS, stages, FtrPolicy.load)
