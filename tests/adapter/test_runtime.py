import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image

import allweather as aw
from allweather.compute.weights import SHIPPED, Weights
from allweather.corruptions.operators import VDCS


@pytest.fixture(scope="module")
def adapter():
    return aw.Adapter.load("dmc", device="cpu")


@pytest.mark.parametrize("task", ["walker-walk", "cartpole-swingup"])
@pytest.mark.parametrize("scene", ["full", "foreground"])
def test_the_shipped_adapter_repairs_each_corruption(adapter, task, scene):
    env = aw.make(task, scene=scene, masks=True)
    infos = [env.reset(seed=seed)[1] for seed in range(4)]
    clean, true, mask = (
        np.stack([i[key] for i in infos]) for key in ("clean", "foreground", "mask")
    )
    for name in (operator.name for operator in VDCS):
        wet = aw.corrupt(clean, name, seed=0).astype(int)
        outputs = adapter.outputs(wet.astype(np.uint8))
        restored, foreground, predicted = outputs.restored, outputs.foreground, outputs.mask
        assert ((predicted > 0.5) & mask).sum() / ((predicted > 0.5) | mask).sum() > 0.85, name
        assert np.abs(foreground.astype(int) - true).mean() < 3, name
        error = np.abs(restored.astype(int) - clean).mean()
        share = 1 if name in ("jpeg", "motion_blur") else 0.9  # those stay in the background
        assert error < min(share * np.abs(wet - clean).mean(), 9), name


def test_both_outputs(adapter, walker_frames):
    outputs = adapter.outputs(walker_frames)
    assert np.array_equal(adapter(walker_frames), outputs.foreground)
    restorer = aw.Adapter.load("dmc", output="restored", device="cpu")
    assert np.array_equal(restorer(walker_frames), outputs.restored)


def test_leading_axes_are_independent_frames(adapter, walker_frames, device):
    many = np.stack([walker_frames] * 3)[..., ::-1, :]
    result = aw.Adapter.load("dmc", device=device)(many)
    assert result.shape == many.shape
    assert np.abs(result[2, 5].astype(int) - adapter(many[2, 5])).mean() < 0.1
    assert adapter(many[:0]).shape == many[:0].shape


def test_other_sizes_are_scaled_with_one_notice(moe_file, caplog):
    adapter = aw.Adapter.load(moe_file)
    frame, info = aw.make("walker-walk", size=168, masks=True).reset(seed=0)
    assert np.abs(adapter(frame).astype(int) - info["foreground"]).mean() < 3
    assert adapter.outputs(frame[:100]).mask.shape == (100, 168)
    assert caplog.text.count("scaled to that and back") == 1


def test_dmc_passes_on_pictures_that_are_not_its_own(adapter):
    photograph = np.array(Image.open(get_sample_data("grace_hopper.jpg")))
    game = gym.make("MountainCar-v0", render_mode="rgb_array")
    game.reset(seed=0)
    for picture in (
        photograph,
        photograph[::6, ::6],
        aw.corrupt(photograph, "rain", seed=0),
        game.render(),
    ):
        outputs = adapter.outputs(picture)
        assert np.array_equal(outputs.restored, picture)
        assert np.array_equal(outputs.foreground, picture)
        assert outputs.confidence == 0


def test_dmc_keeps_a_small_target_under_blur(adapter):
    def redness(frames):
        return np.maximum(frames.astype(int) @ [1, -2, 1] - 13, 0)

    env = aw.make("finger-turn-hard", "motion_blur", masks=True)
    kept = []
    for seed in range(8):
        stream, (obs, info) = adapter.stream(), env.reset(seed=seed)
        for _ in range(4):
            seen, true = redness(stream(obs)), redness(info["foreground"])
            obs, *_, info = env.step(np.zeros(2))
        kept.append(np.minimum(seen, true).sum() / true.sum())
    assert np.mean(kept) > 0.4


def test_general_mends_a_photograph_and_leaves_it_alone_when_clean():
    def error(frames):
        return np.square(frames[-1] - clip[-1].astype(float)).mean()

    clip = np.array([Image.open(get_sample_data("grace_hopper.jpg")).reduce(3)] * 3)
    adapter = aw.Adapter.load("general")
    assert error(adapter.stream()(clip)) < 2
    for name in ("rain", "snow", "haze", "low_light"):
        wet = aw.corrupt(clip, name, seed=0)
        assert error(adapter.stream()(wet)) < error(wet) / 3, name


def test_bad_sources(tmp_path):
    with pytest.raises(aw.InputError, match="shipped adapter's name: dmc"):
        aw.Adapter.load("dcm")
    with pytest.raises(aw.InputError, match=r"holds no adapter\.safetensors"):
        aw.Adapter.load(tmp_path)
    with pytest.raises(aw.InputError, match="of kind 'policy'"):
        aw.Adapter.load(SHIPPED / "policies" / "walker-walk.safetensors")
    with pytest.raises(aw.InputError, match="Unknown output"):
        aw.Adapter.load("dmc", output="mask")


@pytest.mark.parametrize("architecture", [{"experts": 2}, {"colours": 4}])
def test_a_header_that_does_not_fit_the_tensors(tmp_path, architecture):
    weights = Weights.load(SHIPPED / "adapters" / "dmc.safetensors", "adapter")
    config = weights.config | {"architecture": architecture}
    dataclasses.replace(weights, config=config).save(tmp_path / "a.safetensors")
    with pytest.raises(aw.InputError, match="damaged"):
        aw.Adapter.load(tmp_path / "a.safetensors")
