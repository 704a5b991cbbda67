"""Finding and reading the per-episode rows of evaluations, and the `labels.json` beside them."""

import fnmatch
import itertools
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from allweather.core import files
from allweather.core.bounds import check_value
from allweather.core.errors import InputError
from allweather.envs.registry import NORMALISED_FAMILIES, task_family
from allweather.evaluation.protocol import FORMAT
from allweather.evaluation.results import EPISODES, SUMMARY

log = logging.getLogger(__name__)

LABELS_FORMAT = 1
MAX_MIB = 512  # about a million episodes
CODE = "code "  # starts the stand-in for the weights of a user's function, which has no hash
_LARGEST = 1e100
_BESIDE_EPISODES = EPISODES, SUMMARY, "config.json"
_ENV_KEYS = "env_kwargs", "max_steps", "cameras", "preprocess", "shared_weather"
_KINDS: dict[str, Any] = {
    "task": str,
    "suite": str,
    "scene": str,
    "policy": str,
    "adapter": str | None,
    "seed": int,
    "episode": int,
    "return": int | float,
    "success": int | float | None,
    "success_once": int | float | None,
    "training_seed": int | None,
}


class Labels(NamedTuple):
    """The row of a table that a job belongs to, and its adapter's variant. Empty if not given."""

    method: str = ""
    adapter: str = ""


def one_line(name: object) -> str:
    r"""Returns a user's name with no character that could end a line or hide in it.

    >>> one_line("a\r\nb\x00"), one_line(None)
    ('a b', '')
    """
    text = "" if name is None else str(name)
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else " " for letter in text)
    return " ".join(text.split())


def noted(method: str, note: object) -> str:
    """Adds what must be said beside a method's scores, whatever its label.

    >>> noted("ftr", "oracle labels"), noted("ftr", None)
    ('ftr (oracle labels)', 'ftr')
    """
    return method if one_line(note) in method else f"{method} ({one_line(note)})"


def read_labels(folder: Path) -> Labels:
    """Reads the labels beside a job's results, if there are any."""
    path = folder / "labels.json"
    if not path.is_file():
        return Labels()
    saved = files.read_json(path)
    files.check_format(path, saved.get("format", 1), LABELS_FORMAT)
    for key in Labels._fields:
        check_value(f"In {path}, {key}", saved.get(key), str | None)
    return Labels(*(one_line(saved.get(key)) for key in Labels._fields))


class Setting(NamedTuple):
    """All that must be alike for episodes of one suite to be pooled, in words for a reader."""

    scene: str
    size: str
    render: str
    repeat: str
    env: str
    backgrounds: str
    suite: str
    output: str


class Episode(NamedTuple):
    """One row.

    Attributes:
        method: Its label, or else the policy's name.
        adapter: Its label, or else its name. Empty for the bare policy.
        labels: Those that lay beside the file.
        adapter_weights: A hash, as `policy_weights` is, or empty for the bare policy.
        baseline: Whether a random policy acted, to give recovery its zero.
        number: The evaluation's seed and the episode's number, which pair it with others.
        value: The return.
    """

    path: Path
    task: str
    suite: str
    setting: Setting
    method: str
    adapter: str
    labels: Labels
    policy_weights: str
    adapter_weights: str
    training_seed: int | None
    baseline: bool
    number: tuple[int, int]
    value: float
    success: float | None
    success_once: float | None


def find_files(folder: Path, pattern: str) -> list[Path]:
    """Lists those in and under a folder. Hidden ones are scratch, or were set aside."""
    paths = (path for _, _, inside in files.walk(folder) for path in inside)
    return sorted(path for path in paths if fnmatch.fnmatch(path.name.lower(), pattern))


