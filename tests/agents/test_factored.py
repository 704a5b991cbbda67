"""The four factored world models: their structure, and their losses on hand-worked values."""

import dataclasses
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import allweather as aw
from allweather.agents.blocks.distributions import Gaussian, kl
from allweather.agents.factored import belief, ifactor
from allweather.agents.factored.layers import Convolutions, Decoder, Encoder, MaskMixer
from allweather.agents.factored.model import Cell, Latent, stack_steps, to_gaussian
from allweather.agents.setup import Setup
from allweather.corruptions.suites import get_suite
from allweather.envs.make import find_task
from allweather.envs.registry import SIMULATORS
from allweather.envs.task import EnvConfig
from allweather.rollout.interface import Actions
from allweather.workflows.train import resolve

MODELS = ["belief", "denoised-mdp", "tia", "ifactor"]
XYZ = {"deter": (8, 6, 5), "stoch": (3, 2, 4)}


def random_latents(net, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: Latent(*(torch.randn(x.shape, generator=generator) for x in block))
        for name, block in net._unpack(net.initial_state(torch.zeros(5))).items()
    }


def sources(net, step):
    """For each block, what its next distribution changes with: blocks, "a" or the embedding "e"."""

    def outcome(changed):
        last, other = random_latents(net), random_latents(net, seed=1)
        last |= {changed: other[changed]} if changed in last else {}
        width = net.embed(torch.zeros(1, 32, 32, 3)).shape[-1]
        torch.manual_seed(0)
        action = torch.full((5, 2), float(changed == "a"))
        return step(last, action, torch.full((5, width), float(changed == "e")))

    usual, changed = outcome(None), {key: outcome(key) for key in [*net.blocks, "a", "e"]}
    return {
        name: {key for key, now in changed.items() if not torch.equal(now[name].mean, block.mean)}
        for name, block in usual.items()
    }


def touched(learner, loss):
    """The top-level parts of the learner that a loss gives a gradient."""
    names, weights = zip(*learner.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, weights, allow_unused=True, retain_graph=True)
    moved = [n for n, g in zip(names, gradients, strict=True) if g is not None and g.any()]
    return {name.removeprefix("net.").split(".")[0] for name in moved}


def filtered(learner, windows, **columns):
    batch = windows(learner, **columns)
    return batch, learner.net.observe(batch["frames"], batch["actions"])


@pytest.mark.parametrize(
    ("agent", "options", "expected"),
    [
        ("belief", {}, {"state": "state a", "noise": "noise"}),
        ("belief", {"exact_noise_prior": True}, {"state": "state a", "noise": "noise state a"}),
        ("denoised-mdp", {}, {"x": "x a", "y": "y"}),
        ("denoised-mdp", XYZ, {"x": "x a", "y": "y", "z": "x y z a"}),
        ("denoised-mdp", XYZ | {"z_reads_y": False}, {"x": "x a", "y": "y", "z": "x z a"}),
        ("tia", {}, {"task": "task a", "distractor": "distractor a"}),
        ("ifactor", {}, {"1": "1 2 a", "2": "1 2", "3": "3 a", "4": "4"}),
    ],
)
def test_what_each_prior_depends_on(agent, options, expected, build):
    net = build(agent, **options).net
    found = sources(net, lambda last, action, _: net.predict(last, action))
    assert found == {name: set(keys.split()) for name, keys in expected.items()}


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        ("belief", {"state": "state noise a e", "noise": "state noise a e"}),
        ("denoised-mdp", {"x": "x y a e", "y": "x y a e"}),
        ("tia", {"task": "task a e", "distractor": "distractor a e"}),
        ("ifactor", {"1": "1 2 a e", "2": "1 2 a e", "3": "3 a e", "4": "4 e"}),
    ],
)
def test_what_each_posterior_depends_on(agent, expected, build):
    net = build(agent).net
    assert sources(net, net.infer) == {name: set(keys.split()) for name, keys in expected.items()}


def test_the_state_is_inferred_from_the_noises_sample(build):
    net = build("belief").net
    first, second = (
        net.infer(random_latents(net), torch.ones(5, 2), torch.ones(5, 8)) for _ in range(2)
    )
    assert torch.equal(first["noise"].mean, second["noise"].mean)
    assert not torch.equal(first["state"].mean, second["state"].mean)


