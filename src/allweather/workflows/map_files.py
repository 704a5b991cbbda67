"""Mapping a function over the frames of a video, an image or a folder of them."""

import collections
import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core import files
from allweather.core.errors import AllweatherError, InputError
from allweather.core.progress import progress
from allweather.media.encoding import LOSSLESS, VIDEO_OUTPUTS, write_video
from allweather.media.footage import Footage, Frame, check_min_side
from allweather.media.images import is_image, read_animation, read_sequence, read_still, write_image
from allweather.media.video import open_video
from allweather.workflows.file_plan import FilePlan, Output, record_path

log = logging.getLogger(__name__)

# From an (H, W, 3) uint8 frame and its seconds, to its replacement and its fields in the record.
FrameMap = Callable[[np.ndarray, float], tuple[np.ndarray, Mapping[str, Any]]]

FORMAT = 1  # of the record beside an output: JSON lines, a row for each frame
MAX_REPEATS = 5  # of one warning


@dataclasses.dataclass
class Outcome:
    """What a command did with its files.

    Attributes:
        written: The new outputs. Each has its record beside it, with `.jsonl` added to the name.
        kept: Outputs that an earlier run made from the same input with the same settings.
        failed: The message for each input in a folder that could not be done.
        frames: How many frames were written.
    """

    written: list[Path] = dataclasses.field(default_factory=list)
    kept: list[Path] = dataclasses.field(default_factory=list)
    failed: dict[Path, str] = dataclasses.field(default_factory=dict)
    frames: int = 0


@dataclasses.dataclass
class _Sequence:
    """The images of one folder, which share a function."""

    function: FrameMap
    paths: list[Path] = dataclasses.field(default_factory=list)
    num_shown: int = 0  # how many of them the function has been given
    digest: str = ""  # of the images so far, on which the function's state depends


