"""Users' policies: one episode at a time, reset, seeded, and left as they were found."""

import collections
import copy
import functools
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import allweather as aw

REMEMBERED = collections.deque(maxlen=2)


@pytest.fixture
def recall(lamp):
    """Pays for naming where the lamp was at the episode's start."""

    class Recall(lamp):
        def step(self, action):
            if self.t == 0:
                self.first = self.place
            obs, _, *others = super().step(action)
            return obs, float(action == self.first), *others

    return Recall


def test_memory_does_not_leak_between_episodes(lamp, recall, score):
    class Agent:
        first = None

        def choose(self, frame):
            self.first = lamp.look(frame) if self.first is None else self.first
            return self.first

    class Resetting(Agent):
        def start_episode(self):
            self.first = None

    def closure():
        first = None

        def policy(frame):
            nonlocal first
            first = lamp.look(frame) if first is None else first
            return first

        return policy

    def with_default(frame, places={}):  # noqa: B006
        return places.setdefault("first", lamp.look(frame))

    def with_global(frame):
        REMEMBERED.append(REMEMBERED[0] if REMEMBERED else lamp.look(frame))
        return REMEMBERED[0]

    agent = Agent()
    policies = [agent.choose, functools.partial(Resetting().choose), closure()]
    for policy in [*policies, with_default, with_global]:
        assert score(recall, policy, episodes=6).score("clean").returns == (6,) * 6
    assert (agent.first, len(REMEMBERED)) == (None, 0)


def test_memory_that_only_bad_weather_sets_stays_out_of_clean_episodes(lamp, score):
    seen = []

    class Latching:
        lost = False

        def __call__(self, frame):
            seen.append(frame)
            Latching.lost = Latching.lost or frame.max() < 200
            return 0 if Latching.lost else lamp.look(frame)

    assert score(policy=Latching(), suites=["low_light@1"]).score("clean").returns == (6,) * 4
    assert len(seen) == (2 * 4 + 1) * 6  # a record is kept, but not that of the trials


def test_a_network_that_is_built_on_first_use_acts_in_eval_mode(lamp, score):
    class Lazy:
        net = None

        def __call__(self, frame):
            if self.net is None:
                self.net = nn.Dropout(0.9)
            return int(self.net(torch.tensor(float(lamp.look(frame)))) > 0)

    assert score(policy=(policy := Lazy())).score("clean").returns == (6,) * 4
    assert policy.net.training


def test_a_restorer_that_remembers_is_refused(score):
    last = collections.deque(maxlen=2)

    def smooth(frame):
        last.append(frame // 2)
        return last[0] + last[-1]

    with pytest.raises(aw.InputError, match="one frame in two ways"):
        score(adapter=smooth)


def test_memory_that_cannot_be_put_back_is_refused(score):
    turns = itertools.cycle([0, 0, 1, 1, 1, 0, 1])
    with pytest.raises(aw.InputError, match="give it a `reset` method"):
        score(policy=lambda frame: next(turns))


def test_a_policy_that_samples_repeats_and_its_generator_is_left_alone(lamp, score):
    rng, space = np.random.default_rng(1), copy.deepcopy(lamp.action_space)
    samplers = [
        lambda frame: random.getrandbits(1),
        lambda frame: torch.randint(2, ()),
        lambda frame: rng.integers(2),
        lambda frame: space.sample(),
    ]
    for sampler in samplers:
        runs = [score(policy=sampler, suites=["rain"], episodes=6) for _ in range(2)]
        (found,) = {run.score(suite).returns for run in runs for suite in ("clean", "rain")}
        assert len(set(found)) > 1
    assert rng.random() == np.random.default_rng(1).random()


def test_a_network_is_scored_in_eval_mode_and_left_as_it_was(score):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten())
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, frame):
            assert not self.layers[1].training
            self.calls += 1
            return self.layers(torch.tensor(frame).permute(2, 0, 1)[None].float()).argmax() % 2

    net = Net()
    net.layers[2].eval()
    before = copy.deepcopy(net.state_dict())
    for policy in (net, lambda frame: net(frame)):
        score(policy=policy)
        torch.testing.assert_close(net.state_dict(), before)
        assert [module.training for module in net.layers] == [True, True, False]


def test_only_a_policy_that_says_so_follows_several_episodes():
    def policy(frame):
        return 0

    assert not aw.load_policy(policy).batched
    policy.batched = True
    assert aw.load_policy(policy).batched
