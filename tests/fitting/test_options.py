"""Fitting without masks and on crops, and the paper's options and ablations."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image

import allweather as aw
from allweather.adapter.backends.network import load_net
from allweather.adapter.models.aco_moe import AcoMoe, Architecture
from allweather.adapter.models.frozen import Frozen
from allweather.adapter.models.monitor import evidence
from allweather.adapter.runtime import load_weights
from allweather.cli import main
from allweather.compute.weights import Weights
from allweather.core.files import read_json, read_rows
from allweather.data.episodes import EpisodeFile, write_episodes
from allweather.fitting.batches import CLEAN, make_batch
from allweather.fitting.data import Frames, load_split, open_files
from allweather.fitting.recipe import PRESETS, resolve_recipe
from allweather.fitting.trainer import Trainer

TINY = {"widths": (8, 8), "batch_size": 4, "steps": 4, "suites": ["haze"]}
FRAMES = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)
MASKS = FRAMES[..., 0] > 127


def write(path, header=None, count=4, **columns):
    with write_episodes(path, header or {}) as add:
        for _ in range(count):
            add({"frames": FRAMES, **columns})
    return path


def test_without_masks_only_the_repair_is_learnt(tmp_path):
    data = write(tmp_path / "e.h5")
    path = aw.fit(data, tmp_path / "run", **TINY | {"steps": 60})
    first, *_, last = read_rows(tmp_path / "run" / "metrics.jsonl")
    assert last["restored_psnr"] > first["restored_psnr"] + 1
    adapter = aw.Adapter.load(path)
    outputs = adapter.outputs(FRAMES)
    assert (adapter.output, outputs.mask, outputs.foreground) == ("restored", None, None)
    with pytest.raises(aw.InputError, match="has no mask"):
        adapter.with_output("foreground")
    with pytest.raises(aw.InputError, match="video-hard needs masks"):
        aw.fit(data, tmp_path / "other", suites=["video-hard"])
    with pytest.raises(aw.InputError, match="foreground_weight, need masks"):
        aw.fit(data, tmp_path / "other", foreground_weight=3)


@pytest.mark.parametrize("masks", [MASKS[:5], MASKS[:, :8]])
def test_masks_that_do_not_match_their_frames(tmp_path, masks):
    with pytest.raises(aw.InputError, match="has masks of shape"):
        aw.fit(write(tmp_path / "e.h5", masks=masks), tmp_path / "run", **TINY)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("header", "episodes"), [({"groups": [0, 1, 0, 1]}, 2), ({"held_out": [0, 1, 3]}, 3)]
)
def test_a_header_can_steer_the_split(tmp_path, header, episodes):
    assert (
        len(load_split(open_files([write(tmp_path / "e.h5", header)]), 0)[1].full) == 6 * episodes
    )


def test_large_frames_are_cropped_with_their_targets_and_often_on_the_mask():
    y, x = torch.meshgrid(torch.arange(100), torch.arange(200), indexing="ij")
    full = torch.stack([y, x, 0 * x], -1).to(torch.uint8).expand(50, -1, -1, -1)
    frames = Frames(full, masks=((y == 70) & (x == 30)).expand(50, -1, -1))
    recipe = dataclasses.replace(PRESETS["moe"], crop=16, foreground_share=0)
    batch = make_batch(frames, {CLEAN: 50}, recipe, torch.Generator().manual_seed(0))
    seen = (127.5 * (batch.x + 1)).round()
    assert seen.shape == (200, 3, 16, 16)
    assert (seen[:, 0].diff(dim=1) == 1).all()
    assert (seen[:, 1].diff(dim=2) == 1).all()
    assert torch.equal(batch.mask[:, 0] > 0, (seen[:, 0] == 70) & (seen[:, 1] == 30))
    assert batch.mask.sum() == pytest.approx(100, abs=25)


def test_fixed_tuples_are_learnt_as_they_are_and_their_modes_are_not_loaded(tmp_path):
    data = write(tmp_path / "e.h5", masks=MASKS, degraded=255 - FRAMES, modes=np.arange(6))
    frames = load_split(open_files([data]), 0)[0].take(torch.arange(6))
    batch = make_batch(frames, {CLEAN: 6}, PRESETS["paper"], torch.Generator())
    torch.testing.assert_close(batch.x, -batch.clean)
    adapter = aw.Adapter.load(aw.fit(data, tmp_path / "run", **TINY))
    assert list(adapter.provenance["validation"]["mask_iou_by_mode"]) == ["stored"]


def test_collect_writes_fixed_tuples_of_the_same_episodes(tmp_path):
    def collect(name, **options):
        options |= {"frames": 8, "episode_steps": 3}
        path = aw.collect("cartpole-swingup", "reference", tmp_path / name, **options)
        return next(EpisodeFile(path).read())

    plain, tuples = collect("plain.h5"), collect("tuples.h5", tuples="video-hard+low_light")
    np.testing.assert_equal({name: tuples[name] for name in plain}, plain)
    assert tuples["audit_mode"].tolist() == [b"video-hard+low_light"] * 4
    inside = tuples["masks"]
    assert tuples["degraded"][inside].mean() < 0.6 * tuples["frames"][inside].mean()


def test_each_task_learns_its_own_mask(tmp_path):
    data = [
        write(tmp_path / "a.h5", {"task": "a"}, masks=MASKS),
        write(tmp_path / "b.h5", {"task": "b"}, masks=~MASKS),
    ]
    options = {"steps": 100, "suites": ["clean"], "unshuffle": 1, "foreground_share": 0}
    path = aw.fit(data, tmp_path / "run", task_heads=True, **TINY | options)
    for task, truth in (("a", MASKS), ("b", ~MASKS)):
        assert ((aw.Adapter.load(path, task=task).outputs(FRAMES).mask > 0.5) == truth).mean() > 0.9
    with pytest.raises(aw.InputError, match="a mask head for each of a, b"):
        aw.Adapter.load(path)

    exported = aw.export(path, tmp_path / "a.onnx", task="a").path
    for task, truth in ((None, MASKS), ("b", ~MASKS)):
        mask = aw.Adapter.load(exported, task=task).outputs(FRAMES).mask
        assert ((mask > 0.5) == truth).mean() > 0.9
    Image.fromarray(FRAMES[0]).save(tmp_path / "in.png")
    assert aw.restore(tmp_path / "in.png", tmp_path / "out.png", path, task="b").frames == 1


def test_a_specialist_stays_frozen_and_gives_the_first_experts_repair(tmp_path):
    data = write(tmp_path / "e.h5", masks=MASKS)
    special = aw.fit(data, tmp_path / "special", preset="moe", **TINY)
    path = aw.fit(data, tmp_path / "run", specialist=special, experts=2, **TINY)
    net, alone = (load_net(Weights.load(p, "adapter")) for p in (path, special))
    alone.monitor = None
    torch.testing.assert_close(net.specialist.state_dict(), alone.state_dict())
    x = torch.rand(2, 3, 16, 16)
    for expert, gather in ((0, False), (0, True), (1, False), (1, True)):
        net.router[-1].bias.data = 1e3 * torch.eye(2)[expert]
        same = torch.allclose(Frozen(net, gather)(x).restored, Frozen(alone)(x).restored, atol=1e-4)
        assert same == (expert == 0)

    shares = aw.Adapter.load(path).provenance["validation"]["experts_by_mode"]
    assert {name: sum(row) for name, row in shares.items()} == pytest.approx(
        {"clean": 1, "haze@0.6": 1}
    )
    assert Image.open(tmp_path / "run" / "experts.png").width > 300
    with pytest.raises(aw.InputError, match="cannot be built on"):
        aw.fit(data, tmp_path / "other", specialist=path, **TINY)


def test_a_specialist_has_one_expert(trained, tmp_path):
    data, first = trained
    with pytest.raises(aw.InputError, match="must be ACO-MoE with one expert"):
        aw.fit(data, tmp_path / "run", specialist=first, **TINY)


def test_the_single_expert_has_the_parameters_of_all_nine():
    shape = dataclasses.replace(PRESETS["paper"], ablation="single-expert").architecture
    count = sum(p.numel() for p in AcoMoe(shape).parameters())
    assert (shape.experts, count) == (1, pytest.approx(4_890_379, rel=0.01))


def test_ablations_and_the_foreground_weight_set_the_terms_of_the_loss():
    def loss(ablation, **settings):
        recipe = resolve_recipe("moe", {"widths": (4, 4), "ablation": ablation, **settings})
        trainer = Trainer(recipe, [CLEAN], 0, torch.device("cpu"))
        head = trainer.net.experts[0].decoders[0].head.requires_grad_(False)
        head.weight.zero_(), head.bias.zero_()  # ô = x and m = ½
        zeros = torch.zeros(2, 3, 8, 8)
        targets = zeros + 0.25, zeros, zeros[:, :1], zeros[:, :1] + 1, torch.zeros(2).long()
        return trainer._losses_and_gradients(zeros, *targets)[0].item()

    restored, mask, foreground = 0.25, np.log(2), 0.5
    assert loss("none") == pytest.approx(restored + mask + foreground)
    assert loss("mask-only") == pytest.approx(mask + foreground)
    assert loss("rgb-only") == pytest.approx(restored + foreground)
    assert loss("none", foreground_weight=3) == pytest.approx(restored + 3 * (mask + foreground))
    assert loss("rgb-only", foreground_weight=3) == pytest.approx(restored + 3 * foreground)


def test_the_masked_output_is_the_input_under_the_mask(walker_frames):
    wet = aw.corrupt(walker_frames[:2], "snow", seed=0)
    adapter = aw.Adapter.load("dmc", output="masked", device="cpu")
    assert np.abs(adapter(wet) - wet * adapter.outputs(wet).mask[..., None]).max() <= 0.51


@pytest.mark.parametrize("preset", PRESETS)
def test_no_pixel_is_felt_beyond_the_reach(preset):
    shape = Architecture(**vars(PRESETS[preset].architecture) | {"experts": 1})
    x = torch.randn(1, 3, 16, 512, requires_grad=True)
    AcoMoe(shape).eval()(x).mask_logit[..., 256 : 256 + shape.stride].sum().backward()
    felt = x.grad.abs().sum((0, 1, 2)).nonzero()
    assert shape.reach / 2 < 256 - felt.min() <= shape.reach
    assert felt.max() - (255 + shape.stride) <= shape.reach


@pytest.fixture
def trained(tmp_path):
    """Episodes, and an adapter whose shape is no preset's."""
    data = write(tmp_path / "e.h5", masks=MASKS)
    return data, aw.fit(data, tmp_path / "first", experts=2, **TINY)


