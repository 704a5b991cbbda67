"""Mapping a function over the frames of a video, an image or a folder of them."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core import files
from allweather.core.errors import AllweatherError, InputError
from allweather.core.progress import progress
from allweather.media import depth, images
from allweather.media.encoding import LOSSLESS, write_video
from allweather.media.footage import Footage, Frame, check_min_side
from allweather.media.video import open_video
from allweather.workflows.file_plan import FilePlan, Output, is_stack, record_path
from allweather.workflows.records import first_row, recording

log = logging.getLogger(__name__)

# From an (H, W, 3) uint8 frame and its seconds, to its replacement and its fields in the record.
FrameMap = Callable[[np.ndarray, float], tuple[np.ndarray, Mapping[str, Any]]]

FRAME_HASH = "frame_hash"  # the field by which a function asks to be replayed before reuse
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
        code_key: The setting that hashes a user's code. An output whose record has no such hash
            cannot be told from the work of other code, and is made again.
    """

    plan: FilePlan
    make_map: Callable[[str], FrameMap]
    settings: Mapping[str, Any]
    finish: Callable[[], None] = lambda: None
    code_key: str | None = None

    def run(self) -> Outcome:
        self._outcome = Outcome()
        self._warnings: collections.Counter[str] = collections.Counter()
        self._sequence = functools.cache(lambda name: _Sequence(self.make_map(name)))
        self._levels = functools.cache(self._folder_levels)
        self._code_changed: bool | None = None
        plan = self.plan
        sizes = [1 + sum(p.stat().st_size for p in o.sources if p.exists()) for o in plan.outputs]
        lock = files.locked_folder if plan.mirror else files.locked
        with lock(plan.out), progress(plan.source.name, sum(sizes)) as self._bar:
            files.check_free(output.target for output in plan.outputs)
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
            if output.is_still:
                self._write_image(output)
            else:
                self._write_video(output, size)
        except (AllweatherError, OSError) as error:
            if not self.plan.mirror or files.is_full_disk(error):
                raise
            self._outcome.failed[output.sources[0]] = str(error)
            log.warning("Skipped %s: %s", output.name, error)
        except KeyboardInterrupt as interrupt:
            if self.plan.mirror:
                interrupt.add_note("To carry on, run the command again, without --overwrite.")
            raise

    def _write_video(self, output: Output, size: int) -> None:
        shared = {**self.settings, "compact": self.plan.compact}
        shared["source_hash"] = _hash(output.sources)
        white = self._white(output)
        if is_stack(output.sources[0]):
            shared["fps"] = self.plan.fps
        if self._is_done(output, shared := _with_white(shared, white)):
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

        write = functools.partial(write_video, compact=self.plan.compact)
        with self._open(output, white) as footage, recording(output.target) as (scratch, add_row):
            footage.frames = mapped(footage.frames)
            (images.write_pages if images.is_image(scratch) else write)(scratch, footage)
        self._note_written(output, count, footage.warnings)

    def _open(self, output: Output, white: float | None) -> AbstractContextManager[Footage]:
        path, fps = output.sources[0], self.plan.fps
        if fps and (is_stack(path) or not self.plan.mirror):
            return nullcontext(images.read_sequence(output.sources, fps, white))
        if images.is_image(path):
            return nullcontext(images.read_animation(path, white))
        return open_video(path, precise=output.target.suffix.lower() != LOSSLESS)

    def _white(self, output: Output) -> float | None:
        """Returns the value of white in the sources, or None if none is an image of over 8 bits."""
        path = output.sources[0]
        if not (images.is_image(path) and any(map(images.is_deep, output.sources))):
            return None
        if self.plan.white:
            return self.plan.white
        if output.is_still and self.plan.fps and (levels := self._levels(path.parent)):
            return depth.choose_white(path.parent, levels)
        return images.find_white(output.sources)

    def _folder_levels(self, folder: Path) -> list[depth.Levels]:
        stills = (output.sources[0] for output in self.plan.outputs if output.is_still)
        return images.find_levels(path for path in stills if path.parent == folder)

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
        white = self._white(output)
        if self._is_done(output, shared := _with_white(shared, white)):
            return
        earlier = sequence.paths[sequence.num_shown : index]
        sequence.num_shown = index + 1
        for other in earlier:  # a run that carries on must reach the state of an unbroken one
            with suppress(InputError):
                _apply(sequence.function, other, images.read_still(other, white).pixels, step)
        still = images.read_still(path, white)
        pixels, fields = _apply(sequence.function, path, still.pixels, step)
        with recording(output.target) as (scratch, add_row):
            add_row({"frame": index, "time": round(index * step, 6), **fields, **shared})
            images.write_image(scratch, pixels, still.profile)
        self._note_written(output, 1, still.warnings)

    def _is_done(self, output: Output, shared: Mapping[str, Any]) -> bool:
        """Says whether an earlier run wrote this output. Raises if anything else is in the way."""
        row = None if self.plan.overwrite else first_row(output.target)
        if self.plan.mirror and row and output.target.is_file():
            changed = [key for key, value in shared.items() if row.get(key) != value]
            is_unknown = self.code_key and not row.get(self.code_key)
            if is_unknown and changed in ([], [self.code_key]):
                return False
            if not changed and FRAME_HASH in row and self._gives_other_frames(output, row):
                changed = ["state of the code, such as a file that it reads"]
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

    def _gives_other_frames(self, output: Output, row: Mapping[str, Any]) -> bool:
        """Replays the first frame of the first output that would be kept, and answers for all."""
        if self._code_changed is None:
            with self._open(output, row.get("white")) as footage:
                frame = next(footage.frames)
            replays = (self.make_map(output.name)(frame.pixels, 1)[1] for _ in range(2))
            first = next(replays)[FRAME_HASH]
            # Code that draws random numbers never repeats itself, and is judged by its hash alone.
            self._code_changed = row[FRAME_HASH] != first and first == next(replays)[FRAME_HASH]
        return self._code_changed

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


def _with_white(shared: dict[str, Any], white: float | None) -> dict[str, Any]:
    return shared | {"white": white} if white else shared
