import dataclasses

import pytest
import torch
from PIL import Image

import allweather as aw
from allweather.corruptions.backgrounds import open_clips
from allweather.corruptions.generator import GeneratedClips
from allweather.fitting.batches import build_mix, make_batch, split_stills
from allweather.fitting.data import load_split, open_files
from allweather.fitting.recipe import PRESETS
from allweather.fitting.trainer import Trainer

RECIPE = dataclasses.replace(PRESETS["moe"], foreground_share=0)
BLUE = torch.tensor([0, 0, 255], dtype=torch.uint8).expand(1, 32, 32, 3)


def batch_of(suite, data):
    frames = load_split(open_files([data]), 0)[0].take(torch.arange(8))
    counts = {build_mix([suite])[-1]: 8}
    return make_batch(frames, counts, RECIPE, torch.Generator().manual_seed(0), BLUE)


def test_the_entries_of_suites():
    names = [entry.name for entry in build_mix(["clean", "rain", "color-hard", "storm"])]
    assert names[:4] == ["clean", "rain@0.6", "color-hard", "video-hard+rain@0.3-1+2 more"]
    assert len(names) == 10


def test_each_suite_has_an_equal_share_of_a_batch():
    trainer = Trainer(RECIPE, build_mix(["rain", "storm"]), 0, torch.device("cpu"))
    trainer.shares[2:] = 100
    assert trainer._balanced_shares() == pytest.approx([1 / 2] * 2 + [1 / 7] * 7)


def test_a_video_goes_behind_the_foreground_and_lightens_the_loss_there(small_data):
    batch = batch_of("video-hard", small_data)
    inside = batch.mask[:, 0] > 0
    assert torch.equal(batch.x[:, 0][inside], batch.clean[:, 0][inside])
    assert (batch.x[:, 0][~inside] == -1).all()
    assert (batch.weight[:, 0][inside].unique(), batch.weight[:, 0][~inside].unique()) == (1, 0.1)


def test_new_colours_change_the_input_alone(small_data):
    batch, plain = batch_of("color-hard", small_data), batch_of("clean", small_data)
    torch.testing.assert_close(batch[1:], plain[1:])
    assert ((batch.x - plain.x).abs() * batch.mask).sum() / batch.mask.sum() > 0.05
    assert (batch.x - plain.x).abs().mean() > 0.05


def test_the_targets_shake_with_the_frame(small_data):
    batch = batch_of("camera_shake", small_data)
    assert torch.equal(batch.x, batch.clean)
    assert not torch.equal(batch.mask, batch_of("clean", small_data).mask)


def test_a_folders_clips_are_split_again_for_validation(tmp_path):
    for number in range(8):
        (tmp_path / str(number)).mkdir()
        Image.new("L", (8, 8), number).save(tmp_path / str(number) / "0.png")
    train, held = split_stills(open_clips(tmp_path, "all"), 100, (8, 8))
    assert sorted([*train.unique(), *held.unique()]) == list(range(8))
    assert len(held.unique()) == 2


def test_fitting_never_opens_a_test_clip(small_data, tmp_path, monkeypatch):
    splits, open_clip = set(), GeneratedClips.open
    spy = lambda self, *args: splits.add(self.split) or open_clip(self, *args)  # noqa: E731
    monkeypatch.setattr(GeneratedClips, "open", spy)
    aw.fit(small_data, tmp_path, suites=["storm", "video-diverse"], steps=2, widths=(4, 4))
    assert splits == {"train"}
