import math

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal

from allweather.agents.blocks.distributions import Gaussian
from allweather.agents.dreamerv3 import FRAMES, PRESETS
from allweather.agents.dreamerv3.layers import BlockLinear, LaProp
from allweather.agents.dreamerv3.model import (
    Net,
    OneHotCategorical,
    free_kl,
    sample,
    sample_index,
    unimix,
)
from allweather.rollout.interface import Actions
from allweather.training.loop import train_step
from allweather.training.replay import Replay


def constant(mlp, bias):
    mlp.layers[-1].weight.detach().zero_()
    mlp.layers[-1].bias.detach().copy_(bias)


def logits_of(twohot, value):
    above = int(torch.bucketize(torch.tensor(value), twohot.bins))
    low, high = twohot.bins[above - 1 : above + 1].tolist()
    p = torch.zeros(255)
    p[above - 1 : above + 1] = torch.tensor([high - value, value - low]) / (high - low)
    return p.log().clamp(min=-99)


@pytest.mark.parametrize("preset", ["12m", "25m", "50m", "100m", "200m", "400m"])
def test_presets_have_about_the_size_of_their_name(preset):
    with torch.device("meta"):
        net = Net(PRESETS[preset], (64, 64), Actions(6))
    assert 0.7 < sum(p.numel() for p in net.parameters()) / (1e6 * int(preset[:-1])) < 1.05


def test_the_published_settings():
    default, paper = PRESETS["default"], PRESETS["aco-moe"]
    assert default == PRESETS["12m"]
    assert default.updates_per_step * default.batch_size * default.length == 512
    assert (paper.deter, paper.latents, paper.classes) == (1024, 32, 32)
    assert default.frame_size((84, 84)) == (64, 64)
    assert paper.frame_size((84, 84), FRAMES["aco-moe"].side) == (84, 84)


@pytest.mark.parametrize("side", [64, 84, 96])
def test_each_size_is_rebuilt_at_that_size(side):
    net = Net(PRESETS["1m"], (side, side), Actions(2))
    drawn = net.open_loop(torch.zeros(1, 1, side, side, 3).byte(), torch.zeros(1, 2, 2))
    assert drawn.shape == (1, 2, side, side, 3)


def test_free_bits_apply_to_the_sum_over_a_steps_latents():
    sure, even = torch.tensor([0.9, 0.1]), torch.tensor([0.5, 0.5])
    one = 0.9 * math.log(1.8) + 0.1 * math.log(0.2)  # 0.368, under the free nat
    q = torch.stack([sure.expand(4, 2), torch.stack([sure, even, even, even])]).requires_grad_()
    kl = free_kl(q, even.expand(2, 4, 2), 1.0)
    assert kl.tolist() == pytest.approx([4 * one, 1])
    kl.sum().backward()
    assert q.grad.flatten(1).any(1).tolist() == [True, False]


def test_latents_are_sampled_from_the_mixture_with_a_straight_through_gradient():
    torch.manual_seed(0)
    assert unimix(torch.tensor([99.0, 0])).tolist() == pytest.approx([0.995, 0.005])
    p = torch.tensor([[0.2, 0.5, 0.3]], requires_grad=True)
    shares = sample_index(p.expand(20_000, 3)).bincount() / 20_000
    assert shares.tolist() == pytest.approx([0.2, 0.5, 0.3], abs=0.01)
    z = sample(p)
    assert sorted(z.tolist()) == [0, 0, 1]
    (z * torch.tensor([1, 2, 3])).sum().backward()
    assert p.grad.tolist() == [[1, 2, 3]]


def test_the_actors_distributions_are_torchs():
    mean, std, action = torch.randn(5, 3), torch.rand(5, 3) + 0.1, torch.randn(5, 3)
    ours, plain = Gaussian(mean, std), Normal(mean, std)
    assert torch.allclose(ours.log_prob(action), plain.log_prob(action).sum(-1))
    assert torch.allclose(ours.entropy(), plain.entropy().sum(-1), atol=1e-6)
    ours, plain = OneHotCategorical(mean.softmax(-1)), Categorical(logits=mean)
    assert torch.allclose(ours.log_prob(ours.mode()), plain.log_prob(plain.mode), atol=1e-6)
    assert torch.allclose(ours.entropy(), plain.entropy(), atol=1e-6)


