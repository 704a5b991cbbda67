"""Finding the clips under a folder: videos, animations and folders of frames."""

import logging
from pathlib import Path

from allweather.core.errors import InputError
from allweather.core.files import walk
from allweather.media.images import is_animation, is_image
from allweather.media.ordering import in_order, natural_key
from allweather.media.video import VIDEO_SUFFIXES

log = logging.getLogger(__name__)

_THUMBNAILS = ("thumbs", "thumbnails", "@eadir")


def find_clips(folder: Path) -> list[Path]:
    """Lists the clips under a folder, which may be one itself, and names the pictures left out."""
    clips: list[Path] = []
    left_out: list[Path] = []
    for parent, subfolders, files in walk(folder):
        # DAVIS keeps its segmentation masks in frame folders under Annotations.
        subfolders[:] = [name for name in subfolders if not name.startswith("Annotations")]
        videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
        animations = set(filter(is_animation, files))
        pictures = [file for file in files if is_image(file) and file not in animations]
        clips += [*videos, *sorted(animations)]
        thumbnails = [name for name in subfolders if name.casefold() in _THUMBNAILS]
        subfolders[:] = [name for name in subfolders if name not in thumbnails]
        left_out += [parent / name for name in thumbnails]
        if _are_frames(pictures, len(videos) + len(subfolders)):
            clips.append(parent)
        else:
            left_out += pictures
    if left_out:
        more = f" and {len(left_out) - 1} more" if len(left_out) > 1 else ""
        message = "Skipped %s%s as thumbnails. Frames need a folder of their own."
        log.warning(message, min(left_out), more)
    return clips


def _are_frames(pictures: list[Path], num_neighbours: int) -> bool:
    """Tells frames from covers: one for each video or subfolder beside them, and one for all."""
    if not num_neighbours:
        return bool(pictures)
    numbered = [picture for picture in pictures if any(map(str.isdecimal, picture.stem))]
    return len(numbered) > num_neighbours + 1


def clip_files(clip: Path) -> list[Path]:
    """Returns a video or an animation alone, or the frames of a folder in order."""
    if not clip.is_dir():
        return [clip]
    images = (path for path in clip.glob("[!.]*") if is_image(path) and not path.is_dir())
    return in_order(path for path in images if not is_animation(path))


def named_clips(source: Path) -> dict[str, Path]:
    """Returns a file, or the clips under a folder, in natural order by their paths within it.

    The folder's own frames have its name, which ends in a slash if there are other clips.
    """
    if not source.exists():
        raise InputError(f"There is no file or folder at {source}. Check the name.")
    clips = sorted(find_clips(source), key=natural_key) if source.is_dir() else [source]
    own = source.absolute().name + ("/" if len(clips) > 1 else "")
    return {own if clip == source else clip.relative_to(source).as_posix(): clip for clip in clips}
