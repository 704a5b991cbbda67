"""Tables for a paper, the probability of improvement, and the table of latencies."""

import shutil
import subprocess

import numpy as np
import pytest
from scipy.stats import norm

import allweather as aw
from allweather.core.files import read_json
from allweather.evaluation.improvement import probability_of_improvement

MEANS = {
    "a_1 & 漢": {"walker-walk": [100, 300], "cheetah-run": [500, 700]},
    "b": {"walker-walk": [200, 400], "cheetah-run": [100, 200]},
    "c": {"walker-walk": [0, 0]},
}


@pytest.fixture
def runs(rows, save, tmp_path):
    for number, (method, tasks) in enumerate(MEANS.items()):
        for task, means in tasks.items():
            for seed, mean in enumerate(means):
                name = f"{number}-{task}-{seed}"
                facts = {"task": task, "training_seed": seed, "policy_hash": name}
                save(name, rows([mean - 1, mean + 1], "vdcs", **facts), method=method)
    return tmp_path / "runs"


def test_the_fragment_has_methods_as_columns_and_the_best_in_bold(runs, tmp_path):
    lines = aw.report(runs, tmp_path / "out").with_name("paper.tex").read_text().splitlines()
    assert lines[lines.index(r"\toprule") + 2 : lines.index(r"\bottomrule")] == [
        r"\midrule",
        r"cheetah-run & $\mathbf{600} \pm 141$ & $150 \pm 71$ & -- \\",
        r"walker-walk & $200 \pm 141$ & $\mathbf{300} \pm 141$ & $0 \pm 0$ \\",
        r"\midrule",
        r"Mean & $\mathbf{400}$ & $225$ & -- \\",
    ]
    assert any("over training seeds" in line for line in lines)


def test_one_seed_has_the_deviation_of_its_episodes(rows, save, tmp_path):
    path = save("only", rows([100, 200, 300], "vdcs"))
    text = aw.report(path, tmp_path / "out").with_name("paper.tex").read_text()
    assert r"$200 \pm 100$" in text
    assert "over episodes" in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdfLaTeX")
def test_the_fragment_compiles(runs, tmp_path):
    out = aw.report(runs, tmp_path / "out").parent
    document = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    (out / "main.tex").write_text(document + r"\begin{document}\input{paper}\end{document}")
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "main"]
    assert subprocess.run(command, cwd=out, capture_output=True).returncode == 0


def test_two_methods_are_compared(runs, tmp_path):
    def table(**options):
        text = aw.report(runs, tmp_path / "out", **options).with_name("tables.md").read_text()
        return text.partition("Pairs of methods")[2].partition("##")[0]

    assert "| b | 2 | 2 and 2 | 0.62 (" in table()  # the mean of ¼ and 1
    assert "| vdcs | b | c | 1 | 2 and 2 | 1.00 (0.39 to 1.00) |" in table(compare=["b", "c"])
    with pytest.raises(aw.InputError, match="Unknown method"):
        table(compare=["b", "d"])


def test_one_run_each_has_wilsons_interval_for_one_trial():
    found = probability_of_improvement([[2]], [[1]])
    assert (found.value, *found.interval) == pytest.approx((1, 1 / (1 + 1.96**2), 1), abs=1e-3)


@pytest.mark.parametrize(("seeds", "gaps"), [(2, [1]), (5, [0]), (5, [2]), (3, [0, 1, 3])])
def test_the_interval_covers_the_truth(seeds, gaps):
    rng, truth = np.random.default_rng(0), norm.cdf(np.array(gaps) / 2**0.5).mean()
    draws = rng.normal(size=(400, 2, len(gaps), seeds))
    ends = [probability_of_improvement(x + np.c_[gaps], y).interval for x, y in draws]
    assert np.mean([low <= truth <= high for low, high in ends]) >= 0.93


@pytest.mark.usefixtures("no_page")
def test_a_timed_evaluation_gives_a_table_of_latencies(tiny_adapter, tmp_path):
    options = {"episodes": 1, "video": False, "time_steps": True}
    aw.evaluate("toy-dot", "random", tiny_adapter, out=tmp_path / "run", **options)
    times = read_json(tmp_path / "run" / "report.json")["step_times"]
    assert times["total"][0] == pytest.approx(times["policy"][0] + times["adapter"][0])
    text = aw.report(tmp_path / "run", tmp_path / "out").with_name("tables.md").read_text()
    assert "{:.2f} ± {:.2f} |".format(*times["total"]) in text
