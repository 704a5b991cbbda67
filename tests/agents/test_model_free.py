"""DrQ-v2, SAC and SVEA, and the hooks that other methods stand on."""

import dataclasses
import math

import numpy as np
import pytest
import torch

import allweather as aw
from allweather.agents import drqv2, sac, svea
from allweather.agents.blocks.layers import Mlp
from allweather.agents.setup import Setup
from allweather.core.files import read_rows
from allweather.envs.make import find_task
from allweather.envs.registry import SIMULATORS
from allweather.envs.task import EnvConfig
from allweather.rollout.interface import Actions


def published(agent, task, repeat=2):
    spec = aw.PolicySpec(task, (84, 84), "full", 1, repeat)
    return agent.PRESETS["default"].for_task(
        Setup(find_task(task), EnvConfig(), spec, Actions(2), 500)
    )


def fix_values(twin, *values):
    for head, value in zip(twin.heads, values, strict=True):
        torch.nn.init.zeros_(head.layers[-1].weight)
        torch.nn.init.constant_(head.layers[-1].bias, value)


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("cartpole-swingup", (1_100_000, 100_000, 256, 3, 1e-4, 50, 10**6)),
        ("walker-walk", (1_100_000, 100_000, 512, 1, 1e-4, 50, 10**6)),
        ("toy-dot", (3_100_000, 500_000, 256, 3, 1e-4, 50, 10**6)),
        ("walker-run", (3_100_000, 500_000, 512, 1, 1e-4, 50, 10**6)),
        ("quadruped-run", (3_100_000, 500_000, 256, 3, 1e-4, 50, 10**5)),
        ("humanoid-walk", (30_100_000, 2_000_000, 256, 3, 8e-5, 100, 10**6)),
    ],
)
def test_drqv2s_published_settings(task, expected):
    settings = dataclasses.asdict(published(drqv2, task))
    names = "env_steps", "noise_steps", "batch_size", "n_step", "rate", "trunk_width", "replay_rows"
    assert tuple(settings[name] for name in names) == expected


def test_sveas_published_settings():
    settings = published(svea, "walker-walk", repeat=4)
    assert (settings.env_steps, settings.first_updates) == (2_000_000, 1000)
    tasks = "walker-walk", "finger-spin", "cartpole-swingup", "toy-dot"
    assert [settings.repeat(find_task(task)) for task in tasks] == [4, 2, 8, 1]


@pytest.mark.parametrize(("agent", "side"), [(drqv2, 35), (svea, 21)])
def test_the_published_encoders(agent, side):
    learner = svea.Svea if agent is svea else drqv2.DrQV2
    with torch.device("meta"):
        net = learner.Net(published(agent, "cheetah-run"), (84, 84), Actions(6))
        assert net.encoder(torch.zeros(1, 9, 84, 84)).shape == (1, 32 * side * side)


@pytest.mark.parametrize(("terminated", "y"), [(False, 1 + 0.5 * 4), (True, 1)])
@pytest.mark.parametrize("agent", ["drqv2", "svea"])
def test_the_critic_loss(agent, terminated, y, build, windows):
    learner = build(agent, discount=0.5)
    fix_values(learner.critic_target, 6, 4)
    fix_values(learner.critic, 2, -1)
    if agent == "svea":
        learner.log_alpha.data.fill_(-99)
    last_step = {"rewards": np.float32([0, 1]), "terminated": np.array([False, terminated])}
    metrics = learner.update(windows(learner, rows=2, **last_step), 0)
    assert metrics["target"].item() == pytest.approx(y)
    assert metrics["critic_loss"].item() == pytest.approx((2 - y) ** 2 + (-1 - y) ** 2)


@pytest.mark.parametrize("agent", ["drqv2", "svea"])
def test_only_the_critic_trains_the_encoder(agent, build, windows):
    learner = build(agent)
    learner.critic_optimizer.param_groups[0]["lr"] = 0
    before = {name: tensor.clone() for name, tensor in learner.state_dict().items()}
    learner.update(windows(learner), 0)
    changed = [
        name for name, tensor in learner.state_dict().items() if (tensor != before[name]).any()
    ]
    assert {".".join(name.split(".")[:2]) for name in changed} - {"log_alpha"} == {"net.actor"}
    assert learner.net.encoder.layers[0].weight.grad.any()


def test_drqv2s_noise(build):
    net = build("drqv2", noise_steps=1000).net
    for steps, sigma in [(5000, 0.1), (500, 0.55), (0, 1)]:
        net.agent_steps.fill_(steps)
        assert net.noise().item() == pytest.approx(sigma)
    features = torch.zeros(500, net.encoder.features)
    assert net.sample(features).abs().max().item() == pytest.approx(0.3)
    actions = net.sample(features, clip=None)
    assert 0.999 < actions.abs().max() < 1
    actions.sum().backward()  # the clamped ones count too
    assert net.actor[1].layers[-1].bias.grad.tolist() == pytest.approx([500, 500])


