"""The `Corrupt` wrapper."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.corruptions.backgrounds import Clips
from allweather.corruptions.schedule import Mode
from allweather.corruptions.stream import Stream
from allweather.corruptions.suites import Suite
from allweather.media.frames import resize_frames
from allweather.wrappers.base import FrameWrapper
from allweather.wrappers.cameras import Axes, Camera, Names, Ranges, for_camera
from allweather.wrappers.transform import FrameTransform, Info, Sample

Masks = np.ndarray | Mapping[str, np.ndarray]
MaskSource = Callable[[Any, Info], Masks] | Masks | None


class Corrupt(FrameWrapper):
    """Corrupts an environment's frames, and adds `corruption` and `severity` to `info`.

    The seed of `reset` fixes the corruption, on a random stream apart from the environment's.
    Each camera has its own stream; where there are several, those entries are keyed by camera.
    The spaces stay the same, unless there is no image: then `render()` becomes the observation.

    Args:
        env: A gymnasium.Env, a Gymnasium vector environment or a Stable-Baselines3 VecEnv. The
            result is of the same kind. A gymnasium.Env may step `num_envs` worlds at once, and
            frames may be PyTorch tensors.
        suite: "clean", "vdcs", or an operator such as "rain" or "rain@0.9".
        cameras: The keys of a Dict observation to corrupt, nested ones joined by "/". The default
            is every entry that is plainly a camera.
        layout: The axes where the shape does not settle them, such as "CHW", "THW", "(TC)HW" or,
            for several views, "VHWC". One for all cameras, or a dict by camera.
        value_range: (black, white) where the space's bounds do not settle them. One for all
            cameras, or a dict by camera.
        size: A side or (H, W) to scale `render()` to, where that is the observation.
        shared_weather: Gives all cameras of an environment the same operator and severity at each
            step, as in one room. Each still has its own drops and noise.
        frame_skip: For a wrapper that stands inside a frame skip: the schedule moves on once in so
            many frames, and so once for each of the agent's steps.
        fixed_pixels: Keeps lengths and counts as at 84 px instead of scaling them to the frame.
        backgrounds: A folder of clips, for a suite that swaps the background. `info` then holds
            the `clip`'s name.
        split: "train" or "test": the share of the backgrounds that such a suite draws on.
        mask: The foreground that such a suite keeps, (H, W) bool, or (T, H, W) for a stack: a
            mask, a dict of masks by camera, or a function of (obs, info) that returns either.
            The default is `info["mask"]`.

    >>> import gymnasium as gym
    >>> env = Corrupt(gym.make("Pendulum-v1", render_mode="rgb_array"), "rain", size=64)
    >>> obs, info = env.reset(seed=0)
    >>> obs.shape, info["corruption"]
    ((64, 64, 3), 'rain')
    """

    def __init__(
        self,
        env: Any,
        suite: str | Suite = "vdcs",
        *,
        cameras: Names = None,
        layout: Axes = None,
        value_range: Ranges = None,
        size: int | Sequence[int] | None = None,
        shared_weather: bool = False,
        frame_skip: int = 1,
        fixed_pixels: bool = False,
        backgrounds: StrPath | Clips | None = None,
        split: str = "test",
        mask: MaskSource = None,
    ) -> None:
        super().__init__(env, cameras, layout, value_range, size)
        settings: Info = {"fixed_pixels": fixed_pixels, "backgrounds": backgrounds, "split": split}
        new_stream = functools.partial(Stream, suite, frame_skip=frame_skip, **settings)
        self.transform = CorruptTransform(self._cameras, new_stream, mask, shared_weather)
        self._try_stacks()


class CorruptTransform(FrameTransform):
    """Gives each camera of each member a stream."""

    def __init__(
        self,
        cameras: list[Camera],
        new_stream: Callable[..., Stream],
        mask: MaskSource,
        shared_weather: bool = False,
    ) -> None:
        super().__init__(cameras)
        self._new_stream = new_stream
        self._mask = mask
        self._shared_weather = shared_weather and self.keyed
        self._weather: dict[int, Stream] = {}  # by member, the schedule that its cameras share
        self.streams = {0: self._new_streams()}

    def apply(self, samples: Sequence[Sample]) -> None:
        for sample in samples:
            if sample.member not in self.streams:
                self.streams[sample.member] = self._new_streams()
            streams = self.streams[sample.member]
            masks = self._masks(sample) if streams[self.cameras[0].name].needs_mask else {}
            modes = self._shared_modes(sample) if self._shared_weather else None
            for camera, stream in streams.items():
                if sample.is_first:
                    stream.reset(sample.seed)
                self._corrupt(sample, camera, stream, masks.get(camera), modes)
                self.report(sample, camera, _describe(stream, sample.info, camera))

    def show(self, member: int, picture: np.ndarray, seen: np.ndarray) -> np.ndarray:
        stream = self.streams[member][self.cameras[0].name]
        if stream.needs_mask:  # and the picture has none
            return resize_frames(seen[None].copy(), (picture.shape[0], picture.shape[1]))[0]
        return stream.repeat_on(picture)

    def _new_streams(self) -> dict[str, Stream]:
        return {c.name: self._new_stream(camera=c.name if self.keyed else "") for c in self.cameras}

    def _shared_modes(self, sample: Sample) -> list[list[Mode]]:
        """Returns the modes of each new frame of the camera that has the most."""
        if sample.member not in self._weather:
            self._weather[sample.member] = self._new_stream()
        weather = self._weather[sample.member]
        if sample.is_first:
            weather.reset(sample.seed)
        return [weather.next_modes() for _ in max(sample.frames.values(), key=len)]

    def _corrupt(
        self,
        sample: Sample,
        camera: str,
        stream: Stream,
        masks: np.ndarray | None,
        modes: list[list[Mode]] | None,
    ) -> None:
        frames = sample.frames[camera]
        known = {} if self.keyed else _truth(sample.info, frames.shape[1:])
        result = sample.frames[camera] = np.empty(frames.shape, np.uint8)
        for t, frame in enumerate(frames):
            truth = known if t == len(frames) - 1 else {}  # `info` is about the newest frame
            result[t], moved = stream.step(
                frame,
                truth if masks is None else truth | {"mask": masks[t]},
                modes=modes[t - len(frames)] if modes else None,
            )
        sample.added |= {key: moved[key] for key in known}

    def _masks(self, sample: Sample) -> dict[str, np.ndarray]:
        """Returns each camera's masks for its new frames, (N, H, W) bool."""
        source = sample.info.get("mask") if self._mask is None else self._mask
        given = source(sample.obs, sample.info) if callable(source) else source
        masks = {}
        for camera in self.cameras:
            name, places = camera.name, sample.places[camera.name]
            stack, size = camera.layout.lengths[0], camera.layout.size
            mask = for_camera(given, name)
            if mask is None or (self.keyed and not isinstance(given, Mapping)):
                wanted = "a dict of masks by camera" if self.keyed else "an (H, W) bool mask"
                raise InputError(
                    f"This suite swaps the background, so it needs the foreground mask"
                    f'{f" of {name!r}" if name else ""}. Put {wanted} in info["mask"], or pass '
                    "`mask=`, a function of (obs, info) that returns one, or use a suite of "
                    "operators, such as vdcs."
                )
            mask = np.asarray(mask, bool)
            if mask.shape == (stack, *size):
                masks[name] = mask[places]
            elif mask.shape == size and len(places) == 1:
                masks[name] = mask[None]
            else:
                shape = size if len(places) == 1 else (stack, *size)
                raise InputError(
                    f"The foreground mask must have the shape {shape}, to cover the frames that "
                    f"are new in this observation; got {mask.shape}."
                )
        return masks


def _describe(stream: Stream, info: Info, camera: str) -> Info:
    """The stream's entries for `info`, on top of what an inner environment reported."""
    corruption, severity = stream.corruption, float(stream.severity)
    inner = for_camera(info.get("corruption"), camera)
    if isinstance(inner, str) and inner != "clean":
        corruption = inner if corruption == "clean" else f"{inner}+{corruption}"
        severity = max(severity, float(for_camera(info.get("severity"), camera) or 0))
    entries = {"corruption": corruption, "severity": severity}
    return entries if stream.clip is None else entries | {"clip": stream.clip}


def _truth(info: Info, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Picks the entries of `info` that line up with a frame of this shape."""
    kinds = {"mask": (shape[:2], bool), "clean": (shape, np.uint8), "foreground": (shape, np.uint8)}
    return {
        key: image
        for key, kind in kinds.items()
        if isinstance(image := info.get(key), np.ndarray) and (image.shape, image.dtype) == kind
    }
