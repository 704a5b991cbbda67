import numpy as np
import pytest
import torch

import allweather as aw
from allweather.adapter.models.aco_moe import Repair
from allweather.adapter.models.monitor import Monitor, evidence, goodness


def test_the_evidence_on_two_pixels():
    m = torch.tensor([0.8, 0.2]).view(1, 1, 1, 2)
    restored = torch.tensor([0.5, 0.0]).expand(1, 3, 1, 2)
    repair = Repair(restored, restored, m.logit(), torch.ones(1, 1))
    found = evidence(torch.zeros_like(restored), repair, torch.full((1, 1, 2, 2), 7.0))[0]
    # The overlap is 0.8 of a union of 1.2; Σm(1 − m) = 0.32; the repair is 0.5 on one pixel.
    assert found[:5].exp().tolist() == pytest.approx([0.334, 0.32, 0.5, 0.25, 0.4], abs=1e-3)
    assert found[5] == 7


def test_the_thresholds_of_a_good_frame():
    psnr = torch.tensor([10.0, 25, 40])
    assert goodness(torch.tensor([1, 0.7, 0.3]), psnr) == pytest.approx([1, 0.5, 0], abs=0.01)
    assert goodness(None, psnr) == pytest.approx([0, 0.5, 1], abs=0.01)


def test_a_monitor_learns_calibrated_probabilities():
    torch.manual_seed(0)
    features = 5 + 3 * torch.randn(2000, 9)
    truth = torch.sigmoid((features[:, 0] - features[:, 7]) / 2)
    monitor = Monitor(4)
    monitor.learn(features[:1500], truth[:1500].bernoulli())
    assert (monitor(features[1500:]).sigmoid() - truth[1500:]).abs().mean() < 0.07


def test_the_shipped_monitor_trusts_rain_and_doubts_a_storm_that_it_fails(walker_frames):
    adapter = aw.Adapter.load("dmc")
    assert adapter.outputs(aw.corrupt(walker_frames, "rain", seed=0)).confidence.min() > 0.9
    env = aw.make("walker-walk", "storm", masks=True)
    frames, infos = zip(*(env.reset(seed=seed) for seed in range(60)), strict=True)
    outputs, masks = adapter.outputs(np.stack(frames)), np.stack([i["mask"] for i in infos])
    found = outputs.mask > 0.5
    bad = (found & masks).sum((1, 2)) < 0.7 * (found | masks).sum((1, 2))
    assert outputs.confidence[bad].mean() + 0.3 < outputs.confidence[~bad].mean()