@pytest.mark.parametrize("augmentation", ["conv", "overlay"])
def test_only_half_of_sveas_critic_batch_is_strongly_augmented(augmentation, build, windows):
    learner, seen = build("svea", augmentation=augmentation), []
    for encoder in learner.cells():
        encoder.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    learner.update(windows(learner, frames=np.zeros((12, 32, 32, 3), np.uint8)), 0)
    assert [x.flatten(1).any(1).tolist() for x in seen] == [
        [False] * 4,
        [False] * 4,
        [False] * 4 + [True] * 4,
        [False] * 4,
    ]


def test_sveas_actor_and_targets_move_every_second_update(build, windows):
    learner = build("svea")
    learner.counters.updates = 1
    pairs = [
        (
            learner.critic_target.heads[0].layers[0].weight,
            learner.critic.heads[0].layers[0].weight,
            0.01,
        ),
        (learner.critic_target.trunk[0].weight, learner.critic.trunk[0].weight, 0.05),
        (learner.encoder_target.layers[0].weight, learner.net.encoder.layers[0].weight, 0.05),
    ]
    for target, _, _ in pairs:
        target.zero_()
    assert "actor_loss" not in learner.update(windows(learner), 0)
    learner.counters.updates = 2
    metrics = learner.update(windows(learner), 0)
    for target, source, tau in pairs:
        assert torch.allclose(target, tau * source)
    assert (learner.log_alpha > math.log(0.1)) == (metrics["entropy"] < -2)


def test_the_tables_name_real_tasks_and_whole_domains():
    def domain(name):
        return {task for task in SIMULATORS if task.startswith(name)}

    assert {*drqv2.TASKS, *sac.TASK_REPEATS} <= {*SIMULATORS}
    assert domain("walker-") | domain("humanoid-") <= {*drqv2.TASKS}
    assert domain("cartpole-") == {task for task, n in sac.TASK_REPEATS.items() if n == 8}


def test_drqv2_learns_from_what_its_augmentation_gives(build, windows):
    class Inverted(drqv2.DrQV2):
        def augment(self, obs):
            return 1 - super().augment(obs)

    aw.register_agent("inverted", Inverted, drqv2.PRESETS)
    learner, inputs = build("inverted"), []
    learner.net.encoder.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    batch = windows(learner, frames=np.zeros((12, 32, 32, 3), np.uint8))
    learner.update(batch, 0)
    learner.policy().step(batch["frames"][:, 0].numpy(), None, [])
    assert [x.unique().tolist() for x in inputs] == [[0.5], [0.5], [-0.5]]


@dataclasses.dataclass(frozen=True)
class CroppedSettings(svea.Settings):
    def make_encoder(self, size, last_relu=False):
        return super().make_encoder((24, 24))


class CroppedNet(sac.Net):
    def view(self, frames):
        return super().view(frames)[..., 4:28, 4:28]


class InverseModel(sac.Sac):
    """Uses every hook: it crops, doubles the critic's loss, and predicts actions."""

    Net = CroppedNet

    def __init__(self, settings, setup):
        super().__init__(settings, setup)
        self.head = Mlp(2 * self.net.encoder.features, 8, 1, setup.actions.size)
        parameters = [*self.net.encoder.parameters(), *self.head.parameters()]
        self.aux_optimizer = self.adam(parameters, 1e-3)

    def views(self, obs, next_obs):
        return self.net.view(obs), self.net.view(next_obs)

    def critic_loss(self, obs, action, target_q):
        return 2 * super().critic_loss(obs, action, target_q)

    def aux_loss(self, batch, obs, action, next_obs):
        return (self.head(*map(self.net.encoder, (obs, next_obs))) - action).square().mean()


@pytest.fixture
def inverse_model():
    settings = CroppedSettings(**vars(svea.PRESETS["debug"]))
    aw.register_agent("inverse", InverseModel, {"default": settings, "debug": settings})
    return "inverse"


@pytest.mark.parametrize(("every", "expected"), [(1, "++++"), (2, "+-+-"), (3, "+--+")])
def test_sacs_hooks(every, expected, inverse_model, build, windows):
    learner = build(inverse_model, rate=0.0)
    learner.aux_every = every
    fix_values(learner.critic, 0, 0)
    last_step = {"rewards": np.float32([0, 3]), "terminated": np.array([False, True])}
    weight = learner.net.encoder.layers[0].weight
    for learner.counters.updates, sign in enumerate(expected):
        before = weight.clone()
        metrics = learner.update(windows(learner, rows=2, **last_step), 0)
        assert metrics["critic_loss"].item() == pytest.approx(2 * (9 + 9))
        assert ("aux_loss" in metrics) == (not torch.equal(weight, before)) == (sign == "+")
        assert ("actor_loss" in metrics) == (learner.counters.updates % 2 == 0)


def test_a_method_on_sacs_hooks_trains_and_acts(inverse_model, tmp_path):
    run = aw.train(inverse_model, "toy-dot", tmp_path, env_steps=40, eval_every=0)
    assert read_rows(run / "metrics.jsonl")[-1]["aux_loss"] > 0
    assert aw.load_policy(run).act(np.zeros((32, 32, 3), np.uint8)).shape == (2,)
