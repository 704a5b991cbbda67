"""`Stream`: a suite applied to one sequence of frames."""

import math
from dataclasses import dataclass

import numpy as np

from allweather.compute.devices import make_fork_safe
from allweather.core.errors import InputError, check_int, check_range
from allweather.core.files import StrPath
from allweather.core.seeds import EpisodeSeeds, derive_seed
from allweather.corruptions.backgrounds import Backdrop, clips_for
from allweather.corruptions.imaging import SegmentDraws
from allweather.corruptions.operators import Operator
from allweather.corruptions.schedule import Mode, Walk
from allweather.corruptions.suites import Colours, Suite, Video, get_suite
from allweather.media.frames import check_frames, to_tensor

Truth = dict[str, np.ndarray]


class Stream:
    """Corrupts consecutive frames under a suite's schedule.

    Args:
        suite: A name such as "vdcs", "rain@0.9" or "video-hard+vdcs".
        seed: Fixes the schedule and the noise. The default is a fresh stream, and another for
            each copy.
        fixed_pixels: Keeps lengths and counts as at 84 px instead of scaling them to the frame.
        backgrounds: A folder of clips for a video suite. The default is generated scenes.
        split: The share of those clips to use: "train", "test" or "all".
        mean_stay: How long a mode lasts on average, in the unit of a call's `duration`. The
            default is the suite's, in steps.
        frame_skip: The schedule moves on once in so many frames, after the first.
        camera: Streams with one seed and different cameras are independent.

    Attributes:
        modes: The operators on the last frame, each with its `corruption` and `severity`.
        needs_mask: Whether the suite swaps the background, so that frames need a foreground mask.
        clip: The name of this sequence's background clip, if there is one.

    >>> stream = Stream("low_light", seed=0)
    >>> clip = stream(np.full((10, 84, 84, 3), 200, np.uint8))
    >>> clip.shape, stream.corruption, 0.63 <= stream.severity <= 0.77
    ((10, 84, 84, 3), 'low_light', True)
    """

    def __init__(
        self,
        suite: str | Suite,
        seed: int | None = None,
        *,
        fixed_pixels: bool = False,
        backgrounds: StrPath | None = None,
        split: str = "test",
        mean_stay: float | None = None,
        frame_skip: int = 1,
        camera: str = "",
    ) -> None:
        make_fork_safe()
        self.suite = get_suite(suite)
        self._fixed_pixels = fixed_pixels
        scene = self.suite.scene
        if isinstance(scene, Colours):
            raise InputError(
                f"{scene.name} repaints a simulator's scene, so it works only through "
                "allweather.make. On other frames, use a suite of operators, such as vdcs."
            )
        if mean_stay is not None:
            check_range("The mean stay", mean_stay, 1e-6, math.inf)
        clips = clips_for([self.suite], backgrounds, split)
        self._backdrop = Backdrop(scene, clips) if clips and isinstance(scene, Video) else None
        self.needs_mask = self._backdrop is not None
        self._mean_stay = mean_stay
        self._frame_skip = check_int("frame_skip", frame_skip, 1)
        self._episodes = EpisodeSeeds("corruption", camera)
        self._episode_offset = derive_seed(0, camera) if camera else 0
        self.reset(seed)

    @property
    def corruption(self) -> str:
        """What changed the last frame, joined by "+", or "clean"."""
        names = [self.suite.scene.name] if self.suite.scene else []
        names += [mode.corruption for mode in self.modes if mode.corruption != "clean"]
        return "+".join(names) or "clean"

    @property
    def severity(self) -> float:
        """The highest severity of the operators on the last frame."""
        return max((mode.severity for mode in self.modes), default=0.0)

    def reset(self, seed: int | None = None) -> None:
        """Starts a sequence: the one that `seed` names, or else the stream's next."""
        rng = self._episodes.start(seed)
        episode = self._episodes.number + self._episode_offset
        if self._backdrop:
            self._backdrop.reset(episode, rng)
        self.clip = self._backdrop.clip if self._backdrop else None
        rngs = rng.spawn(len(self.suite.chains))
        self._stages = [
            _Stage(Walk(chain, stream, episode), self._fixed_pixels, self._mean_stay)
            for chain, stream in zip(self.suite.chains, rngs, strict=True)
        ]
        self.modes: list[Mode] = []
        self._num_frames = 0

    def __call__(
        self, frames: np.ndarray, mask: np.ndarray | None = None, duration: float = 1.0
    ) -> np.ndarray:
        """Returns the next frame, (H, W, 3) uint8, or the next T, (T, H, W, 3), corrupted.

        Args:
            frames: They are left unchanged.
            mask: (H, W) or (T, H, W) bool: the foreground, which a video suite keeps.
            duration: How long each frame lasts.
        """
        shape = check_frames(frames).shape
        truth = {} if mask is None else {"mask": _check_mask(mask, shape[:-1])}
        result = np.empty(shape, np.uint8)
        self._leave_original()
        for t in np.ndindex(shape[:-3]):
            result[t] = self.step(frames[t], {k: v[t] for k, v in truth.items()}, duration)[0]
        return result

    def next_modes(self, duration: float = 1.0) -> list[Mode]:
        """Moves the schedule on by a frame, and returns its modes, which others can share."""
        if self._num_frames == 0 or (self._num_frames - 1) % self._frame_skip == 0:
            self.modes = [stage.walk.step(stage.pace(duration)) for stage in self._stages]
        self._num_frames += 1
        return self.modes

    def step(
        self,
        frame: np.ndarray,
        truth: Truth,
        duration: float = 1.0,
        modes: list[Mode] | None = None,
    ) -> tuple[np.ndarray, Truth]:
        """Corrupts one frame, and keeps what is known of it in line with it.

        Args:
            frame: (H, W, 3) uint8.
            truth: Any of `mask`, (H, W) bool, and `clean` and `foreground`, (H, W, 3) uint8.
                They move with the frame when the camera shakes or a frame is dropped.
            duration: How long the frame lasts.
            modes: From another stream's `next_modes`, to follow in place of this one's schedule.
        """
        result = check_frames(frame)
        check_range("duration", duration, 0, math.inf)
        if self._backdrop:
            if "mask" not in truth:
                raise InputError(
                    f"{self.suite.name} swaps the background, so each frame needs a mask of its "
                    "foreground. Pass `mask=`, or use a suite of operators, such as vdcs."
                )
            result = self._backdrop(result, _check_mask(truth["mask"], frame.shape[:-1]))
            self._backdrop.advance()
        self.modes = self.next_modes(duration) if modes is None else modes
        for stage, mode in zip(self._stages, self.modes, strict=True):
            result, truth = stage(result, truth, mode, duration / self._frame_skip)
        return frame.copy() if result is frame else result, truth

    def repeat_on(self, picture: np.ndarray) -> np.ndarray:
        """Puts the last frame's operators, with the same draws, on a picture of any size.

        It is for display, and changes none of the stream's frames.
        """
        for stage, mode in zip(self._stages, self.modes, strict=False):
            picture = stage.repeat_on(picture, mode)
        return picture

    def _leave_original(self) -> None:
        """Gives a copy of an unseeded stream its own chance. Weather that has begun goes on."""
        if not self._episodes.is_unseeded_copy:
            return
        if not self.modes:
            self.reset()
            return
        rngs = self._episodes.start(None).spawn(len(self._stages))
        for stage, rng in zip(self._stages, rngs, strict=True):
            stage.walk.rng, stage.operator = rng, None


