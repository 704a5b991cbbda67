import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import allweather as aw
from allweather.agents.setup import Setup
from allweather.agents.tdmpc2 import PRESETS, Settings, model
from allweather.agents.tdmpc2.model import mppi
from allweather.envs.make import find_task
from allweather.envs.task import EnvConfig
from allweather.rollout.interface import Actions


def published(steps=500, actions=6, side=64):
    setup = Setup(
        find_task("toy-dot"),
        EnvConfig(),
        aw.PolicySpec("task", (side, side)),
        Actions(actions),
        steps,
    )
    return PRESETS["default"].for_task(setup)


def certain(bias, symlog):
    """Makes a head's logits name one bin."""
    bias.detach().zero_()[..., 50 + round(5 * symlog)] = 99


def test_the_published_settings():
    dmc, other = published(), published(steps=50, actions=21)
    assert (dmc.discount, dmc.warmup_steps, dmc.first_updates, dmc.iterations) == (
        0.99,
        2500,
        2500,
        6,
    )
    assert (other.discount, other.warmup_steps, other.iterations) == (0.95, 1000, 8)


@pytest.mark.parametrize(("side", "features"), [(64, 512), (84, 1152), (168, 9248)])
def test_each_size_gives_a_simplicial_latent(side, features):
    net = model.Net(published(side=side), (side, side), Actions(6))
    z = net.encode(torch.randint(256, (2, 3, side, side, 3), dtype=torch.uint8))
    assert net.convs.features == features
    assert isinstance(net.projection, torch.nn.Identity) == (side == 64)
    for latent in (z, net.next(z, torch.zeros(2, 6))):
        assert torch.allclose(latent.view(2, 64, 8).sum(-1), torch.ones(2, 64))


def test_mppi_finds_the_optimum_of_a_known_model():
    """x ← x + a from 0, with the reward −(x − goal)² − a² at each of two steps."""
    torch.manual_seed(0)
    goal = torch.tensor([1.0, -0.5, 9])[:, None, None, None]

    def score(actions):
        return -50 * ((actions.cumsum(2) - goal).square() + actions.square()).sum((2, 3))

    settings = Settings(iterations=6)
    action, mean, std = mppi(score, torch.zeros(3, 2, 1), torch.zeros(3, 1, 2, 1), settings)
    # 3a + b = 2g and a + 2b = g give (0.6g, 0.2g). The last goal is out of reach.
    assert mean.flatten().tolist() == pytest.approx([0.6, 0.2, -0.3, -0.1, 1, 1], abs=0.03)
    assert action.flatten().tolist() == pytest.approx([0.6, -0.3, 1], abs=0.1)
    assert std.min() >= 0.05


def test_mppi_weighs_elites_by_half_their_score_and_counts_nan_as_zero():
    proposals = torch.tensor([1.0, -1]).view(1, 2, 1, 1)
    scores = torch.tensor([[2 * math.log(3), math.nan, -9]])
    settings = Settings(iterations=1, samples=3, policy_samples=2, elites=2)
    _, mean, std = mppi(lambda _: scores, torch.zeros(1, 1, 1), proposals, settings)
    assert (mean.item(), std.item()) == pytest.approx((0.5, math.sqrt(0.75)))


def test_a_plan_starts_from_the_last_one_shifted(build, monkeypatch):
    net, starts = build("tdmpc2").net, []
    monkeypatch.setattr(model, "mppi", lambda *args: starts.append(args[1]) or mppi(*args))
    frame = torch.zeros(1, 32, 32, 3, dtype=torch.uint8)
    state = net.act(frame, net.initial_state(frame), False)[1]
    net.act(frame, state, False)
    assert not starts[0].any()
    assert torch.equal(starts[1][:, :2], state[1][:, 1:])
    assert not starts[1][:, 2].any()


@pytest.mark.parametrize(("ends", "share"), [(-9, None), (9, 1)])
def test_a_sequences_score(ends, share, build):
    net = build("tdmpc2", discount=0.5, termination=True).net
    certain(net.reward.layers[-1].bias, 1)
    certain(net.critics.biases[-1], 2)
    net.termination.layers[-1].bias.detach().fill_(ends)
    r, q = math.e - 1, math.e**2 - 1
    score = net.score(torch.zeros(1, 16), torch.zeros(1, 1, 3, 2))
    assert score.item() == pytest.approx(r if share else 1.75 * r + q / 8, rel=1e-5)


def test_the_ensemble_equals_its_members():
    torch.manual_seed(0)
    critics, z, action = model.Critics(3, 6, 8), torch.randn(2, 5, 4), torch.randn(2, 5, 2)
    for parameter in critics.parameters():
        torch.nn.init.normal_(parameter)
    x = torch.cat([z, action], -1)
    for i in range(2):
        x = x @ critics.weights[i][2] + critics.biases[i][2]
        x = F.mish(F.layer_norm(x, (8,), critics.gains[i][2, 0], critics.shifts[i][2, 0]))
    plain = x @ critics.weights[2][2] + critics.biases[2][2]
    assert torch.allclose(critics(z, action)[2], plain, atol=1e-4)
    assert torch.allclose(critics(z, action, torch.tensor([2, 0]))[0], plain, atol=1e-4)


@pytest.mark.parametrize("terminated", [False, True])
def test_the_target_stops_only_at_termination(terminated, build, windows):
    learner = build("tdmpc2", discount=0.5, horizon=1, critics=2)
    certain(learner.critic_target.biases[-1][0], 1)
    certain(learner.critic_target.biases[-1][1], 2)
    last_step = {"rewards": np.float32([0, 3]), "terminated": np.array([False, terminated])}
    metrics = learner.update(windows(learner, rows=2, **last_step), 0)
    assert metrics["target"].item() == pytest.approx(3 + (not terminated) * (math.e - 1) / 2)


def test_steps_count_by_powers_of_a_half_while_they_are_in_the_episode(build, windows):
    for rows, share in [(9999, 1.75 / 3), (2, 1 / 3)]:
        learner = build("tdmpc2")
        frames = np.zeros((rows, 32, 32, 3), np.uint8)
        metrics = learner.update(windows(learner, rows, frames=frames), 0)
        for name in ("reward_loss", "value_loss"):  # their heads start uniform
            assert metrics[name].item() == pytest.approx(share * math.log(101))


def test_the_policy_loss_moves_only_the_policy(build):
    learner = build("tdmpc2")
    learner.update_policy(torch.rand(4, 4, 16), torch.ones(4))
    moved = {name.split(".")[1] for name, p in learner.named_parameters() if p.grad is not None}
    assert moved == {"policy"}