@pytest.mark.parametrize("agent", MODELS)
def test_the_reward_the_actor_and_imagination_do_not_depend_on_the_noise(agent, build):
    net = build(agent, **{"exact_noise_prior": True} if agent == "belief" else {}).net

    def outcome(changed):
        latents = random_latents(net) | {name: random_latents(net, 1)[name] for name in changed}
        torch.manual_seed(0)
        path, actions, _ = net.imagine(latents)
        state = net.state(latents)
        return net.reward(state, actions[:, 0], state), net.policy(state)[0], path[:, -1]

    noise = set(net.blocks) - set(net.signal)
    assert all(map(torch.equal, outcome([]), outcome(noise)))
    assert not any(map(torch.equal, outcome([]), outcome(net.signal)))


def test_the_beliefs_reward_is_of_the_whole_transition(build):
    net = build("belief").net
    a, b = (net.state(random_latents(net, seed)) for seed in range(2))
    action = torch.ones(5, 2)
    usual = net.reward(a, action, a)
    for inputs in [(b, action, a), (a, -action, a), (a, action, b)]:
        assert not torch.equal(net.reward(*inputs), usual)


def test_a_reward_is_predicted_from_the_step_that_earned_it(build, windows):
    learner = build("belief")
    batch, latents = filtered(learner, windows)
    states = learner.net.state(latents)
    expected = learner.net.reward(states[:, 2:3], batch["actions"][:, 2:3], states[:, 1:2])
    assert torch.allclose(learner.predict_rewards(latents, batch)[:, 1:2], expected, atol=1e-6)
    assert learner.reward_loss(batch["rewards"][:, 1:] + 3, batch).item() == pytest.approx(4.5)


def test_a_cell_steps_as_pytorchs_gru_does():
    cell, h, x = Cell(6, 2, 3), torch.randn(4, 6), torch.randn(4, 3)
    assert torch.allclose(cell(h, x), cell.gru(cell.drive(x), h), atol=1e-6)


def test_the_kl_of_two_gaussians():
    q = Gaussian(torch.tensor([1.0, 0.0]), torch.tensor([1.0, 0.5]))
    p = Gaussian(torch.tensor([0.0, 0.0]), torch.tensor([2.0, 1.0]))
    # ln 2 + (1 + 1)/8 − ½, and ln 2 + ⅛ − ½.
    assert kl(q, p).item() == pytest.approx(2 * math.log(2) - 0.625)
    assert kl(q, q).item() == 0
    assert to_gaussian(torch.tensor([3.0, 0.0])) == pytest.approx((3, math.log(2) + 0.1))


@pytest.mark.parametrize(
    ("agent", "options", "expected"),
    [
        # The KL of each block is 0.5 at two steps and 8 at the other two.
        ("belief", {"alpha": 2.0, "beta": 0.125}, 2 * (3 + 8) / 2 + 0.125 * 4.25),
        ("denoised-mdp", {"alpha": 2.0, "beta": 0.125}, 2 * ((3 + 8) / 2 + 0.125 * 4.25)),
        ("denoised-mdp", XYZ | {"beta": 0.25}, (3 + 8) / 2 + 0.25 * 2 * 4.25),
        ("tia", {"adversary_weight": 0.0}, 2 * 4.25),
        ("tia", {"adversary_weight": 0.0, "free_nats": 5.0}, 2 * 5),
        ("ifactor", {"information_weight": 0.0}, 2 * 2 * 4.25 + 0.25 * 2 * 4.25),
    ],
)
def test_how_the_kls_are_weighted(agent, options, expected, build, windows):
    learner = build(agent, image_weight=0.0, reward_weight=0.0, **options)
    batch, latents = filtered(learner, windows)
    learner.posterior_and_prior = lambda name, latents: (
        Gaussian(latents[name].mean, latents[name].std),
        Gaussian(0 * latents[name].mean, latents[name].std),
    )
    for name, block in latents.items():
        mean = torch.zeros_like(block.mean)
        mean[..., 0] = torch.tensor([1.0, 1, 4, 4])
        latents[name] = block._replace(mean=mean, std=torch.ones_like(mean))
    batch["valid"][:] = True
    assert learner.model_loss(batch, latents)[0].item() == pytest.approx(expected)


def test_ifactor_balances_its_kls(build):
    learner, means = build("ifactor"), torch.tensor([[1.0], [0.0]], requires_grad=True)
    learner.posterior_and_prior = lambda *_: [Gaussian(mean, torch.ones(1)) for mean in means]
    learner.divergence("1", {}).backward()
    assert means.grad.flatten().tolist() == pytest.approx([0.2, -0.8])


