import pytest
import torch

from allweather.agents.blocks.aids import CentroidEncoder, MomentEncoder


def square(top, left, side=4):
    frame = torch.zeros(1, 32, 32, 3, dtype=torch.uint8)
    frame[0, top : top + side, left : left + side] = 255
    return frame


def test_first_moments_are_linear_in_the_position():
    encoder = MomentEncoder((32, 32), 1)
    a, b, c = (encoder(square(8, left)) for left in (6, 10, 22))
    assert (b - a).abs().max() > 1
    assert torch.allclose(c - b, 3 * (b - a), atol=1e-3)


@pytest.mark.parametrize("side", [4, 12])
def test_a_centroid_is_the_position_whatever_the_size(side):
    encoder = CentroidEncoder((32, 32), 1)
    torch.nn.init.ones_(encoder.conv.weight)
    torch.nn.init.zeros_(encoder.conv.bias)
    # The cells' centres span pixels 2 to 30, so 23 is halfway out and 16 is the middle.
    x, y = encoder(square(16 - side // 2, 23 - side // 2, side))[0, :2].tolist()
    assert (x, y) == pytest.approx((4 * 0.5, 0), abs=0.02)


@pytest.mark.parametrize("agent", ["dreamerv3", "belief"])
def test_the_actor_waits_while_the_model_learns_alone(agent, build, windows):
    learner = build(agent, moments=2, model_only_updates=3)
    moved = []
    for learner.counters.updates in range(6):
        before = learner.net.actor.layers[-1].weight.clone()
        learner.update(windows(learner), 0)
        moved.append(not torch.equal(before, learner.net.actor.layers[-1].weight))
    assert moved[:3] == [False] * 3
    assert moved[-1]