def find_episodes(sources: Sequence[Path]) -> list[Episode]:
    """Reads the episodes in the named .jsonl files, and in and under the named folders."""
    found: dict[Path, Path] = {}
    for source in sources:
        inside = find_files(source, "*.jsonl") if source.is_dir() else [source]
        for path in inside:
            if _is_superseded(path):
                log.warning("%s was superseded by a later run, and is left out.", path)
            elif path.is_file() and _holds_episodes(path):
                found.setdefault(path.resolve(), path)
            elif path == source:
                log.warning("%s holds no episodes of an evaluation, and is passed over.", path)
    mib = sum(path.stat().st_size for path in found) / 2**20
    if mib > MAX_MIB:
        raise InputError(
            f"These episodes take {mib:,.0f} MiB, and a report reads at most {MAX_MIB}. Name fewer "
            "folders."
        )
    return [episode for path in found.values() for episode in _read(path)]


def _is_superseded(path: Path) -> bool:
    """Whether an evaluation set these rows aside, and ran its episodes again."""
    path = path.resolve()
    is_numbered = re.fullmatch(r"episodes-\d+\.jsonl", path.name) is not None
    return is_numbered and any(path.with_name(name).exists() for name in _BESIDE_EPISODES)


def _holds_episodes(path: Path) -> bool:
    """Looks at the first lines only, so that another program's large log costs nothing."""
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(2**16), b"")
        for line in itertools.islice(filter(bytes.strip, lines), 3):
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                continue
            return isinstance(row, dict) and {"task", "suite", "policy", "episode"} <= row.keys()
    return path.name == EPISODES


def _read(path: Path) -> list[Episode]:
    labels, code = read_labels(path.parent), CODE + files.file_hash(path)
    episodes, gate_only = [], _baseline_is_for_gate(path)
    for line, row in enumerate(files.read_rows(path), start=1):
        files.check_format(path, row.get("format"), FORMAT)
        for key, kind in _KINDS.items():
            if not isinstance(row.get(key), kind):
                raise InputError(
                    f"Line {line} of {path} is not an episode's row: its {key} is "
                    f"{row.get(key)!r:.40}. Remove it."
                )
        # Without only its diverged episodes, a run would look better than it is.
        if not all(
            abs(row.get(key) or 0) < _LARGEST for key in ("return", "success", "success_once")
        ):
            log.warning("%s is left out, as the score on its line %d is not finite.", path, line)
            return []
        if row.get("baseline") and (gate_only or task_family(row["task"]) in NORMALISED_FAMILIES):
            continue
        adapted = bool(row.get("adapter"))
        episode = Episode(
            path,
            one_line(row["task"]),
            one_line(row["suite"]),
            _setting(row),
            noted(labels.method or one_line(row["policy"]), row.get("policy_note")),
            labels.adapter or one_line(row["adapter"]) if adapted else "",
            labels,
            one_line(row.get("policy_hash")) or code,
            one_line(row.get("adapter_hash")) or code if adapted else "",
            row.get("training_seed"),
            bool(row.get("baseline")),
            (row["seed"], row["episode"]),
            float(row["return"]),
            row.get("success"),
            row.get("success_once"),
        )
        episodes.append(episode)
    return episodes


def _baseline_is_for_gate(path: Path) -> bool:
    """Whether a random policy was run only for `fail_under`, so that no share counts from it."""
    summary = path.with_name(SUMMARY)
    if path.name != EPISODES or not summary.is_file():
        return False
    design = files.read_json(summary).get("design", {})
    return design.get("fail_under") is not None and not design.get("from_baseline")


def _setting(row: Mapping[str, Any]) -> Setting:
    def describe(key: str, words: str) -> str:
        value = row.get(key)
        if key == "size" and isinstance(value, list):
            value = "×".join(map(str, value))
        return "" if value is None else words.format(one_line(value))

    env = {key: row[key] for key in _ENV_KEYS if key in row}
    fallback = row.get("fallback") and f", {json.dumps(row['fallback'], sort_keys=True)}"
    split = "" if row.get("split") == "test" else describe("split", ", {} clips")
    return Setting(
        describe("scene", "{} scene"),
        describe("size", "{} px"),
        describe("render", "{} rendering"),
        describe("action_repeat", "action repeat {}"),
        json.dumps(env, sort_keys=True) if env else "",
        describe("backgrounds", "{} backgrounds") + split,
        describe("suite_hash", "definition {}"),
        describe("adapter_output", "{} output") + (fallback or ""),
    )
