"""Stable-Baselines3 policies, with what their vector wrappers did to each observation."""

import contextlib
import logging
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from allweather.core.errors import InputError
from allweather.core.files import file_hash
from allweather.core.imports import require, wrap_user_errors
from allweather.rollout.policy import Policy, PolicySpec, Rngs

log = logging.getLogger(__name__)

Shape = tuple[int, ...]

# These are not needed to act, and as pickled functions they break between Python versions.
_UNUSED = dict.fromkeys(
    ["lr_schedule", "learning_rate", "clip_range", "clip_range_vf", "exploration_schedule"]
)


class _Route(NamedTuple):
    """The way from one entry of an observation to the network's input, in a batch's axes."""

    transposed: bool
    stack: int
    axis: int


class Sb3Policy(Policy):
    """Acts deterministically, as `evaluate_policy` does.

    A zip records only the space that its network saw. `VecFrameStack` and `VecTransposeImage` are
    inferred from how that differs from the environment's.
    """

    def __init__(self, network: Any, name: str, normaliser: Any, stochastic: bool) -> None:
        self.name = name
        self._stochastic = stochastic
        self._network = network
        self._spaces = _entries(network.observation_space)
        self._routes: dict[str, _Route] = {}
        self._normaliser = normaliser
        normalises = normaliser and normaliser.norm_obs
        self._statistics = _entries(normaliser.obs_rms) if normalises else {}
        if (shape := network.observation_space.shape) and len(shape) == 3:
            self.spec = PolicySpec(size=shape[1:] if shape[0] == min(shape) else shape[:2])

    def check_spaces(self, observations: gym.Space, actions: gym.Space) -> None:
        given = self._network.action_space
        if not _same_actions(given, actions):
            raise InputError(
                f"The policy {self.name} gives actions in {given}, and the environment takes "
                f"{actions}. Pass a factory that builds the environment that it was trained on."
            )
        entries = _entries(observations)
        self._routes = self._plan({key: space.shape for key, space in entries.items()})
        for key, space in entries.items():
            kinds = {np.dtype(s.dtype) == np.uint8 for s in (space, self._spaces[key])}
            if len(kinds) > 1 and key not in self._statistics:
                raise InputError(
                    f"The policy {self.name} takes {self._spaces[key].dtype} values, and the "
                    f"environment gives {space.dtype}. Convert them in a factory as in training, "
                    "or pass --vecnormalize if a VecNormalize did."
                )
        if (stack := next(iter(self._routes.values())).stack) > 1:
            log.info("The policy's input is read as a stack of %d observations.", stack)

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        arrays = _entries(obs)
        self._routes = self._routes or self._plan({k: a.shape[1:] for k, a in arrays.items()})
        stacks, memory = state or ({}, None)
        inputs, stacks = {}, dict(stacks)
        for key, array in arrays.items():
            transposed, stack, axis = self._routes[key]
            # The shape of the statistics says where VecNormalize stood among the wrappers.
            shape = self._statistics[key].mean.shape if key in self._statistics else None
            if before := array.shape[1:] == shape:
                array = self._normalise(key, array)
            if transposed:
                array = array.transpose(0, 3, 1, 2)
            if stack > 1:
                past = stacks.get(key, [np.zeros_like(array)] * stack)
                stacks[key] = [*past[1:], array.copy()]
                array = np.concatenate(stacks[key], axis)
            inputs[key] = array if before or shape is None else self._normalise(key, array)
        with wrap_user_errors(f"The policy {self.name}"):
            actions, memory = self._network.predict(
                inputs if isinstance(obs, Mapping) else inputs[""],
                memory,
                deterministic=not self._stochastic,
            )
        return actions, (stacks, memory)

    def _normalise(self, key: str, array: np.ndarray) -> np.ndarray:
        return self._normaliser._normalize_obs(array, self._statistics[key]).astype(np.float32)

    def _plan(self, shapes: Mapping[str, Shape | None]) -> dict[str, _Route]:
        wanted = {key: space.shape for key, space in self._spaces.items()}
        found = {key: _route(shapes.get(key), shape) for key, shape in wanted.items()}
        routes = {key: route for key, route in found.items() if route}
        if {*routes} != {*shapes, *wanted} or len({r.stack for r in routes.values()}) > 1:
            hint = ""
            if {*shapes} == {""} and len(wanted.get("", (0, 0))) < 2:
                hint = " This policy acts on state, so no corruption of frames can reach it."
            raise InputError(
                f"The policy {self.name} takes observations of shape {wanted.get('', wanted)}, "
                f"and the environment gives {shapes.get('', shapes)}, which no frame stack or "
                "transposition explains. Pass a factory that builds the environment that it was "
                f"trained on, with its wrappers.{hint}"
            )
        for key, statistics in self._statistics.items():
            if key not in wanted or statistics.mean.shape not in (shapes[key], wanted[key]):
                raise InputError(
                    f"The VecNormalize statistics of shape {statistics.mean.shape} do not fit the "
                    f"observations of {self.name}. Pass the file that was saved with this policy."
                )
        return routes


