"""Writes docs/benchmark.md from the episodes under results/dmc/ and results/robosuite/.

    python scripts/write_results_page.py

A file under results/dmc/ belongs to the main tables if all its rows are those of the policy
`reference`, bare or behind the adapter `dmc`. Any other is an ablation, named by the labels.json
beside it.
"""

import sys
import textwrap
from dataclasses import replace
from pathlib import Path

from allweather.core import files
from allweather.core.errors import InputError
from allweather.corruptions.operators import UNSEEN, VDCS
from allweather.reporting.comparison import published, tables
from allweather.reporting.comparison.episodes import find_episodes
from allweather.reporting.comparison.formats import markdown_table, markdown_text
from allweather.reporting.comparison.lines import gather, suite_order
from allweather.reporting.comparison.tables import entry, pooled, span
from allweather.reporting.tables import MISSING, Entry, Table, grouped

ROOT = Path(__file__).resolve().parent.parent
PAPER = published.papers()[0]
TABLES = {table.name: table for table in PAPER.tables}
EIGHT, FIVE = TABLES["Table 6"].tasks, TABLES["Table 2"].tasks
TASKS = [*EIGHT, "walker-stand"]
SUITES = ["clean", "vdcs", *(o.name for o in (*VDCS, *UNSEEN)), "color-hard", "video-hard", "storm"]
STATISTICS = ("mean", "iqm")
GOOD_SHARE = 0.85
NOT_MEASURED = Entry("not measured")
# (suite, task, measure) → the figure for the method that stands where our reference does.
PRINTED = {
    (suite, task, row.measure): text.partition(" ± ")[0]
    for name in ("Table 2", "Table 11", "Table 13", "Table 6")
    for row, suite, task, text in TABLES[name].values()
    if row.method in ("ACO-MoE", "DreamerV3, foreground")
} | {("clean", "walker-stand", "return"): str(published.data()["walker-stand"]["clean"])}


def prose(text):
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


def grid(heads, rows):
    return markdown_table(Table.of(heads, rows))


def task_entry(line, measure, task):
    if line is None or task not in line.runs:
        return NOT_MEASURED
    return entry(line.estimate(measure, [task]), measure)


def mean(line, measure, tasks, statistic="mean"):
    return pooled(line, measure, tasks, statistic) if line and line.among(tasks) else NOT_MEASURED


def printed(suite, task, measure):
    return PRINTED.get((suite, task, measure), MISSING)


def conditions(lines):
    """Returns {(suite, what is unusual about it): {whether adapted: line}}."""
    found = {(suite, ""): {} for suite in SUITES}
    for line in lines:
        setting, odd = line.setting, []
        if line.suite == "clean" and not line.adapter and not line.reference:
            odd.append(setting.scene)
        if line.adapter and setting.scene != "full scene":
            odd.append(setting.scene)
        if setting.backgrounds not in ("", "built-in backgrounds"):
            odd.append(setting.backgrounds)
        sides = found.setdefault((line.suite, ", ".join(odd)), {})
        if sides.setdefault(bool(line.adapter), line) is not line or line.method != "reference":
            raise InputError(
                f"results/dmc/ mixes unlike weights or settings under {line.suite}. Find them with "
                "`allweather report results/dmc`, and remove the stale rows."
            )
    return dict(sorted(found.items(), key=lambda item: (suite_order(item[0][0]), item[0][1])))


def policies(found):
    clean, rows = found["clean", ""].get(False), []
    for task in TASKS:
        theirs, share, count = printed("clean", task, "return"), MISSING, MISSING
        if clean and task in clean.runs:
            ratio = clean.estimate("return", [task]).value / float(theirs)
            share = f"{ratio:.1%}, under {GOOD_SHARE:.0%}" if ratio < GOOD_SHARE else f"{ratio:.1%}"
            count = span(clean.episodes([task]))
        rows.append([task, count, task_entry(clean, "return", task), theirs, share])
    yield "## The reference policies"
    yield grid(["Task", "Episodes", "Clean return", "Published", "Share of published"], rows)
    yield prose(
        "The published scores are DreamerV3's on the foreground scene, from Table 6. That of "
        f"walker-stand is from {published.data()['walker-stand']['source']}."
    )


