"""The action shifts among the stored scores of footage, as a ranking of faults and a verdict."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from allweather.evaluation import intervals
from allweather.evaluation.intervals import Estimate, Sample
from allweather.reporting.tables import MISSING, Entry, Table, grouped

FAULTS_NAMED = 3
NEGLIGIBLE = 0.01  # of the spread

Row = Mapping[str, Any]


def has_shifts(rows: Sequence[Row]) -> bool:
    return "action_shift" in rows[0]["without"]


def shift_table(rows: Sequence[Row]) -> Table:
    """The faults, worst first, and then clean frames."""
    sides = ["without", "with"] if rows[0]["with"] else ["without"]
    lines = []
    for row in [*_ranked(rows), rows[0]]:
        cells = [_cell(intervals.mean(_sample([row], side))) for side in sides]
        if row["with"]:
            before, after = (row[side]["action_shift"] for side in sides)
            cells.append(Entry(f"{1 - after / before:z.0%}" if before > NEGLIGIBLE else MISSING))
        lines.append([Entry(row["corruption"]), *cells])
    heads = ("Fault", "Action shift", "With the adapter", "Given back")
    return Table.of(heads[: len(lines[0])], lines)


def shift_verdict(rows: Sequence[Row]) -> list[str]:
    """Names the worst faults, and says what the adapter does about them and to clean frames."""
    clean, lines = rows[0], []
    if ranked := _ranked(rows):
        worst, *others = ranked[:FAULTS_NAMED]
        shift = _text(intervals.mean(_sample([worst], "without")))
        lines.append(
            f"{worst['corruption']} moves the actions of {clean['policy']} most: by {shift} of "
            "their spread."
        )
        if worst["without"]["action_shift"] == 0:
            lines = [f"No fault moves the actions of {clean['policy']}. Does it read the cameras?"]
        elif others:
            named = (f"{r['corruption']} ({r['without']['action_shift']:.2f})" for r in others)
            lines.append(f"Next: {' and '.join(named)}.")
    if (noise := clean["without"]["action_shift"]) > NEGLIGIBLE:
        lines.append(
            f"A seed does not fix this policy: two clean replays differ by {noise:.2f}, so a shift "
            "of that size is no sign of damage."
        )
    if not clean["with"]:
        return lines
    for suite, members in grouped(rows[1:], lambda row: row["suite"]).items():
        without, adapted = (_sample(members, side) for side in ("without", "with"))
        gain = intervals.gain(without, adapted)
        lines.append(
            f"Under {suite} the adapter takes the shift from {without.mean:.2f} to "
            f"{adapted.mean:.2f}, a gain of {_text(gain)}."
        )
    loss = {r["corruption"]: r["with"]["action_shift"] - r["without"]["action_shift"] for r in rows}
    if worse := [name for name, lost in loss.items() if lost > NEGLIGIBLE and name != "clean"]:
        lines.append(f"It moves the actions further under {', '.join(worse)}.")
    return [*lines, f"On clean frames it leaves a shift of {clean['with']['action_shift']:.2f}."]


def _ranked(rows: Sequence[Row]) -> list[Row]:
    distinct = {row["corruption"]: row for row in rows[1:]}
    return sorted(distinct.values(), key=lambda row: -row["without"]["action_shift"])


def _sample(rows: Sequence[Row], side: str) -> Sample:
    """Each episode's mean over these rows."""
    return Sample.of_returns(np.mean([row[side]["action_shift_by_episode"] for row in rows], 0))


def _interval(estimate: Estimate) -> str:
    return " to ".join(f"{end:z.2f}" for end in estimate.interval or ())


def _text(estimate: Estimate) -> str:
    return f"{estimate.value:z.2f}" + (f" ({_interval(estimate)})" if estimate.interval else "")


def _cell(estimate: Estimate) -> Entry:
    return Entry(f"{estimate.value:.2f}", _interval(estimate), 1 - estimate.value)
