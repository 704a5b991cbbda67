"""Which files a command reads, where each result goes, and the checks that protect the inputs."""

import logging
import os
from pathlib import Path
from typing import NamedTuple

from allweather.core.errors import InputError, check_choice
from allweather.media.encoding import VIDEO_OUTPUTS
from allweather.media.images import IMAGE_OUTPUTS, IMAGE_SUFFIXES, is_animation, natural_key
from allweather.media.sidecar import record_path
from allweather.media.video import VIDEO_SUFFIXES

log = logging.getLogger(__name__)


class Job(NamedTuple):
    """One output.

    Attributes:
        sources: A file, or the images that become one video.
        target: The file to write.
        name: The source's path within the input folder; empty if it is the input itself.
    """

    sources: list[Path]
    target: Path
    name: str


def is_image(path: Path) -> bool:
    """Says whether a file's ending is that of an image, animated or not."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def single_job(source: Path, out: Path) -> Job:
    """Plans a file, or a folder's own images as one video."""
    if source.is_dir():
        sources = [path for path in _walk(source, recursive=False) if is_image(path)]
        if not sources:
            raise InputError(f"{source} holds no images to make {out} from. Check the name.")
        return Job(sources, out, "")
    still = is_image(source) and not is_animation(source)
    endings = IMAGE_OUTPUTS if still else VIDEO_OUTPUTS
    if not out.is_dir() and out.suffix.lower() not in endings:
        kind = "an image" if still else "a video"
        raise InputError(
            f"The output of {kind} must end in one of {', '.join(endings)}; got {out}."
        )
    return Job([source], out, "")


def folder_jobs(
    source: Path, out: Path, video_ending: str | None, image_ending: str | None
) -> list[Job]:
    """Plans a job for each video and image under `source`, mirrored under `out`."""
    if _real(out).is_relative_to(_real(source)):
        raise InputError(
            f"The output, {out}, is within the input, {source}, where it could replace "
            "originals. Choose a folder outside it."
        )
    jobs = []
    for path in _walk(source, recursive=True):
        name, ending = path.relative_to(source).as_posix(), path.suffix.lower()
        if not is_image(path):
            wanted = video_ending or (ending if ending in VIDEO_OUTPUTS else ".mp4")
        elif _moves(path):
            wanted = video_ending or ".mkv"
        else:
            wanted = image_ending or (ending if ending in IMAGE_OUTPUTS else ".png")
        # A new ending is added to the old, or a.avi and a.mp4 would both become a.mkv.
        jobs.append(Job([path], out / (name if wanted == ending else name + wanted), name))
    if not jobs:
        raise InputError(f"{source} holds no videos or images. Check the name.")
    return jobs


def check_ending(kind: str, ending: str | None) -> str | None:
    """Returns the ending of a "video" or an "image" output, with its dot, in lower case."""
    if ending is not None:
        ending = "." + ending.lower().removeprefix(".")
        check_choice(f"{kind} ending", ending, VIDEO_OUTPUTS if kind == "video" else IMAGE_OUTPUTS)
    return ending


def check_targets(jobs: list[Job]) -> None:
    """Refuses, before any work, outputs that are inputs under any name, or that are each other."""
    inputs = {_identity(path): path for job in jobs for path in job.sources if path.exists()}
    writers: dict[Path, Path] = {}
    for job in jobs:
        for path in (job.target, record_path(job.target)):
            real = _real(path)  # `new/../a.mp4` exists only once `new` is made
            if real.exists() and (same := inputs.get(_identity(real))):
                raise InputError(
                    f"The output {path} is the input {same}, which is never replaced. "
                    "Choose another output."
                )
        if (other := writers.setdefault(job.target, job.sources[0])) != job.sources[0]:
            raise InputError(
                f"{other} and {job.sources[0]} would both be written to {job.target}. Rename one."
            )


def _walk(folder: Path, recursive: bool) -> list[Path]:
    """Lists videos and images in natural order. Hidden files and folders are passed over."""
    found: list[Path] = []
    others: list[Path] = []
    pending = [folder]
    while pending:
        parent = pending.pop()
        try:
            paths = [path for path in parent.iterdir() if not path.name.startswith(".")]
        except OSError as error:
            raise InputError(f"{parent} cannot be listed ({error.strerror}). Move it.") from None
        for path in paths:
            if not path.is_dir():
                known = path.suffix.lower() in (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES)
                (found if known else others).append(path)
            elif recursive and path.is_symlink():
                log.warning("%s is a link to a folder, and was not followed.", path)
            elif recursive:
                pending.append(path)
    if others:
        log.info(
            "Files that are neither video nor image: %d, such as %s.", len(others), min(others)
        )
    return sorted(found, key=natural_key)


def _moves(path: Path) -> bool:
    try:
        return path.suffix.lower() in (".gif", ".webp", ".png") and is_animation(path)
    except InputError:
        return False  # it is reported when its turn comes


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it survives a loop of links


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
