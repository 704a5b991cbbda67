"""The registry of operators, the form that users' functions take in it, and `corrupt`."""

import contextlib
import functools
import inspect
import logging
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from allweather.core.errors import InputError, check_choice, check_range
from allweather.core.files import short_hash
from allweather.core.fingerprint import partial_hash
from allweather.core.imports import import_object, wrap_user_errors
from allweather.core.seeds import derive_seed
from allweather.corruptions.imaging import Draws, StreamDraws
from allweather.corruptions.quick import QUICK, plainly
from allweather.media.frames import check_frames, to_frames

log = logging.getLogger(__name__)

_PIXELS_PER_BATCH = 2**19

UserFunction = Callable[[np.ndarray, float, np.random.Generator], ArrayLike]


@dataclass(frozen=True)
class Operator:
    """One kind of corruption.

    Attributes:
        name: What suites and `info` call it.
        formula: Its function, with the arguments that `corruptions.vdcs` describes.
        base: Its usual severity.
        moves: Whether it moves pixels in space or time. It then takes any number of channels,
            so that masks can move with the frame.
        needs_sequence: Whether it changes nothing without an earlier frame.
        fixed_pixels: Whether it always keeps its lengths and counts for 84 px.
        variant: Tells it from other operators of its name.
    """

    name: str
    formula: Callable[[Tensor, Tensor, Draws, float | None], Tensor]
    base: float
    moves: bool = False
    needs_sequence: bool = False
    fixed_pixels: bool = False
    variant: str = ""

    def __call__(
        self, o: Tensor, severity: Tensor, draw: Draws, fixed_pixels: bool = False
    ) -> Tensor:
        """Corrupts (B, 3, H, W) float frames, 0 to 255, at (B,) severities, and rounds them."""
        s = severity.view(-1, 1, 1, 1)
        x = self.formula(o, s, draw, self._scale(o.shape[-2:], fixed_pixels))
        # Blur and JPEG would change a frame even at 0.
        return torch.lerp(o, x, s.sign()).round_().clamp_(0, 255)

    def on_frames(
        self, frames: np.ndarray, severity: float, draw: Draws, fixed_pixels: bool = False
    ) -> np.ndarray:
        """Corrupts (B, H, W, 3) uint8 frames at one severity, in fewer passes."""
        if not severity:
            return frames.copy()
        with torch.inference_mode():
            s = torch.full((len(frames), 1, 1, 1), severity)
            arguments = frames, s, draw, self._scale(frames.shape[1:3], fixed_pixels)
            quick = not isinstance(self.formula, UserFormula) and QUICK.get(self.formula)
            return quick(*arguments) if quick else plainly(self.formula, *arguments)

    def _scale(self, size: Sequence[int], fixed_pixels: bool) -> float | None:
        return None if fixed_pixels or self.fixed_pixels else min(size) / 84


@dataclass(frozen=True)
class UserFormula:
    """Gives a user's NumPy function of one frame the batched form of the built-in operators."""

    function: UserFunction
    name: str

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(
                f"The operator {self.name} must be a function of (frame, severity, rng); "
                f"got {self.function!r}."
            )

    def __call__(self, o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
        seeds = (2**24 * draw.uniform(4)).long().tolist()
        each = zip(to_frames(o), s.flatten().tolist(), seeds, strict=True)
        frames = [self._apply(frame, round(severity, 6), seed) for frame, severity, seed in each]
        return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2).to(o.device)

    @functools.cached_property
    def hash(self) -> str:
        """Identifies the function by its source and by what it does to a test frame.

        The source alone would miss a change to a value that it captures, or to what it calls.
        """
        content = b""
        with contextlib.suppress(OSError, TypeError):
            content += inspect.getsource(getattr(self.function, "func", self.function)).encode()
        frame = np.random.default_rng(0).integers(256, size=(84, 84, 3), dtype=np.uint8)
        # A function may need another size, or draw from another generator and never repeat.
        with contextlib.suppress(InputError):
            once, again = (self._apply(frame.copy(), 0.7, [0]).round() for _ in range(2))
            if np.array_equal(once, again):
                content += once.tobytes()
        return short_hash(content)

    @functools.cached_property
    def code(self) -> str:
        """Adds to `hash` the function's helpers and values, once the test frame has loaded any."""
        return partial_hash(self.hash, self.function)

    def _apply(self, frame: np.ndarray, severity: float, seed: list[int]) -> np.ndarray:
        if severity == 0:
            return frame.astype(np.float32)
        with wrap_user_errors(f"The operator {self.name}"):
            result = self.function(frame, severity, np.random.default_rng(seed))
            array = np.asarray(result, np.float32)
        if array.shape != frame.shape or not np.isfinite(array).all():
            got = "NaN or infinity" if array.shape == frame.shape else f"shape {array.shape}"
            raise InputError(
                f"The operator {self.name} must return a frame of shape {frame.shape} with values "
                f"from 0 to 255; got {'None' if result is None else got}."
            )
        return array