def test_a_block_layer_is_block_diagonal_with_the_whole_input_as_its_fan_in():
    torch.manual_seed(0)
    layer, x = BlockLinear(800, 1600), torch.randn(3, 800)
    plain = x @ torch.block_diag(*layer.weight)
    assert torch.allclose(layer(x.view(3, 8, -1)).flatten(1), plain, atol=1e-5)
    assert layer.weight.std().item() == pytest.approx(800**-0.5, rel=0.01)


def test_the_gru_splits_its_gates_inside_each_block(build):
    gru = build("dreamerv3").net.rssm.gru
    gru.gates.weight.detach().zero_()
    gru.gates.bias.detach().copy_(torch.tensor([0.0, 0, 2, 2, 1, 1]))  # ρ, c and u of two units
    h = gru(torch.full((1, 16), 0.2), torch.zeros(1, 16), torch.zeros(1, 2))
    assert h[0].tolist() == pytest.approx([0.5 * math.tanh(0.5 * 2) + 0.5 * 0.2] * 16)


def test_a_state_follows_the_action_that_led_to_it_and_restarts_with_an_episode(build):
    net, frames = build("dreamerv3").net, torch.zeros(1, 5, 32, 32, 3).byte()
    first = torch.tensor([[False, False, False, True, False]])

    def h(row):
        torch.manual_seed(0)
        actions = (torch.arange(5) == row).float()[None, :, None].expand(1, 5, 2)
        return net.observe(*net.initial_state(frames)[:2], frames, actions, first)[0][0]

    assert (h(1) != h(9)).any(1).tolist() == [False, True, True, False, False]
    assert torch.equal(h(3), h(9))


def test_acting_goes_through_the_states_that_training_does(build, monkeypatch):
    monkeypatch.setattr("allweather.agents.dreamerv3.model.sample_index", lambda p: p.argmax(-1))
    net, frames = build("dreamerv3").net, torch.randint(256, (1, 3, 32, 32, 3)).byte()
    state, actions = net.initial_state(frames), [torch.zeros(1, 2)]
    for frame in frames.unbind(1):
        action, state = net.act(frame, state, explore=True)
        actions.append(action.clamp(-1, 1))
    first = torch.tensor([[True, False, False]])
    h = net.observe(*state[:2], frames, torch.stack(actions[:3], 1), first)[0]
    assert torch.allclose(h[:, -1], state[0], atol=1e-5)


def test_the_model_losses(build):
    learner = build("dreamerv3", discount=0.75)
    net = learner.net
    constant(net.continue_head, torch.tensor(math.log(3)))
    net.decoder.stages[-1].layers[-1].weight.detach().zero_()
    rows = {"frames": torch.zeros(1, 2, 32, 32, 3).byte(), "rewards": torch.ones(1, 2)}
    rows["terminated"] = torch.tensor([[False, True]])
    even = torch.full((1, 2, 4, 4), 0.25)
    losses = learner.model_losses(rows, torch.zeros(1, 2, 32), even, even)
    assert losses["image_loss"].tolist() == [[32 * 32 * 3 / 4] * 2]
    soft = -0.75 * math.log(0.75) - 0.25 * math.log(0.25)
    assert losses["continue_loss"][0].tolist() == pytest.approx([soft, math.log(4)])


