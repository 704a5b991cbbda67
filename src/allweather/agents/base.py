"""What an agent gives the training loop."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from allweather.core.weights import Weights
from allweather.rollout.policy import Policy, PolicySpec
from allweather.rollout.runner import Info


class Learner(nn.Module, abc.ABC):
    """Networks with their losses. The loop gathers episodes for it and calls `update`.

    Attributes:
        optimizers: Saved in checkpoints, beside the module's own state.
        window: How many rows before and after a sampled row `update` needs.
    """

    optimizers: Sequence[torch.optim.Optimizer]
    window: tuple[int, int]

    @abc.abstractmethod
    def explorer(self, progress: float, episodes: int) -> Policy:
        """Returns the policy for the next batch of episodes, at `progress` in [0, 1]."""

    def see(self, obs: np.ndarray, infos: Sequence[Info]) -> Any:
        """Makes the explorer's input."""
        return obs

    @abc.abstractmethod
    def record(self, obs: np.ndarray, info: Info) -> dict[str, Any]:
        """Picks what the replay keeps of a step."""

    @abc.abstractmethod
    def update(self, batch: Mapping[str, Tensor], progress: float) -> dict[str, Tensor]:
        """Learns from (B, T, ...) windows of the replay, and returns metrics.

        Windows are clamped to their episode, and `batch["valid"]` is False on repeated rows.
        """

    @abc.abstractmethod
    def export(self) -> Weights:
        """Returns what is kept when training is over."""


@dataclass(frozen=True)
class Stage:
    """One learner's budget on one environment. Its result is saved as `<name>.safetensors`.

    Attributes:
        name: Names its files and its log rows, and is the kind of its weights.
        make_learner: Builds what learns, once the stages before have finished.
        make_env: Builds one of its environments.
        env_steps: The budget.
        episodes_per_round: How many episodes run as a batch between spells of updates.
        episode_steps: Where training episodes are cut off, in agent steps.
        updates_per_step: Updates for each agent step.
        batch_size: Windows in an update.
        replay_rows: The replay's capacity.
        row_bytes: The size of what the learner records of a step.
    """

    name: str
    make_learner: Callable[[], Learner]
    make_env: Callable[[], gym.Env]
    env_steps: int
    episodes_per_round: int
    episode_steps: int
    updates_per_step: float
    batch_size: int
    replay_rows: int
    row_bytes: int


@dataclass(frozen=True)
class Setup:
    """What every agent is told about its run.

    Attributes:
        spec: The environment to learn.
        suite: What corrupts its frames.
        device: Where the networks live.
        folder: The run folder, which holds the results of finished stages.
    """

    spec: PolicySpec
    suite: str
    device: torch.device
    folder: Path


@dataclass(frozen=True)
class Agent:
    """An entry of the registry.

    Attributes:
        presets: Frozen dataclasses of settings by name, among them "default" and "debug".
        stages: Lists a run's stages from its settings, and refuses what would fail later.
        load: Rebuilds a policy from the weights that its last stage exported.
    """

    presets: Mapping[str, Any]
    stages: Callable[[Any, Setup], list[Stage]]
    load: Callable[[Weights, torch.device], Policy]
