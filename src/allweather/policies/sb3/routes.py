"""What a model's vector wrappers did to each entry of an observation, on its way to the network."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from allweather.core.errors import InputError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Transpose:
    """`VecTransposeImage`: from (B, H, W, C) to (B, C, H, W)."""


@dataclass(frozen=True)
class Stack:
    """`VecFrameStack`, on the first (0) or last (-1) axis of an entry. It starts from zeros."""

    size: int
    axis: int
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Normalise:
    """`VecNormalize`, frozen. `rms` has the `mean` and the `var`."""

    rms: Any
    epsilon: float
    clip: float


Stage = Transpose | Stack | Normalise


class Route(NamedTuple):
    """The entry of the environment's observation that an input comes from, and its stages."""

    source: str
    stages: tuple[Stage, ...] = ()

    def output_shape(self, shape: Shape) -> Shape | None:
        """Returns what an entry's shape becomes, or None if a stage cannot take it."""
        for stage in self.stages:
            match stage:
                case Transpose() if len(shape) == 3 and np.argmin(shape) != 0:
                    shape = (shape[2], *shape[:2])
                case Stack(size, 0) if shape:
                    shape = (size * shape[0], *shape[1:])
                case Stack(size, -1) if shape:
                    shape = (*shape[:-1], size * shape[-1])
                case Normalise(rms) if rms.mean.shape == shape:
                    pass
                case _:
                    return None
        return shape

    def apply(self, array: np.ndarray, history: dict[int, list[np.ndarray]]) -> np.ndarray:
        """Takes a batch through the stages, and keeps each stack's frames in `history`."""
        for number, stage in enumerate(self.stages):
            match stage:
                case Transpose():
                    array = array.transpose(0, 3, 1, 2)
                case Stack(size, axis, dtype):
                    past = history.get(number) or [np.zeros(array.shape, dtype)] * size
                    history[number] = [*past[1:], array.astype(dtype)]
                    array = np.concatenate(history[number], 1 if axis == 0 else -1)
                case Normalise(rms, epsilon, clip):
                    scaled = (array - rms.mean) / np.sqrt(rms.var + epsilon)
                    array = scaled.clip(-clip, clip).astype(np.float32)
        return array

    @property
    def stack_size(self) -> int:
        """How many observations the network sees at once."""
        return math.prod(stage.size for stage in self.stages if isinstance(stage, Stack))

    @property
    def normalisers(self) -> list[Normalise]:
        """The stages that normalise."""
        return [stage for stage in self.stages if isinstance(stage, Normalise)]


def entries(value: Any) -> dict[str, Any]:
    """Returns the entries of a dict or a Dict space. Anything else is the one entry ""."""
    return dict(value.items()) if isinstance(value, Mapping) else {"": value}


def normalise_stages(normaliser: Any) -> dict[str, Normalise]:
    """Returns what a `VecNormalize` does to each entry of an observation."""
    from stable_baselines3.common.vec_env import VecNormalize

    kind = type(normaliser)
    for method in ("normalize_obs", "_normalize_obs"):
        if getattr(kind, method) is not getattr(VecNormalize, method):
            raise _unknown_wrapper(kind)
    statistics = entries(normaliser.obs_rms) if normaliser.norm_obs else {}
    return {
        key: Normalise(statistics[key], normaliser.epsilon, normaliser.clip_obs)
        for key in (statistics and normaliser.norm_obs_keys) or statistics
    }


def read_routes(env: Any) -> dict[str, Route]:
    """Returns the route of each entry of a `VecEnv`'s observation through its wrappers."""
    from stable_baselines3.common import vec_env as vec

    if not isinstance(env, vec.VecEnvWrapper):
        return {key: Route(key) for key in entries(env.observation_space)}
    routes = read_routes(env.venv)
    stages: Mapping[str, Stage] = {}
    if isinstance(env, vec.VecNormalize):
        stages = normalise_stages(env)
    elif _acts_as(env, vec.VecFrameStack):
        stacks = getattr(env.stacked_obs, "sub_stacked_observations", env.stacked_obs)
        stages = {
            key: Stack(stack.n_stack, stack.repeat_axis, stack.stacked_obs.dtype)
            for key, stack in entries(stacks).items()
        }
    elif _acts_as(env, vec.VecTransposeImage):
        keys = [] if env.skip else vars(env).get("image_space_keys", [""])
        stages = dict.fromkeys(keys, Transpose())
    elif _acts_as(env, vec.VecExtractDictObs):
        return {"": routes[env.key]}
    elif not any(_acts_as(env, k) for k in (vec.VecMonitor, vec.VecCheckNan, vec.VecVideoRecorder)):
        raise _unknown_wrapper(type(env))
    for key, stage in stages.items():
        routes[key] = Route(routes[key].source, (*routes[key].stages, stage))
    return routes


def _acts_as(env: Any, kind: Any) -> bool:
    return type(env).step_wait is kind.step_wait


def _unknown_wrapper(kind: type) -> InputError:
    return InputError(
        f"The model's environment is wrapped in {kind.__name__}, whose effect is not known. Save "
        "the model and pass its zip. If the wrapper changes observations or actions, do the same "
        "in a Gymnasium wrapper, in the factory or in --preprocess."
    )


def infer_routes(key: str, given: Any, wanted: Any, normalise: Normalise | None) -> list[Route]:
    """Returns a route from one space to the other without a transposition, and one with it.

    Either may not exist. The shapes of the spaces fix the stack's axis, and that of the statistics
    whether they come before the stack, so all the orders that fit give the same values.
    """
    size = math.prod(wanted.shape) // math.prod(given.shape)
    found = {}
    for axis, transposes in itertools.product((0, -1), (False, True)):
        # SB3 does not transpose what it has normalised.
        stages = [s for s in (Transpose() if transposes else None, normalise) if s]
        stack = [Stack(size, axis, wanted.dtype)] if size > 1 else []
        for place in range(len(stages) + 1):
            route = Route(key, (*stages[:place], *stack, *stages[place:]))
            if route.output_shape(given.shape) == wanted.shape:
                found[transposes] = route
    return list(found.values())
