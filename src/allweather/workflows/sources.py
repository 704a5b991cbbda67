"""What `corrupt` and `restore` are given: a robot dataset, or else files."""

from pathlib import Path

from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.data.datasets.base import Rewritable
from allweather.data.datasets.find import find_dataset, refuse_nested
from allweather.wrappers.cameras import Names


def dataset_to_rewrite(
    source: StrPath, cameras: Names, fps: float | None, **file_options: object
) -> Rewritable | None:
    """Returns None for files. A dataset is refused any option that only files have."""
    dataset = find_dataset(Path(source), cameras)
    if dataset is None:
        refuse_nested(Path(source))
        return None
    if given := [name for name, value in file_options.items() if value]:
        raise InputError(
            f"--{given[0].replace('_', '-')} is for videos and images. A dataset keeps its own "
            "form, so drop it."
        )
    if fps and fps != dataset.fps and dataset.has_timestamps:
        raise InputError(f"{source} has {dataset.fps:g} frames a second. Drop --fps.")
    dataset.fps = float(fps or dataset.fps)
    return dataset
