"""Studying a policy before a fit, to find the losses that keep what it reads."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from allweather.adapter.models.mender import Mended
from allweather.core.errors import AllweatherError, InputError
from allweather.core.fingerprint import partial_hash
from allweather.core.imports import wrap_user_errors
from allweather.core.seeds import derive_rng, derive_seed
from allweather.data.episodes import EpisodeFile
from allweather.fitting.data import task_names
from allweather.fitting.mending import ExtraLoss
from allweather.fitting.policy.features import FeatureLoss, Reader
from allweather.fitting.policy.inputs import HISTORY, find_input_map
from allweather.fitting.policy.replay import Replay
from allweather.fitting.policy.saliency import Saliency, SaliencyLoss, search_frames
from allweather.fitting.streams import Step, Streams
from allweather.policies.memory import reachable
from allweather.rollout.policy import Policy

log = logging.getLogger(__name__)

MAX_MACS = {"cpu": 1e9, "cuda": 5e10, "mps": 5e9}  # for one image
SEARCH_SHARE = 0.04  # of a budget in minutes
UPDATES_PER_SEARCH = 10
MIN_SEARCHES, MAX_SEARCHES = 16, 300


@dataclass(frozen=True)
class Subject:
    """The policy that a fit is for.

    Attributes:
        open_env: Builds its environment, if it sees that through `preprocess`.
        key: Identifies it. None means that it is new to the fit, which then tries it on the data.
    """

    policy: Policy
    open_env: Callable[[], gym.Env] | None = None
    key: str | None = None

    def identify(self, files: Sequence[EpisodeFile]) -> str:
        """Hashes its code, its weights and a few actions. Refuses one that cannot take the data."""
        if self.key:
            return self.key
        policy, file = self.policy, self._file(files)
        if "preprocess" in file.header:
            raise InputError(
                f"{file.path} was collected through --preprocess, which `fit` cannot run. Use "
                "`allweather harden`, or leave the policy out."
            )
        if policy.spec.scene == "foreground" and "foreground" not in file.shapes:
            raise InputError(
                f"The policy {policy.name} sees the foreground scene, which {file.path} lacks. "
                "Collect frames of its own task, or leave the policy out."
            )
        replay = Replay(policy, file)
        clip = replay.clip(HISTORY, np.random.default_rng(0))
        try:
            steps = [policy.instructed(*step) for step in replay.observations(clip)]
            policy.check_episodes(lambda: steps, True)
            first, second = (replay.actions(clip).round(2).tolist() for _ in range(2))
        except InputError as error:
            raise InputError(
                f"{error} It was shown steps of {file.path}. Collect the frames in the policy's "
                "own environment, or leave the policy out."
            ) from error
        held = reachable(policy, into_libraries=True)
        weights = [one for one in held if isinstance(one, nn.Parameter)]
        return partial_hash(policy.code, policy.hash or (weights, first == second and first))

    def study(
        self,
        files: Sequence[EpisodeFile],
        seed: int,
        device: torch.device,
        steps: int,
        minutes: float | None,
    ) -> dict[str, ExtraLoss]:
        """Returns those of the losses "features" and "saliency" that this policy allows."""
        file, name = self._file(files), self.policy.name
        deadline = time.monotonic() + SEARCH_SHARE * 60 * minutes if minutes else math.inf
        searches = int(np.clip(steps // UPDATES_PER_SEARCH, MIN_SEARCHES, MAX_SEARCHES))
        ways: dict[str, Callable[[Replay], ExtraLoss | None]] = {
            "features": lambda replay: _feature_loss(replay, seed, device),
            "saliency": lambda replay: _saliency_loss(replay, seed, device, searches, deadline),
        }
        losses = {}
        for way, make in ways.items():
            try:
                with wrap_user_errors(f"Studying {name}"), self._replay(file) as replay:
                    loss = make(replay)
            except AllweatherError as error:  # the policy was never meant for such pictures
                log.info("No loss by %s: %s", way, error)
                continue
            if loss:
                losses[way] = _on_task(loss, task_names(files), file.header.get("task"))
        if not losses:
            log.info("Nothing was found that %s reads, so all pixels count alike.", name)
        return losses

    def _file(self, files: Sequence[EpisodeFile]) -> EpisodeFile:
        """The first that is of the policy's task, or was collected by it, or else the first."""
        own = [file for file in files if file.header.get("task", "") == self.policy.spec.task]
        own += [file for file in files if file.header.get("policy") == self.policy.name]
        return (own or files)[0]

    @contextlib.contextmanager
    def _replay(self, file: EpisodeFile) -> Iterator[Replay]:
        with self.open_env() if self.open_env else contextlib.nullcontext() as env:
            yield Replay(self.policy, file, env)


def _feature_loss(replay: Replay, seed: int, device: torch.device) -> ExtraLoss | None:
    readers, rng = {}, derive_rng(seed, "features")
    for camera in range(len(replay.cameras)):
        if inputs := find_input_map(replay, camera, rng):
            reader = Reader(replay, camera, inputs, rng)
            if reader.macs <= MAX_MACS[device.type] and any(reader.spreads):
                readers[camera] = reader
    if not readers:
        return None
    log.info("The fit ends through the network of %s, to keep its features.", replay.policy.name)
    return FeatureLoss(readers, replay.sees_foreground)


def _saliency_loss(
    replay: Replay, seed: int, device: torch.device, count: int, deadline: float
) -> ExtraLoss | None:
    rng = derive_rng(seed, "saliency")
    searches = search_frames(replay, count, deadline, rng)
    if len(searches) < MIN_SEARCHES / 4:
        return None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "saliency"))
        saliency = Saliency()
    saliency.learn(searches, rng)
    log.info(
        "Pixels count by what changed the actions of %s in %d frames.",
        replay.policy.name,
        len(searches),
    )
    return SaliencyLoss(saliency.to(device), replay.sees_foreground)


def _on_task(loss: ExtraLoss, tasks: Sequence[str], task: str | None) -> ExtraLoss:
    """Keeps a loss to the frames of one task."""
    if task not in tasks:
        return loss

    def own(streams: Streams, step: Step, mended: Mended) -> Tensor:
        return loss(streams, step, mended) * (step.batch.task == tasks.index(task))

    return own
