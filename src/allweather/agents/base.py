"""What an agent gives the training loop."""

import abc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from allweather.agents.setup import Setup
from allweather.compute.weights import Weights
from allweather.core.bounds import check_fields
from allweather.envs.task import Task
from allweather.rollout.policy import Policy
from allweather.rollout.runner import Episode, Info
from allweather.wrappers.transform import Transform

Batch = Mapping[str, Tensor]
Metrics = dict[str, Tensor]


@dataclass
class Counters:
    """How far a stage has come. All its randomness follows from these and the run's seed."""

    rounds: int = 0
    env_steps: int = 0
    agent_steps: int = 0
    updates: int = 0
    seconds: float = 0.0


class Learner(nn.Module, abc.ABC):
    """Networks with their losses. The loop gathers episodes for it and calls `update`.

    Attributes:
        optimizers: Saved in checkpoints, beside the module's own state.
        window: How many rows before and after a sampled row `update` needs.
        whole_windows: Windows end inside their episode wherever it is long enough.
        crosses_episodes: Windows run on into the next episode, and new rows are served first.
        latent_columns: Columns of the replay that come from `latents`, and that `update` renews
            by returning them, for all rows of a window but the first, beside its metrics.
        counters: The stage's, which the loop keeps up to date.
    """

    optimizers: Sequence[torch.optim.Optimizer]
    window: tuple[int, int]
    whole_windows = False
    crosses_episodes = False
    latent_columns: tuple[str, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        self.counters = Counters()

    @abc.abstractmethod
    def explorer(self, progress: float, episodes: int) -> Policy:
        """Returns the policy for the next batch of episodes, at `progress` in [0, 1]."""

    @abc.abstractmethod
    def policy(self) -> Policy:
        """Returns the policy that is evaluated."""

    def preprocess(self, obs: np.ndarray, infos: Sequence[Info]) -> Any:
        """Makes the explorer's input."""
        return obs

    @abc.abstractmethod
    def record(self, obs: np.ndarray, info: Info) -> dict[str, Any]:
        """Picks what the replay keeps of a step."""

    def latents(self, episode: Episode) -> dict[str, Tensor]:
        """Returns the `latent_columns` of an episode that the explorer has just ended."""
        return {}

    @abc.abstractmethod
    def update(self, batch: Batch, progress: float) -> Metrics:
        """Learns from (B, T, ...) windows of the replay, and returns metrics.

        Windows are clamped to their episode, and `batch["valid"]` is False on repeated rows.
        Those that cross episodes have the columns `first` and `last` instead.
        """

    def start_from(self, policy: Weights, checkpoint: Weights | None) -> None:
        """Takes up an earlier run's policy and, where it is at hand, all that it had learnt."""
        if checkpoint:
            checkpoint.part("net").fill(self)
        else:
            policy.fill(self.get_submodule("net"))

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
        episodes_per_round: How many episodes run as a batch.
        episode_steps: Where its episodes are cut off, in agent steps.
        updates_per_step: Updates for each agent step.
        batch_size: Windows in an update.
        replay_rows: The replay's capacity.
        row_bytes: The size of what the learner records of a step.
        eval_every: Env steps between evaluations, or 0 for none.
        eval_episodes: Episodes in each.
        log_every: The least env steps between log rows.
        warmup_steps: Agent steps before the first update.
        first_updates: Updates that are made at once after them.
        online: Updates fall between the steps of a round, and the replay outlives the stage.
            Otherwise they follow the round, and the replay is deleted at the end.
        transforms: Turn observations into the learner's frames, in the main process.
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
    eval_every: int = 0
    eval_episodes: int = 10
    log_every: int = 1
    warmup_steps: int = 0
    first_updates: int = 0
    online: bool = False
    transforms: Sequence[Transform] = ()


@dataclass(frozen=True)
class AgentSettings:
    """The base of each agent's settings. By default they leave the task as it is."""

    fixed_pixels: ClassVar[bool] = False
    """Whether the operators keep their figures for 84 px, whatever the user says."""

    def __post_init__(self) -> None:
        check_fields(self)

    def frame_size(self, usual: tuple[int, int]) -> tuple[int, int]:
        """The size to train at, where the user names none and the task's is `usual`."""
        return usual

    def repeat(self, task: Task) -> int | None:
        """The action repeat to train with, where the user names none."""
        return task.action_repeat

    def for_task(self, setup: Setup) -> Any:
        """Fills in what depends on the task, and refuses what would fail later."""
        return self


@dataclass(frozen=True)
class Agent:
    """An entry of the registry.

    Attributes:
        presets: Its settings by name, among them "default".
        stages: Lists a run's stages from its settings, and refuses what would fail later.
        load: Rebuilds a policy from the weights that its last stage exported.
    """

    presets: Mapping[str, AgentSettings]
    stages: Callable[[Any, Setup], list[Stage]]
    load: Callable[[Weights, torch.device], Policy]
