"""Which rows of an earlier evaluation still hold. The rest are set aside, and run again."""

import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from allweather.core import files
from allweather.core.errors import InputError
from allweather.core.fingerprint import partial_hash
from allweather.corruptions.suites import get_suite
from allweather.evaluation.protocol import FORMAT, Condition, Protocol, Row, row_key
from allweather.rollout.check import fingerprint

log = logging.getLogger(__name__)

SOURCES = "sources.json"
# A run's config has these only where they are set, so it cannot tell that one came or went.
_OPTIONAL = ("preprocess", "shared_weather")


def kept_rows(path: Path, protocol: Protocol, conditions: Sequence[Condition]) -> list[Row]:
    """Leaves in the file, and returns, the rows that this protocol would give again."""
    rows = files.read_rows(path)
    _check_comparable(path, rows, protocol, conditions)
    sources: dict[str, Any] = {
        "format": FORMAT,
        "environment": None if unhashed(protocol) else fingerprint(protocol.task, protocol.config),
        "policy": protocol.policy.code,
        "suites": {c.suite: code for c in conditions if (code := get_suite(c.suite).code)},
        # A stopped run of a user's code carries on while this stays the same.
        "unfinished": _code_and_state(protocol) if unhashed(protocol) else None,
    }
    file = path.with_name(SOURCES)
    stored = files.read_json(file) if file.exists() else sources | {"unfinished": None}
    files.check_format(file, stored.get("format"), FORMAT)
    if rows and (reason := _why_stale(rows, protocol, conditions, stored, sources)):
        log.info("%s, so the old results moved to %s.", reason, _set_aside(path))
        rows = []
    if rows:
        log.info("Keeping the %d finished episodes in %s.", len(rows), path)
        sources["suites"] = stored.get("suites", {}) | sources["suites"]
    files.write_json(file, sources)
    files.write_rows(path, rows)  # without any half-written last row
    return rows


def mark_finished(path: Path) -> None:
    """From now on, rows that came from a user's code are not taken up again."""
    file = path.with_name(SOURCES)
    if (stored := files.read_json(file)).get("unfinished"):
        files.write_json(file, stored | {"unfinished": None})


def check_unchanged(path: Path, protocol: Protocol, first: Row, episodes: int) -> None:
    """Plays the first episode again after the last, and refuses scores that the order has shaped.

    That finds state which no short trial shows, in a policy, a factory or `preprocess`.
    """
    findings = protocol.findings
    if not (unhashed(protocol) and findings.repeats):
        return
    if not (findings.is_unchanged() and _replays(first, protocol, episodes)):
        raise InputError(
            "The first episode played otherwise after the others, so something in your code "
            "carries over between episodes, or draws from an unseeded generator. Reset it, freeze "
            f"it or seed it, or else pass --unseeded. The rows are in {_set_aside(path)}."
        )


def _code_and_state(protocol: Protocol) -> str | None:
    task, adapter = protocol.task, protocol.adapter
    parts = [protocol.policy.state_hash(), *([adapter.hash or adapter.code] if adapter else [])]
    if not all(parts) or task.unseeded:
        return None
    return partial_hash(parts, fingerprint(task, protocol.config))


def _set_aside(path: Path) -> Path:
    names = (path.with_name(f"episodes-{number}.jsonl") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def unhashed(protocol: Protocol) -> str | None:
    """Names a part that is the user's code, and so may differ from one run to the next."""
    if protocol.policy.hash is None:
        return "policy"
    if protocol.adapter and protocol.adapter.hash is None:
        return "adapter"
    return None if protocol.task.is_named and not protocol.task.unseeded else "environment"


def _check_comparable(
    path: Path, rows: Sequence[Row], protocol: Protocol, conditions: Sequence[Condition]
) -> None:
    hashes = {c.suite: protocol.task.suite_hash(protocol.env_config(c)) for c in conditions}
    output = protocol.adapter and protocol.adapter.output
    for line, row in enumerate(rows, start=1):
        if not {"suite", "suite_hash", "adapter", "scene", "episode", "return"} <= row.keys():
            raise InputError(f"Line {line} of {path} is not an episode's row. Remove it.")
        files.check_format(path, row.get("format"), FORMAT)
        if row["suite_hash"] != hashes.get(row["suite"], row["suite_hash"]):
            raise InputError(
                f"{path} holds results under another definition of {row['suite']!r}, or on "
                "other backgrounds, which do not compare with new ones. Choose another output "
                "folder."
            )
        if row["adapter"] and row.get("adapter_output", output) != output:
            raise InputError(
                f"{path} holds results with the adapter's {row['adapter_output']} output, not "
                f"its {output} one. Choose another output folder."
            )


def _why_stale(
    rows: Sequence[Row],
    protocol: Protocol,
    conditions: Sequence[Condition],
    stored: dict[str, Any],
    sources: dict[str, Any],
) -> str | None:
    is_resumed = sources["unfinished"] and stored.get("unfinished") == sources["unfinished"]
    if (part := unhashed(protocol)) and not is_resumed:
        return f"The {part}'s code may have changed"
    for part in ("environment", "policy"):
        if stored.get(part) != sources[part]:
            return f"The {part} has changed"
    for suite, code in sources["suites"].items():
        if stored.get("suites", {}).get(suite, code) != code:
            return f"The code of {suite} has changed"
    for key in _OPTIONAL:
        if any(row.get(key) != protocol.task.settings.get(key) for row in rows):
            return f"`{key}` has changed"
    if any(row["adapter"] and row.get("fallback") != protocol.fallback_settings for row in rows):
        return "`fallback` has changed"
    if protocol.metric == "success_once" and any(map(_lacks_success_once, rows)):
        return "The episodes do not tell of success at any step"
    if not protocol.findings.repeats:
        log.warning("No seed fixes the policy, so it is taken on trust to be the same as before.")
    elif is_resumed or protocol.task.code or protocol.policy.code or sources["suites"]:
        asked = [row for row in rows if row_key(row)[0] in conditions and not row.get("baseline")]
        for row in asked[:1] + asked[1:][-1:]:
            if not _replays(row, protocol, 1 + max(one["episode"] for one in rows)):
                return f"Episode {row['episode']} under {row['suite']} no longer plays as it did"
    return None


def _lacks_success_once(row: Row) -> bool:
    return row.get("success") is not None and "success_once" not in row


def _replays(row: Row, protocol: Protocol, episodes: int) -> bool:
    """Plays a row's episode alone and, as a network may round otherwise there, in its batch."""
    condition, number = row_key(row)
    batch = protocol.findings.batch
    first = number - number % batch
    together = range(first, min(first + batch, episodes))
    for numbers in dict.fromkeys([range(number, number + 1), together]):
        played = {numbers[one.index]: one for one in protocol.run(condition, numbers)}
        new = protocol.row(condition, number, played[number])
        same_end = all(new.get(key) == row.get(key) for key in ("length", "success"))
        if same_end and math.isclose(new["return"], row["return"], rel_tol=1e-6):
            return True
    return False
