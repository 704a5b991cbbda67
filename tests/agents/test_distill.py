import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import allweather as aw
from allweather.agents.distill.settings import Settings
from allweather.agents.distill.student import Student, StudentPolicy, jitter
from allweather.agents.distill.teacher import Actor, Teacher
from allweather.agents.setup import Setup
from allweather.compute.weights import SHIPPED, Weights
from allweather.envs.make import find_task
from allweather.envs.task import EnvConfig
from allweather.rollout.interface import Actions

SETUP = Setup(
    find_task("toy-dot"), EnvConfig(), aw.PolicySpec("task", (16, 16), "full"), Actions(1), 10
)


def student_of(actor):
    return Student(
        Settings(), SETUP, Weights("teacher", actor.state_dict(), {"actor": actor.shape})
    )


def test_the_actors_density_is_a_squashed_gaussians():
    torch.manual_seed(0)
    actor, state = Actor(4, 3, 8), torch.randn(16, 4)
    action, log_prob = actor.sample(state)
    mean, log_std = actor(state)
    plain = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    assert torch.allclose(log_prob, plain.log_prob(action).sum(-1), atol=1e-3)


@pytest.mark.parametrize("quick", [{}, {"teacher_standardise": True, "teacher_pessimistic": False}])
def test_the_teacher_solves_a_one_step_task(quick):
    torch.manual_seed(0)
    teacher = Teacher(Settings(teacher_width=32, teacher_rate=1e-2, **quick), SETUP, 2)
    for _ in range(300):
        states, actions = 2 * torch.rand(64, 2, 2) - 1, 2 * torch.rand(64, 2, 1) - 1
        rewards = -4 * (actions[..., 0] - states[:, :1, 0] / 2).square()
        ended = torch.ones(64, 2, dtype=torch.bool)
        batch = {"states": states, "actions": actions, "rewards": rewards}
        teacher.update(batch | {"valid": ended, "terminated": ended}, 0.0)
    best = teacher.actor(torch.tensor([[-0.8, 0], [0.8, 0]]))[0].tanh()
    assert best.flatten().tolist() == pytest.approx([-0.4, 0.4], abs=0.12)


def test_the_student_learns_the_teachers_action_for_the_newest_frame():
    torch.manual_seed(0)
    actor = Actor(2, 1, 8).requires_grad_(False)
    actor.net[-1].weight *= 5
    student = student_of(actor)

    def batch():
        states = 2 * torch.rand(32, 3, 2) - 1
        colours = torch.cat([128 + 100 * states, torch.zeros(32, 3, 1)], -1).byte()
        return {"states": states, "frames": colours[:, :, None, None].expand(32, 3, 16, 16, 3)}

    for step in range(100):
        student.update(batch(), step / 100)
    test = batch()
    label = actor(test["states"][:, -1])[0].tanh()
    error = student.net.eval()(test["frames"])[0] - label
    assert error.square().mean() < 0.15 * label.var()


def test_acting_stacks_frames_as_the_replay_does():
    student = student_of(Actor(2, 1, 8))
    policy, seen = StudentPolicy(student.net.eval(), student.spec), []
    student.net.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, :, 0, 0, 0]))
    for episode in ([1, 2, 3, 4], [9]):
        policy.reset()
        for value in episode:
            policy.act(np.full((16, 16, 3), value, np.uint8))
    assert torch.stack(seen).tolist() == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4], [9, 9, 9]]


def test_jitter_keeps_black_black_and_sometimes_trims_the_sides():
    torch.manual_seed(0)
    frames = torch.zeros(64, 3, 32, 32, 3, dtype=torch.uint8)
    frames[:, :, 10:20] = 100
    x = jitter(frames, 0.5)
    assert x[:, :, :9].max() == x[:, :, 21:].max() == 0
    assert x[:, :, 12:18, 4:28].mean() == pytest.approx(100, abs=2)
    # 100 × √(0.25² × 2 + 0.4²) × 0.5 / √3
    assert x[:, :, 12:18, 4:28].std() == pytest.approx(15.4, rel=0.1)
    assert (x[:, 0, 15, 0, 0] == 0).float().mean() == pytest.approx(0.75, abs=0.15)
    assert torch.equal(jitter(frames, 0), frames.float())


