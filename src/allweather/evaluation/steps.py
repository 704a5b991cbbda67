"""Each step's reward and faults, for the episodes that a breakdown needs."""

import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from allweather.core import files
from allweather.evaluation.protocol import row_key
from allweather.rollout.runner import Episode
from allweather.wrappers.transform import Info

STEPS = "steps"
FORMAT = 1
MAX_EPISODES = 100  # in a condition

Row = Mapping[str, Any]


class Steps(NamedTuple):
    """For each action of an episode: its reward, and the faults on the frames that led to it."""

    rewards: np.ndarray
    faults: list[frozenset[str]]


def record_faults(obs: Any, info: Info) -> dict[str, Any]:
    """A `record` for the runner. A fault counts if it is on any camera."""
    corruption = info["corruption"]
    cameras = corruption.values() if isinstance(corruption, dict) else [corruption]
    return {"faults": "+".join(sorted({name for one in cameras for name in one.split("+")}))}


def write_steps(folder: Path, row: Row, episode: Episode) -> None:
    """Stores an episode that was run with `record_faults`, in an evaluation's folder."""
    stays = itertools.groupby(step["faults"] for step in episode.rows[:-1])
    content = {
        "format": FORMAT,
        "rewards": [float(f"{step['rewards']:.6g}") for step in episode.rows[1:]],
        "faults": [[names, len(list(steps))] for names, steps in stays],
    }
    files.write_text(_path(folder, row), json.dumps(content))


def read_steps(folder: Path, row: Row) -> Steps | None:
    """Returns the steps of a row's episode, if they were stored."""
    if not (path := _path(folder, row)).exists():
        return None
    content = files.read_json(path)
    files.check_format(path, content.get("format"), FORMAT)
    stays = ([frozenset(names.split("+"))] * count for names, count in content["faults"])
    return Steps(np.array(content["rewards"], float), list(itertools.chain(*stays)))


def remove_other_steps(folder: Path, rows: Iterable[Row]) -> None:
    keep = {_path(folder, row) for row in rows}
    for path in set((folder / STEPS).glob("[0-9a-f]" * 12 + ".json")) - keep:  # none of the user's
        path.unlink()


def _path(folder: Path, row: Row) -> Path:
    """Is named after the episode's result too, so that it cannot pass for another run's."""
    name = files.short_hash(json.dumps([row_key(dict(row)), row["return"], row.get("length")]))
    return folder / STEPS / f"{name}.json"
