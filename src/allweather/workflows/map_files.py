"""Mapping a function over the frames of a video, an image or a folder of them."""

import collections
import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core.errors import AllweatherError, InputError, check_range
from allweather.core.files import StrPath, check_replaceable, file_hash, make_folder
from allweather.core.progress import Progress, progress
from allweather.media.encoding import LOSSLESS, VIDEO_OUTPUTS, write_video
from allweather.media.footage import Footage, Frame, at_rate
from allweather.media.frames import MIN_SIDE
from allweather.media.images import open_animation, read_still, write_image
from allweather.media.sidecar import first_row, record_path, recording
from allweather.media.video import open_video
from allweather.workflows import file_jobs
from allweather.workflows.file_jobs import Job, is_image

log = logging.getLogger(__name__)

# From an (H, W, 3) uint8 frame and its seconds, to its replacement and its fields in the record.
FrameMap = Callable[[np.ndarray, float], tuple[np.ndarray, Mapping[str, Any]]]

REPEATS_OF_A_NOTICE = 5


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


def map_files(
    source: StrPath,
    out: StrPath,
    begin: Callable[[str], FrameMap],
    settings: Mapping[str, Any],
    *,
    fps: float | None = None,
    video_ending: str | None = None,
    image_ending: str | None = None,
    compact: bool = False,
    overwrite: bool = False,
) -> Outcome:
    """Writes a copy of each file with every frame replaced, and a record beside it.

    Args:
        source: A video, an image or a folder.
        out: A file for a file, or a folder for a folder. With `fps`, also a video for a folder.
        begin: Returns the function for one sequence of frames, given its path within the input
            folder. That path is empty for the input itself.
        settings: What decides the result. It goes into every row of the records, and a folder run
            keeps the outputs whose records agree with it.
        fps: Treats the images in each folder as one sequence at this rate, not one by one.
        video_ending: The format of the videos in a folder, if not their own.
        image_ending: Likewise for its images.
        compact: As in `write_video`.
        overwrite: Replaces outputs that exist.
    """
    source, out = Path(source), Path(out)
    if not source.exists():
        raise InputError(f"There is no file or folder at {source}. Check the name.")
    if fps is not None:
        fps = check_range("fps", fps, 0.001, 1000)
        if not source.is_dir():
            raise InputError(f"--fps is for a folder of images, and {source} is a file. Drop it.")
    to_video = out.suffix.lower() in VIDEO_OUTPUTS and not out.is_dir()
    if source.is_dir() and to_video and fps is None:
        raise InputError(f"To make the video {out} from a folder of images, give their --fps.")
    mirror = source.is_dir() and not to_video
    video_ending = file_jobs.check_ending("video", video_ending)
    image_ending = file_jobs.check_ending("image", image_ending)
    if mirror:
        jobs = file_jobs.folder_jobs(source, out, video_ending, image_ending)
    elif video_ending or image_ending:
        raise InputError(f"The ending of {out} picks its format. Drop the option for an ending.")
    else:
        jobs = [file_jobs.single_job(source, out)]
    file_jobs.check_targets(jobs)
    make_folder(out if mirror else out.parent)

    sizes = [1 + sum(path.stat().st_size for path in job.sources if path.exists()) for job in jobs]
    with progress(source.name, sum(sizes)) as bar:
        run = _Run(begin, settings, fps, compact, overwrite, mirror, bar)
        try:
            for job, size in zip(jobs, sizes, strict=True):
                run.attempt(job, size)
        except KeyboardInterrupt as interrupt:
            if mirror:
                interrupt.add_note("To carry on, run the command again, without --overwrite.")
            raise
    for text, count in run.notices.items():
        if count > REPEATS_OF_A_NOTICE:
            log.warning("In %d more files, %s.", count - REPEATS_OF_A_NOTICE, text)
    return run.outcome


@dataclasses.dataclass
class _Sequence:
    """The images of one folder, which share a function."""

    function: FrameMap
    length: int = 0
    digest: str = ""  # of the images so far, on which the function's state depends
    passed: list[Path] = dataclasses.field(default_factory=list)  # not yet shown to the function


