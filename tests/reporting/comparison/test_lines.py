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
    save("a/episodes-1.jsonl", rows([1], **code))
    save("a", rows([3], **code))
    save("copy", rows([3], **code))
    assert sorted(map(value, lines())) == [1, 3]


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
    assert section.notes[0].startswith("Clean input is worse behind dmc")


def test_rows_of_the_first_release_are_read():
    found = gather(find_episodes([Path(__file__).parents[2] / "formats" / "v1"]))
    assert {task for line in found for task in line.runs} == {"cartpole-swingup"}
