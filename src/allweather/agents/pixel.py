"""The base of the agents that learn from pixels and rewards alone."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from allweather.agents.base import Agent, Batch, Learner, Metrics, PresetFrames, Stage, stored_spec
from allweather.agents.controller import Controller, ControllerPolicy, TrainedPolicy
from allweather.agents.schedule import Schedule
from allweather.agents.setup import Setup
from allweather.compute.acceleration import Acceleration, GraphedUpdate
from allweather.compute.weights import Weights
from allweather.core.errors import InputError
from allweather.rollout.interface import Actions
from allweather.rollout.policy import Policy, RandomPolicy, Rngs
from allweather.rollout.runner import Columns, Info


class PixelLearner(Learner):
    """A controller, `net`, with what trains it. A subclass names its `Net` and writes `learn`.

    Build everything on the CPU: the trainer moves it. All that changes in training must be a
    parameter, a buffer or an optimiser's state, so that a checkpoint holds it.

    Attributes:
        Trained: The policy that runs its `Net` once training is over.
        takes_discrete: Whether it can learn discrete actions too.
        starts_random: Whether actions are uniform until the first update.
    """

    Net: ClassVar[type[Controller]]
    Trained: ClassVar[type[TrainedPolicy]] = TrainedPolicy
    takes_discrete: ClassVar[bool] = False
    starts_random = True

    def __init__(self, settings: Any, setup: Setup) -> None:
        super().__init__()
        assert setup.spec.size
        self.settings = settings
        self.setup = setup
        self.net: Any = self.Net(settings, setup.spec.size, setup.actions).eval()
        self.spec = dataclasses.replace(setup.spec, stack=self.net.stack)
        self.window = (self.net.stack - 1, 1)
        self._updates: dict[int, Callable[[Batch], tuple[Metrics, dict[str, Tensor]]]] = {}
        self._explorer = _Explorer(self)
        self._policy = ControllerPolicy(self.net, self.spec, setup.acceleration)

    @abc.abstractmethod
    def learn(self, batch: Batch, phase: int) -> Metrics:
        """Makes one update from (B, T, ...) windows, and returns detached scalar metrics.

        Row t holds `frames`, and the `actions`, `rewards` and `terminated` that led to them. On a
        GPU this runs in a CUDA graph, so it must not read tensors on the host.
        """

    def phase(self) -> int:
        """Which form the next update takes, for a learner that has several."""
        return 0

    def adam(self, parameters: Iterable[Any], lr: float, **options: Any) -> torch.optim.Adam:
        """Makes an Adam that a CUDA graph can hold, and adds it to `optimizers`."""
        graphs = self.setup.acceleration.graphs
        adam = torch.optim.Adam(parameters, lr, fused=True, capturable=graphs, **options)
        self.optimizers = [*self.optimizers, adam]
        return adam

    def cells(self) -> Iterable[nn.Module]:
        """The modules that are worth compiling."""
        return self.net.cells()

    def update(self, batch: Batch, progress: float) -> Metrics:
        self.net.agent_steps.fill_(self.counters.agent_steps)
        phase = self.phase()
        if phase not in self._updates:
            learn = functools.partial(self._learn, phase)
            self._updates[phase] = GraphedUpdate(learn) if self.setup.acceleration.graphs else learn
        metrics, self.new_latents = self._updates[phase](batch)
        return metrics

    def _learn(self, phase: int, batch: Batch) -> tuple[Metrics, dict[str, Tensor]]:
        """A graph replays no Python, so it has to return the tensors that `learn` assigned."""
        with self.setup.acceleration.computing(self.setup.device):
            return self.learn(batch, phase), self.new_latents

    def explorer(self, progress: float, episodes: int) -> Policy:
        self._explorer.states.clear()
        return self._explorer

    def policy(self) -> Policy:
        return self._policy

    def record(self, obs: np.ndarray, info: Info) -> dict[str, Any]:
        return {"frames": obs}

    def stored(self, episode: Columns) -> dict[str, Any]:
        """Makes the replay's columns of an episode from a file, to learn from offline."""
        return {name: episode[name] for name in ("frames", "actions", "rewards", "terminated")}

    def start_from(self, policy: Weights, checkpoint: Weights | None) -> None:
        if checkpoint:
            checkpoint.part("net").fill(self)
        else:
            policy.fill(self.net)
        self.starts_random = False

    def export(self) -> Weights:
        config = {
            "spec": dataclasses.asdict(self.spec),
            "actions": dataclasses.asdict(self.setup.actions),
            "settings": dataclasses.asdict(self.settings),
        }
        return Weights("policy", self.net.state_dict(), config)

    @classmethod
    def env_options(cls, settings: Any, setup: Setup) -> dict[str, Any]:
        """What `record` needs the environments to be made with, such as `masks`."""
        return {}

    @classmethod
    def row_bytes(cls, settings: Any, setup: Setup) -> int:
        """The size of a row of the replay."""
        assert setup.spec.size
        return 3 * math.prod(setup.spec.size) + 4 * setup.actions.size + 21


