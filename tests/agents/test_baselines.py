"""The methods on top of SAC: their losses against hand-worked values, and their known mistakes."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import allweather as aw
from allweather.agents.baselines import pad, q2, sgqn, simgrl, smg, soda, srm
from allweather.agents.blocks import centre_crop, random_crop
from allweather.workflows.train import resolve

NINE = ["sac", "drq", "soda", "pad", "srm", "sgqn", "simgrl", "smg", "q2"]


def constant(layer, *values):
    nn.init.zeros_(layer.weight)
    layer.bias.data[:] = torch.tensor(values)


def transition(learner, windows, **columns):
    batch = windows(learner, **columns)
    stack = learner.settings.stack
    obs, next_obs = learner.views(batch["frames"][:, :stack], batch["frames"][:, 1:])
    return batch, obs, batch["actions"][:, stack], next_obs


def changed_by(learner, call):
    before = {name: p.clone() for name, p in learner.named_parameters()}
    call()
    names = [name for name, p in learner.named_parameters() if not torch.equal(p, before[name])]
    return {".".join(n.split(".")[: 2 if n.startswith(("net.", "critic.")) else 1]) for n in names}


def mean_as_q(learner, monkeypatch):
    """Makes both values of a view its mean pixel."""
    monkeypatch.setattr(learner.net.encoder, "forward", lambda x: x.mean((1, 2, 3)))
    monkeypatch.setattr(learner.critic, "forward", lambda mean, action: torch.stack([mean, mean]))


@pytest.mark.parametrize(
    ("agent", "task", "expected"),
    [
        ("sac", "walker-walk", {"shift": 0, "size": (84, 84), "action_repeat": 4}),
        ("drq", "cartpole-swingup", {"shift": 4, "action_repeat": 8, "batch_size": 128}),
        ("soda", "walker-walk", {"size": (100, 100), "aux_batch": 256, "aux_rate": 3e-4}),
        ("pad", "finger-spin", {"size": (100, 100), "shared_convs": 8, "adapt_batch": 32}),
        ("sgqn", "walker-walk", {"quantile": 0.9}),
        ("sgqn", "cartpole-swingup", {"quantile": 0.98}),
        ("smg", "walker-walk", {"batch_size": 64, "trunk_width": 256, "mask_ratio": 0.06}),
        ("q2", "finger-spin", {"action_repeat": 1, "warmup_steps": 10_000, "shift": 0}),
        ("q2", "cartpole-swingup", {"action_repeat": 4, "replay_rows": 100_000}),
    ],
)
def test_the_published_settings(agent, task, expected):
    config = resolve(agent, task, "unused", device="cpu").config
    assert {key: config[key] for key in expected} == expected


@pytest.mark.parametrize(("agent", "size"), [("soda", 100), ("pad", 100), ("simgrl", 84)])
def test_the_published_encoders_end_in_32_maps_of_21_by_21(agent, size, build):
    assert (
        build(
            agent, "default", size, **{} if agent == "pad" else {"overlays": 1}
        ).net.encoder.features
        == 32 * 21 * 21
    )


@pytest.mark.parametrize("agent", NINE)
def test_each_trains_and_acts_behind_an_adapter(agent, tiny_adapter, tmp_path):
    options = {"env_steps": 30, "episode_steps": 5, "warmup_steps": 10, "eval_every": 0}
    run = aw.train(
        agent, "toy-dot", tmp_path, preset="debug", suite="vdcs", adapter=tiny_adapter, **options
    )
    policy = aw.load_policy(run)
    env = aw.Adapt(aw.make("toy-dot", "vdcs", size=policy.spec.size), tiny_adapter)
    assert all(env.action_space.contains(policy.act(env.reset(seed=s)[0])) for s in range(2))


def test_a_crop_takes_one_window_of_each_stack():
    frames = (
        (torch.arange(6)[:, None] * 10 + torch.arange(6)).byte()[..., None].expand(200, 2, 6, 6, 3)
    )
    corners = (255 * random_crop(frames, 4)).round()[:, :, 0, 0]
    assert (corners == corners[:, :1]).all()
    assert {*corners[:, 0].tolist()} == {10 * y + x for y in range(4) for x in range(4)}
    assert (255 * centre_crop(frames, 4))[0, 0].round().tolist() == [[22, 23], [32, 33]]


def test_sodas_loss_is_two_less_twice_the_cosine_over_the_width():
    prediction, target = torch.tensor([[3.0, 4, 0, 0]]), torch.tensor([[9.0, 0, 0, 0]])
    assert soda.byol_loss(prediction, target).item() == pytest.approx((2 - 2 * 0.6) / 4)


def test_soda_overlays_only_one_of_two_crops_of_its_own_batch(build, windows):
    learner, seen = build("soda", aux_batch=6), []
    learner.pictures.fill_(255)
    for encoder in (learner.net.encoder, learner.aux_target[0]):
        encoder.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    learner.update(windows(learner), 0)
    *of_sac, overlaid, plain = seen
    assert all(len(x) == 4 and x.min() < 0.1 for x in of_sac)
    assert (len(overlaid), overlaid.min().item() >= 0.5, plain.min().item() < 0.1) == (
        6,
        True,
        True,
    )
    assert not torch.allclose(2 * overlaid - 1, plain, atol=0.01)


def test_sodas_target_is_its_own_and_takes_the_batchs_statistics(build, windows):
    learner = build("soda", aux_tau=0.25)
    target, source = learner.aux_target[0].layers[0].weight, learner.net.encoder.layers[0].weight
    target.zero_()
    learner.update_aux(*transition(learner, windows))
    assert torch.allclose(target, 0.25 * source)
    normed = learner.aux_target[1][1].eval()(5 + torch.randn(9, 8))
    assert normed.mean().abs() < 0.01


def test_pads_loss_trains_the_shared_convolutions_and_not_the_later_ones(build, windows):
    learner = build("pad")
    batch, obs, action, next_obs = transition(learner, windows)
    first, last = (layer.weight.clone() for layer in learner.net.encoder.layers[::2])
    changed = changed_by(learner, lambda: learner.update_aux(batch, obs, action, next_obs))
    assert changed == {"net.encoder", "net.aux_convs", "net.aux_trunk", "net.inverse"}
    assert not torch.equal(first, learner.net.encoder.layers[0].weight)
    assert torch.equal(last, learner.net.encoder.layers[2].weight)
    constant(learner.net.inverse.layers[-1], 1, 0)
    loss = learner.aux_loss(batch, obs, torch.tensor([[0.0, 2]]).expand(4, 2), next_obs)
    assert loss.item() == pytest.approx((1 + 4) / 2)


def test_pad_adapts_a_copy_for_each_episode(build, monkeypatch):
    learner = build("pad", adapt_rate=0.05, adapt_batch=16)
    policy = pad.AdaptingPolicy(learner.net, learner.spec, learner.setup.acceleration)
    frames = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)

    def play(members):
        rngs, state, actions = [np.random.default_rng(m) for m in members], None, []
        for _ in range(3):
            action, state = policy.step(frames[members], state, rngs)
            actions.append(action[-1].tolist())
        return actions

    with torch.inference_mode():
        assert not changed_by(learner, lambda: play([0, 1]))
        alone = play([1])
    assert play([0, 1]) == play([1]) == alone
    assert alone[0] != alone[1] != alone[2]  # the frame is the same, so the weights moved
    views = []
    loss = pad.Net.inverse_loss
    monkeypatch.setattr(pad.Net, "inverse_loss", lambda *a: views.append(a[1]) or loss(*a))
    play([0])
    assert len(views) == 2
    assert len(views[0].unique(dim=0)) > 4


def wave(down, across, side=20):
    places = torch.arange(side) / side
    return torch.cos(2 * math.pi * (down * places[:, None] + across * places))[None, None]


def test_srm_erases_a_ring_of_frequencies():
    def erase(x, radius, ring="square"):
        return srm.erase_ring(x, torch.tensor(radius), torch.tensor(0.02), ring)

    x = 1 + wave(2, 0) + wave(-4, 3)  # 0, 0.1 and 0.2 cycles a pixel; the last is 0.25 from 0
    assert torch.allclose(erase(x, 0.09), 1 + wave(-4, 3), atol=1e-5)
    assert torch.allclose(erase(x, 0.19), 1 + wave(2, 0), atol=1e-5)
    assert torch.allclose(erase(x, 0.19, "round"), x, atol=1e-5)
    assert torch.allclose(erase(x, 0.24, "round"), 1 + wave(2, 0), atol=1e-5)
    assert erase(x, 0.0).min().item() == pytest.approx(-2, abs=0.2)


def test_srm_masks_each_view_apart_and_half_the_time(build):
    learner, frames = build("srm", shift=0), torch.randint(256, (1, 3, 84, 84, 3)).byte()
    plain = centre_crop(frames, 0)
    masked = [
        [(v - plain).abs().max() > 1e-3 for v in learner.views(frames, frames)] for _ in range(200)
    ]
    assert 0.3 < np.mean(masked) < 0.5  # a ring may be too thin to hold a frequency
    assert 0.35 < np.mean([first != second for first, second in masked]) < 0.65


def test_simgrls_overlay_moves_from_frame_to_frame():
    picture = (
        (10 * torch.arange(9)[:, None] + torch.arange(9)).byte()[None, ..., None].repeat(1, 1, 1, 3)
    )
    velocity = torch.tensor([1, -2]).view(2, 1, 1)
    mixed = simgrl.moving_overlay(torch.ones(1, 9, 1, 1), picture, velocity)
    assert (510 * mixed - 255).round().flatten().tolist() == [44] * 3 + [52] * 3 + [60] * 3


def test_simgrl_encodes_each_frame_alone(build):
    encoder, x = build("simgrl").net.encoder, torch.rand(2, 9, 32, 32)
    nn.init.normal_(encoder.each.layers[0].weight)
    expected = [torch.cat([encoder.each.layers(frame[None]) for frame in s.split(3)], 1) for s in x]
    assert torch.allclose(encoder.prepare(x), torch.cat(expected), atol=1e-5)


def test_simgrls_critic_loss(build, monkeypatch):
    learner = build("simgrl")
    learner.pictures.fill_(255)
    mean_as_q(learner, monkeypatch)
    loss = learner.critic_loss(torch.zeros(2, 9, 32, 32), torch.zeros(2, 2), torch.full((2,), 2.0))
    assert loss.item() == pytest.approx(2 * (2**2 + 1.5**2) / 2)


def test_guided_backpropagation_passes_positive_gradients_at_active_units():
    net = nn.Sequential(nn.Identity(), nn.ReLU(), nn.Linear(3, 1, bias=False))
    net[2].weight.data = torch.tensor([[2.0, -3, 5]])
    x = torch.tensor([1.0, 1, -1], requires_grad=True)
    assert torch.autograd.grad(sgqn.guided(net, x), x)[0].tolist() == [2, 0, 0]
    assert torch.autograd.grad(net(x), x)[0].tolist() == [2, -3, 0]


def test_sgqns_mask_has_a_quantile_for_each_frame():
    gradient = torch.zeros(1, 9, 1, 5)
    gradient[0, 1, 0] = torch.tensor([1.0, -5, 3, 2, 4])
    gradient[0, 5, 0] = torch.tensor([500.0, 100, 200, 400, 300])
    gradient[0, 6, 0, 2] = 1  # here the quantile is 0
    expected = [[0, 1, 0, 0, 1]] * 3 + [[1, 0, 0, 1, 0]] * 3 + [[0, 0, 1, 0, 0]] * 3
    assert sgqn.top_pixels(gradient, 0.7)[0, :, 0].int().tolist() == expected


def test_sgqns_losses(build, windows, monkeypatch):
    learner = build("sgqn")
    batch, obs, action, next_obs = transition(learner, windows)
    assert 0 < learner.mask(obs, action).float().mean() <= 0.101
    assert all(p.grad is None for p in learner.parameters())
    changed = changed_by(learner, lambda: learner.update_aux(batch, obs, action, next_obs))
    assert {"decoder"} <= changed <= {"decoder", "net.encoder", "critic.trunk"}

    obs = torch.zeros(4, 9, 32, 32)
    obs[..., :8] = 1
    monkeypatch.setattr(learner, "mask", lambda obs, action: obs > 0)
    constant(learner.decoder.layers[-1], *[math.log(3)] * 9)
    expected = -(math.log(0.75) + 3 * math.log(0.25)) / 4
    assert learner.aux_loss(batch, obs, action, obs).item() == pytest.approx(expected)

    mean_as_q(learner, monkeypatch)
    monkeypatch.setattr(torch, "rand", lambda *a, **k: torch.tensor(0.4))
    gain = torch.ones((), requires_grad=True)
    monkeypatch.setattr(learner.net.encoder, "forward", lambda x: gain * x.mean((1, 2, 3)))
    loss = learner.critic_loss(obs, action, torch.full((4,), 0.25))  # Q is 0.25, and 0.55 masked
    assert loss.item() == pytest.approx(0.5 * 2 * 0.3**2)
    assert torch.autograd.grad(loss, gain)[0].item() == pytest.approx(2 * 0.3**2, rel=1e-4)


def test_smgs_terms_are_in_grey_levels(build, windows):
    learner = build("smg")
    batch = windows(learner)
    learner.pictures.fill_(255)
    logit = math.log(3)  # of 0.75
    constant(learner.painter.decoder.layers[-1], logit, logit, logit, -logit)
    constant(learner.background[2].decoder.layers[-1], 0, 0, 0)
    constant(learner.inverse.layers[-1], 1, 1)
    obs, action = torch.zeros(4, 9, 32, 32), torch.zeros(4, 2)
    expected = {"reconstruction": 255 * (0.25 * 0.75 + 0.75 * 0.5), "ratio": 0}
    expected |= {"background": 127.5, "action": 1, "foreground": 0}
    terms = {name: t.item() for name, t in learner.aux_terms(obs, action, obs).items()}
    assert terms == pytest.approx(expected, abs=1e-3)
    learner.net.agent_steps.fill_(51)
    total = expected["reconstruction"] + (0.25 - 0.06) ** 2 + 2 * 127.5 + 1
    assert learner.aux_loss(batch, obs, action, obs).item() == pytest.approx(total, abs=1e-3)
    assert not {*learner.background.parameters()} & {*learner.net.parameters()}


@pytest.mark.parametrize(("coin", "augmented"), [(0.2, 0.25 * 0.2 + 0.75), (0.3, 0.6)])
def test_smgs_consistency_moves_only_the_augmented_side(coin, augmented, build, monkeypatch):
    learner = build("smg")
    learner.pictures.fill_(255)
    mean_as_q(learner, monkeypatch)
    gain = torch.ones((), requires_grad=True)
    monkeypatch.setattr(learner.net.encoder, "forward", lambda x: gain * x.mean((1, 2, 3)))
    monkeypatch.setattr(learner.critic.trunk, "forward", lambda x: x)
    monkeypatch.setattr(
        learner, "foreground", lambda h: (None, torch.full((1, 3, 1, 32, 32), 0.25))
    )
    monkeypatch.setattr(torch, "rand", lambda *a, **k: torch.tensor(coin))
    loss = learner.critic_loss(torch.full((1, 9, 32, 32), 0.2), None, torch.tensor([0.2]))
    assert loss.item() == pytest.approx(0.5 * 2 * (augmented - 0.2) ** 2, rel=1e-4)
    slope = torch.autograd.grad(loss, gain)[0].item()
    assert slope == pytest.approx(2 * (augmented - 0.2) * augmented, rel=1e-4)
    assert smg.l1(torch.zeros(1), torch.ones(1)) == 255


def test_q2s_losses(build, monkeypatch):
    learner = build("q2", discount=0.5)
    # h is the view itself, φ(h, a) is (h, h + a), and ψ is 0.5 for every pair.
    for part in (learner.net.encoder, learner.encoder_target, learner.critic.trunk):
        monkeypatch.setattr(part, "forward", lambda x: x)
    monkeypatch.setattr(learner.critic_target.trunk, "forward", lambda x: 2 * x)
    for phi in (learner.phi, learner.phi_target):
        monkeypatch.setattr(phi, "forward", lambda h, a: torch.cat([h, h + a], -1))
    monkeypatch.setattr(learner.psi, "forward", lambda *x: torch.full_like(x[0], math.atanh(0.5)))
    obs, action, next_obs = torch.tensor([[0.0, 1], [0, 2], [0, 3]])[..., None]
    batch = {"rewards": torch.tensor([[0.0] * 4, [0, 0, 0, 3]])}
    # The distance is 1 + 3, and its target Huber(3) + ½·(6 + 6). Half of the pairs are alike.
    loss = learner.aux_loss(batch, obs, action, next_obs)
    assert loss.item() == pytest.approx((4 - (2.5 + 6)) ** 2 / 2)
    assert learner.psi_loss(obs).item() == pytest.approx(-(1 + 1) / 2)


def test_q2_encodes_each_view_once_and_psis_loss_moves_psi_alone(build, windows):
    learner, sizes = build("q2", aux_rate=0.01), []
    learner.net.encoder.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    learner.aux_optimizer.param_groups[0]["lr"] = 0.0
    changed = changed_by(learner, lambda: learner.update_aux(*transition(learner, windows)))
    assert (changed, set(sizes)) == ({"psi"}, {4})
    assert q2.distance(torch.tensor([1.0, -2]), torch.zeros(2)) == 3
