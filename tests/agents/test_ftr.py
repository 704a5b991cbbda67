"""FTR: its segments, its selector's losses, and its runs."""

import math

import numpy as np
import pytest
import torch

import allweather as aw
from allweather.agents.ftr import Sam2, plugins, register_segmenter, segments, selector
from allweather.agents.ftr.learner import decision_rewards
from allweather.compute.weights import Weights
from allweather.core.files import read_rows
from allweather.training import loop

OPTIONS = {"preset": "debug", "suite": "video-hard", "device": "cpu"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    out = tmp_path_factory.mktemp("base")
    return aw.train("drqv2", "toy-dot", out, preset="debug", scene="foreground", env_steps=60)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return aw.train("ftr", "toy-dot", tmp_path_factory.mktemp("ftr"), base_env_steps=60, **OPTIONS)


def boxes(*corners, side=10):
    masks = np.zeros((len(corners), side, side), bool)
    for mask, (top, left, bottom, right) in zip(masks, corners, strict=True):
        mask[top:bottom, left:right] = True
    return masks


def halves(frame):
    return boxes((0, 0, 16, 16), (16, 16, 32, 30), side=32)


def test_candidates_are_the_largest_that_lie_in_no_other():
    masks = boxes((0, 0, 2, 2), (0, 0, 4, 4), (0, 0, 10, 10), (3, 3, 6, 6), (9, 9, 10, 10))
    kept = segments.candidates(masks, (10, 10), (2, 50), 3)
    assert kept.sum((1, 2)).tolist() == [16, 9, 0]
    assert segments.candidates(masks, (10, 10), (2, 50), 1).sum() == 16
    assert not segments.candidates([], (10, 10), (2, 50), 2).any()
    with pytest.raises(aw.InputError, match=r"\(N, 8, 8\)"):
        segments.candidates(masks, (8, 8), (2, 50), 3)


def test_colours_are_segmented_followed_and_labelled():
    def scene(left):
        frame = np.full((16, 16, 3), 90, np.uint8)
        frame[2:5, left : left + 3] = frame[12:14, 12:14] = 250, 0, 0
        return frame

    masks = segments.colour_segments(scene(2))
    assert masks.sum((1, 2)).tolist() == [243, 9, 4]
    follow = segments.track_colours(scene(2), masks[1:2])
    for left in (4, 6):
        assert (follow(scene(left)) == boxes((2, left, 5, left + 3), side=16)[0]).all()
    info = {"mask": boxes((2, 2, 4, 5), side=16)[0] | boxes((12, 12, 13, 13), side=16)[0]}
    assert segments.oracle_labels(scene(2), masks, info).tolist() == [False, True, False]


def test_the_selectors_formulas():
    t = torch.tensor
    assert selector.scores(torch.ones(1, 1, 16), torch.full((1, 1, 16), 3.0)) == 3 * 4 / 2
    p, labels = t([[0.5, 0.9, 0.7, 0.1]]), t([[True, True, False, False]])
    assert selector.label_loss(p, labels).item() == pytest.approx((0.1 + 0.3) / 4)
    # The choice counts as it was drawn, and padding not at all.
    density = selector.log_prob(t([[0.5, 0]]), t([[0.7, 9]]), t([[True, False]]), 0.1)
    assert density.item() == pytest.approx(-2 - math.log(0.1 * math.sqrt(2 * math.pi)), abs=1e-5)
    loss = selector.clipped_policy_loss(t([2, 2, 0.5]).log(), t([1.0, -1, -1]))
    assert loss.item() == pytest.approx(-(1.2 - 2 - 0.8) / 3)
    loss = selector.clipped_value_loss(t([1.0, -1]), t([0.0, 0]), t([1.0, 1]))
    assert loss.item() == pytest.approx((0.8**2 + 2**2) / 4)
    assert decision_rewards([1, 2, 3, 4, 5], [0, 2, 3], interval=2) == [1.5, 1.5, 4.5]


def test_padding_is_never_chosen():
    masks = torch.from_numpy(boxes((0, 0, 4, 4), (0, 0, 0, 0)))[None]
    p, value = selector.Selector((10, 10), 4, 8)(torch.full((1, 10, 10, 3), 200).byte(), masks)
    assert (p[0, 0] > 0, p[0, 1], value.shape) == (True, 0, (1,))


@pytest.mark.parametrize(("p", "selections"), [(0.9, [0, 5, 10]), (0.1, list(range(11)))])
def test_it_selects_at_intervals_and_at_once_if_nothing_was_chosen(p, selections, run, monkeypatch):
    policy, steps, trackers, shown = aw.load_policy(run), [], [], []

    class Segmenter:
        def __call__(self, frame):
            steps.append((len(shown), frame[0, 0, 0]))
            return halves(frame)

        def track(self, frame, masks):
            trackers.append(len(masks))
            return lambda frame: np.uint8(255) * masks.any(0)

    monkeypatch.setattr(policy, "_segmenter", Segmenter())
    chances = torch.tensor([[p, 0, 0.9]]), torch.zeros(1)
    monkeypatch.setattr(policy.net.selector, "forward", lambda *_: chances)
    monkeypatch.setattr(policy, "_act", lambda stack: shown.append(stack) or np.zeros(2))
    for step in range(11):
        policy.act(np.full((32, 32, 3), step + 1, np.uint8))
    assert steps == [(step, max(step - 1, 1)) for step in selections]  # the oldest of three
    assert trackers == ([1, 1, 1] if p > 0.5 else [])
    assert [(frame[0, 0, 0], frame[-1, -1, 0]) for frame in shown[5]] == [
        (value, 0 if p > 0.5 else value) for value in (4, 5, 6)
    ]


def test_a_run_learns_from_labels_and_then_by_ppo_with_its_base_frozen(run):
    rows = [row for row in read_rows(run / "metrics.jsonl") if row["stage"] == "policy"]
    assert ("label_loss" in rows[0], "policy_loss" in rows[0]) == (True, False)
    assert "label_loss" not in rows[-1]
    assert any("policy_loss" in row for row in rows)
    trained = Weights.load(run / "policy.safetensors", "policy").part("base").tensors
    frozen = Weights.load(run / "base.safetensors", "base").tensors
    assert all(torch.equal(trained[name], tensor) for name, tensor in frozen.items())


def test_labels_are_learnt_from_even_if_one_round_outlasts_them(base, tmp_path):
    run = aw.train("ftr", "toy-dot", tmp_path, base=base, envs=8, **OPTIONS)
    assert "label_loss" in read_rows(run / "metrics.jsonl")[0]


def test_a_run_that_starts_from_oracle_labels_still_says_so(run, base, tmp_path):
    later = aw.train("ftr", "toy-dot", tmp_path, base=base, init=run, labeller="none", **OPTIONS)
    assert aw.load_policy(later).note == "oracle labels"


def test_a_broken_run_ends_as_an_unbroken_one(base, tmp_path, interrupt, monkeypatch):
    whole = aw.train("ftr", "toy-dot", tmp_path / "whole", base=base, **OPTIONS)
    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", 1)
    interrupt(loop, "train_step", nth=19)
    with pytest.raises(KeyboardInterrupt):
        aw.train("ftr", "toy-dot", tmp_path / "broken", base=base, **OPTIONS)
    broken = aw.train("ftr", "toy-dot", tmp_path / "broken", base=base, **OPTIONS)
    assert aw.load_policy(broken).hash == aw.load_policy(whole).hash


def test_scores_say_that_the_labels_were_an_oracles(run, tiny_adapter, tmp_path):
    options = {"suites": ["video-hard"], "episodes": 2, "video": False}
    both, singly = (
        aw.evaluate("toy-dot", run, tiny_adapter, batch=n, out=tmp_path / str(n), **options)
        for n in (2, 1)
    )
    assert sorted(map(str, both.rows)) == sorted(map(str, singly.rows))
    assert "oracle labels" in both.report.read_text()
    (tmp_path / "2" / "labels.json").write_text('{"format": 1, "method": "mine"}')
    page = aw.report([tmp_path / "2", run], tmp_path / "report")
    assert "ftr (oracle labels)" in page.read_text()
    assert "mine (oracle labels)" in page.with_name("tables.csv").read_text()


def test_a_users_callables_serve_and_no_file_imports_them(base, tmp_path, monkeypatch):
    def first(frame, masks, info):
        return np.arange(len(masks)) == 0

    monkeypatch.setattr(plugins, "_REGISTERED", {})
    run = aw.train(
        "ftr", "toy-dot", tmp_path, base=base, segmenter=halves, labeller=first, **OPTIONS
    )
    assert aw.load_policy(run).note is None
    ((_, name), _) = plugins._REGISTERED
    plugins._REGISTERED.clear()
    with pytest.raises(aw.InputError, match="register_segmenter"):
        aw.load_policy(run)
    register_segmenter(name, halves)
    assert aw.load_policy(run).act(np.zeros((32, 32, 3), np.uint8)).shape == (2,)


def test_what_does_not_suit_is_refused(base, tmp_path):
    full = aw.train("drqv2", "toy-dot", tmp_path / "full", preset="debug", env_steps=20)
    for options, message in [
        ({"base": full}, "--scene foreground"),
        ({"base": base, "size": 40}, "has the size"),
        ({"base": base, "segmenter": "sam3"}, "Unknown segmenter"),
        ({"base": base, "segmenter": lambda frame: []}, "no name of its own"),
        ({"base": base, "labeller": lambda *_: True}, "for each of"),
    ]:
        with pytest.raises(aw.InputError, match=message):
            aw.train("ftr", "toy-dot", tmp_path / "run", **OPTIONS | options)


@pytest.mark.slow
def test_sam2_finds_the_walker_and_follows_it():
    pytest.importorskip("transformers")
    env = aw.make("walker-walk", "video-hard", masks=True)
    frame, info = env.reset(seed=0)
    sam = Sam2(device="cpu")
    masks = segments.candidates(sam(frame), (84, 84), (100, 2000), 9)
    masks = masks[masks.any((1, 2))]
    chosen = masks[segments.oracle_labels(frame, masks, info)]
    follow, first = sam.track(frame, chosen), info["mask"]
    for _ in range(2):
        for _ in range(2):
            frame, *_, info = env.step(np.ones(6))
        union = follow(frame)

    def iou(mask):
        return (mask & info["mask"]).sum() / (mask | info["mask"]).sum()

    assert iou(union) > max(0.6, iou(first))
