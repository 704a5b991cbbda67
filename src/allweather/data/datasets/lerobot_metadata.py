"""The files under a LeRobot dataset's `meta/`: episodes, tasks, statistics and codec notes."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from allweather.core import files
from allweather.data.datasets import tables
from allweather.data.datasets.base import reading
from allweather.media.encoding import VIDEO_OUTPUTS, pixel_format
from allweather.media.frames import Size

INFO = Path("meta/info.json")
KEYFRAME_INTERVAL = 2  # LeRobot's own, since training reads single frames

_STATISTIC = re.compile(r"min|max|mean|std|count|q\d\d")


def read_episodes(root: Path, in_tables: bool) -> dict[int, dict[str, Any]]:
    """Returns each episode's row, without its statistics."""
    path = root / ("meta/episodes" if in_tables else "meta/episodes.jsonl")
    with reading(path):
        rows = [] if in_tables else files.read_rows(path)
        for table in _episode_tables(root) if in_tables else ():
            names = [n for n in tables.read_schema(root / table).names if not n.startswith("stats")]
            rows += tables.read_records(root / table, names)
        return {int(row["episode_index"]): row for row in rows}


def read_tasks(root: Path) -> dict[int, str]:
    """In a table the text is pandas's index, which may have no name."""
    table = root / "meta/tasks.parquet"
    path = table if table.exists() else table.with_suffix(".jsonl")
    with reading(path):
        rows = tables.read_records(path) if path == table else files.read_rows(path)
        return {r["task_index"]: r["task" if "task" in r else "__index_level_0__"] for r in rows}


def statistic(name: str, histogram: np.ndarray, frames: int) -> list[Any]:
    """One of LeRobot's statistics of pictures, (C, 1, 1) from 0 to 1, from (C, 256) counts.

    >>> statistic("mean", np.bincount([0, 0, 0, 204], minlength=256)[None], 1)
    [[[0.2]]]
    """
    if name == "count":
        return [frames]
    shares, levels = histogram / histogram.sum(1, keepdims=True), np.arange(256) / 255
    mean = shares @ levels
    if name == "mean":
        values = mean
    elif name == "std":
        values = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    elif name in ("min", "max"):
        values = np.array([levels[one > 0][0 if name == "min" else -1] for one in shares])
    else:
        values = levels[(shares.cumsum(1) >= int(name[1:]) / 100).argmax(1)]
    return values[:, None, None].tolist()


def update_statistics(
    source: Path,
    root: Path,
    keys: Sequence[str],
    lengths: Mapping[int, int],
    histogram: Callable[[int, str], np.ndarray],
) -> None:
    """Copies the statistics of `source` to `root`, with new ones for the cameras `keys`."""

    def of_episode(episode: int, key: str, name: str) -> list[Any]:
        return statistic(name, histogram(episode, key), lengths[episode])

    def changes(batch: Any, start: int) -> dict[tables.Keys, Any]:
        episodes = batch["episode_index"].to_pylist()
        return {
            (column,): [of_episode(episode, key, name) for episode in episodes]
            for key in keys
            for column in batch.schema.names
            if _STATISTIC.fullmatch(name := column.removeprefix(f"stats/{key}/"))
        }

    for table in _episode_tables(source):
        with files.replacing(root / table) as scratch:
            tables.rewrite(source / table, scratch, changes)
    if rows := files.read_rows(source / (path := Path("meta/episodes_stats.jsonl"))):
        with reading(source / path):
            for row in rows:
                for key in row["stats"].keys() & keys:
                    for name in filter(_STATISTIC.fullmatch, row["stats"][key]):
                        row["stats"][key][name] = of_episode(row["episode_index"], key, name)
        files.write_rows(root / path, rows)
    if (source / (path := Path("meta/stats.json"))).exists():
        overall = files.read_json(source / path)
        for key in overall.keys() & keys:
            counts = sum((histogram(episode, key) for episode in lengths), np.zeros(1))
            for name in filter(_STATISTIC.fullmatch, overall[key]):
                overall[key][name] = statistic(name, counts, sum(lengths.values()))
        files.write_json(root / path, overall)


def update_codecs(root: Path, sizes: Mapping[str, Size], compact: bool) -> None:
    """Says how the videos of these cameras are now encoded."""
    info, codec = files.read_json(root / INFO), VIDEO_OUTPUTS[".mp4"]
    options = codec.options | (codec.compact if compact else codec.faithful)
    crf = options.pop("crf", None)
    settings: dict[str, Any]
    settings = {"video.g": KEYFRAME_INTERVAL, "video.crf": crf and int(crf), "video.fast_decode": 0}
    settings |= {"video.preset": options.pop("preset"), "video.extra_options": options}
    for key, size in sizes.items():
        feature = info["features"][key]
        for notes in filter(None, map(feature.get, ("info", "video_info"))):
            notes |= {"video.codec": "h264", "video.pix_fmt": pixel_format(size, compact)}
            notes |= {name: value for name, value in settings.items() if name in notes}
    files.write_json(root / INFO, info)


def _episode_tables(root: Path) -> list[Path]:
    return sorted(path.relative_to(root) for path in root.glob("meta/episodes/*/[!.]*.parquet"))
