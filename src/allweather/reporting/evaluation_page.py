"""An evaluation's stored files as `report.html`."""

from collections.abc import Sequence
from pathlib import Path

from allweather.core.progress import progress
from allweather.evaluation.intervals import Estimate
from allweather.evaluation.latency import Latency
from allweather.evaluation.outcome import Evaluation
from allweather.evaluation.statistics import Score
from allweather.evaluation.verdict import format_interval, measure, number_style
from allweather.reporting.evaluation_charts import returns_chart, sweep_chart
from allweather.reporting.evaluation_clips import drawing
from allweather.reporting.evaluation_faults import rank_suites, rank_sweeps, rank_within_suites
from allweather.reporting.pages import write_page
from allweather.reporting.tables import Entry, Table

_INTERVAL = "95% interval"


def write_evaluation_page(folder: Path) -> Path:
    """Writes the decision, the faults, the latency, the scores, clips, and how it was measured."""
    results = Evaluation.read(folder)
    scores, sweeps, design, about = results.scores, results.sweeps, results.design, results.about
    clips = []
    with (
        progress("Making the report", len(about["clips"])) as bar,
        drawing(folder, about["clips"], design.video) as drawn,
    ):
        charts = {"chart": returns_chart(scores), "sweep_chart": sweeps and sweep_chart(sweeps)}
        for clip in drawn:
            clips.append(clip)
            bar.advance()
    latency = about["latency"] and Latency(**about["latency"])
    tabled = results.rows[: design.tabled * design.episodes]
    return write_page(
        folder,
        "evaluation.html.jinja",
        **vars(results),
        first=tabled[0],
        adapted=next((row for row in tabled if row["adapter"]), None),
        backgrounds=next((row for row in tabled if row.get("backgrounds")), None),
        suites={row["suite"]: row["suite_hash"] for row in tabled},
        measure=measure(scores[0]),
        ranking=rank_suites(results),
        breakdowns=list(rank_within_suites(results)),
        latency=latency,
        latency_finding=latency and describe_latency(latency),
        table=folded(scores_table(scores)),
        worst=clips.pop(),
        clips=clips,
        number_style=number_style(scores),
        sweep_table=sweeps and rank_sweeps(sweeps),
        **charts,
    )


def describe_latency(latency: Latency) -> str:
    """Holds the adapter's time against a step's."""
    cameras = "" if latency.cameras == 1 else f" for {latency.cameras} cameras"
    takes = f"The adapter takes {_ms(latency.median_ms)} a step{cameras}"
    if latency.step_ms is None:
        return f"{takes}. The environment does not say how long a step lasts."
    step = f"the {_ms(latency.step_ms)} that a step of the environment lasts"
    if latency.is_too_slow:
        return f"{takes}, which is more than {step}: in real time it would not keep up."
    return f"{takes}, {latency.median_ms / latency.step_ms:.0%} of {step}."


def scores_table(scores: Sequence[Score]) -> Table:
    first, style = scores[0], number_style(scores)
    heads = ["Suite", "Adapter", "Scene", measure(first).capitalize(), _INTERVAL]
    heads += ["Of clean", _INTERVAL]
    rates = {}
    if any(score.success_once not in (None, score.success) for score in scores):
        rates = {"success": "Success at the end", "success_once": "Success at any step"}
    elif first.metric == "return" and first.success is not None:
        rates = {"success": "Success"}
    rates.pop(first.metric, None)
    rows = []
    for score in scores:
        names = score.suite, "with" if score.adapter else "without", score.scene
        share = _cells(None if score is first else score.recovery, ".1%")
        successes = (getattr(score, rate) for rate in rates)
        others = ["" if rate is None else f"{rate:.0%}" for rate in successes]
        rows.append([*names, *_cells(score.mean, style), *share, *others])
    return Table.of([*heads, *rates.values()], rows, labels=3)


def _cells(estimate: Estimate | None, style: str) -> tuple[str, str]:
    if estimate is None:
        return "", ""
    return format(estimate.value, style), format_interval(estimate, style)


def folded(table: Table) -> Table:
    """Narrows `scores_table`: intervals go under their values, and labels under the suite."""
    suites, adapters, scenes, *numbers = zip(*table.rows, strict=True)
    notes = []
    if len(set(adapters)) > 1:
        notes.append([f"{cell.text} adapter" for cell in adapters])
    if len(set(scenes)) > 1:
        notes.append([f"{cell.text} scene" for cell in scenes])
    columns = {"Suite": [Entry(s.text, ", ".join(n)) for s, *n in zip(suites, *notes, strict=True)]}
    for head, cells in zip(table.heads[table.labels :], numbers, strict=True):
        if head == _INTERVAL:
            head, values = columns.popitem()
            columns[head] = [Entry(v.text, c.text) for v, c in zip(values, cells, strict=True)]
        else:
            columns[head] = list(cells)
    return Table.of(list(columns), zip(*columns.values(), strict=True))


def _ms(value: float) -> str:
    return f"{value:.0f} ms" if value >= 10 else f"{value:.2g} ms"