def test_imagined_returns_are_discounted_by_the_continue_head_alone(build):
    learner = build("dreamerv3", horizon=2, return_lambda=0.5, entropy_weight=0)
    net = learner.net
    constant(net.reward, logits_of(net.twohot, 1.0))
    constant(learner.critic, logits_of(net.twohot, 4.0))
    constant(net.continue_head, torch.tensor(0.0))
    losses, returns, _ = learner.imagination_losses(torch.zeros(1, 32))
    assert returns.item() == pytest.approx(1 + 0.5 * (0.5 * 4 + 0.5 * 3), rel=1e-5)
    assert learner.percentiles.tolist() == pytest.approx([0.027625, 0.029875], rel=1e-4)
    sum(loss.sum() for loss in losses.values()).backward()
    moved = {name for name, p in learner.named_parameters() if p.grad is not None}
    assert all(name.startswith(("net.actor", "critic")) for name in moved)


@pytest.mark.parametrize(("terminated", "end"), [(False, 2 + 0.5 * 20), (True, 2)])
def test_replay_returns_stop_at_an_episodes_end(terminated, end, build, monkeypatch):
    learner = build("dreamerv3", discount=0.5, return_lambda=1.0)
    monkeypatch.setattr(learner, "_critic_loss", lambda logits, s, returns: returns)
    last = torch.tensor([[False, False, True, False, False]])
    rows = {"rewards": torch.tensor([[9.0, 1, 2, 0, 3]]), "last": last}
    rows["terminated"] = last & terminated
    imagined = torch.tensor([[0.0, 10, 20, 30, 40]])
    returns = learner.replay_critic_loss(rows, torch.zeros(1, 5, 32), imagined)
    assert returns.tolist() == [[1 + end / 2, end, 0, 3 + 0.5 * 40]]


def test_laprop_against_a_plain_one():
    torch.manual_seed(0)
    weights = [torch.randn(3, requires_grad=True), torch.zeros(2, requires_grad=True)]
    optimizer = LaProp(weights, lr=0.1, warmup=2)
    plain = [[w.detach().double().numpy(), 0, 0] for w in weights]
    for step, scale in enumerate([5, 0.01, 3, 0.1], start=1):
        for weight, state in zip(weights, plain, strict=True):
            weight.grad = scale * torch.randn_like(weight)
            (w, m, v), g = state, weight.grad.double().numpy()
            g = g / max(1, np.linalg.norm(g) / (0.3 * max(1e-3, np.linalg.norm(w))))
            v = 0.999 * v + 0.001 * g**2
            m = 0.9 * m + 0.1 * g / (np.sqrt(v / (1 - 0.999**step)) + 1e-20)
            state[:] = w - 0.1 * min((step - 1) / 2, 1) * m / (1 - 0.9**step), m, v
        optimizer.step()
    for weight, (expected, _, _) in zip(weights, plain, strict=True):
        assert weight.tolist() == pytest.approx(expected, abs=1e-4)


def test_a_discrete_actor_learns_the_rewarded_choice(build, windows):
    settings = {"rate": 1e-2, "horizon": 1, "length": 4, "channels": (8,), "strided": True}
    learner = build(
        "dreamerv3", size=8, actions=Actions(3, discrete=True), discount=0.5, **settings
    )
    choices = np.float32(np.random.default_rng(0).integers(3, size=200))
    episode = {"actions": choices, "rewards": np.float32(choices == 2)}
    episode["frames"] = np.zeros((200, 8, 8, 3), np.uint8)
    for seed in range(100):
        learner.update(windows(learner, 200, seed, 8, **episode), 0)
    actions = learner.policy().step(episode["frames"][:8], None, [])[0]
    assert actions.tolist() == [2] * 8


def test_an_update_gives_scalar_metrics_and_writes_its_latents_back(build):
    learner, replay = build("dreamerv3"), Replay(7)
    episode = {"frames": np.ones((7, 32, 32, 3), np.uint8), "actions": np.ones((7, 2), np.float32)}
    episode |= {"rewards": np.zeros(7, np.float32), "terminated": np.zeros(7, bool)}
    replay.add(learner.stored(episode))
    metrics = train_step(learner, replay, np.random.default_rng(0), 1, 0)
    assert {value.ndim for value in metrics.values()} == {0}
    assert torch.cat(replay.state(["h"])["h"]).any(1).tolist() == [False] + [True] * 6
