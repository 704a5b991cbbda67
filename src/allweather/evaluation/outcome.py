"""What an evaluation found, read from its stored files."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from allweather.core.errors import InputError
from allweather.core.files import check_format, read_json, read_rows
from allweather.core.runs import REPORT
from allweather.evaluation.protocol import FORMAT, Condition
from allweather.evaluation.results import EPISODES, SUMMARY, Design, Row, row_key
from allweather.evaluation.statistics import Score, SeveritySweep, read_severities, summarise
from allweather.evaluation.verdict import verdict


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        about: What ran and where, and the clips of the page.
        rows: One for each episode, as in `episodes.jsonl`.
        scores: One for each suite without the adapter, and one with it.
        sweeps: One for each operator that was swept, without the adapter and with it.
        verdict: The findings, in sentences.
        report: The path of `report.html`.
        failures: A sentence for each suite that falls short of `fail_under`.
    """

    design: Design
    about: dict[str, Any] = field(compare=False, repr=False)
    rows: list[Row]
    scores: list[Score]
    sweeps: list[SeveritySweep]
    verdict: list[str]
    report: Path
    failures: list[str]

    @classmethod
    def read(cls, folder: Path) -> "Evaluation":
        """Reads `report.json` and the rows that it asks for."""
        about = read_json(folder / SUMMARY)
        check_format(folder / SUMMARY, about.get("format"), FORMAT)
        asked = about.pop("design")
        design = Design(**asked | {"conditions": [Condition(*c) for c in asked["conditions"]]})
        stored = {row_key(row): row for row in read_rows(folder / EPISODES)}
        rows = []
        for condition, number in itertools.product(design.conditions, range(design.episodes)):
            row = stored[condition, number]
            if not condition.baseline:  # an earlier run may have had other names for the weights
                row |= {"policy": about["policy"], "adapter": row["adapter"] and about["adapter"]}
            rows.append(row)
        scores = summarise(rows, design.metric)
        tabled, sweeps = scores[: design.tabled], read_severities(design.severities, scores)
        findings = verdict(tabled, sweeps)
        return cls(design, about, rows, tabled, sweeps, findings, folder / REPORT, failures=[])

    def score(self, suite: str, adapted: bool = False) -> Score:
        """Returns a suite's score without the adapter, or with it."""
        for score in self.scores:
            if score.suite == suite and (score.adapter is not None) == adapted:
                return score
        side = "with" if adapted else "without"
        raise InputError(f"This evaluation did not run {suite!r} {side} an adapter.")
