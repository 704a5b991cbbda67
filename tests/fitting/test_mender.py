"""The Mender, its streams, its losses, and fits that do no harm."""

import dataclasses
import json
import logging

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import allweather as aw
from allweather.adapter.models.aco_moe import Repair
from allweather.adapter.models.mender import Mended, Mender, MenderShape, resample
from allweather.compute.weights import Weights
from allweather.core.files import read_rows
from allweather.data.episodes import write_episodes
from allweather.fitting.batches import CLEAN, Batch, build_mix
from allweather.fitting.data import Frames
from allweather.fitting.harm import SHUT, Trials
from allweather.fitting.losses import ERROR_FLOOR, gate_error, pixel_error
from allweather.fitting.mending import MenderFit, with_variants
from allweather.fitting.perceptual import feature_distance
from allweather.fitting.recipe import PRESETS, resolve_recipe
from allweather.fitting.streams import Streams

SHAPE = MenderShape((8, 8), 16, 4, False)
RECIPE = dataclasses.replace(PRESETS["compact"], foreground_share=0)
CPU = torch.device("cpu")


def scenes(count, size, seed=0):
    """Smooth pictures with a dark floor, (N, H, W, 3) uint8."""
    coarse = torch.rand(count, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    coarse[:, :, 2] /= 8
    return (255 * F.interpolate(coarse, size, mode="bilinear")).byte().permute(0, 2, 3, 1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two cameras of unlike sizes."""
    path = tmp_path_factory.mktemp("mender") / "frames.h5"
    with write_episodes(path, {"groups": [n // 2 for n in range(40)]}) as add:
        for number in range(40):
            frame = scenes(1, [(16, 16), (24, 32)][number % 2], number)
            add({"frames": frame.repeat(4, 1, 1, 1).numpy()})
    return path


@pytest.mark.parametrize("size", [(16, 16), (9, 13), (61, 47)])
def test_a_fresh_network_is_the_identity_at_any_size(size):
    net, memory = Mender(SHAPE).eval(), None
    for x in 2 * torch.rand(2, 1, 3, *size) - 1:
        mended = net(x, memory)
        memory = mended.memory
        assert torch.equal(mended.repair.restored, x)


@pytest.mark.parametrize("size", [(6, 10), (40, 50)])
def test_resampling_is_pytorchs(size):
    x = torch.rand(2, 3, 17, 23)
    plain = F.interpolate(x, size, mode="bilinear", antialias=True)
    torch.testing.assert_close(resample(x, size), plain, atol=1e-5, rtol=0)


def test_the_losses_by_hand():
    clean, one = torch.zeros(1, 3, 16, 16), torch.ones(())
    assert pixel_error(clean + (15 * ERROR_FLOOR) ** 0.5, clean, one) == pytest.approx(3)
    # A repair that halves the error is worth ln 4, and one that doubles it costs as much.
    for error, loss in ((0.1, np.log1p(np.exp(-1))), (0.4, np.log1p(np.exp(1)))):
        found = gate_error(torch.ones(1), clean + error, clean + 0.2, clean, one)
        assert found == pytest.approx(np.log(4) * loss, rel=1e-4)


def test_a_stream_follows_its_episode_and_starts_without_memory():
    levels = torch.arange(30, dtype=torch.uint8)
    frames = Frames(levels.view(-1, 1, 1, 1).expand(30, 16, 20, 3), ahead=4 - torch.arange(30) % 5)
    streams, rng = Streams(frames, [CLEAN], RECIPE, SHAPE, 2, CPU), np.random.default_rng(0)
    net, carried = Mender(SHAPE).eval(), 0
    for _ in range(60):
        step = streams.step([1], rng)
        for row, x, last, small in zip(step.rows, step.batch.x, *step.memory, strict=True):
            assert x.shape == (3, 16, 16)
            assert (127.5 * (x + 1)).round().unique().tolist() == [row]
            if small.any():
                carried += 1
                assert row % 5
                assert (127.5 * (last + 1)).round().unique().tolist() == [row - 1]
        streams.remember(step.members, net(step.batch.x, step.memory).memory)
    assert 30 < carried < 110


def test_streams_show_severities_from_zero_up_and_keep_grey_cameras_grey():
    frames = Frames(torch.full((4, 16, 16, 3), 200, dtype=torch.uint8))
    (_, dark), rng = build_mix(["low_light"]), np.random.default_rng(0)
    x = Streams(frames, [dark], RECIPE, SHAPE, 200, CPU).step([1], rng).batch.x
    severities = (1 - 127.5 * (x + 1).mean((1, 2, 3)) / 200) / 0.8
    assert severities.min() < 0.1 < 0.95 < severities.max()
    assert torch.equal(x[:, 0], x[:, 2])


def test_darkness_is_also_learnt_without_noise_and_clean_frames_never_fill_a_batch():
    shares = {
        e.name: share for e, share in zip(*with_variants(build_mix(["low_light"])), strict=True)
    }
    assert shares == pytest.approx({"clean": 0.2, "low_light@0.7": 1 / 2.3, "dim@0.7": 0.3 / 2.3})


def trials(**entries):
    """Each entry is the input's error, the repair's and the gate's logit."""
    found = Trials(has_masks=False)
    for name, (before, after, logit) in entries.items():
        clean = torch.zeros(1, 3, 8, 8)
        batch = Batch(clean + before, clean, *[None] * 4)
        repair = Repair(clean + after, *[None] * 3)
        found.add(name, batch, Mended(repair, None, None, torch.tensor([logit]), None))
    return found


def test_the_gate_is_lowered_until_nothing_is_harmed():
    helps = (0.2, 0.02, 9.0)
    assert trials(clean=(0, 0.1, -1.0), rain=helps).safe_lowering() == 0
    assert trials(clean=(0, 0.1, 0.5), rain=helps).safe_lowering() == 1.5
    assert trials(clean=(0, 0, 0.0), rain=helps, jpeg=(0.02, 0.04, 2.0)).safe_lowering() == 3
    assert trials(clean=(0, 0.1, 9.0), rain=helps).safe_lowering() == SHUT
    scores = trials(clean=(0, 0.1, -1.0), rain=helps).metrics(0)
    assert (scores["input_psnr"], scores["restored_psnr"]) == pytest.approx((20, 40), abs=1e-3)


def test_clean_frames_get_a_margin_where_that_is_cheap():
    touched = (0, 0.006, 1.0)  # 50 dB, 53 at a lowering of 0.5, and 56 at 1
    assert trials(clean=touched, rain=(0.2, 0.02, 9.0)).safe_lowering() == 1
    assert trials(clean=touched, rain=(0.2, 0.02, 1.0)).safe_lowering() == 0


def test_a_fit_that_is_too_short_says_so_and_changes_nothing(data, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        adapter = aw.Adapter.load(aw.fit(data, tmp_path, steps=2, widths=(8, 8)))
    assert "too short to help" in caplog.text
    wet = aw.corrupt(scenes(1, (30, 41))[0].numpy(), "snow", seed=0)
    np.testing.assert_array_equal(adapter(wet), wet)


def test_it_learns_each_camera_at_its_own_size_and_leaves_clean_frames_alone(data, tmp_path):
    options = {"suites": ["haze"], "steps": 200, "widths": (16, 16), "detail": 0, "monitor": False}
    adapter = aw.Adapter.load(aw.fit(data, tmp_path, **options))
    for size in ((16, 16), (24, 32), (50, 70)):
        clean = scenes(8, size, seed=99).numpy()
        hazy = aw.corrupt(clean, "haze", seed=0)
        before, after, passed = (
            np.abs(frames.astype(int) - clean).mean()
            for frames in (hazy, adapter(hazy), adapter(clean))
        )
        assert after < 0.7 * before
        assert passed < 1.5
    assert len(read_rows(tmp_path / "metrics.jsonl")) == 4


def test_a_resumed_fit_ends_with_the_weights_of_an_unbroken_one(data, tmp_path, monkeypatch):
    options = {"steps": 10, "widths": (8, 8), "batch_size": 2}
    whole = Weights.load(aw.fit(data, tmp_path / "whole", **options), "adapter")
    update = MenderFit.update

    def stopping(self, step, progress):
        if step == 6:
            raise KeyboardInterrupt
        return update(self, step, progress)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(MenderFit, "update", stopping)
        aw.fit(data, tmp_path / "broken", **options)
    resumed = Weights.load(aw.fit(data, tmp_path / "broken", **options), "adapter")
    torch.testing.assert_close(resumed.tensors, whole.tensors, atol=0, rtol=0)


def test_settings_and_stored_runs_choose_the_network(data, tmp_path):
    assert resolve_recipe("compact", {"experts": 3}) == dataclasses.replace(
        PRESETS["moe"], experts=3
    )
    assert resolve_recipe("compact", {"init": "robosuite"}).model == "moe"
    with pytest.raises(aw.InputError, match="has no detail"):
        resolve_recipe("paper", {"detail": 8})
    options = {"steps": 2, "widths": (4, 4), "monitor": False}
    stored = aw.fit(data, tmp_path, preset="moe", **options).read_bytes()
    config = json.loads((tmp_path / "config.json").read_text())
    del config["config"]["model"]  # as the release wrote it
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert aw.fit(data, tmp_path, **options).read_bytes() == stored


def test_the_distance_of_features_is_their_mean_cosine_distance():
    ours, true = torch.tensor([[[3.0, 1], [4, 0]], [[5, 2], [0, 0]]])[:, None, :, None]
    assert feature_distance([ours, true], [true, true]).item() == pytest.approx(0.4 / 2 / 2)


@pytest.mark.slow
def test_a_feature_weight_trains_through_a_resnet(small_data, tmp_path):
    def first_loss(weight):
        aw.fit(small_data, tmp_path / str(weight), steps=2, feature_weight=weight, monitor=False)
        return read_rows(tmp_path / str(weight) / "metrics.jsonl")[0]["loss"]

    without, once, twice = map(first_loss, (0, 4, 8))
    assert twice - once == pytest.approx(once - without, rel=0.01)
    assert once > without + 0.1
