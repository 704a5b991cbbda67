import numpy as np
import pytest
import torch

import allweather as aw

MODULE = """
def steady(obs):
    return [0.5]

def broken(obs):
    return 1 / 0

class Counter:
    def reset(self):
        self.count = 0

    def act(self, obs):
        self.count += 1
        return [self.count]

counter = Counter()
number = 3
"""
FRAME = np.zeros((84, 84, 3), np.uint8)


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "users_policies.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    return "users_policies"


@pytest.mark.parametrize(("task", "least"), [("walker-walk", 850), ("cartpole-swingup", 830)])
def test_reference_policies_solve_their_tasks(task, least):
    policy, env = aw.load_policy("reference", task), aw.make(task, scene="foreground")
    policy.reset()
    obs, total = env.reset(seed=0)[0], 0
    for _ in range(500):
        obs, reward, *_ = env.step(policy.act(obs))
        total += reward
    assert total > least


def test_a_function(module):
    assert aw.load_policy(f"{module}:steady").act(FRAME).tolist() == [0.5]


@pytest.mark.parametrize("name", ["Counter", "counter"])
def test_a_class_or_an_object_is_reset_for_each_episode(module, name):
    policy, actions = aw.load_policy(f"{module}:{name}"), []
    for _ in range(2):
        policy.reset()
        actions += [policy.act(FRAME)[0], policy.act(FRAME)[0]]
    assert actions == [1, 2, 1, 2]
    assert not policy.batched


def test_a_recurrent_torch_module():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.ones(99))
            self.act = torch.nn.Dropout()

        def reset(self):
            self.steps = 0

        def forward(self, obs):
            self.steps += 1
            return self.act(self.gain * self.steps)

    policy = aw.load_policy(Net)
    assert [set(policy.act(FRAME)) for _ in range(2)] == [{1}, {2}]
    assert not policy.batched


def test_a_subclass_is_named_and_what_it_returns_is_checked():
    class Mine(aw.Policy):
        def step(self, obs, state, rng):
            return result

    policy = aw.load_policy(Mine)
    result = torch.ones(2, 1), "state"
    actions, state = policy.step(np.stack([FRAME] * 2), None, np.random.default_rng(0).spawn(2))
    assert (policy.name, actions.tolist(), state.state) == ("Mine", [[1], [1]], "state")
    for result in (np.ones((2, 1)), (np.ones((1, 1)), None)):  # noqa: B007
        with pytest.raises(aw.InputError, match=r"returns \(actions, state\)"):
            policy.step(np.stack([FRAME] * 2), None, np.random.default_rng(0).spawn(2))


def test_a_failure_in_users_code_says_where(module):
    with pytest.raises(aw.InputError, match=r"ZeroDivisionError.*users_policies.py, line 6"):
        aw.load_policy(f"{module}:broken").act(FRAME)


@pytest.mark.parametrize(
    ("source", "task", "message"),
    [
        ("reference", None, "Name the task"),
        ("reference", "fish-swim", "there is one for cartpole-swingup, cheetah-run"),
        ("refrence", "walker-walk", "Give reference, random"),
        (".", None, "holds no policy"),
        ("nowhere:act", None, "No module named 'nowhere'"),
        ("users_policies:missing", None, "no attribute 'missing'"),
        ("users_policies:number", None, "is not a policy"),
    ],
)
def test_bad_sources(module, source, task, message):
    with pytest.raises(aw.InputError, match=message):
        aw.load_policy(source, task)


def test_a_policy_refuses_another_task_or_size():
    policy = aw.load_policy("reference", "walker_walk")
    with pytest.raises(aw.InputError, match="made for walker-walk, not walker-run"):
        aw.load_policy(policy, "walker-run")
    with pytest.raises(aw.InputError, match=r"size \(84, 84\)"):
        policy.act(FRAME[:64, :64])
