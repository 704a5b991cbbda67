"""What an agent gives the training loop."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from allweather.agents.samplers import Sampler
from allweather.agents.setup import Setup
from allweather.compute.acceleration import Precision
from allweather.compute.weights import Weights
from allweather.core.bounds import check_fields
from allweather.envs.task import Task
from allweather.media.frames import Size
from allweather.rollout.policy import Policy, PolicySpec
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
        sampler: Draws the batches of `update`.
        new_latents: The sampler's `latents` as the last update computed them, for all rows of its
            windows but the first. The loop writes them back to the replay.
        counters: The stage's, which the loop keeps up to date.
    """

    def __init__(self) -> None:
        super().__init__()
        self.optimizers: Sequence[torch.optim.Optimizer] = []
        self.sampler = Sampler()
        self.new_latents: dict[str, Tensor] = {}
        self.counters = Counters()

    @property
    def window(self) -> tuple[int, int]:
        """How many rows before and after a sampled row `update` needs."""
        return self.sampler.before, self.sampler.after

    @window.setter
    def window(self, rows: tuple[int, int]) -> None:
        before, after = rows
        self.sampler = replace(self.sampler, before=before, after=after)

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

    def end_episode(self, episode: Episode) -> None:
        """Is shown each episode that the explorer ends."""

    def latents(self, episode: Episode) -> dict[str, Tensor]:
        """Returns the sampler's `latents` of an episode that the explorer has just ended."""
        return {}

    @abc.abstractmethod
    def update(self, batch: Batch, progress: float) -> Metrics:
        """Learns from the sampler's (B, T, ...) windows, and returns scalar metrics."""

    @staticmethod
    def descend(optimizer: torch.optim.Optimizer, loss: Tensor, clip: float | None = None) -> None:
        """Takes a step. Gradients reach only this optimiser's parameters.

        Their norm is held to `clip`, and that of a group of them to its own "clip", if it has one.
        """
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        with torch.autocast(loss.device.type, enabled=False):
            optimizer.zero_grad()
            loss.backward(inputs=parameters)
            if clip:
                nn.utils.clip_grad_norm_(parameters, clip, foreach=True)
            for group in optimizer.param_groups:
                if "clip" in group:
                    nn.utils.clip_grad_norm_(group["params"], group["clip"], foreach=True)
            optimizer.step()

    def start_from(self, policy: Weights, checkpoint: Weights | None) -> None:
        """Takes up an earlier run's policy. Its checkpoint, if given, has all that it learnt."""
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
        schedule: A `Schedule` in which no setting is None.
        row_bytes: The size of what the learner records of a step.
        transforms: Turn observations into the learner's frames, in the main process.
        online: Updates fall between the steps of a round, and the replay outlives the stage.
            Otherwise they follow the round, and the replay is deleted at the end.
    """

    name: str
    make_learner: Callable[[], Learner]
    make_env: Callable[[], gym.Env]
    schedule: Any
    row_bytes: int
    transforms: Sequence[Transform] = ()
    online: bool = False


@dataclass(frozen=True)
class AgentSettings:
    """The base of each agent's settings. By default they leave the task as it is."""

    # What the agent was published in. Half precision of any kind is bfloat16 here.
    precision: ClassVar[Precision] = "float32"

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def margin(self) -> int:
        """How many pixels larger a frame is drawn than the agent sees it."""
        return 0

    def frame_size(self, task_size: Size, side: int | None = None) -> Size:
        """The size to train at, where the user names none. `side` is the preset's, if any."""
        return task_size

    def repeat(self, task: Task) -> int | None:
        """The action repeat to train with, where the user names none."""
        return task.action_repeat

    def for_task(self, setup: Setup) -> Any:
        """Fills in what depends on the task, and refuses what would fail later."""
        return self

    def user_code(self) -> dict[str, Any]:
        """The user's callables that they name, which a resumed run must share."""
        return {}


class PresetFrames(NamedTuple):
    """The frames of a preset's paper: their side, and whether operators act as at 84 px."""

    side: int | None = None
    fixed_pixels: bool = False


@dataclass(frozen=True)
class Agent:
    """An entry of the registry.

    Attributes:
        presets: Its settings by name, among them "default".
        stages: Lists a run's stages from its settings, and refuses what would fail later.
        load: Rebuilds a policy from the weights that its last stage exported.
        frames: Those of the presets that have other frames than the agent's usual ones.
        code: For a user's agent, returns a hash of its code.
    """

    presets: Mapping[str, AgentSettings]
    stages: Callable[[Any, Setup], Iterable[Stage]]
    load: Callable[[Weights, torch.device], Policy]
    frames: Mapping[str, PresetFrames] = field(default_factory=dict)
    code: Callable[[], str | None] = lambda: None


def stored_spec(policy: Weights) -> PolicySpec:
    """Returns what a policy file was made for."""
    with policy.trusting_config():
        spec = policy.config["spec"]
        return PolicySpec(**spec | {"size": tuple(spec["size"])})