@dataclass
class _Stage:
    """One chain at work on one sequence."""

    walk: Walk
    fixed_pixels: bool
    mean_stay: float | None
    operator: Operator | None = None  # the one that its draws are for
    last: np.ndarray | None = None  # the last frame and its truth, for operators that move pixels
    shown: np.ndarray | None = None  # the last result of `repeat_on`

    def pace(self, duration: float) -> float:
        """Converts a duration into steps of the chain."""
        if self.mean_stay is None:
            return duration
        return duration * (self.walk.chain.mean_stay / self.mean_stay)

    def __call__(
        self, frame: np.ndarray, truth: Truth, mode: Mode, duration: float
    ) -> tuple[np.ndarray, Truth]:
        operator, severity = mode
        if self.walk.entered or operator != self.operator:
            self._draws = SegmentDraws(int(self.walk.rng.integers(2**63)))
            self.operator, self.walk.entered = operator, False
        self._draws.mark()
        if severity and operator.moves:
            planes = _join(frame, truth)
            self._draws.previous = None
            if self.last is not None and self.last.shape == planes.shape:
                self._draws.previous = to_tensor(self.last[None])
            moved = operator.on_frames(planes[None], severity, self._draws, self.fixed_pixels)
            frame, truth = _split(moved[0], truth)
        elif severity:
            frame = operator.on_frames(frame[None], severity, self._draws, self.fixed_pixels)[0]
        self._draws.elapsed += self.pace(duration)
        if any(other.operator.moves for other in self.walk.chain.modes):
            self.last = _join(frame, truth)
        return frame, truth

    def repeat_on(self, picture: np.ndarray, mode: Mode) -> np.ndarray:
        """Applies the last frame's mode and draws to another picture."""
        if mode.severity:
            draws = self._draws.since_mark()
            if self.shown is not None and self.shown.shape == picture.shape:
                draws.previous = to_tensor(self.shown[None])
            picture = mode.operator.on_frames(
                picture[None], mode.severity, draws, self.fixed_pixels
            )[0]
        self.shown = picture.copy()
        return picture


def _join(frame: np.ndarray, truth: Truth) -> np.ndarray:
    """Stacks the frame and its truth along the channels."""
    images = [np.uint8(255) * v.astype(bool) if k == "mask" else v for k, v in truth.items()]
    return np.dstack([frame, *images])


def _split(planes: np.ndarray, like: Truth) -> tuple[np.ndarray, Truth]:
    edges = np.cumsum([3, *(1 if name == "mask" else 3 for name in like)])[:-1]
    frame, *images = map(np.ascontiguousarray, np.split(planes, edges, axis=-1))
    pairs = zip(like, images, strict=True)
    return frame, {name: image[..., 0] > 127 if name == "mask" else image for name, image in pairs}


def _check_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if np.shape(mask) != shape:
        raise InputError(f"The mask must have the frames' shape, {shape}; got {np.shape(mask)}.")
    return np.asarray(mask, bool)