def _entries(value: Any) -> dict[str, Any]:
    return dict(value.items()) if isinstance(value, Mapping) else {"": value}


def _same_actions(a: gym.Space, b: gym.Space) -> bool:
    if isinstance(a, gym.spaces.Box) and isinstance(b, gym.spaces.Box):  # of any dtypes
        return a.shape == b.shape and np.allclose(a.low, b.low) and np.allclose(a.high, b.high)
    return a == b


def _route(given: Shape | None, wanted: Shape) -> _Route | None:
    """Finds the transposition and the stack that turn one shape into the other."""
    if given == wanted:
        return _Route(False, 1, 1)
    if not given or len(given) != len(wanted):
        return None
    options = [(False, given, 0), (False, given, len(given) - 1)]
    if len(given) == 3:  # an image is stacked on its channels
        channels = int(np.argmin(given))
        options = [(False, given, channels), (True, (given[2], *given[:2]), 0)]
    for transposed, shape, axis in options:
        stack = wanted[axis] // shape[axis]
        if (*shape[:axis], stack * shape[axis], *shape[axis + 1 :]) == wanted:
            return _Route(transposed, stack, axis + 1)
    return None


def load_sb3(
    source: Any,
    name: str,
    normaliser: Path | None,
    device: torch.device,
    *,
    trust: bool = False,
    stochastic: bool = False,
) -> Policy:
    """Loads a zip, or takes a live model. Both files are unpickled, which can run any code."""
    require("stable_baselines3", name)
    from stable_baselines3.common.vec_env import VecNormalize

    statistics = None
    if normaliser is not None:
        with wrap_user_errors(f"Loading the VecNormalize statistics {normaliser}"):
            statistics = pickle.loads(normaliser.read_bytes())
        if not isinstance(statistics, VecNormalize):
            raise InputError(f"{normaliser} is not a file from VecNormalize.save.")
    if not isinstance(source, Path):
        return Sb3Policy(
            source.policy, name, statistics or source.get_vec_normalize_env(), stochastic
        )
    if normaliser is None:
        for beside in sorted(source.parent.glob("*[nN]orm*.pkl"))[:1]:
            log.warning("%s is not loaded. If it is this policy's, pass --vecnormalize.", beside)
    network, seed = _read_zip(source, device)
    policy = Sb3Policy(network, name, statistics, stochastic)
    policy.hash = "+".join(file_hash(path) for path in (source, normaliser) if path)
    if stochastic:
        policy.hash += "+stochastic"
    policy.training_seed = seed
    return policy


def _read_zip(path: Path, device: torch.device) -> tuple[Any, int | None]:
    """Builds the network alone: `load` would also make buffers and seed the global generators."""
    from stable_baselines3.common.policies import ActorCriticPolicy
    from stable_baselines3.common.save_util import load_from_zip_file

    whole = False
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        whole = {"data", "policy.pth"} <= {*archive.namelist()}
    if not whole:
        raise InputError(
            f"{path} is truncated, or is not a Stable-Baselines3 model. Save it with model.save."
        )
    with wrap_user_errors(f"Loading the policy {path}"), torch.random.fork_rng(devices=[]):
        data, weights, _ = load_from_zip_file(path, custom_objects=_UNUSED, device="cpu")
        assert data
        kind, options = data["policy_class"], dict(data["policy_kwargs"])
        if issubclass(kind, ActorCriticPolicy):
            options["use_sde"] = data["use_sde"]
        network = kind(data["observation_space"], data["action_space"], lambda _: 0.0, **options)
        network.load_state_dict(weights["policy"])
    return network.to(device), data.get("seed")
