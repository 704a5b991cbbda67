"""Knowing a dataset by its own files."""

import logging
from pathlib import Path

from allweather.core import files
from allweather.core.errors import InputError
from allweather.data.datasets.arrays import opened
from allweather.data.datasets.base import Rewritable
from allweather.data.datasets.lerobot import LeRobot
from allweather.data.datasets.lerobot_metadata import INFO
from allweather.data.datasets.minari import MAIN_FILE, METADATA, open_minari
from allweather.data.datasets.robomimic import Robomimic
from allweather.wrappers.cameras import Names

log = logging.getLogger(__name__)

HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")
_SIGNS = ("meta/episodes", "meta/episodes.jsonl", "meta/tasks.parquet", "meta/tasks.jsonl")


def find_dataset(path: Path, cameras: Names = None) -> Rewritable | None:
    """Opens a LeRobot, robomimic or Minari dataset. Returns None for footage and episode files."""
    dataset = None if is_episode_file(path) else _open(path, cameras)
    if dataset:
        log.info("%s", dataset.describe())
    elif cameras is not None:
        raise InputError(f"--cameras is for a robot dataset, and {path} is none. Drop it.")
    return dataset


def _open(path: Path, cameras: Names) -> Rewritable | None:
    for folder in (path, path.parent, path.parent.parent):
        is_own = path in (folder, folder / "data", folder / MAIN_FILE)
        if is_own and (folder / METADATA).is_file():
            return open_minari(folder, cameras)
    if (path / INFO).is_file():
        return LeRobot(path, cameras)
    if _is_hdf5(path):
        with opened(path) as file:
            is_robomimic = "data" in file and any(n.startswith("demo_") for n in file["data"])
        if not is_robomimic:
            raise InputError(
                f"{path} is HDF5 of an unknown layout: it has no data/demo_N, as robomimic's does, "
                "and no metadata.json beside it, as Minari's does. Convert it to one of those."
            )
        return Robomimic(path, cameras)
    for signs, missing in ((_SIGNS, INFO), ([MAIN_FILE], METADATA)):
        if any((path / sign).exists() for sign in signs):
            raise InputError(f"The dataset {path} lacks {missing}. Copy or download it again.")
    return None


def is_episode_file(path: Path) -> bool:
    """Whether it is a file from `collect`."""
    if not _is_hdf5(path):
        return False
    with opened(path) as file:
        return "allweather" in file.attrs and "episodes" in file


def refuse_nested(folder: Path) -> None:
    """Refuses a folder with a dataset in it, whose videos alone would be copied."""
    for parent, _, _ in files.walk(folder):
        if (parent / INFO).is_file() or (parent / METADATA).is_file():
            raise InputError(f"{folder} holds the dataset {parent}. Give each dataset by itself.")


def _is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in HDF5_SUFFIXES and path.is_file()
