"""The policy around a Stable-Baselines3 model."""

import contextlib
import copy
import inspect
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from allweather.core.errors import InputError
from allweather.core.global_rngs import GlobalRngs
from allweather.core.imports import wrap_user_errors
from allweather.policies.sb3.plan import plan_routes
from allweather.policies.sb3.routes import Normalise, Route, entries
from allweather.rollout.policy import Policy, PolicySpec, RandomPolicy, Rngs
from allweather.wrappers.transform import Info, stack

log = logging.getLogger(__name__)


class _Masked(NamedTuple):
    obs: Any
    action_masks: np.ndarray


@dataclass
class _State:
    """What an episode carries from step to step.

    Attributes:
        rngs: What the network draws from.
        history: The frames of each entry's stacks.
        memory: A recurrent network's state.
        noise: The action distribution with this episode's gSDE noise.
    """

    rngs: GlobalRngs
    history: dict[str, Any] = field(default_factory=lambda: defaultdict(dict))
    memory: Any = None
    noise: Any = None


class Sb3Policy(Policy):
    """Acts as a model does in `evaluate_policy`, behind the vector wrappers of its training.

    Args:
        model: A live model, or what `read_model` returns.
        name: What results call it.
        statistics: What a `VecNormalize` does to each entry.
        known: The routes through a live model's wrappers.
        stochastic: Whether actions are sampled.
    """

    batched = False

    def __init__(
        self,
        model: Any,
        name: str,
        statistics: Mapping[str, Normalise],
        known: Mapping[str, Route],
        stochastic: bool,
    ) -> None:
        self.name = name
        self._model = model
        self._network = model.policy
        self._predict = getattr(model, "predict", self._network.predict)
        self._takes_masks = "action_masks" in inspect.signature(self._predict).parameters
        self._statistics = statistics
        self._known = known
        self._stochastic = stochastic
        self._routes: dict[str, Route] = {}
        if (shape := self._network.observation_space.shape) and len(shape) == 3:
            self.spec = PolicySpec(size=shape[1:] if shape[0] == min(shape) else shape[:2])

    def check_spaces(self, observations: gym.Space, actions: gym.Space) -> None:
        given = self._network.action_space
        if not _same_actions(given, actions):
            raise InputError(
                f"The policy {self.name} gives actions in {given}, and the environment takes "
                f"{actions}. Pass a factory that builds the environment that it was trained on."
            )
        self._plan(entries(observations))
        if (size := max(route.stack_size for route in self._routes.values())) > 1:
            log.info("The policy's input is read as a stack of %d observations.", size)

    def read(self, obs: Any, infos: Sequence[Info]) -> Any:
        if self._takes_masks and all("action_masks" in info for info in infos):
            return _Masked(obs, np.stack([info["action_masks"] for info in infos]))
        return obs

    def act(self, obs: Any, action_masks: Any = None) -> np.ndarray:
        """Maps one observation to one action. MaskablePPO needs `env.action_masks()` too."""
        self._rng = self._rng or np.random.default_rng()
        info = {} if action_masks is None else {"action_masks": action_masks}
        actions, self._state = self.step(self.read(stack([obs]), [info]), self._state, [self._rng])
        return actions[0]

    def step(self, obs: Any, state: _State | None, rng: Rngs) -> tuple[np.ndarray, _State]:
        masks = {}
        if isinstance(obs, _Masked):
            obs, masks["action_masks"] = obs
        elif self._takes_masks:
            raise InputError(
                f"The policy {self.name} needs action masks. Give the environment its "
                "`action_masks()` method, as sb3-contrib's ActionMasker does. In a loop of your "
                "own, call `policy.act(obs, env.action_masks())`."
            )
        if state is None:
            state = _State(GlobalRngs(int(rng[0].integers(2**32))))
        inputs = self._inputs(obs, state)
        # DQN's own exploration would draw from the generator of a live model's action space.
        epsilon = getattr(self._model, "exploration_rate", None)
        if self._stochastic and epsilon and rng[0].random() < epsilon:
            return RandomPolicy(self._network.action_space).step(obs, None, rng)[0], state
        deterministic = not self._stochastic or epsilon is not None
        with wrap_user_errors(f"The policy {self.name}"), state.rngs, self._borrow_network(state):
            actions, state.memory = self._predict(
                inputs, state.memory, deterministic=deterministic, **masks
            )
        return actions, state

    def _plan(self, given: Mapping[str, Any]) -> None:
        wanted = entries(self._network.observation_space)
        self._routes = plan_routes(self.name, given, wanted, self._statistics, self._known)

    def _inputs(self, obs: Any, state: _State) -> Any:
        arrays = entries(obs)
        if not state.history:
            self._plan({key: np.asarray(array)[0] for key, array in arrays.items()})
        inputs = {
            key: route.apply(arrays[route.source], state.history[key])
            for key, route in self._routes.items()
        }
        return inputs.get("", inputs)

    @contextlib.contextmanager
    def _borrow_network(self, state: _State) -> Iterator[None]:
        """Gives the network an episode's gSDE noise, and then puts back that and its modes."""
        modes = [(module, module.training) for module in self._network.modules()]
        actor = getattr(self._network, "actor", self._network)
        has_noise = self._stochastic and getattr(actor, "use_sde", False)
        if has_noise:
            found = actor.action_dist
            actor.action_dist = state.noise or copy.copy(found)
            if state.noise is None:
                actor.reset_noise()
                state.noise = actor.action_dist
        try:
            yield
        finally:
            if has_noise:
                actor.action_dist = found
            for module, training in modes:
                module.training = training


def _same_actions(a: gym.Space, b: gym.Space) -> bool:
    """Whether two spaces hold the same values, in any dtypes."""
    for kind, fields in (
        (gym.spaces.Box, ("low", "high")),
        (gym.spaces.Discrete, ("n", "start")),
        (gym.spaces.MultiDiscrete, ("nvec", "start")),
    ):
        if isinstance(a, kind) and isinstance(b, kind) and a.shape == b.shape:
            return all(np.allclose(getattr(a, name), getattr(b, name)) for name in fields)
    return a == b