def test_a_student_rehearses_from_its_own_weights(tmp_path):
    shipped = SHIPPED / "policies" / "walker-walk.safetensors"
    options = {"preset": "debug", "teacher": shipped, "rehearse": True, "jitter": 0.5}
    options |= {"env_steps": 1, "student_rate": 1e-5}
    run = aw.train("distill", "walker-walk", tmp_path / "a", scene="foreground", **options)
    before, after = (Weights.load(p, "policy") for p in (shipped, run / "policy.safetensors"))
    assert after.hash != before.hash
    assert torch.allclose(
        after.tensors["action.weight"], before.tensors["action.weight"], atol=1e-3
    )
    assert after.provenance["teacher"] == before.provenance
    with pytest.raises(aw.InputError, match="has the scene foreground"):
        aw.train("distill", "walker-walk", tmp_path / "b", **options)


def test_a_standardising_teacher_scales_by_what_it_has_watched():
    actor = Actor(2, 1, 4, standardise=True)
    actor.scale.update(torch.tensor([[1.0, 5.0], [3.0, 5.0], [5.0, 5.0]]), tau=1)
    actor.scale.update(torch.tensor([[5.0, 5.0], [7.0, 5.0], [9.0, 5.0]]), tau=0.25)
    # The means are 4 and 5, and the deviations 2 and 0, each plus 0.01.
    scaled = actor.scale(torch.tensor([[8.02, 5.02]]))
    assert scaled[0].tolist() == pytest.approx([2, 2], abs=1e-3)
    state = torch.randn(3, 2)
    assert torch.equal(student_of(actor).teacher.mode(state), actor.mode(state))


def test_a_blind_teacher_ignores_those_parts_of_the_state(tmp_path):
    options = {"preset": "debug", "teacher_share": 1, "env_steps": 120}
    run = aw.train("distill", "toy-dot", tmp_path / "a", teacher_blind=[0, 2], **options)
    actor = Student(Settings(), SETUP, Weights.load(run / "teacher.safetensors", "teacher")).teacher
    moved = actor.mode(torch.eye(6)) != actor.mode(torch.zeros(6, 6))
    assert moved.any(1).tolist() == [False, True, False, True, True, True]
    with pytest.raises(aw.InputError, match="teacher_blind"):
        aw.train("distill", "toy-dot", tmp_path / "b", teacher_blind=[6], **options)
    with pytest.raises(aw.InputError, match="teacher_mirror"):
        aw.train("distill", "toy-dot", tmp_path / "b", teacher_mirror=[6], **options)


@pytest.mark.parametrize("count", [1, 7, 20])
def test_acting_singly_gives_each_episode_the_action_that_it_has_alone(count):
    net = aw.load_policy("reference", task="walker-walk").net
    frames = torch.randint(256, (count, 3, 84, 84, 3), dtype=torch.uint8)
    alone = torch.cat([net(row)[0] for row in frames.split(1)])
    assert torch.equal(net.act_singly([frame.numpy() for frame in frames.unbind(1)]), alone)


def test_sight_fades_over_the_second_half_of_its_share():
    teacher = Teacher(Settings(teacher_blind=(1,), teacher_sees_until=0.4), SETUP, 2)
    for progress, sight in [(0, 1), (0.2, 1), (0.35, 0.25), (0.4, 0), (0.9, 0)]:
        teacher.explorer(progress, 1)
        assert teacher.actor.visible.tolist() == pytest.approx([1, sight])


def test_every_second_sequence_is_mirrored_as_a_whole(monkeypatch):
    teacher, seen = Teacher(Settings(teacher_mirror=(0, 2)), SETUP, 3), []
    monkeypatch.setattr(teacher, "_update_critic", lambda batch: seen.append(batch) or {})
    plain, mirrored = [[1.0, 2, 3], [4, 5, -6]], [[-1.0, 2, -3], [-4, 5, 6]]
    states = torch.tensor([plain] * 3)
    teacher.update({"states": states}, progress=0)
    assert seen[0]["states"].tolist() == [mirrored, plain, mirrored]
    assert states.tolist() == [plain] * 3


def test_the_bonus_adds_to_the_reward_and_fades(monkeypatch):
    teacher, seen = Teacher(Settings(teacher_bonus=(2, -1)), SETUP, 3), []
    monkeypatch.setattr(teacher, "_update_critic", lambda batch: seen.append(batch) or {})
    states = torch.tensor([[[1.0, 0, 9], [3, 2, 9]]])
    teacher.update({"states": states, "rewards": torch.tensor([[0, 0.5]])}, progress=0.75)
    assert seen[0]["rewards"].tolist() == [[0.5, 1.5]]


@pytest.mark.parametrize("bonus", [[1] * 7, ["high"], 1])
def test_a_bonus_that_does_not_fit_the_state_is_refused(bonus, tmp_path):
    with pytest.raises(aw.InputError, match="teacher_bonus"):
        aw.train("distill", "toy-dot", tmp_path, teacher_bonus=bonus)