@dataclasses.dataclass
class Mapper:
    """Writes a copy of each file with every frame replaced, and a record beside it.

    Attributes:
        make_map: Returns the function for one sequence of frames, given its path within the input
            folder. That path is empty for the input itself.
        settings: What decides the result. It goes into every row of the records, and a folder run
            keeps the outputs whose records agree with it.
        finish: Called after the last output.
    """

    plan: FilePlan
    make_map: Callable[[str], FrameMap]
    settings: Mapping[str, Any]
    finish: Callable[[], None] = lambda: None

    def run(self) -> Outcome:
        self._outcome = Outcome()
        self._warnings: collections.Counter[str] = collections.Counter()
        self._sequence = functools.cache(lambda name: _Sequence(self.make_map(name)))
        plan = self.plan
        files.make_folder(plan.out if plan.mirror else plan.out.parent)
        sizes = [1 + sum(p.stat().st_size for p in o.sources if p.exists()) for o in plan.outputs]
        with progress(plan.source.name, sum(sizes)) as self._bar:
            self._bytes_done = 0
            for output, size in zip(plan.outputs, sizes, strict=True):
                self._write(output, size)
                self._bytes_done += size
                self._bar.update(self._bytes_done, output.name)
        for text, count in self._warnings.items():
            if count > MAX_REPEATS:
                log.warning("In %d more files, %s.", count - MAX_REPEATS, text)
        self.finish()
        return self._outcome

    def _write(self, output: Output, size: int) -> None:
        """In a folder, a failure is noted instead of raised."""
        try:
            if output.target.suffix.lower() in VIDEO_OUTPUTS:
                self._write_video(output, size)
            else:
                self._write_image(output)
        except (AllweatherError, OSError) as error:
            if not self.plan.mirror:
                raise
            self._outcome.failed[output.sources[0]] = str(error)
            log.warning("Skipped %s: %s", output.name, error)
        except KeyboardInterrupt as interrupt:
            if self.plan.mirror:
                interrupt.add_note("To carry on, run the command again, without --overwrite.")
            raise

    def _write_video(self, output: Output, size: int) -> None:
        source_hash = _hash(output.sources)
        shared = {**self.settings, "compact": self.plan.compact, "source_hash": source_hash}
        if self._is_done(output, shared):
            return
        function = self.make_map(output.name)
        path = output.sources[0]
        count = 0

        def mapped(frames: Iterator[Frame]) -> Iterator[Frame]:
            nonlocal count
            for frame in frames:
                pixels, fields = _apply(function, path, frame.pixels, frame.duration)
                add_row({"frame": count, "time": round(float(frame.time), 6), **fields, **shared})
                yield frame._replace(pixels=pixels)
                count += 1
                completed = self._bytes_done + size * footage.progress
                self._bar.update(completed, f"{output.name} frame {count}")

        with self._open(output) as footage, _recording(output.target) as (scratch, add_row):
            footage.frames = mapped(footage.frames)
            write_video(scratch, footage, self.plan.compact)
        self._note_written(output, count, footage.warnings)

    def _open(self, output: Output) -> contextlib.AbstractContextManager[Footage]:
        path = output.sources[0]
        if self.plan.fps and not self.plan.mirror:
            return contextlib.nullcontext(read_sequence(output.sources, self.plan.fps))
        if is_image(path):
            return contextlib.nullcontext(read_animation(path))
        return open_video(path, precise=output.target.suffix.lower() != LOSSLESS)

    def _write_image(self, output: Output) -> None:
        path = output.sources[0]
        step = 1 / (self.plan.fps or 1)
        if self.plan.fps:
            sequence = self._sequence(output.name.rpartition("/")[0])
        else:
            sequence = _Sequence(self.make_map(output.name))
        index = len(sequence.paths)
        sequence.paths.append(path)
        sequence.digest = _hash(output.sources, sequence.digest)
        shared = {**self.settings, "fps": self.plan.fps, "source_hash": sequence.digest}
        if self._is_done(output, shared):
            return
        earlier = sequence.paths[sequence.num_shown : index]
        sequence.num_shown = index + 1
        for other in earlier:  # a run that carries on must reach the state of an unbroken one
            with contextlib.suppress(InputError):
                _apply(sequence.function, other, read_still(other).pixels, step)
        still = read_still(path)
        pixels, fields = _apply(sequence.function, path, still.pixels, step)
        with _recording(output.target) as (scratch, add_row):
            add_row({"frame": index, "time": round(index * step, 6), **fields, **shared})
            write_image(scratch, pixels, still.profile)
        self._note_written(output, 1, still.warnings)

    def _is_done(self, output: Output, shared: Mapping[str, Any]) -> bool:
        """Says whether an earlier run wrote this output. Raises if anything else is in the way."""
        row = None if self.plan.overwrite else first_row(output.target)
        if self.plan.mirror and row and output.target.is_file():
            changed = [key for key, value in shared.items() if row.get(key) != value]
            if changed:
                raise InputError(
                    f"{output.target} exists, and was made with another {changed[0]}. "
                    "Choose another folder, or pass --overwrite."
                )
            self._outcome.kept.append(output.target)
            return True
        files.check_replaceable(output.target, self.plan.overwrite)
        files.check_replaceable(record_path(output.target), self.plan.overwrite or row is not None)
        return False

    def _note_written(self, output: Output, frames: int, warnings: list[str]) -> None:
        self._outcome.written.append(output.target)
        self._outcome.frames += frames
        for text in warnings:
            self._warnings[text] += 1
            if self._warnings[text] <= MAX_REPEATS:
                log.warning("%s: %s.", output.sources[0], text)


def _apply(
    function: FrameMap, path: Path, pixels: np.ndarray, seconds: Fraction | float
) -> tuple[np.ndarray, Mapping[str, Any]]:
    check_min_side(path, pixels.shape[1], pixels.shape[0])
    return function(pixels, float(seconds))


def _hash(paths: list[Path], digest: str = "") -> str:
    """Returns `file_hash` of one file, or a hash of several that carries on from `digest`."""
    for path in paths:
        if not path.is_file():
            raise InputError(f"There is no file at {path}. Check the name.")
        hashed = files.file_hash(path)
        digest = files.short_hash(digest + hashed) if digest else hashed
    return digest


def first_row(output: Path) -> dict[str, Any] | None:
    """Returns the first row of an output's record, or None if it has none that we wrote."""
    path = record_path(output)
    try:
        with path.open("rb") as file:
            row = json.loads(file.readline(2**16))
    except (OSError, ValueError):
        return None
    if not isinstance(row, dict) or not {"format", "frame", "source_hash"} <= row.keys():
        return None
    files.check_format(path, row["format"], FORMAT)
    return row


@contextlib.contextmanager
def _recording(output: Path) -> Iterator[tuple[Path, Callable[[Mapping[str, Any]], object]]]:
    """Yields a scratch path for `output` and a function that adds a row to its record.

    Both files appear only if the block finishes. The old output goes first and the new one comes
    last, so that an output never lies beside the record of another.
    """
    with files.replacing(output) as scratch, files.replacing(record_path(output)) as rows:
        with rows.open("w", encoding="utf-8") as file:
            yield scratch, lambda row: file.write(files.to_json({"format": FORMAT, **row}) + "\n")
        output.unlink(missing_ok=True)
