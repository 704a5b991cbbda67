"""Which files a command reads, where each result goes, and the checks that protect the inputs."""

import logging
import os
from pathlib import Path
from typing import Annotated, NamedTuple

from annotated_types import Interval

from allweather.core.errors import InputError, check_choice
from allweather.core.files import StrPath, check_replaceable, walk
from allweather.media.encoding import VIDEO_OUTPUTS
from allweather.media.images import IMAGE_OUTPUTS, TIFF, is_animation, is_image, read_still
from allweather.media.ordering import in_order
from allweather.media.video import VIDEO_SUFFIXES

log = logging.getLogger(__name__)

Fps = Annotated[float, Interval(ge=0.001, le=1000)]
White = Annotated[float, Interval(ge=1e-6, le=2**32)]


class Output(NamedTuple):
    """One file to write, and what it is made from.

    Attributes:
        sources: A file, or the images that become one video.
        name: The source's path within the input folder; empty if it is the input itself.
        is_still: Whether it is a single picture, and no video or TIFF of several pages.
    """

    sources: list[Path]
    target: Path
    name: str
    is_still: bool = False


class FilePlan:
    """Checks the arguments that all file commands take, as in `corrupt_files`, and lists `outputs`.

    Attributes:
        mirror: Whether `out` is a folder with an output for each file under `source`.
    """

    def __init__(
        self,
        source: StrPath,
        out: StrPath,
        fps: float | None = None,
        video_ending: str | None = None,
        image_ending: str | None = None,
        compact: bool = False,
        overwrite: bool = False,
        white: float | None = None,
    ) -> None:
        self.source = source = Path(source)
        self.out = out = Path(out)
        self.fps = fps and float(fps)
        self.compact = compact
        self.overwrite = overwrite
        self.white = white
        if not source.exists():
            raise InputError(f"There is no file or folder at {source}. Check the name.")
        if fps and not source.is_dir() and not is_stack(source):
            raise InputError(f"--fps is for a folder of images, and {source} is a file. Drop it.")
        to_video = out.suffix.lower() in VIDEO_OUTPUTS and not out.is_dir()
        if source.is_dir() and to_video and fps is None:
            raise InputError(f"To make the video {out} from a folder of images, give their --fps.")
        self.mirror = source.is_dir() and not to_video
        video_suffix = _check_suffix("video", video_ending)
        image_suffix = _check_suffix("image", image_ending)
        if self.mirror:
            self.outputs = _folder_outputs(source, out, video_suffix, image_suffix)
        elif video_suffix or image_suffix:
            raise InputError(f"The ending of {out} picks its format. Drop the ending's option.")
        else:
            self.outputs = [_single_output(source, out)]
        _check_targets(self.outputs)


def record_path(output: Path) -> Path:
    """Returns where the record of an output lies: `wet.mp4.jsonl` for `wet.mp4`."""
    return output.with_name(f"{output.name}.jsonl")


def _single_output(source: Path, out: Path) -> Output:
    """Plans a file, or a folder's images as one video."""
    if source.is_dir():
        sources = [path for path in _find_media(source, recursive=False) if is_image(path)]
        if not sources:
            raise InputError(f"{source} holds no images to make {out} from. Check the name.")
        return Output(sources, out, "")
    check_replaceable(out, overwrite=True)
    still = is_image(source) and not is_animation(source)
    suffixes = IMAGE_OUTPUTS if still else (*VIDEO_OUTPUTS, *(TIFF if is_stack(source) else ()))
    if out.suffix.lower() not in suffixes:
        if still:
            read_still(source)  # it may be a damaged animation, which is the thing to say
        kind = "an image" if still else "a TIFF of several pages" if is_stack(source) else "a video"
        raise InputError(
            f"The output of {kind} must end in one of {', '.join(suffixes)}; got {out}."
        )
    return Output([source], out, "", still)


def _folder_outputs(
    source: Path, out: Path, video_suffix: str | None, image_suffix: str | None
) -> list[Output]:
    """Plans an output for each video and image under `source`, mirrored under `out`."""
    if _real(out).is_relative_to(_real(source)):
        raise InputError(
            f"The output, {out}, is within the input, {source}, where it could replace "
            "originals. Choose a folder outside it."
        )
    outputs = []
    for path in _find_media(source, recursive=True):
        name = path.relative_to(source).as_posix()
        suffix = path.suffix.lower()
        still = is_image(path) and not is_animation(path)
        if not is_image(path):
            wanted = video_suffix or (suffix if suffix in VIDEO_OUTPUTS else ".mp4")
        elif not still:
            wanted = video_suffix or (suffix if suffix in TIFF else ".mkv")
        else:
            wanted = image_suffix or (suffix if suffix in IMAGE_OUTPUTS else ".png")
        # A new suffix is added to the old, or a.avi and a.mp4 would both become a.mkv.
        target = out / (name if wanted == suffix else name + wanted)
        outputs.append(Output([path], target, name, still))
    if not outputs:
        raise InputError(f"{source} holds no videos or images. Check the name.")
    return outputs


def _check_suffix(kind: str, suffix: str | None) -> str | None:
    """Returns the suffix of a "video" or an "image" output, with its dot, in lower case."""
    if suffix is not None:
        suffix = "." + suffix.lower().removeprefix(".")
        check_choice(f"{kind} ending", suffix, VIDEO_OUTPUTS if kind == "video" else IMAGE_OUTPUTS)
    return suffix


def _check_targets(outputs: list[Output]) -> None:
    """Refuses, before any work, outputs that are inputs under any name, or that are each other."""
    inputs = {_identity(path): path for one in outputs for path in one.sources if path.exists()}
    writers: dict[Path, Path] = {}
    for output in outputs:
        for path in (output.target, record_path(output.target)):
            real = _real(path)  # `new/../a.mp4` exists only once `new` is made
            if real.exists() and (same := inputs.get(_identity(real))):
                raise InputError(
                    f"The output {path} is the input {same}, which is never replaced. "
                    "Choose another output."
                )
        source = output.sources[0]
        if (other := writers.setdefault(output.target, source)) != source:
            raise InputError(
                f"{other} and {source} would both be written to {output.target}. Rename one."
            )


def _find_media(folder: Path, recursive: bool) -> list[Path]:
    """Lists each folder's videos and images in order. Hidden names are passed over."""
    found: list[Path] = []
    others: list[Path] = []
    for parent, subfolders, files in walk(folder, strict=True):
        if not recursive:
            subfolders.clear()
        for link in [parent / name for name in subfolders if (parent / name).is_symlink()]:
            log.warning("%s is a link to a folder, and was not followed.", link)
            subfolders.remove(link.name)
        images = set(filter(is_image, files))
        videos = {path for path in files if path.suffix.lower() in VIDEO_SUFFIXES}
        found += [*in_order(videos), *in_order(images)]
        others += set(files) - images - videos
    if others:
        log.info(
            "Files that are neither video nor image: %d, such as %s.", len(others), min(others)
        )
    return found


def is_stack(path: Path) -> bool:
    """Says whether a file is a TIFF of several pages, which has no frame rate of its own."""
    return path.suffix.lower() in TIFF and is_animation(path)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it survives a loop of links


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