def test_a_return_includes_its_own_states_reward(build):
    learner = build("belief", discount=0.5, return_lambda=0.75)
    learner.net.reward = lambda state, action, last: torch.tensor([1.0, 2, 99]) + 0 * action[..., 0]
    values = torch.tensor([[99.0], [10], [20]])
    learner.critic.register_forward_hook(lambda _, x, out: 0 * out + values[: out.shape[1]])
    metrics = learner.update_actor_critic(random_latents(learner.net), torch.ones(5).bool())
    first, second = 1 + 0.5 * (0.25 * 10 + 0.75 * 12), 2 + 0.5 * 20
    assert metrics["actor_loss"].item() == pytest.approx(-(first + 0.5 * second) / 2)


def test_the_image_loss_sums_pixels_and_skips_rows_past_the_end(build):
    frames, drawn = torch.zeros(1, 2, 32, 32, 3, dtype=torch.uint8), torch.zeros(1, 2, 32, 32, 3)
    drawn[:, 1] = 99
    batch = {"frames": frames, "valid": torch.tensor([[True, False]])}
    assert build("belief").image_loss(drawn, batch).item() == 0.5 * 0.25 * 3072


def test_a_guide_gives_each_decoder_its_own_pixels(build):
    masks = torch.zeros(1, 1, 32, 32, dtype=torch.bool)
    masks[..., :2, :5] = True
    frames = torch.full((1, 1, 32, 32, 3), 255, dtype=torch.uint8)
    batch = {"frames": frames, "masks": masks, "valid": torch.ones(1, 1, dtype=torch.bool)}
    loss = build("belief", guide="simulator").guided_loss
    state, noise = masks[..., None].float().expand(-1, -1, -1, -1, 4), frames / 255 - 0.5
    assert loss(state, noise + 9 * masks[..., None], batch).item() == 0
    assert loss(0 * state, noise, batch).item() == 0.5 * 10 * 4
    assert loss(state, noise + 1, batch).item() == 0.5 * (1024 - 10) * 3


@pytest.mark.parametrize(
    ("ablation", "silenced", "alone"),
    [
        ("reward_shapes", {"alpha": 0.0, "beta": 0.0}, {"reward_head"}),
        ("kl_shapes", {"reward_weight": 0.0, "free_nats": 0.0}, {"blocks"}),
    ],
)
def test_an_ablated_loss_no_longer_shapes_the_beliefs(ablation, silenced, alone, build, windows):
    for on in (True, False):
        learner = build("belief", image_weight=0.0, **silenced, **{ablation: on})
        parts = touched(learner, learner.model_loss(*filtered(learner, windows))[0])
        assert "encoder" in parts if on else parts == alone


@pytest.mark.parametrize(
    ("task", "suite", "beta", "symmetric"),
    [
        ("walker-run", "clean", 1, True),
        ("walker-run", "video-uniform", 0.125, False),
        ("ball-in-cup-catch", "video-uniform", 0.25, False),
        ("walker-run", "video-diverse", 0.25, False),
        ("cheetah-run", "video-diverse", 0.125, False),
    ],
)
def test_the_published_settings_of_each_suite(task, suite, beta, symmetric):
    spec = aw.PolicySpec(task, (64, 64), action_repeat=2)
    setup = Setup(find_task(task), EnvConfig(suite=get_suite(suite)), spec, Actions(2), 500)
    settings = belief.Settings().for_task(setup)
    assert (settings.alpha, settings.beta, settings.warmup_steps) == (1, beta, 2500)
    with torch.device("meta"):
        net = belief.Net(settings, (64, 64), Actions(2))
    layers = [
        1 + sum(isinstance(m, nn.Conv2d | nn.ConvTranspose2d) for m in decoder.modules())
        for decoder in (net.state_decoder, net.noise_decoder)
    ]
    assert layers == [8, 8 if symmetric else 4]


@pytest.mark.parametrize("name", ["robodesk-tv", "robodesk-tv@video=off"])
def test_robodesk_has_its_weights_whatever_its_options(name):
    task = dataclasses.replace(
        find_task("toy-dot"), name=name, requires=SIMULATORS["robodesk-tv"].requires
    )
    setup = Setup(task, EnvConfig(), aw.PolicySpec(name, (96, 96)), Actions(2), 500)
    settings = belief.Settings().for_task(setup)
    assert (settings.alpha, settings.beta, settings.symmetric) == (2, 0.125, False)


