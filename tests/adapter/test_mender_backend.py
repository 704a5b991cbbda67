"""A Mender's weight file as an `Adapter`, against the plain network."""

import pickle

import numpy as np
import pytest
import torch

import allweather as aw
from allweather.adapter.backends.network import load_net
from allweather.adapter.models.aco_moe import from_unit, to_unit
from allweather.adapter.models.frozen_mender import paired_unshuffle, sparse_resample
from allweather.adapter.models.mender import resample
from allweather.compute.weights import Weights
from allweather.media.frames import to_frames, to_tensor

NAMES = "restored", "foreground", "mask", "confidence"


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def steps(adapter, clips):
    """Yields the results for each time of (T, B, H, W, 3) clips."""
    state = ()
    for t, frames in enumerate(clips):
        results, state = adapter.step(frames, state, np.full(len(frames), t == 0), NAMES)
        yield results


@pytest.mark.parametrize("size", [(16, 16), (9, 13), (37, 50), (20, 801)])
def test_it_runs_the_plain_network_at_each_frames_own_size(size, mender_file, device):
    net, memory = load_net(Weights.load(mender_file, "adapter")).eval(), None
    adapter, clips = aw.Adapter.load(mender_file, device=device), noise(3, 2, *size)
    levels, share = (1, 1e-4) if device.type == "cpu" else (6, 0.03)  # a GPU uses bfloat16
    for frames, results in zip(clips, list(steps(adapter, clips)), strict=True):
        with torch.no_grad():
            repair, memory, *_ = net(to_unit(to_tensor(frames)), memory)
        for name in NAMES[:2]:
            expected = to_frames(from_unit(getattr(repair, name)))
            np.testing.assert_allclose(results[name], expected.astype(int), atol=levels)
        np.testing.assert_allclose(results["mask"], repair.mask_logit.sigmoid()[:, 0], atol=share)
        np.testing.assert_allclose(results["confidence"], repair.confidence, atol=share)
        assert (results["restored"] != frames).mean() > 0.5


@pytest.mark.parametrize("size", [(16, 16), (21, 30), (84, 84)])
def test_results_do_not_depend_on_the_batch(size, mender_file):
    adapter, clips = aw.Adapter.load(mender_file, device="cpu"), noise(3, 5, *size)
    for together, alone in zip(steps(adapter, clips), steps(adapter, clips[:, 3:4]), strict=True):
        for name in ("restored", "foreground"):
            np.testing.assert_array_equal(together[name][3:4], alone[name])
        for name in ("mask", "confidence"):
            np.testing.assert_allclose(together[name][3:4], alone[name], atol=1e-6)


@pytest.mark.parametrize("size", [(5, 7), (12, 20), (12, 9), (31, 64), (9, 40)])
def test_sparse_resampling_is_the_plain_one(size):
    x = to_unit(to_tensor(noise(2, 12, 20)))
    torch.testing.assert_close(sparse_resample(x, size), resample(x, size))


@pytest.mark.parametrize("shape", [(1, 15, 2, 2), (3, 15, 6, 10), (2, 1, 8, 2)])
def test_unshuffling_in_pairs_is_the_plain_one(shape):
    x = torch.arange(float(np.prod(shape))).view(shape)
    ours = paired_unshuffle(x)
    assert torch.equal(ours, torch.nn.functional.pixel_unshuffle(x, 2))
    assert ours.is_contiguous(memory_format=torch.channels_last)


def test_it_is_scaled_only_when_asked_and_never_tiled(mender_file, caplog):
    adapter, clip = aw.Adapter.load(mender_file), noise(2, 70, 90)
    whole = adapter.stream()(clip)
    np.testing.assert_array_equal(adapter.with_scale(tile=32).stream()(clip), whole)
    assert (adapter.with_scale(0.5).stream()(clip) != whole).mean() > 0.3
    assert not caplog.text


def test_only_the_streams_that_start_lose_their_memory(mender_file, device):
    adapter, clips = aw.Adapter.load(mender_file, device=device), noise(2, 2, 21, 30)
    _, state = adapter.step(clips[0], (), np.ones(2, bool), NAMES)
    results, _ = adapter.step(clips[1], state, np.array([True, False]), NAMES)
    fresh = adapter(clips[1])
    np.testing.assert_array_equal(results["restored"][0], fresh[0])
    assert (results["restored"][1] != fresh[1]).mean() > 0.3


def test_it_tells_its_traits_and_reaches_a_worker(mender_file):
    adapter, frames = aw.Adapter.load(mender_file), noise(2, 21, 30)
    assert (adapter.size, adapter.has_mask, adapter.has_monitor) == ((24, 32), True, True)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(adapter))(frames), adapter(frames))
