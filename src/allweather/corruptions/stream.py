"""`Stream`: a suite applied to one sequence of frames."""

import math

import numpy as np

from allweather.compute.devices import make_fork_safe
from allweather.core.errors import InputError, check_range
from allweather.core.files import StrPath
from allweather.core.seeds import EpisodeSeeds, derive_seed
from allweather.corruptions.backgrounds import Backdrop, clips_for
from allweather.corruptions.draws import SegmentDraws
from allweather.corruptions.scenes import Colours, Video
from allweather.corruptions.schedule import Chain, Mode, Walk
from allweather.corruptions.suites import Suite, get_suite
from allweather.media.frames import check_frames, to_tensor

Truth = dict[str, np.ndarray]


class Stream:
    """Corrupts consecutive frames under a suite's schedule.

    Args:
        suite: A name such as "vdcs", "rain@0.9" or "video-hard+vdcs".
        seed: Fixes the schedule and the noise. The default is a fresh stream.
        fixed_pixels: Keeps lengths and counts as at 84 px instead of scaling them to the frame.
        backgrounds: A folder of clips for a video suite. The default is generated scenes.
        split: The share of those clips to use: "train", "test" or "all".
        mean_stay: How long a mode lasts on average, in the unit of a call's `duration`. The
            default is the suite's, in steps.
        camera: Streams with one seed and different cameras are independent.

    Attributes:
        modes: The operators on the last frame, each with its `corruption` and `severity`.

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
        camera: str = "",
    ) -> None:
        make_fork_safe()
        self.suite = get_suite(suite)
        self._fixed_pixels = fixed_pixels
        if isinstance(self.suite.scene, Colours):
            raise InputError(
                f"{self.suite.scene.name} repaints a simulator's scene, so it works only through "
                "allweather.make. On other frames, use a suite of operators, such as vdcs."
            )
        if mean_stay is not None:
            check_range("The mean stay", mean_stay, 1e-6, math.inf)
        scene = self.suite.scene
        clips = clips_for([self.suite], backgrounds, split)
        self._backdrop = Backdrop(scene, clips) if clips and isinstance(scene, Video) else None
        self._mean_stay = mean_stay
        self._episodes = EpisodeSeeds("corruption", camera)
        self._episode_offset = derive_seed(0, camera) if camera else 0
        self.reset(seed)

    @property
    def needs_mask(self) -> bool:
        """Whether the suite swaps the background, for which each frame needs a foreground mask."""
        return self._backdrop is not None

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

    @property
    def clip(self) -> str | None:
        """The name of this sequence's background clip, if there is one."""
        return self._backdrop.clip if self._backdrop else None

    def reset(self, seed: int | None = None) -> None:
        """Starts a sequence: the one that `seed` names, or else the stream's next."""
        rng = self._episodes.start(seed)
        episode = self._episodes.number + self._episode_offset
        if self._backdrop:
            self._backdrop.reset(episode, rng)
        rngs = rng.spawn(len(self.suite.chains))
        self._stages = [
            _Stage(chain, stream, episode, self._fixed_pixels, self._mean_stay)
            for chain, stream in zip(self.suite.chains, rngs, strict=True)
        ]
        self.modes: list[Mode] = []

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
        if frames.ndim == 3:
            return self.step(frames, truth, duration)[0]
        result = np.empty(shape, np.uint8)
        for t in np.ndindex(shape[:-3]):
            result[t] = self.step(frames[t], {k: v[t] for k, v in truth.items()}, duration)[0]
        return result

    def step(
        self, frame: np.ndarray, truth: Truth, duration: float = 1.0
    ) -> tuple[np.ndarray, Truth]:
        """Corrupts one frame, and keeps what is known of it in line with it.

        Args:
            frame: (H, W, 3) uint8.
            truth: Any of `mask`, (H, W) bool, and `clean` and `foreground`, (H, W, 3) uint8.
                They move with the frame when the camera shakes or a frame is dropped.
            duration: How long the frame lasts.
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
        for stage in self._stages:
            result, truth = stage(result, truth, duration)
        self.modes = [stage.mode for stage in self._stages]
        return frame.copy() if result is frame else result, truth


class _Stage:
    """One chain at work on one sequence."""

    mode: Mode
    _draws: SegmentDraws

    def __init__(
        self,
        chain: Chain,
        rng: np.random.Generator,
        episode: int,
        fixed_pixels: bool,
        mean_stay: float | None,
    ) -> None:
        self._rng = rng
        self._walk = Walk(chain, rng, episode)
        self._fixed_pixels = fixed_pixels
        self._steps_per_unit = chain.mean_stay / mean_stay if mean_stay else 1.0
        self._remembers = any(mode.operator.moves for mode in chain.modes)
        self._last: tuple[np.ndarray, Truth] | None = None

    def __call__(
        self, frame: np.ndarray, truth: Truth, duration: float
    ) -> tuple[np.ndarray, Truth]:
        pace = duration * self._steps_per_unit
        self.mode = self._walk.step(pace)
        operator, severity = self.mode
        if self._walk.entered:
            self._draws = SegmentDraws(int(self._rng.integers(2**63)))
        if severity and operator.moves:
            planes = _join(frame, truth)
            last = self._last and _join(*self._last)
            self._draws.previous = None
            if last is not None and last.shape == planes.shape:
                self._draws.previous = to_tensor(last[None])
            frame, truth = _split(self._apply(planes), truth)
        elif severity:
            frame = self._apply(frame)
        self._draws.elapsed += pace
        if self._remembers:
            self._last = frame.copy(), {name: image.copy() for name, image in truth.items()}
        return frame, truth

    def _apply(self, image: np.ndarray) -> np.ndarray:
        operator, severity = self.mode
        return operator.on_frames(image[None], severity, self._draws, self._fixed_pixels)[0]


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