@dataclasses.dataclass
class _Run:
    """Does jobs one after another. The fields are those of `map_files`."""

    begin: Callable[[str], FrameMap]
    settings: Mapping[str, Any]
    fps: float | None
    compact: bool
    overwrite: bool
    mirror: bool
    bar: Progress

    def __post_init__(self) -> None:
        self.outcome = Outcome()
        self.notices: collections.Counter[str] = collections.Counter()
        self._sequences: dict[str, _Sequence] = {}
        self._bytes_done = 0

    def attempt(self, job: Job, size: int) -> None:
        """Does a job. In a folder, a failure is noted instead of raised."""
        try:
            if job.target.suffix.lower() in VIDEO_OUTPUTS:
                self._video(job, size)
            else:
                self._image(job)
        except (AllweatherError, OSError) as error:
            if not self.mirror:
                raise
            self.outcome.failed[job.sources[0]] = str(error)
            log.warning("Skipped %s: %s", job.name, error)
        self._bytes_done += size
        self.bar.update(self._bytes_done, job.name)

    def _video(self, job: Job, size: int) -> None:
        shared = {**self.settings, "compact": self.compact, "source_hash": _hash(job.sources)}
        if self._is_done(job, shared):
            return
        function, count = self.begin(job.name), 0

        def mapped(frames: Iterator[Frame]) -> Iterator[Frame]:
            nonlocal count
            for frame in frames:
                pixels, fields = _apply(function, job.sources[0], frame.pixels, frame.duration)
                add_row({"frame": count, "time": round(float(frame.time), 6), **fields, **shared})
                yield frame._replace(pixels=pixels)
                count += 1
                self.bar.update(
                    self._bytes_done + size * footage.progress, f"{job.name} frame {count}"
                )

        with self._open(job) as footage, recording(job.target) as (scratch, add_row):
            footage.frames = mapped(footage.frames)
            write_video(scratch, footage, self.compact)
        self._finish(job, count, footage.warnings)

    def _open(self, job: Job) -> contextlib.AbstractContextManager[Footage]:
        path = job.sources[0]
        if self.fps and not self.mirror:
            return contextlib.nullcontext(_join(job.sources, self.fps))
        if is_image(path):
            return open_animation(path)
        return open_video(path, precise=job.target.suffix.lower() != LOSSLESS)

    def _image(self, job: Job) -> None:
        path, step = job.sources[0], 1 / (self.fps or 1)
        if self.fps:
            folder = job.name.rpartition("/")[0]
            if folder not in self._sequences:
                self._sequences[folder] = _Sequence(self.begin(folder))
            sequence = self._sequences[folder]
        else:
            sequence = _Sequence(self.begin(job.name))
        index, sequence.length = sequence.length, sequence.length + 1
        sequence.passed.append(path)
        sequence.digest = _hash(job.sources, sequence.digest)
        shared = {**self.settings, "fps": self.fps, "source_hash": sequence.digest}
        if self._is_done(job, shared):
            return
        *earlier, _ = sequence.passed
        sequence.passed = []
        for other in earlier:  # a run that carries on must reach the state of an unbroken one
            with contextlib.suppress(InputError):
                _apply(sequence.function, other, read_still(other).pixels, step)
        still = read_still(path)
        pixels, fields = _apply(sequence.function, path, still.pixels, step)
        with recording(job.target) as (scratch, add_row):
            add_row({"frame": index, "time": round(index * step, 6), **fields, **shared})
            write_image(scratch, pixels, still.profile)
        self._finish(job, 1, still.warnings)

    def _is_done(self, job: Job, shared: Mapping[str, Any]) -> bool:
        """Says whether an earlier run did this job. Raises if anything else is in the way."""
        row = None if self.overwrite else first_row(job.target)
        if self.mirror and row and job.target.is_file():
            changed = [key for key, value in shared.items() if row.get(key) != value]
            if changed:
                raise InputError(
                    f"{job.target} exists, and was made with another {changed[0]}. "
                    "Choose another folder, or pass --overwrite."
                )
            self.outcome.kept.append(job.target)
            return True
        check_replaceable(job.target, self.overwrite)
        check_replaceable(record_path(job.target), self.overwrite or row is not None)
        return False

    def _finish(self, job: Job, frames: int, notices: list[str]) -> None:
        self.outcome.written.append(job.target)
        self.outcome.frames += frames
        for text in notices:
            self.notices[text] += 1
            if self.notices[text] <= REPEATS_OF_A_NOTICE:
                log.warning("%s: %s.", job.sources[0], text)


def _apply(
    function: FrameMap, path: Path, pixels: np.ndarray, seconds: Fraction | float
) -> tuple[np.ndarray, Mapping[str, Any]]:
    height, width = pixels.shape[:2]
    if min(height, width) < MIN_SIDE:
        raise InputError(
            f"{path} is {width} × {height} pixels, under the least of {MIN_SIDE} a side. "
            "Scale it up."
        )
    return function(pixels, float(seconds))


def _hash(paths: list[Path], digest: str = "") -> str:
    """Returns `file_hash` of one file, or a hash of several that carries on from `digest`."""
    for path in paths:
        if not path.is_file():
            raise InputError(f"There is no file at {path}. Check the name.")
        own = file_hash(path)
        digest = hashlib.sha256((digest + own).encode()).hexdigest()[:12] if digest else own
    return digest


def _join(paths: list[Path], fps: float) -> Footage:
    """Returns images of one size as footage."""

    def pictures() -> Iterator[np.ndarray]:
        shape = None
        for index, path in enumerate(paths):
            still = read_still(path)
            if still.pixels.shape != (shape := shape or still.pixels.shape):
                raise InputError(
                    f"{path} differs in size from {paths[0]}, so they cannot be one video. "
                    "Remove it, or write to a folder."
                )
            for text in still.warnings:
                footage.warn(text)
            footage.progress = index / len(paths)
            yield still.pixels

    footage = at_rate(pictures(), fps)
    return footage
