"""Scoring an adapter on clean footage under synthetic corruption, in runs of frames."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from allweather.adapter.runtime import Adapter
from allweather.core.errors import InputError
from allweather.core.files import replacing, write_json, write_rows
from allweather.core.machine import keep_freed_memory
from allweather.core.progress import progress
from allweather.core.seeds import derive_seed
from allweather.corruptions.stream import Stream
from allweather.corruptions.suites import Suite, get_suite
from allweather.evaluation.action_shift import ShiftProtocol
from allweather.fitting.recordings import MOTION_THRESHOLD, Background
from allweather.media.panels import grid, panel
from allweather.media.recordings import Span, digest, shrunk, spread_runs

MAX_PSNR = 60.0
_SIGMA, _RADIUS = 1.5, 5
_C1, _C2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
METRICS = ("psnr", "ssim", "moving_psnr", "moving_ssim", "flicker")
_LUMA = np.array([0.299, 0.587, 0.114])
FORMAT = 1
SCORES = "scores.jsonl"
PAGE = "page/page.json"
SPANS_NAMED = 8
FRAMES = 96
RUN = 6
BRIEF_PIXELS = 30_000_000  # in all conditions together
PANEL_WIDTH = 256


def ssim_map(frame: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Returns the (H, W) SSIM of the luma of two (H, W, 3) uint8 frames (Wang et al. 2004).

    The window is the paper's 11 × 11 Gaussian. The border is reflected, where the paper drops it.
    """
    x, y = frame @ _LUMA, clean @ _LUMA
    mx, my, squares, product = (
        ndimage.gaussian_filter(image, _SIGMA, radius=_RADIUS)
        for image in (x, y, x * x + y * y, x * y)
    )
    cross, power = mx * my, mx**2 + my**2
    return (
        (2 * cross + _C1)
        * (2 * (product - cross) + _C2)
        / ((power + _C1) * (squares - power + _C2))
    )


class Tally:
    """Pools the errors of frames, so that each pixel counts the same.

    Flicker is the mean absolute change of a pixel's error from one frame to the next, in grey
    levels. True motion and a steady error both give 0.

    >>> tally, clean = Tally(), np.zeros((8, 8, 3), np.uint8)
    >>> for level in (10, 14):
    ...     tally.add(clean + level, clean, np.ones((8, 8), bool), follows=level == 14)
    >>> tally.scores()["flicker"]
    4.0
    """

    def __init__(self) -> None:
        self._totals = dict.fromkeys(METRICS, 0.0)
        self._counts = dict.fromkeys(METRICS, 0)
        self._last: np.ndarray | None = None

    def add(self, frame: np.ndarray, clean: np.ndarray, moving: np.ndarray, follows: bool) -> None:
        """Adds an (H, W, 3) uint8 frame. `follows` says that it comes right after the last one."""
        error = frame.astype(np.int16) - clean
        squared, ssim = np.square(error, dtype=np.int32), ssim_map(frame, clean)
        found = {"psnr": squared, "ssim": ssim}
        found |= {f"moving_{name}": values[moving] for name, values in found.items()}
        if follows and self._last is not None:
            found["flicker"] = np.abs(error - self._last)
        for name, values in found.items():
            self._totals[name] += float(values.sum(dtype=np.float64))
            self._counts[name] += values.size
        self._last = error

    def scores(self) -> dict[str, float | None]:
        """Returns each score, or None where no pixel counted. PSNR is capped at `MAX_PSNR`."""
        scores = {name: self._totals[name] / n if n else None for name, n in self._counts.items()}
        for name in ("psnr", "moving_psnr"):
            if (mse := scores[name]) is not None:
                scores[name] = min(10 * math.log10(255**2 / mse), MAX_PSNR) if mse else MAX_PSNR
        return scores


def list_conditions(suites: Sequence[str]) -> list[tuple[str, Suite]]:
    """Lists clean frames, then each suite's name with each of its operators alone.

    A stack of operators stays whole.
    """
    conditions = [("clean", get_suite("clean"))]
    for name in suites:
        suite = get_suite(name)
        if suite.scene:
            raise InputError(
                f"The suite {name} changes the scene, so no repair can be compared with the "
                "footage. Use vdcs, unseen, camera or an operator such as rain."
            )
        if len(suite.chains) > 1:
            conditions.append((name, dataclasses.replace(suite, name=name)))
            continue
        for mode in (mode for mode in suite.modes if mode.severity):
            label = f"{mode.corruption}@{mode.severity:g}"
            chain = dataclasses.replace(suite.chains[0], modes=(mode,), transitions=((1.0,),))
            conditions.append((name, Suite(label, (chain,))))
    return conditions


