"""What is pooled, and what is kept apart."""

from pathlib import Path

import pytest

from allweather.reporting.comparison.episodes import find_episodes
from allweather.reporting.comparison.lines import gather
from allweather.reporting.comparison.tables import our_sections, setting_text

WALK = ["walker-walk"]


@pytest.fixture
def lines(tmp_path):
    return lambda suite=None: [
        line for line in gather(find_episodes([tmp_path])) if suite in (None, line.suite)
    ]


def value(line, measure="return"):
    found = line.estimate(measure, line.runs)
    return found and found.value


def test_an_episode_counts_once_under_any_name(rows, save, lines, caplog):
    save("a", rows([10, 20]))
    save("b", rows([10, 20, 60], policy="another/spelling"), rows([30], seed=1))
    (line,) = lines()
    assert (line.episodes(WALK), value(line)) == ([4], 30)
    assert not caplog.text
    save("c", rows([99]))
    assert value(*lines()) == 30
    assert "with other returns" in caplog.text


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"suite_hash": "new"}, "definition new"),
        ({"size": [64, 64]}, "64×64 px"),
        ({"scene": "foreground"}, "foreground scene"),
        ({"render": "exact"}, "exact rendering"),
        ({"backgrounds": "davis/"}, "davis/ backgrounds"),
        ({"action_repeat": 4}, "action repeat 4"),
        ({"adapter_output": "masked"}, "masked output"),
        ({"env_kwargs": {"g": 1}}, '"g": 1'),
    ],
)
def test_unlike_settings_are_apart_and_named(rows, save, lines, change, told):
    save("a", rows([1], "vdcs", "dmc"), method="m", adapter="x")
    save("b", rows([3], "vdcs", "dmc", **change), method="m", adapter="x")
    found = lines()
    assert {value(line): told in setting_text(line, found) for line in found} == {1: False, 3: True}


def test_tasks_may_have_their_own_repeats_but_not_their_own_sizes(rows, save, lines):
    save("a", rows([1]), rows([3], task="cheetah-run", action_repeat=4))
    save("b", rows([8], task="hopper-hop", size=[48, 48]), rows([9], task="toy-dot"))
    assert sorted(map(value, lines())) == [2, 8, 9]


def test_labels_pool_training_seeds_with_their_own_adapters(rows, save, lines, caplog):
    for seed, clean in enumerate([100, 300]):
        own = {"policy": f"runs/{seed}", "policy_hash": f"p{seed}", "training_seed": seed}
        adapted = rows([80] * (seed + 1), "vdcs", f"fit/{seed}", **own)
        save(str(seed), rows([clean] * 2, **own), adapted, method="DrQ", adapter="small")
    (line,) = lines("vdcs")
    assert (line.name, line.seeds(WALK), value(line, "recovery")) == ("DrQ + small", [2], 0.4)
    assert not caplog.text


def test_unlike_weights_do_not_share_a_name(rows, save, lines):
    save("a", rows([1], "vdcs"), rows([3], "vdcs", policy_hash="p1"))
    save("b", rows([1], "rain", "dmc", task="hopper-hop"))
    save("c", rows([1], "rain", "dmc", task="walker-run", adapter_hash="new"))
    assert [line.method for line in lines("vdcs")] == ["reference (p0)", "reference (p1)"]
    assert [line.adapter for line in lines("rain")] == ["dmc (dmc-1)", "dmc (new)"]


def test_a_method_trained_for_each_suite_is_named_by_it(rows, save, lines):
    for suite in ("vdcs", "rain"):
        for seed in (0, 1):
            own = {"policy_hash": f"{suite}{seed}", "training_seed": seed}
            save(f"{suite}{seed}", rows([1], **own), rows([1], suite, **own), method="SVEA")
    found = {line.method: line.seeds(WALK) for line in lines("clean")}
    assert found == {"SVEA (for rain)": [2], "SVEA (for vdcs)": [2]}


def test_adapters_that_share_a_label_and_a_policy_are_pooled_with_a_notice(
    rows, save, lines, caplog
):
    save("a", rows([1], "vdcs", "a"), rows([3], "vdcs", "b"), method="m", adapter="x")
    assert value(*lines()) == 2
    assert "pooled as seeds" in caplog.text


def test_a_users_code_may_have_changed_between_files(rows, save, lines):
    code = {"policy": "mine:act", "policy_hash": None, "training_seed": None}
    save("before", rows([1], **code))
    save("a", rows([3], **code))
    save("copy", rows([3], **code))
    assert sorted(map(value, lines())) == [1, 3]


def test_superseded_rows_never_count(rows, save, lines, caplog):
    old = save("a/episodes-1.jsonl", rows([5, 5, 5]))
    save("a/.superseded/1", rows([7], "rain"))
    new = save("a", rows([45]))
    assert list(map(value, lines())) == [45]
    assert [e.value for e in find_episodes([old, new])] == [45]
    assert "episodes-1.jsonl was superseded" in caplog.text
    new.rename(new.with_name("config.json"))  # stopped before any new row was written
    assert lines() == []


def test_a_users_own_numbered_files_count(rows, save, lines):
    save("shards/episodes-1.jsonl", rows([10]))
    second = save("shards/episodes-2.jsonl", rows([30], seed=1))
    second.with_name("E.JSONL").write_text("\n\n\n\n" + second.read_text())
    second.unlink()
    assert list(map(value, lines())) == [20]