@pytest.mark.parametrize("side", [32, 64, 96])
def test_frames_of_each_size_go_round(side):
    frames = torch.zeros(2, 3, side, side, 3, dtype=torch.uint8)
    embedding = Encoder(Convolutions(side, 2), 7)(frames)
    assert Decoder(side, 2, 7, refinements=1)(embedding).shape == frames.shape


def test_a_mask_mixes_two_pictures():
    mixer = MaskMixer()
    nn.init.zeros_(mixer.logit.bias)
    nn.init.ones_(mixer.logit.weight)
    front, back = torch.tensor([[4.0, 8, 0, math.log(3), 0, 0], [8, 0, 4, 0, 0, 0]])
    assert sum(mixer(front, back)).tolist() == pytest.approx([5, 6, 1])


@pytest.mark.parametrize("agent", MODELS)
def test_each_weight_has_one_optimiser_and_moves(agent, build, windows):
    learner = build(agent, termination=True)
    held = [id(p) for o in learner.optimizers for g in o.param_groups for p in g["params"]]
    assert sorted(held) == sorted(map(id, learner.parameters()))
    before = {name: p.clone() for name, p in learner.named_parameters()}
    learner.update(windows(learner), 0)
    still = [n for n, p in learner.named_parameters() if p.ndim > 1 and torch.equal(p, before[n])]
    assert all(".prior." in name for name in still)  # under its free nats


def test_behaviour_trains_the_actor_through_the_dynamics_and_leaves_the_model(build):
    learner = build("belief", actor_rate=0.05)
    net, start = learner.net, random_latents(learner.net)
    # Only through the next state can an action change this reward.
    net.reward = lambda state, action, last: 100 * state[..., 0]
    model = {n: p.clone() for n, p in net.named_parameters() if not n.startswith("actor")}

    def step():
        torch.manual_seed(0)
        return learner.update_actor_critic(start, torch.ones(5, dtype=torch.bool))[
            "actor_loss"
        ].item()

    first, *_, last = (step() for _ in range(30))
    assert last < first - 1
    assert all(torch.equal(net.get_parameter(name), weight) for name, weight in model.items())


@pytest.mark.parametrize(("logit", "expected"), [(99.0, -(1.75 + 0.75) / 2), (-99.0, -0.5)])
def test_imagined_returns_stop_at_a_termination(logit, expected, build):
    learner = build("belief", termination=True, discount=0.5, return_lambda=1.0)
    learner.net.reward = lambda state, action, last: 1 + 0 * action[..., 0]
    for head, output in ((learner.net.continue_head, logit), (learner.critic, 1.0)):
        nn.init.zeros_(head.layers[-1].weight)
        nn.init.constant_(head.layers[-1].bias, output)
    metrics = learner.update_actor_critic(
        random_latents(learner.net), torch.ones(5, dtype=torch.bool)
    )
    assert metrics["actor_loss"].item() == pytest.approx(expected)


def test_the_filter_is_told_the_action_with_its_noise(build):
    net, frame = build("belief").net, torch.zeros(400, 32, 32, 3, dtype=torch.uint8)
    net.policy = lambda state: (torch.zeros(400, 2), torch.full((400, 2), -9.0))
    action, state = net.act(frame, net.initial_state(frame), explore=True)
    assert torch.equal(state[-1], action)
    assert action.std().item() == pytest.approx(0.3, rel=0.1)
    assert net.act(frame, state, explore=False)[0].abs().max() < 1e-3


def test_acting_filters_as_training_does(build, windows):
    learner = build("denoised-mdp", **XYZ)
    net, batch = learner.net, windows(learner)
    torch.manual_seed(0)
    expected = net.observe(batch["frames"], batch["actions"])
    torch.manual_seed(0)
    state, steps = net.initial_state(batch["frames"]), []
    for frame, action in zip(batch["frames"].unbind(1), batch["actions"].unbind(1), strict=True):
        with torch.random.fork_rng():
            acted = net.act(frame, (*state[:-1], action), explore=True)[1]
        steps.append(net.infer(net._unpack(state), action, net.embed(frame)))
        state = acted
    assert torch.allclose(stack_steps(steps)["z"].s, expected["z"].s, atol=1e-5)
    assert torch.equal(state[-4], steps[-1]["z"].s)


