import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box

from allweather import InputError
from allweather.data.episodes import EpisodeFile, write_episodes
from allweather.rollout.policy import NoisyPolicy, Policy, RandomPolicy
from allweather.rollout.runner import run_episodes


class Countdown(gym.Env):
    """Starts at its seed, terminates at 0, and pays the action."""

    observation_space = gym.spaces.Box(0, 99, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.left = seed
        return np.array([seed], np.float32), {}

    def step(self, action):
        self.left -= 1
        assert self.left >= 0
        return np.array([self.left], np.float32), action[0], self.left == 0, False, {}


class Echo(Policy):
    def step(self, obs, state, rng):
        return obs / 4, None


def run(seeds, policy, **options):
    return list(run_episodes([Countdown() for _ in seeds], seeds, policy, **options))


def test_a_row_holds_the_action_and_reward_that_led_to_its_observation():
    short, long = run([3, 1], Echo(), record=lambda obs, info: {"left": obs[0]})
    assert [(e.index, e.length, e.total_reward) for e in (short, long)] == [
        (1, 1, 0.25),
        (0, 3, 1.5),
    ]
    columns = long.columns()
    assert columns["left"].tolist() == [3, 2, 1, 0]
    assert columns["actions"][:, 0].tolist() == columns["rewards"].tolist() == [0, 0.75, 0.5, 0.25]
    assert columns["terminated"].tolist() == [False, False, False, True]


def test_cutting_an_episode_off_is_not_terminating_it():
    (episode,) = run([9], Echo(), max_steps=2)
    assert episode.columns()["terminated"].tolist() == [False] * 3


def test_an_episodes_random_stream_ignores_its_batch():
    policy = RandomPolicy(Countdown.action_space)
    assert run([2, 5, 9], policy)[1].total_reward == run([5], policy)[0].total_reward


def test_noise_has_each_episodes_strength_and_its_correlation():
    policy, state, actions = NoisyPolicy(Echo(), [0, 0.2], 0.7, Box(-1, 1, (1,))), None, []
    rngs = np.random.default_rng(0).spawn(2)
    for _ in range(5000):
        action, state = policy.step(np.zeros((2, 1)), state, rngs)
        actions.append(action[:, 0])
    calm, noisy = np.transpose(actions)
    assert (calm.std(), noisy.std()) == pytest.approx((0, 0.2), abs=0.01)
    assert np.corrcoef(noisy[1:], noisy[:-1])[0, 1] == pytest.approx(0.7, abs=0.03)


def test_episode_files(tmp_path):
    path, written = tmp_path / "e.h5", [e.columns() for e in run([2, 40], Echo())]
    with write_episodes(path, {"task": "countdown"}) as add:
        for columns in written:
            add(columns)
    file = EpisodeFile(path)
    assert (file.header["task"], file.lengths, file.shapes["actions"]) == (
        "countdown",
        [3, 41],
        (1,),
    )
    np.testing.assert_equal(list(file.read()), written)

    with h5py.File(path, "r+") as raw:
        raw.attrs["allweather"] = '{"format": 9}'
    with pytest.raises(InputError, match="newer"):
        EpisodeFile(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="truncated"):
        EpisodeFile(path)