def test_an_edited_environment_is_kept_apart_from_its_earlier_self(rows, save, lines):
    save("before", rows([5, 5], task="robot:make"))
    save("edited", rows([45, 45], task="robot:make"))
    save("more", rows([45, 45, 60], task="robot:make"))
    found = lines()
    assert list(map(value, found)) == [5, 50]
    assert "edited" in setting_text(found[1], found)


def test_a_run_counts_from_the_random_policy_of_its_own_file(rows, save, lines):
    for name, floor in (("a", 0), ("b", 60)):
        mine = {"task": "robot:make", "policy": name, "policy_hash": name}
        random = rows([floor], task="robot:make", baseline=True)
        save(name, rows([100], **mine), rows([80], "rain", **mine), random)
    assert [value(line, "recovery") for line in lines("rain")] == [0.8, 0.5]


@pytest.mark.parametrize("task", ["walker-walk", "robot:make"])
def test_a_baseline_that_ran_only_for_the_gate_changes_no_share(rows, save, lines, task):
    conditions = (
        rows([100], task=task),
        rows([80], "rain", task=task),
        rows([60], task=task, baseline=True),
    )
    path = save("a", *conditions)
    if task != "walker-walk":
        design = '{"design": {"fail_under": 0.9, "from_baseline": false}}'
        path.with_name("report.json").write_text(design)
    assert value(*lines("rain"), "recovery") == 0.8


@pytest.mark.parametrize(
    "change",
    [{"preprocess": "mine:wrap"}, {"shared_weather": True}, {"fallback": {"fallback": "hold"}}],
)
def test_preprocessing_weather_and_fallbacks_are_kept_apart(rows, save, lines, change):
    save("a", rows([10], "rain", "dmc"))
    save("b", rows([30], "rain", "dmc", **change))
    found = lines()
    assert list(map(value, found)) == [10, 30]
    assert next(iter(change)) in setting_text(found[1], found)


def test_success_at_any_step_has_a_column_where_it_differs(rows, save, lines):
    save("a", rows([1], success=False, success_once=False))
    assert our_sections(lines())[0].tables[0].heads[-2:] == ["Return", "Success"]
    save("a", rows([1], success=False, success_once=True))
    table = our_sections(lines())[0].tables[0]
    assert table.heads[-2:] == ["Success at the end", "Success at any step"]
    assert [cell.text for cell in table.rows[0][-2:]] == ["0%", "100%"]


def test_recovery_pairs_with_the_same_weights_on_their_own_scene(rows, save, lines):
    save("a", rows([900] * 3, scene="full"), rows([100, 300, 800]), rows([5], policy_hash="p1"))
    save("b", rows([50, 50], "vdcs", "dmc"), rows([7], "rain", seed=9))
    assert value(*lines("vdcs"), "recovery") == 0.25  # the third clean episode has no partner
    assert value(*lines("rain"), "recovery") is None


def test_a_clean_score_with_clips_serves_only_those_clips(rows, save, lines):
    for clips, clean in (("a/", 100), ("b/", 400)):
        own = {"task": "robodesk-tv", "backgrounds": clips}
        save(clips, rows([clean], **own), rows([50], "vdcs", **own))
    assert [value(line, "recovery") for line in lines("vdcs")] == [0.5, 0.125]


def test_a_random_policys_return_is_subtracted_and_is_no_method(rows, save, lines):
    own = {"task": "Pendulum-v1", "scene": "full"}
    random = rows([-1000, -1200], policy="random", policy_hash="random", baseline=True, **own)
    save("a", rows([-100, -100], **own), rows([-300, -400], "vdcs", **own), random)
    assert [value(line, "recovery") for line in lines()] == [None, 0.75]


def test_missing_tasks_success_and_harm_are_shown(rows, save, lines):
    lift, door = {"task": "robosuite-lift"}, {"task": "robosuite-door"}
    won = [rows([100], success=True, **lift), rows([300], success=False, **door)]
    save("a", *won, rows([50], adapter="dmc", success=False, **lift))
    (section,) = our_sections(lines())
    means, by_task, _ = section.tables
    assert means.heads[3:] == ["Tasks", "Seeds", "Episodes", "Return", "Success", "Recovery"]
    assert [[cell.text for cell in row[2:]] for row in means.groups[0]] == [
        ["none", "2 of 2", "1", "1", "200", "50%", "–"],
        ["dmc", "1 of 2", "1", "1", "50*", "0%*", "50.0%*"],
    ]
    assert [cell.text for cell in by_task.groups[0][0][3:]] == ["300", "0%", "100", "100%"]
    assert section.notes[0].startswith("Clean input may be worse behind dmc")


def test_harm_on_clean_input_is_asserted_only_where_its_interval_shows_it(save, rows, lines):
    save("a", rows([900, 910] * 20), rows([100, 110] * 20, adapter="dmc"))
    assert our_sections(lines())[0].notes[0].startswith("Clean input is worse behind dmc")


def test_rows_of_the_first_release_are_read():
    found = gather(find_episodes([Path(__file__).parents[2] / "formats" / "v1"]))
    assert {task for line in found for task in line.runs} == {"cartpole-swingup"}
