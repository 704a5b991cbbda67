import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image
from torch.autograd.graph import get_gradient_edge

import allweather as aw
from allweather.compute.weights import Weights
from allweather.core.files import read_rows
from allweather.data.episodes import write_episodes
from allweather.fitting.batches import CLEAN, allocate, build_mix, make_batch
from allweather.fitting.data import DataSpec, load_split, open_files
from allweather.fitting.mending import MenderFit
from allweather.fitting.recipe import PRESETS
from allweather.fitting.trainer import Trainer, check_memory
from allweather.fitting.validation import mask_iou, psnr
from allweather.workflows.fit import resolve

TINY = {"widths": (16, 16), "batch_size": 8}


def test_an_adapter_learns(small_data, tmp_path, device):
    path = aw.fit(small_data, tmp_path, steps=160, device=str(device), **TINY)
    first, *_, last = read_rows(tmp_path / "metrics.jsonl")
    assert first["mask_iou"] < 0.2 < 0.7 < last["mask_iou"]
    assert (first["updates"], last["updates"]) == (16, 160)
    assert Image.open(tmp_path / "panels" / "03.png").width > 8 * 168

    wet, info = aw.make("cartpole-swingup", "haze", size=32, masks=True).reset(seed=0)
    restored = aw.Adapter.load(path, output="restored")(wet).astype(int)
    assert (
        np.abs(restored - info["clean"]).mean() < np.abs(wet - info["clean"].astype(int)).mean() / 2
    )


def test_a_resumed_fit_equals_an_unbroken_one(small_data, tmp_path, interrupt):
    options = {"widths": (4, 4), "batch_size": 2, "suites": ["haze", "rain"]}

    def fit(name):
        return aw.fit(small_data, tmp_path / name, steps=64, device="cpu", **options)

    def log(name):
        return [row | {"seconds": 0} for row in read_rows(tmp_path / name / "metrics.jsonl")]

    unbroken = fit("unbroken")
    interrupt(MenderFit, "update", nth=44)
    with pytest.raises(KeyboardInterrupt):
        fit("broken")
    assert Weights.load(fit("broken"), "adapter").hash == Weights.load(unbroken, "adapter").hash
    assert log("broken") == log("unbroken")
    with pytest.raises(aw.InputError, match="steps was 64, now 65"):
        aw.fit(small_data, tmp_path / "broken", steps=65, **options)


def test_a_fit_of_fewer_steps_than_validations_resumes_alike(small_data, tmp_path, interrupt):
    def validated(name):
        aw.fit(small_data, tmp_path / name, steps=2, suites=["haze"], experts=2, **TINY)
        return [row["updates"] for row in read_rows(tmp_path / name / "metrics.jsonl")]

    interrupt(Trainer, "update", nth=2)
    with pytest.raises(KeyboardInterrupt):
        validated("broken")
    assert validated("broken") == validated("unbroken") == [0, 1, 2]


def test_a_fit_is_not_reused_after_its_suite_was_edited(small_data, tmp_path):
    suite = tmp_path / "mine.toml"
    options = {"out": tmp_path / "run", "steps": 1, "suites": [str(suite)], **TINY}
    suite.write_text('modes = ["haze"]')
    aw.fit(small_data, **options)
    suite.write_text('modes = ["rain"]')
    with pytest.raises(aw.InputError, match=r"the content of .*mine\.toml was"):
        aw.fit(small_data, **options)


def test_a_fit_that_is_told_to_save_and_stop_loses_no_update(small_data, tmp_path, monkeypatch):
    answers = iter([False] * 3 + [True])
    monkeypatch.setattr("allweather.fitting.loop.SAVE_AND_STOP.is_set", lambda: next(answers))
    with pytest.raises(KeyboardInterrupt):
        aw.fit(small_data, tmp_path, steps=64, suites=["haze"], **TINY)
    assert Weights.load(tmp_path / "checkpoint.safetensors", "checkpoint").config["updates"] == 3


def test_a_budget_in_minutes(small_data, tmp_path, monkeypatch):
    clock, update = [0.0], MenderFit.update

    def one_second_update(*args):
        clock[0] += 1
        return update(*args)

    monkeypatch.setattr(MenderFit, "update", one_second_update)
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    path = aw.fit(small_data, tmp_path, minutes=0.25, suites=["haze"], **TINY)
    assert aw.Adapter.load(path).provenance["budget"]["updates"] == 15


def test_the_paper_preset_trains_every_expert(small_data):
    recipe = dataclasses.replace(PRESETS["paper"], batch_size=2)
    trainer = Trainer(recipe, build_mix(["vdcs"]), 0, torch.device("cpu"))
    trainer.update(load_split(open_files([small_data]), 0)[0], 0, 0.0)
    for part in (*trainer.net.experts, trainer.net.router):
        assert next(part.parameters()).grad.abs().sum() > 0


