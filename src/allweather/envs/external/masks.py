"""Foreground masks for a user's environment."""

import copy
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from allweather.core.errors import AllweatherError, InputError, check_choice
from allweather.core.imports import import_object, wrap_user_errors
from allweather.envs.task import sample_action
from allweather.wrappers.cameras import Camera
from allweather.wrappers.transform import Info

log = logging.getLogger(__name__)

# For one observation: by camera, the (H, W) bool mask of its newest frame.
MaskReader = Callable[[Any, Info], dict[str, np.ndarray]]
# Makes the reader for one instance of the environment.
Masker = Callable[[gym.Env], MaskReader]
MaskChoice = str | Callable[[Any, Info], Any] | None

COLOUR_DISTANCE = 24
MIN_BACKGROUND, MIN_BORDER = 0.5, 0.7
_TRIALS, _TRIAL_STEPS = 3, 3


class Unavailable(InputError):
    """A source of masks does not suit the environment, for the reason that is its message."""


def choose_masks(choice: MaskChoice, env: gym.Env, cameras: Sequence[Camera]) -> Masker | None:
    """Returns the chosen source, or for "auto" the first that works, tried on a few frames."""
    if choice is None or choice == "none":
        return None
    if callable(choice):
        return _from_callback(choice, "The mask function", env, cameras)
    if ":" in str(choice):
        function = import_object(choice, "mask function")
        return _from_callback(function, f"The mask function {choice}", env, cameras)
    sources = {"info": _from_info, "mujoco": _from_mujoco, "colour": _from_colour}
    check_choice("source of masks", choice, ["auto", *sources, "none", "module:function"])
    for name in sources if choice == "auto" else [choice]:
        try:
            masker = sources[name](env, cameras)
        except Unavailable as reason:
            if choice != "auto":
                raise InputError(
                    f"There are no masks from {name}: {reason}. Pass --masks module:function, or "
                    "--masks none."
                ) from None
            log.info("No masks from %s: %s.", name, reason)
        else:
            log.info("Masks come from %s.", name)
            return masker
    return None


def _trials(env: gym.Env) -> Iterator[tuple[Any, Info]]:
    """Yields a few observations, each while the environment is still in that state."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    for seed in range(_TRIALS):
        obs, info = env.reset(seed=seed)
        for _ in range(_TRIAL_STEPS):
            action = sample_action(actions, info.get("action_masks"))
            obs, _, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                break
        yield obs, info


def _from_callback(
    function: Callable[[Any, Info], Any], what: str, env: gym.Env, cameras: Sequence[Camera]
) -> Masker:
    def read(obs: Any, info: Info) -> dict[str, np.ndarray]:
        with wrap_user_errors(what):
            given = function(obs, info)
        if len(cameras) > 1 and not isinstance(given, Mapping):
            names = ", ".join(camera.name for camera in cameras)
            raise InputError(f"{what} must give a dict with a mask for each camera: {names}.")
        return {camera.name: _checked(given, camera, what) for camera in cameras}

    for trial in _trials(env):
        read(*trial)
    return lambda env: read


def _checked(given: Any, camera: Camera, what: str) -> np.ndarray:
    mask: Any = given.get(camera.name) if isinstance(given, Mapping) else given
    size, shape = camera.layout.size, np.shape(mask)
    if shape not in (size, (camera.layout.lengths[0], *size)):
        raise InputError(
            f"{what} gave {'no mask' if mask is None else f'a mask of shape {shape}'} for "
            f"{f'the camera {camera.name!r}, with ' if camera.name else ''}frames of size {size}. "
            "A mask is (H, W) bool, of the size of its frame."
        )
    return np.asarray(mask).reshape(-1, *size)[-1] > 0.5


def _from_info(env: gym.Env, cameras: Sequence[Camera]) -> Masker:
    mask: Any = env.reset(seed=0)[1].get("mask")
    if not isinstance(mask, Mapping) and np.ndim(mask) < 2:  # such as a mask of legal actions
        raise Unavailable('info["mask"] holds no picture')
    return _from_callback(lambda obs, info: info.get("mask"), 'info["mask"]', env, cameras)


def _from_mujoco(env: gym.Env, cameras: Sequence[Camera]) -> Masker:
    if "mujoco" not in sys.modules:
        raise Unavailable("the environment shows no MuJoCo model")
    from allweather.envs.external import segmentation

    if not segmentation.find_physics(env):
        raise Unavailable("the environment shows no MuJoCo model")
    try:
        segmenter = segmentation.Segmenter(env)
        trials = [
            {c.name: segmenter.agreement(c.read(obs)[-1]) for c in cameras}
            for obs, _ in _trials(env)
        ]
    except InputError:
        raise
    except AllweatherError as error:
        raise Unavailable(str(error).rstrip(".")) from None
    views = {}
    for name, first in trials[0].items():
        agreement = {view: np.mean([trial[name][view] for trial in trials]) for view in first}
        views[name] = max(agreement, key=agreement.__getitem__)
        if agreement[views[name]] < segmentation.MIN_AGREEMENT:
            raise Unavailable(f"no camera of the model lines up with {name or 'the frames'}")

    def masker(env: gym.Env) -> MaskReader:
        segmenter = segmentation.Segmenter(env)
        return lambda obs, info: {
            c.name: segmenter.mask(views[c.name], c.layout.size) for c in cameras
        }

    return masker


def _from_colour(env: gym.Env, cameras: Sequence[Camera]) -> Masker:
    """The paper's threshold: whatever differs from a uniform background is foreground."""
    trials = [{c.name: c.read(obs)[-1].copy() for c in cameras} for obs, _ in _trials(env)]
    colours = {}
    for camera in cameras:
        frames = np.stack([trial[camera.name] for trial in trials])
        colours[camera.name] = np.median(frames.reshape(-1, 3), axis=0).round().astype(np.int16)
        plain = np.abs(frames - colours[camera.name]).max(-1) <= COLOUR_DISTANCE // 4
        border = np.concatenate([plain[:, [0, -1]].ravel(), plain[:, :, [0, -1]].ravel()])
        if plain.mean() < MIN_BACKGROUND or border.mean() < MIN_BORDER:
            raise Unavailable(f"the background of {camera.name or 'the frames'} is not uniform")
        if not _differs(frames, colours[camera.name]).any():
            raise Unavailable(f"nothing stands out in {camera.name or 'the frames'}")

    def read(obs: Any, info: Info) -> dict[str, np.ndarray]:
        return {c.name: _differs(c.read(obs)[-1], colours[c.name]) for c in cameras}

    return lambda env: read


def _differs(frames: np.ndarray, colour: np.ndarray) -> np.ndarray:
    return np.abs(frames - colour).max(-1) > COLOUR_DISTANCE
