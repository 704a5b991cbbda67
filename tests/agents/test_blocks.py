import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from allweather.agents.blocks import (
    TwoHot,
    lambda_returns,
    n_step_return,
    n_step_transition,
    random_conv,
    random_overlay,
    random_shift,
    to_channels,
)
from allweather.agents.blocks.layers import soft_update
from allweather.agents.blocks.returns import percentile_range
from allweather.agents.samplers import Sampler
from allweather.training.replay import Replay


def test_n_step_targets_bootstrap_through_truncation_only():
    rewards = torch.tensor([[1.0, 2, 4]] * 3)
    valid = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 1, 0]]).bool()
    terminated = torch.tensor([[0, 0, 0], [0, 0, 0], [0, 1, 1]]).bool()
    total, discount = n_step_return(rewards, valid, terminated, gamma=0.5)
    assert total.tolist() == [3, 2, 2]
    assert discount.tolist() == [0.125, 0.25, 0]


@pytest.mark.parametrize(("terminates", "cont"), [(False, 1), (True, 0)])
def test_a_transition_pairs_a_stack_with_the_action_taken_on_it(terminates, cont):
    replay = Replay(8)
    for _ in range(2):  # frame t follows action 10t, and comes with reward 2^t
        t = np.arange(4)
        episode = {"frames": t, "actions": 10 * t, "rewards": (t > 0) * 2.0**t}
        replay.add(episode | {"terminated": (t == 3) & terminates})
    steps = n_step_transition(
        replay.windows(np.random.default_rng(0), 99, Sampler(2, 2)), stack=3, gamma=0.5
    )
    assert {str([part.tolist() for part in step]) for step in zip(*steps, strict=True)} == {
        str([[0, 0, 0], 10, 2 + 0.5 * 4, 0.25, [0, 1, 2]]),
        str([[0, 0, 1], 20, 4 + 0.5 * 8, 0.25 * cont, [1, 2, 3]]),
        str([[0, 1, 2], 30, 8.0, 0.5 * cont, [1, 2, 3]]),
    }


def test_lambda_returns():
    reward, value = torch.tensor([[99.0, 1, 2, 3]]), torch.tensor([[99.0, 10, 20, 40]])
    discount = torch.full((1, 4), 0.5)
    # R_2 = 3 + 20; R_1 = 2 + (15 + 23/4)/2; R_0 = 1 + (7.5 + 12.375/4)/2
    assert lambda_returns(reward, discount, value, 0.25).tolist() == [[6.296875, 12.375, 23]]
    assert lambda_returns(reward, discount, value, 0).tolist() == [[6, 12, 23]]
    assert lambda_returns(reward, discount, value, 1).tolist() == [[7.75, 13.5, 23]]
    discount[0, 2] = 0
    assert lambda_returns(reward, discount, value, 1).tolist() == [[2, 2, 23]]


def test_percentiles_are_torchs():
    x = torch.randn(7, 9, generator=torch.Generator().manual_seed(0))
    expected = x.quantile(torch.tensor([0.05, 0.95]))
    assert torch.allclose(torch.stack(percentile_range(x)), expected)


def encoded(twohot, value):
    """The target distribution: softmax minus the loss's gradient."""
    logits = torch.zeros(len(twohot.bins), requires_grad=True)
    twohot.loss(logits, torch.tensor(value)).backward()
    return (logits.softmax(0) - logits.grad).tolist()


def test_dreamers_twohot_interpolates_raw_values():
    twohot = TwoHot(5, math.log(4), raw=True)
    assert twohot.bins.tolist() == pytest.approx([-3, -1, 0, 1, 3])
    assert encoded(twohot, 1.5) == pytest.approx([0, 0, 0, 0.75, 0.25], abs=1e-6)
    assert encoded(twohot, 0.0) == pytest.approx([0, 0, 1, 0, 0], abs=1e-6)
    assert encoded(twohot, -50.0) == pytest.approx([1, 0, 0, 0, 0], abs=1e-6)
    assert twohot.mean(torch.tensor([0.1, 0, 0.2, 0.2, 0.5]).log()).item() == pytest.approx(1.4)
    assert TwoHot(255, 20, raw=True).mean(torch.zeros(255)).item() == 0


def test_tdmpcs_twohot_interpolates_symlogs():
    twohot = TwoHot(5, 2, raw=False)
    assert encoded(twohot, 1 - math.exp(1.25)) == pytest.approx([0.25, 0.75, 0, 0, 0], abs=1e-6)
    mean = twohot.mean(torch.tensor([0, 0, 0, 0.5, 0.5]).log())
    assert mean.item() == pytest.approx(math.exp(1.5) - 1)


def test_a_shift_is_a_crop_of_the_padded_stack():
    torch.manual_seed(0)
    frames = torch.randint(256, (1, 3, 9, 7, 3), dtype=torch.uint8)
    plain = frames.permute(0, 1, 4, 2, 3).flatten(1, 2) / 255
    assert torch.equal(to_channels(frames), plain)
    assert torch.equal(random_shift(frames, 0), plain)
    padded = F.pad(plain, (2, 2, 2, 2), mode="replicate")[0]
    crops = torch.stack([padded[:, y : y + 9, x : x + 7] for y in range(5) for x in range(5)])
    matches = (random_shift(frames.expand(300, -1, -1, -1, -1), 2)[:, None] == crops).all((2, 3, 4))
    assert matches.any(1).all()
    assert matches.any(0).all()


def test_a_random_conv_has_one_filter_for_each_stack():
    x = torch.rand(2, 6, 5, 5)
    torch.manual_seed(0)
    y = random_conv(x)
    torch.manual_seed(0)
    for stack, result, weights in zip(x, y, torch.randn(2, 3, 3, 3, 3), strict=True):
        padded = F.pad(stack.view(2, 3, 5, 5), (1, 1, 1, 1), mode="replicate")
        assert torch.allclose(result, F.conv2d(padded, weights).sigmoid().flatten(0, 1), atol=1e-5)


def test_an_overlay_is_half_one_picture():
    picture = torch.tensor([255, 0, 51], dtype=torch.uint8).expand(1, 4, 4, 3)
    mixed = random_overlay(torch.full((1, 6, 4, 4), 0.4), picture)
    assert mixed[0, :, 0, 0].tolist() == pytest.approx([0.7, 0.2, 0.3] * 2)


def test_a_target_follows():
    target, source = torch.nn.PReLU(init=1), torch.nn.PReLU(init=3)
    soft_update(target, source, 0.25)
    assert (target.weight.item(), source.weight.item()) == (1.5, 3)