def _unchanged(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    return o


def _operator(source: str, base: float, **traits: Any) -> Operator:
    """Returns the operator of a `module:function` in this package, named after the function."""
    formula = pkgutil.resolve_name(f"allweather.corruptions.{source}")
    return Operator(formula.__name__, formula, base, **traits)


CLEAN = Operator("clean", _unchanged, 0.0)
VDCS = (
    _operator("vdcs:rain", 0.6),
    _operator("vdcs:snow", 0.6),
    _operator("vdcs:haze", 0.6),
    _operator("vdcs:motion_blur", 0.35),
    _operator("vdcs:gaussian_noise", 0.5),
    _operator("vdcs:low_light", 0.7),
    _operator("vdcs:jpeg", 0.7),
)
UNSEEN = (
    _operator("unseen:defocus_blur", 0.5),
    _operator("unseen:frost", 0.6),
    _operator("unseen:occlusion_patch", 0.5),
    _operator("unseen:saturation", 0.5),
    _operator("unseen:shadow", 0.6),
    _operator("unseen:shot_noise", 0.5),
)
CAMERA = (
    _operator("camera:glare", 0.6),
    _operator("camera:lens_dirt", 0.5),
    _operator("camera:exposure", 0.6),
    _operator("camera:camera_shake", 0.5, moves=True),
    _operator("camera:dropped_frames", 0.5, moves=True, needs_sequence=True),
)
# A new operator's line goes here. The three families above are suites, whose hashes must stay.
_BUILT_IN = (
    *VDCS,
    *UNSEEN,
    *CAMERA,
    _operator("robot_benchmarks:zoom_blur", 0.5),
    _operator("robot_benchmarks:glass_blur", 0.5),
    _operator("robot_benchmarks:water_drops", 0.6),
    _operator("robot_benchmarks:scan_lines", 0.5),
    _operator("robot_benchmarks:latency", 0.5, moves=True, needs_sequence=True),
)
OPERATORS = {operator.name: operator for operator in _BUILT_IN}


def get_operator(name: str) -> Operator:
    """Looks an operator up, or imports `module:function`. An unknown name lists the nearest."""
    if isinstance(name, str) and ":" in name:
        return _import_operator(name)
    check_choice("corruption", name, OPERATORS)
    return OPERATORS[name]


@functools.cache
def _import_operator(source: str) -> Operator:
    return Operator(source, UserFormula(import_object(source, "operator"), source), 0.5)


def corrupt(
    frames: np.ndarray,
    corruption: str,
    severity: float | None = None,
    seed: int | None = None,
    *,
    fixed_pixels: bool = False,
) -> np.ndarray:
    """Applies one operator to independent frames. `Stream` is the form for a sequence.

    Args:
        frames: (..., H, W, 3) uint8, with sides from 8 to 8192. They are left unchanged.
        corruption: An operator's name, such as rain, low_light, frost or glare.
        severity: From 0, which changes nothing, to 1. The default is the operator's base.
        seed: With a frame's place in the array, fixes its noise. The default is fresh noise.
        fixed_pixels: Keeps lengths and counts as at 84 px instead of scaling them to the frame.

    Returns:
        New frames of the same shape and dtype.

    >>> black = np.zeros((84, 84, 3), np.uint8)
    >>> corrupt(black, "haze", severity=1.0)[21, 0].tolist()  # 200 × 0.7 × √(21/84)
    [70, 70, 70]
    """
    if corruption in ("vdcs", "unseen", "camera") or {"@", "+"} & set(str(corruption)):
        raise InputError(
            f"{corruption!r} is a suite: use allweather.Stream. `corrupt` takes one operator's "
            "name, and its strength as `severity`."
        )
    operator = get_operator(corruption)
    severity = check_range("severity", operator.base if severity is None else severity, 0, 1)
    if operator.needs_sequence:
        log.warning("Independent frames have no earlier one to repeat. Use Stream for a sequence.")
    height, width = check_frames(frames).shape[-3:-1]
    seed = int(np.random.default_rng().integers(2**63)) if seed is None else seed
    flat = frames.reshape(-1, height, width, 3)
    seeds = [derive_seed(seed, "frame", index) for index in range(len(flat))]
    batch = max(_PIXELS_PER_BATCH // (height * width), 1)
    if 0 < len(flat) <= batch:  # it needs no copy
        result = operator.on_frames(flat, severity, StreamDraws(seeds), fixed_pixels)
        return result.reshape(frames.shape)
    result = np.empty(flat.shape, np.uint8)
    for start in range(0, len(flat), batch):
        part = slice(start, start + batch)
        draw = StreamDraws(seeds[part])
        result[part] = operator.on_frames(flat[part], severity, draw, fixed_pixels)
    return result.reshape(frames.shape)
