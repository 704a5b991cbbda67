"""NAFNet, Restormer, PromptIR and AdaIR."""

import math

import numpy as np
import pytest
import torch

import allweather as aw
from allweather.adapter.models.generic import GENERIC_MODELS, adair, nafnet, restormer
from allweather.core.files import read_rows
from allweather.fitting import generic
from allweather.fitting.recipe import build_generic, resolve_recipe

TINY = {"width": 4, "blocks": (1, 0, 0, 1, 0), "batch_size": 4, "device": "cpu"}


@pytest.mark.parametrize(
    ("model", "millions"),
    [("nafnet", 17.11), ("restormer", 26.13), ("promptir", 35.59), ("adair", 28.78)],
)
def test_the_published_shapes_have_the_published_sizes(model, millions):
    with torch.device("meta"):
        net = build_generic(resolve_recipe("paper", {"model": model}), 0)
    assert sum(p.numel() for p in net.parameters()) == pytest.approx(1e6 * millions, rel=0.01)


@pytest.mark.parametrize("model", GENERIC_MODELS)
def test_a_fresh_one_returns_a_frame_of_any_size_as_it_is(model):
    x = 2 * torch.rand(1, 3, 21, 35) - 1
    assert torch.equal(build_generic(resolve_recipe("compact", {"model": model}), 0)(x), x)


def test_attention_is_between_channels():
    q = torch.tensor([[3.0, 4], [0, 2]]).view(1, 2, 1, 2)
    k = torch.tensor([[5.0, 0], [0, 7]]).view(1, 2, 1, 2)
    v = torch.tensor([[1.0, 10], [0, 0]]).view(1, 2, 1, 2)
    first, second = (1 / (1 + math.exp(2 * gap)) for gap in (0.8 - 0.6, 1 - 0))
    attended = restormer.channel_attention(q, k, v, torch.full((1, 1, 1), 2.0))
    assert attended.flatten().tolist() == pytest.approx([first, 10 * first, second, 10 * second])


def test_nafnets_gate_and_its_blocks_at_the_start():
    assert nafnet.gate(torch.tensor([[1.0, 2, 3, 4]])).tolist() == [[3, 8]]
    x = torch.rand(1, 4, 5, 5)
    assert torch.equal(nafnet.Block(4)(x), x)


def test_adairs_bands_are_those_of_the_fft_and_the_low_one_is_empty_at_84_px():
    x = torch.randn(1, 2, 256, 400)
    box = torch.zeros(256, 400)
    box[128 - 1 : 128 + 1, 200 - 2 : 200 + 2] = 1
    spectrum = torch.fft.fft2(x)
    expected = [torch.fft.ifft2(spectrum * torch.fft.ifftshift(m)).abs() for m in (box, 1 - box)]
    for ours, plain in zip(adair.split_bands(x, torch.tensor([[0.6, 0.7]])), expected, strict=True):
        assert torch.allclose(ours, plain, atol=1e-4)
    assert not adair.split_bands(x, torch.tensor([[0.4, 0.7]]))[0].any()
    low, high = adair.split_bands(x[..., :84, :84], torch.full((1, 2), 0.99))
    assert not low.any()
    assert torch.equal(high, x[..., :84, :84].abs())


def test_the_losses_and_the_schedule():
    image, clean, weight = torch.full((2, 3, 4, 4), 0.2), torch.zeros(2, 3, 4, 4), torch.ones(1)
    assert generic.restorer_loss("adair", image, clean, weight).item() == pytest.approx(0.1)
    loss = generic.restorer_loss("nafnet", image, clean, weight)
    assert loss.item() == pytest.approx(10 * math.log10(0.0101))
    rates = [generic.cosine_decay(progress, 0.1) for progress in (0.05, 0.1, 0.55, 1)]
    assert rates == pytest.approx([0.5, 1, 0.5, 0])


@pytest.mark.parametrize("model", GENERIC_MODELS)
def test_each_learns_loads_and_exports(model, small_data, tmp_path):
    path = aw.fit(small_data, tmp_path, model=model, suites=["haze"], steps=25, rate=0.02, **TINY)
    last = read_rows(tmp_path / "metrics.jsonl")[-1]
    assert last["restored_psnr"] > last["input_psnr"] + 1
    adapter = aw.Adapter.load(path)
    frames = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    assert (adapter.output, adapter.has_mask) == ("restored", False)
    assert np.array_equal(adapter(frames)[1], adapter(frames[1]))
    assert adapter(frames[0, :20, :, 0]).shape == (20, 32)
    exported = aw.Adapter.load(aw.export(path, tmp_path / "a.onnx").path)
    assert np.abs(exported(frames).astype(int) - adapter(frames)).max() <= 1


@pytest.mark.usefixtures("short_episodes", "no_page")
def test_one_repairs_the_foreground_scene_of_a_policy_that_knows_no_other(small_data, tmp_path):
    path = aw.fit(small_data, tmp_path / "fit", model="nafnet", steps=1, **TINY)
    options = {"episodes": 1, "video": False, "out": tmp_path / "scores"}
    rows = aw.evaluate("cartpole-swingup", "reference", path, **options).rows
    assert {(r["scene"], r["adapter_output"]) for r in rows if r["adapter"]} == {
        ("foreground", "restored")
    }


def test_a_broken_fit_ends_as_an_unbroken_one(small_data, tmp_path, interrupt):
    options = {"model": "restormer", "steps": 6, **TINY}
    whole = aw.fit(small_data, tmp_path / "whole", **options)
    interrupt(generic.GenericFit, "update", nth=5)
    with pytest.raises(KeyboardInterrupt):
        aw.fit(small_data, tmp_path / "broken", **options)
    broken = aw.fit(small_data, tmp_path / "broken", **options)
    assert aw.Adapter.load(broken).hash == aw.Adapter.load(whole).hash


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "foreground"}, "no mask"),
        ({"experts": 3}, "has no experts"),
        ({"width": 6}, "multiple of 4"),
        ({"policy": "random"}, "pixels alone"),
    ],
)
def test_what_it_lacks_is_refused(options, message, small_data, tmp_path):
    with pytest.raises(aw.InputError, match=message):
        aw.fit(small_data, tmp_path, model="adair", **options)


@pytest.mark.parametrize(("share", "validated"), [(0.5, 0), (1.0, 1)])
def test_a_fit_is_validated_on_a_scene_that_it_learns(share, validated):
    recipe = resolve_recipe("compact", {"foreground_share": share})
    assert recipe.for_validation.foreground_share == validated