def test_tias_adversary_learns_the_reward_and_the_distractor_model_works_against_it(build, windows):
    silent = {"image_weight": 0.0, "reward_weight": 0.0, "free_nats": 1e6}
    learner = build("tia", adversary_steps=20, **silent)
    batch, latents = filtered(learner, windows)
    first = learner.model_loss(batch, latents)[1]["adversary_loss"]
    loss, terms = learner.model_loss(batch, latents)
    assert terms["adversary_loss"] < first
    assert loss.item() == pytest.approx(2e6 - 20_000 * terms["adversary_loss"].item())
    assert touched(learner, loss) == {"adversary", "distractor_encoder", "blocks", "posteriors"}
    held = learner.adversary.layers[0].weight.clone()
    learner.descend(learner.model_optimizer, loss)
    assert torch.equal(learner.adversary.layers[0].weight, held)


def test_mine_is_tight_for_the_best_critic():
    torch.manual_seed(0)
    x, valid = torch.randint(4, (20_000, 1)).float(), torch.arange(20_000) % 5 > 0
    y = torch.where(valid[:, None], x, 9)

    def critic(x, y):
        return torch.where(x == y, 7.0, -50.0)

    assert ifactor.mine(critic, x, y, valid).item() == pytest.approx(math.log(4), abs=0.03)
    assert ifactor.mine(lambda x, y: 0 * x + 3, x, y, valid).item() == pytest.approx(0, abs=1e-5)


def test_ifactors_information_terms_have_their_signs_and_wait_their_turn(build, windows):
    learner = build("ifactor", image_weight=0.0, reward_weight=0.0, alpha=0.0, beta=0.0)
    batch, latents = filtered(learner, windows)
    shapes = [(x.shape[1], y.shape[1]) for x, y in learner.pairs(batch, latents)]
    assert shapes == [(5 + 2 + 5, 1), (5 + 2 + 5, 1), (4 + 10, 2), (6 + 10, 2)]
    learner.information = lambda *_: torch.tensor([8.0, 4, 2, 1])
    losses = [learner.model_loss(batch, latents)[0].item() for _ in range(2)]
    assert losses == pytest.approx([0, -0.1 * (8 - 4) - 0.1 * (2 - 1)])


@pytest.mark.parametrize("agent", MODELS)
def test_the_state_image_moves_with_the_state_alone(agent, build):
    net = build(agent, depth=4).net
    first, other = random_latents(net), random_latents(net, 1)
    moved = stack_steps([first, first | {name: other[name] for name in net.signal}])
    whole, state, noise = (np.ptp(x.detach().numpy(), axis=1).max() for x in net.pictures(moved))
    assert min(whole, state) > 1e-4
    assert noise < 1e-6 or agent == "tia"  # its mask comes from both


@pytest.mark.parametrize(
    ("suite", "beta"), [("clean", 1), ("video-uniform", 0.125), ("video-diverse", 0.25)]
)
def test_denoised_mdp_has_the_beta_of_its_suite(suite, beta):
    assert resolve("denoised-mdp", "walker-run", "unused", suite=suite).config["beta"] == beta


@pytest.mark.parametrize(("preset", "width"), [("default", 240), ("xyz", 190)])
def test_denoised_mdps_posterior_is_as_wide_as_x_and_y(preset, width, build):
    assert build("denoised-mdp", preset).net.posterior.layers[0].out_features == width


@pytest.mark.parametrize(
    ("agent", "is_glorot"), [("denoised-mdp", False), ("belief", False), ("tia", True)]
)
def test_weights_start_as_in_the_authors_library(agent, is_glorot, build):
    net = build(agent).net
    assert [bool(one.actor.layers[0].bias.any()) for one in (net, net.fresh())] == [
        not is_glorot
    ] * 2


def test_tias_decoders_start_with_no_relu_except_in_a_file_of_format_1(build):
    def relus(net):
        decoders = *net.decoders.values(), net.lone_decoder
        return [isinstance(decoder.seed[1], nn.ReLU) for decoder in decoders]

    old = aw.load_policy(Path(__file__).parents[1] / "formats/v1/agents/tia.safetensors")
    assert (relus(build("tia").net), relus(old.net)) == ([False] * 3, [True] * 3)
