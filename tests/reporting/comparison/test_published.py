"""The papers' figures, and the docs page that sets ours beside them."""

import runpy
from pathlib import Path
from statistics import fmean

import pytest

from allweather.core.errors import InputError
from allweather.corruptions.suites import get_suite
from allweather.envs.registry import SIMULATORS
from allweather.reporting.comparison.episodes import find_episodes
from allweather.reporting.comparison.lines import gather
from allweather.reporting.comparison.published import papers, published_sections

ROOT = Path(__file__).parents[3]
TABLES = {table.name: table for table in papers()[0].tables}
EIGHT = TABLES["Table 1"].tasks


def number(text):
    return float(text.partition(" ± ")[0].rstrip("%").replace("−", "-"))


def test_each_row_is_whole_and_agrees_with_its_printed_mean():
    checked = 0
    for source in (source for paper in papers() for source in paper.tables):
        assert all(t in SIMULATORS or t.startswith("robo") for t in source.tasks)
        assert all(get_suite(suite) for _, suite, _, _ in source.values())
        for row in source.rows:
            assert len(row.values) == len(source.suites or source.tasks)
            if row.mean and all(row.values):
                ours, slack = fmean(map(number, row.values)), 0.15
                if row.mean.startswith("−"):  # a change, which the paper averages in two ways
                    ours, slack = 100 * (ours / fmean(map(number, source.rows[0].values)) - 1), 1
                assert ours == pytest.approx(number(row.mean), abs=slack), (source.name, row.method)
                checked += 1
    assert checked == 52


def shown(folder):
    sections = published_sections(gather(find_episodes([folder])))
    return {table.title.partition(" et al")[0]: table for s in sections for table in s.tables}


def test_a_table_appears_only_beside_something_of_ours(rows, save, tmp_path):
    save("a", rows([900], task="walker-run"), rows([9], "vdcs", task="toy-dot"))
    assert not shown(tmp_path)
    save("b", rows([800], "video-hard", "dmc"), rows([800], "rain", "dmc"))
    assert list(shown(tmp_path)) == ["Table 7 of Fang"]
    save("c", rows([700], "video-hard", "small"))
    save("d", rows([700], task="walker-run", policy_hash="b"), method="belief")
    assert list(shown(tmp_path)) == ["Table 7 of Fang", "Table 9 of Fang", "Table 4 of Cao"]


def test_our_mean_is_over_exactly_the_papers_tasks(rows, save, tmp_path):
    def ours_and_theirs():
        ours, *_, theirs = shown(tmp_path)["Table 1 of Fang"].groups[0]
        return [(row[1].text, row[2].text, *row[-1][:2]) for row in (ours, theirs)]

    for task in [*EIGHT[1:], "walker-stand"]:
        save(task, rows([100 if task in EIGHT else 999], "vdcs", "dmc", task=task))
    assert ours_and_theirs() == [
        ("ours", "reference + dmc", "–", "7 of 8 tasks"),
        ("published", "ACO-MoE", "736.0", "± 205.6"),
    ]
    save("last", rows([900], "vdcs", "dmc", task=EIGHT[0]))
    assert ours_and_theirs()[0][2] == "200"


def test_means_by_suite_share_a_row_unless_their_backgrounds_differ(rows, save, tmp_path):
    def ours():
        table = shown(tmp_path)["Table 2 of Fang"]
        return [[cell.text for cell in row[3:]] for row in table.groups[0] if row[1].text == "ours"]

    def add(value, suite, clips):
        for task in TABLES["Table 2"].tasks:
            save(f"{value}/{task}", rows([value], suite, "dmc", task=task, backgrounds=clips))

    add(1, "color-hard", None)
    add(2, "video-hard", "built-in")
    assert ours() == [["2", "1"]]
    add(3, "video-hard", "davis/")
    assert ours() == [["–", "1"], ["2", "–"], ["3", "–"]]


@pytest.fixture(scope="module")
def page():
    return runpy.run_path(str(ROOT / "scripts" / "write_results_page.py"))["page"]


def test_the_benchmark_page_is_current(page):
    committed = (ROOT / "docs" / "benchmark.md").read_text(encoding="utf-8")
    assert page(ROOT / "results") == committed, "Run python scripts/write_results_page.py"


def test_the_benchmark_page_owns_up(page, rows, save, tmp_path):
    hop = {"task": "hopper-hop"}
    save("dmc/a.jsonl", rows([900, 900]), rows([300] * 3, **hop), rows([450], "vdcs", "dmc"))
    save("dmc/one", rows([700], "vdcs", "fit/one"), method="reference", adapter="single expert")
    save("robosuite/a.jsonl", rows([150], task="robosuite-lift", success=True))
    text = page(tmp_path / "runs")
    assert "| hopper-hop | 3 | 300 (88 to 300) | 359 | 83.6%, under 85% |" in text
    assert "| walker-walk | 2 | 900 (142 to 900) | 974 | 92.4% |" in text
    assert "| walker-stand | – | not measured | 975 | – |" in text
    assert "| reference + single expert | 1 | 700 |" in text
    assert "| 150 | 100% |" in text
    assert "`vdcs`, `rain`" in text.partition("## Not measured")[2]
    for stale in ({"adapter_hash": "old"}, {"policy_hash": "old"}):
        save("dmc/old", rows([4], "rain", "dmc", **stale), method="reference", adapter="dmc")
        with pytest.raises(InputError, match="unlike weights"):
            page(tmp_path / "runs")