@dataclasses.dataclass(frozen=True)
class FootageProtocol:
    """Any adapter, and the frames that it is to meet. Those depend on the other fields only.

    Attributes:
        side: The short side that frames are scaled down to, if any.
        frames: About how many frames each condition gets, in runs of `RUN`.
    """

    spans: Sequence[Span]
    adapter: Adapter | None
    suites: Sequence[str]
    seed: int
    side: int | None = None
    frames: int = FRAMES
    scale: float | None = None
    fixed_pixels: bool = False

    def settings(self) -> dict[str, Any]:
        """What tells these scores from others of the same suites."""
        return {
            "adapter": self.adapter and self.adapter.name,
            "adapter_hash": self.adapter and self.adapter.hash,
            "footage_hash": digest(f"{s.recording.hash} {s.start} {s.stop}" for s in self.spans),
            "seed": self.seed,
            "size": self.side,
            "scale": self.scale,
            "frames": sum(run.length for runs in self._runs().values() for run in runs),
        }

    def run(self) -> tuple[list[dict[str, Any]], list[list[np.ndarray]]]:
        """Returns a row for each condition, and its comparisons over one run of frames."""
        conditions = list_conditions(self.suites)
        adapter = self.adapter and self.adapter.with_output("restored").with_scale(self.scale)
        restorers = [adapter.stream() for _ in conditions] if adapter else []
        streams = [Stream(alone, fixed_pixels=self.fixed_pixels) for _, alone in conditions]
        tallies = [(Tally(), Tally()) for _ in conditions]
        pictures: list[list[np.ndarray]] = [[] for _ in conditions]
        shares = []
        number = -1  # of the run
        shared = self.settings()
        keep_freed_memory()
        with progress("Scoring the footage", shared["frames"]) as bar:
            for clean, moving, follows in self._frames():
                number += not follows
                shares.append(moving.mean())
                for i, (_, alone) in enumerate(conditions):
                    if not follows:
                        streams[i].reset(derive_seed(self.seed, "score", alone.name, number))
                    if restorers and not follows:
                        restorers[i].reset()
                    # The truth moves with the frame where the camera shakes.
                    seen, truth = streams[i].step(clean, {"clean": clean, "mask": moving})
                    shown = {alone.name: seen}
                    if restorers:
                        shown["with the adapter"] = restorers[i](seen)
                    for tally, frame in zip(tallies[i], shown.values(), strict=False):
                        tally.add(frame, truth["clean"], truth["mask"], follows)
                    if not number:
                        shown["original"] = truth["clean"]
                        row = [panel(frame, name, PANEL_WIDTH) for name, frame in shown.items()]
                        pictures[i].append(grid([row]))
                bar.advance()
        rows = [
            {
                "format": FORMAT,
                "suite": suite,
                "corruption": alone.name,
                "without": without.scores(),
                "with": adapted.scores() if adapter else None,
                "moving_share": float(np.mean(shares)),
                "suite_hash": get_suite(suite).hash(self.fixed_pixels),
                **shared,
            }
            for (suite, alone), (without, adapted) in zip(conditions, tallies, strict=True)
        ]
        return rows, pictures

    def brief(self) -> "FootageProtocol":
        """Returns the same with as few runs as keep it short beside a fit, and at least two."""
        pixels = max(math.prod(shrunk(span.recording.size, self.side)) for span in self.spans)
        frames = BRIEF_PIXELS // (pixels * len(list_conditions(self.suites)))
        return dataclasses.replace(self, frames=min(max(frames, 2 * RUN), self.frames))

    def _runs(self) -> dict[Span, list[Span]]:
        return spread_runs(self.spans, self.frames, RUN)

    def _frames(self) -> Iterator[tuple[np.ndarray, np.ndarray, bool]]:
        """Yields clean frames, their moving pixels, and whether each follows the one before."""
        for (recording, _, _), runs in self._runs().items():
            # The whole recording, so that what the training part shows does not count as moving.
            background = Background(Span(recording, 0, recording.length), self.side)
            indices = (index for run in runs for index in range(run.start, run.stop))
            frames = recording.read(indices, shrunk(recording.size, self.side))
            follows = (index > run.start for run in runs for index in range(run.start, run.stop))
            for frame, is_next in zip(frames, follows, strict=True):
                yield frame, background.moving(frame), is_next


def write_scores(
    folder: Path,
    protocol: FootageProtocol,
    provenance: Mapping[str, Any],
    training: Sequence[Span] = (),
    shifts: ShiftProtocol | None = None,
) -> None:
    """Stores the scores, and all else that their page shows. `training` is what a fit learnt."""
    shifted = shifts.run([alone for _, alone in list_conditions(protocol.suites)]) if shifts else []
    rows, pictures = protocol.run()
    if shifts:
        for row, sides in zip(rows, shifted, strict=True):
            row |= {side: row[side] | scores for side, scores in sides.items()} | shifts.settings()
    for number, loop in enumerate(pictures):
        first, *rest = map(Image.fromarray, loop)
        with replacing(example_path(folder, number)) as scratch:
            # Slow, and at a quality that keeps the noise.
            first.save(scratch, save_all=True, append_images=rest, duration=300, quality=92)
    spans = protocol.spans
    sizes = [(span.recording.size, shrunk(span.recording.size, protocol.side)) for span in spans]
    page = {
        "format": FORMAT,
        "scored": _names(spans),
        "training": _names(training),
        "same_recording": any(span.recording == spans[0].recording for span in training),
        "start": spans[0].start,
        "scaled": next((pair for pair in sizes if pair[0] != pair[1]), None),
        "run_length": RUN,
        "max_psnr": MAX_PSNR,
        "motion_threshold": MOTION_THRESHOLD,
        "provenance": provenance,
    }
    write_json(folder / PAGE, page)
    write_rows(folder / SCORES, rows)


def example_path(folder: Path, number: int) -> Path:
    """Returns where the comparisons for the row of that number are stored."""
    return (folder / PAGE).with_name(f"{number:02d}.webp")


def _names(spans: Sequence[Span]) -> str:
    names = ", ".join(map(str, spans[:SPANS_NAMED]))
    return f"{names} and {len(spans) - SPANS_NAMED} more" if len(spans) > SPANS_NAMED else names
