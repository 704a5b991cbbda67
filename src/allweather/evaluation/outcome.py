"""What an evaluation found, read from its stored files."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from allweather.core.errors import InputError
from allweather.core.files import check_format, read_json, read_rows
from allweather.core.runs import REPORT
from allweather.evaluation.decision import Decision, decide
from allweather.evaluation.gate import gate
from allweather.evaluation.protocol import FORMAT, Condition, Row, row_key
from allweather.evaluation.results import EPISODES, SUMMARY, Design
from allweather.evaluation.statistics import (
    Score,
    SeveritySweep,
    column,
    read_severities,
    summarise,
)
from allweather.evaluation.verdict import verdict


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        about: What ran and where, and the clips of the page.
        rows: One for each episode, as in `episodes.jsonl`.
        scores: One for each suite without the adapter, and one with it.
        sweeps: One for each operator that was swept, without the adapter and with it.
        decision: Whether to deploy the adapter. None without one.
        reason: Why, in a sentence. None without an adapter.
        verdict: The findings, in sentences. With an adapter, the first is the decision and reason.
        report: The path of `report.html`.
        failures: A sentence for each reason why the run does not pass `fail_under`.
    """

    design: Design
    about: dict[str, Any] = field(compare=False, repr=False)
    rows: list[Row]
    scores: list[Score]
    sweeps: list[SeveritySweep]
    decision: Decision | None
    reason: str | None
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
        scores = summarise(rows, design.metric, design.from_baseline)
        tabled, sweeps = scores[: design.tabled], read_severities(design.severities, scores)
        decision, reason = decide(tabled, scores[design.tabled :])
        findings, failures = verdict(tabled, sweeps), []
        if decision:
            findings.insert(0, f"{decision.capitalize()}. {reason}")
        if design.fail_under is not None:
            random = column((row for row in rows if row.get("baseline")), design.metric)
            failures = gate(tabled, design.suites, random, design.fail_under)
            if decision == "do not deploy":
                failures.insert(0, findings[0])
        report = folder / REPORT
        return cls(
            design, about, rows, tabled, sweeps, decision, reason, findings, report, failures
        )

    def score(self, suite: str, adapted: bool = False) -> Score:
        """Returns a suite's score without the adapter, or with it."""
        for score in self.scores:
            if score.suite == suite and (score.adapter is not None) == adapted:
                return score
        side = "with" if adapted else "without"
        raise InputError(f"This evaluation did not run {suite!r} {side} an adapter.")