class WorldModelLearner(PixelLearner):
    """One whose settings are a `ModelSchedule`, and whose `net` is a world model and an `actor`."""

    def phase(self) -> int:
        """In phase 0 only the world model learns."""
        return int(self.counters.updates >= self.settings.model_only_updates)

    def model_weights(self) -> list[nn.Parameter]:
        return [p for name, p in self.net.named_parameters() if not name.startswith("actor.")]


class _Explorer(ControllerPolicy):
    """Acts in training. For a learner with latents, it keeps the `states` of the round."""

    def __init__(self, learner: PixelLearner) -> None:
        super().__init__(learner.net, learner.spec, learner.setup.acceleration, explore=True)
        self._learner = learner
        self._random = RandomPolicy(learner.setup.actions.space)
        self.states: list[Any] = []

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        if self._learner.starts_random and not self._learner.counters.updates:
            return self._random.step(obs, None, rng)
        self.net.agent_steps.fill_(self._learner.counters.agent_steps)
        actions, state = super().step(obs, state, rng)
        if self._learner.sampler.latents:
            self.states.append(state)
        return actions, state


def stored_settings(default: Any, stored: Mapping[str, Any]) -> Any:
    """Rebuilds settings from JSON, which has lists for tuples."""
    changes = {
        name: tuple(value) if isinstance(getattr(default, name, None), tuple) else value
        for name, value in stored.items()
    }
    return dataclasses.replace(default, **changes)


def pixel_agent(
    learner: type[PixelLearner],
    presets: Mapping[str, Schedule],
    frames: Mapping[str, PresetFrames] | None = None,
) -> Agent:
    """Makes the registry's entry for a learner."""

    def stages(settings: Any, setup: Setup) -> Iterable[Stage]:
        if setup.actions.discrete and not learner.takes_discrete:
            raise InputError(
                "This agent needs continuous actions, and the environment's are discrete. "
                "dreamerv3 takes both."
            )

        def build() -> PixelLearner:
            built = learner(settings, setup).to(setup.device)
            setup.acceleration.compile(built.cells(), setup.device)
            return built

        make_env = setup.env_factory(**learner.env_options(settings, setup))
        row_bytes = learner.row_bytes(settings, setup)
        yield Stage("policy", build, make_env, settings, row_bytes, setup.transforms(), online=True)

    def load(weights: Weights, device: torch.device) -> Policy:
        spec = stored_spec(weights)
        assert spec.size
        settings = stored_settings(presets["default"], weights.config["settings"])
        with torch.random.fork_rng(devices=[]):
            net = learner.Net(settings, spec.size, Actions(**weights.config["actions"]))
        weights.fill(net)
        # Compiling would take longer than most evaluations do.
        acceleration = Acceleration.choose(device, published=settings.precision)
        acceleration = dataclasses.replace(acceleration, compiler=None)
        return learner.Trained(net.to(device).eval(), spec, acceleration)

    return Agent(presets, stages, load, frames or {})