def headline(found):
    bare, adapted = (found["vdcs", ""].get(side) for side in (False, True))
    blurred = found["motion_blur", ""].get(True)

    def row(name, task, ours):
        returns = ours(bare, "return"), ours(adapted, "return"), printed("vdcs", task, "return")
        shares = ours(adapted, "recovery"), printed("vdcs", task, "recovery")
        return [name, *returns, *shares, ours(blurred, "recovery")]

    rows = [row(t, t, lambda line, measure, t=t: task_entry(line, measure, t)) for t in TASKS]
    rows.insert(len(EIGHT), row("Mean of these eight", "", lambda *what: mean(*what, EIGHT)))
    heads = ["Task", "Bare", "With the adapter", "Published", "Recovery", "Published"]
    yield "## Under VDCS"
    yield grid([*heads, "Recovery under motion_blur"], rows)


def all_suites(found):
    means, shares = [], []
    for (suite, odd), sides in found.items():
        tasks = FIVE if suite in TABLES["Table 2"].suites else EIGHT
        bare, adapted, name = sides.get(False), sides.get(True), Entry(suite, odd)
        if not sides:
            continue
        counts = [n for line in sides.values() for n in line.episodes(TASKS)]
        have = min(len(line.among(tasks)) for line in sides.values())
        ours = [mean(line, "return", tasks).text if line else MISSING for line in (bare, adapted)]
        ours += [mean(adapted, "recovery", tasks, s) if adapted else MISSING for s in STATISTICS]
        theirs = [printed(suite, "", m) if adapted else MISSING for m in ("return", "recovery")]
        theirs = [MISSING] * 2 if suite == "clean" else theirs
        counted = [name, f"{have} of {len(tasks)}", span(counts or [0])]
        means.append([*counted, *ours[:2], theirs[0], *ours[2:], theirs[1]])
        shares.append([name, *(pair(bare, adapted, task) for task in TASKS)])
    heads = ["Suite", "Tasks", "Episodes", "Bare", "With the adapter", "Published", "Recovery"]
    yield "## All suites"
    yield prose(
        "Means are over the paper's tasks: the eight above, or for `color-hard` and `video-hard` "
        f"{', '.join(FIVE)}. Episodes are those of one task and side; where they differ, the "
        "adapter mostly has the fewer. IQM is the interquartile mean of the recoveries. Published "
        "figures are from Tables 2, 6, 11 and 13."
    )
    yield grid([*heads, "IQM", "Published"], means)
    yield prose(
        "Below is each task's share of its clean return, in percent, bare → with the adapter. With "
        "few episodes, one poor clean episode lifts a task's shares well over 100."
    )
    yield grid(["Suite", *TASKS], shares)


def pair(bare, adapted, task):
    def share(line):
        if line and line.reference and task in line.runs:
            return "100"
        found = line and line.estimate("recovery", [task])
        return f"{100 * found.value:.0f}" if found else MISSING

    sides = [share(bare), share(adapted)]
    return MISSING if sides == [MISSING] * 2 else " → ".join(sides)


def gaps(found):
    def lacking(suite):
        sides = [found[suite, ""].get(side) for side in (False, True)]
        return tuple(t for t in TASKS if not all(line and t in line.runs for line in sides))

    for tasks, suites in grouped(SUITES, lacking).items():
        if tasks:
            where = "any task" if len(tasks) == len(TASKS) else ", ".join(tasks)
            yield f"{', '.join(f'`{suite}`' for suite in suites)} on {where}."