def test_init_brings_its_weights_and_its_shape(trained, tmp_path, capsys):
    data, first = trained
    flags = f"--data {data} --init {first} --steps 2 --batch-size 4 --suites haze --rate 0"
    assert main(["fit", *flags.split(), "--out", str(tmp_path / "run")]) == 0
    assert "widths=(8, 8), experts=2" in capsys.readouterr().err
    old, new = (load_weights(path) for path in (first, tmp_path / "run"))
    config = read_json(tmp_path / "run" / "config.json")["config"]
    assert config.items() >= {"init": old.hash, **old.config["architecture"]}.items()
    assert new.config["architecture"] == old.config["architecture"]
    assert new.provenance["init"] == old.provenance
    before, after = (dict(load_net(w).experts.named_parameters()) for w in (old, new))
    torch.testing.assert_close(after, before)
    with pytest.raises(aw.InputError, match="init was"):
        aw.fit(data, tmp_path / "run", init=tmp_path / "run", rate=0, **TINY | {"steps": 2})


def test_settings_that_conflict_with_init_are_refused(trained, tmp_path, capsys):
    (data, first), out = trained, tmp_path / "run"
    assert resolve_recipe("paper", {"init": first, "widths": [8, 8]}).experts == 2
    for settings, message in [
        ({"experts": 1}, "has experts=2, and init keeps its shape; got experts=1"),
        ({"ablation": "single-expert"}, "init fixes the shape"),
        ({"task_heads": True}, "init fixes the shape"),
    ]:
        with pytest.raises(aw.InputError, match=message):
            aw.fit(data, out, init=first, **settings)
    assert main(f"fit --data {data} --init {first} --widths 4 4 --out {out}".split()) == 2
    assert "has widths=(8, 8)" in capsys.readouterr().err
    assert not out.exists()


def test_the_monitor_learns_on_whole_frames(tmp_path, monkeypatch):
    sizes = set()
    monkeypatch.setattr(
        "allweather.fitting.moe.evidence",
        lambda x, *others: sizes.add(x.shape[2:]) or evidence(x, *others),
    )
    data = write(tmp_path / "e.h5", frames=FRAMES.repeat(2, 1).repeat(2, 2))
    aw.fit(data, tmp_path / "run", crop=16, **TINY)
    assert sizes == {(32, 32)}