def test_the_memory_check_leaves_no_graph_to_spoil_a_cuda_capture(monkeypatch):
    net = Trainer(PRESETS["moe"], [CLEAN], 0, torch.device("cpu")).net
    monkeypatch.setattr("allweather.fitting.trainer.build_net", lambda *_: net)
    check_memory(PRESETS["moe"], (32, 32), torch.device("cpu"))
    weight = next(net.parameters())
    get_gradient_edge(weight).node.metadata["seen"] = True
    assert "seen" not in get_gradient_edge(weight).node.metadata


def test_the_split_is_by_episode(tmp_path):
    with write_episodes(tmp_path / "e.h5", {}) as add:
        for number in range(20):
            frames = np.full((3 + number, 8, 8, 3), number, np.uint8)
            add({"frames": frames, "foreground": frames, "masks": frames[..., 0] > 0})
    train, held = load_split(open_files([tmp_path / "e.h5"]), seed=0)
    trained_on, held_out = (set(part.full.unique().tolist()) for part in (train, held))
    assert (len(held_out), trained_on) == (2, set(range(20)) - held_out)
    assert len(held.full) == sum(3 + number for number in held_out)


def test_flips_move_all_four_images_together_and_both_scenes_appear(small_data):
    frames = load_split(open_files([small_data]), 0)[0].take(torch.zeros(64, dtype=torch.long))
    batch = make_batch(frames, {CLEAN: 64}, PRESETS["paper"], torch.Generator().manual_seed(0))
    assert torch.equal(batch.x, batch.clean)
    assert torch.equal(batch.mask[:, 0] > 0, batch.foreground.amax(1) > -1)
    triples = {
        tuple(image.numpy().tobytes() for image in images)
        for images in zip(*batch[:4], strict=True)
    }
    assert len(triples) == 2 * 2


def test_allocating_is_exact_in_total_and_right_on_average():
    rng = np.random.default_rng(0)
    counts = np.array([allocate([1, 2, 7], 4, rng) for _ in range(4000)])
    assert (counts.sum(1) == 4).all()
    assert counts.mean(0) == pytest.approx([0.4, 0.8, 2.8], abs=0.03)


def test_scores_on_hand_worked_values():
    masks = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]]).bool().view(2, 1, 1, 1, 4)
    assert mask_iou(*masks).item() == 0.5
    assert psnr(torch.full((1, 3, 2, 2), 0.2), torch.zeros(1, 3, 2, 2)).item() == pytest.approx(20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "papr"}, "Did you mean paper"),
        ({"expert": 3}, "Did you mean experts"),
        ({"steps": 0}, "steps must be"),
        ({"widths": (8,)}, "widths must be a list of 2 to 8, each a whole number from 1 to 1024"),
        ({"ablation": "mask_only"}, "Did you mean mask-only"),
        ({"output": "restore"}, "Did you mean restored"),
        ({"data": []}, "at least one episode file"),
        ({"data": DataSpec((32, 32), True)}, "only describes frames"),
        ({"minutes": -1}, "minutes must be"),
        ({"minutes": 1, "steps": 5}, "not both"),
        ({"suites": ["fog"]}, "Unknown suite"),
        ({"device": "tpu"}, "Unknown device"),
        ({"batch_size": 10**9}, "Set --batch-size to"),
        ({"data": "missing.h5"}, "no episode file"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(small_data, tmp_path, options, message):
    with pytest.raises(aw.InputError, match=message):
        aw.fit(**{"data": small_data, "out": tmp_path / "run"} | options)
    assert not (tmp_path / "run").exists()


def test_frames_to_come_give_the_plan_of_their_file(small_data, tmp_path, caplog):
    caplog.set_level("INFO")
    generator = torch.get_rng_state()
    spec = DataSpec((32, 32), True, "cartpole-swingup")
    early, mixed, late = (
        resolve(data, tmp_path / "run", task_heads=True, **TINY)
        for data in (spec, [small_data, spec], small_data)
    )
    assert early == mixed == dataclasses.replace(late, source=None)
    assert (early.recipe.widths, early.output) == ((16, 16), "foreground")
    assert torch.equal(torch.get_rng_state(), generator)
    assert not caplog.text
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suites": ["color-hard"]}, "color-hard needs masks"),
        ({"output": "masked"}, "masked output needs masks"),
        ({"ablation": "rgb-only"}, "need masks"),
        ({"task_heads": True}, "name their task"),
        ({"backgrounds": "clips"}, "replaces no background"),
        ({"data": [DataSpec((32, 32), True), DataSpec((32, 48), False)]}, "would differ"),
    ],
)
def test_a_fit_is_checked_before_its_frames_exist(options, message):
    with pytest.raises(aw.InputError, match=message):
        resolve(**{"data": DataSpec((32, 32), False), "out": "run"} | options)