def ablations(lines):
    yield "## Ablations"
    yield prose(
        "These are from [`sweeps/ours-ablations.toml`](../sweeps/ours-ablations.toml), with one "
        "training seed. Its students and adapters are its own, on far smaller budgets than the "
        "shipped ones. The adapters have equal updates. The control, a student on corrupted "
        "frames, has the env steps of the clean student and its adapter together. A student that "
        "is not frozen has a tenth more. `suite=` names the suite that a student trained on. "
        "[Results](results.md#ablations) says what the tables show."
    )
    for task in tables.tasks_of(lines):
        group = [line for line in lines if task in line.runs]
        group = [o for o in group if o.adapter or o.reference or o.suite != "clean"]
        suites = list(grouped(group, lambda line: line.suite))
        rows = []
        for name, mine in sorted(grouped(group, lambda line: line.name).items()):
            by_suite = grouped(mine, lambda line: line.suite)
            if len(by_suite) < len(mine):
                raise InputError(f"{name} has unlike settings on {task}. Give each its own label.")
            cells = [task_entry(by_suite.get(suite, [None])[0], "return", task) for suite in suites]
            rows.append([name, span([n for line in mine for n in line.episodes([task])]), *cells])
        yield grid([f"Return on {task}", "Episodes", *suites], rows)
    losses = ", ".join(f"{row.method} {row.mean}" for row in TABLES["Table 9"].rows[1:])
    yield prose(f"Table 9 publishes these changes of return under `video-hard`: {losses}.")


def robosuite(lines):
    yield "## robosuite"
    for task in tables.tasks_of(lines):
        group = [replace(o, runs={task: o.runs[task]}) for o in lines if task in o.runs]
        (section,) = tables.our_sections(group)
        yield prose(markdown_text(" ".join([f"On {task}.", *section.notes])))
        yield markdown_table(section.tables[0])


def page(results):
    """Returns the page for a folder laid out as results/ is."""
    main, others = [], []
    for group in grouped(find_episodes([results / "dmc"]), lambda e: e.path).values():
        plain = all(e.method == "reference" and e.adapter in ("", "dmc") for e in group)
        (main if plain else others).extend(group)
    if not main:
        raise InputError(f"{results / 'dmc'} holds no episodes of the reference policies.")
    arms = find_episodes([results / "robosuite"]) if (results / "robosuite").is_dir() else []
    found = conditions(gather(main))
    seeds = " ".join(map(str, sorted({e.number[0] for e in main})))
    weights, *more = sorted({e.adapter_weights for e in main if e.adapter}) or ["none"]
    if more:  # a label would pool them
        raise InputError(
            f"results/dmc/ has unlike weights for dmc: {weights}, {', '.join(more)}. Remove the "
            "stale rows."
        )
    missing = list(gaps(found))
    if not others:
        missing.append("The ablations.")
    if not arms:
        missing.append("robosuite.")
    parts = [
        "<!-- Written by scripts/write_results_page.py from results/. Do not edit. -->",
        "# Benchmark",
        prose(
            f"The shipped reference policies, bare and behind the shipped adapter `dmc` (weights "
            f"{weights}). The rows are under [`results/`](../results), and each cell comes from:"
        ),
        "```sh\nallweather evaluate --task TASK --policy reference --adapter dmc --suites SUITE "
        f"\\\n    --episodes N --seed {seeds}\n```",
        prose(
            "Recovery is the return with the adapter over the bare policy's clean return, on the "
            "same episodes. Brackets hold [95% intervals](statistics.md), which allow for "
            "a rare failure that these episodes did not meet. A star marks a mean that lacks some "
            "of its tasks, and so does not compare with the published one. Published figures are "
            "from "
            f"*{PAPER.title}* ({PAPER.authors}), under "
            "[another protocol](#differences-from-the-paper)."
        ),
        *policies(found),
        *headline(found),
        *all_suites(found),
        *(ablations(gather(others)) if others else ()),
        *(robosuite(gather(arms)) if arms else ()),
        *(["## Not measured", bullets(missing)] if missing else ()),
        "## Differences from the paper",
        bullets(PAPER.differences),
    ]
    return "\n\n".join(parts) + "\n"


def bullets(items):
    return "\n".join(prose(f"- {item}").replace("\n", "\n  ") for item in items)


if __name__ == "__main__":
    try:
        files.write_text(ROOT / "docs" / "benchmark.md", page(ROOT / "results"))
    except InputError as error:
        sys.exit(f"Error: {error}")
