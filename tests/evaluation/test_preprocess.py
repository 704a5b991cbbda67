"""A user's wrappers after the corruption and the adapter, and monitors among their wrappers."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import allweather as aw
from allweather.cli import main
from allweather.data.episodes import EpisodeFile


def shrink(env):
    """Two frames to a step, of which the policy sees one column."""
    env = gym.wrappers.MaxAndSkipObservation(env, 2)
    space = gym.spaces.Box(0, 255, (16,), np.uint8)
    return gym.wrappers.TransformObservation(env, lambda frame: frame[:, 7, 0], space)


def brighten(frame):
    return (frame * 1.5).clip(0, 255).astype(np.uint8)


def test_the_wrappers_come_after_the_corruption_and_the_adapter(lamp, score):
    episodes = []

    class Watching:
        def reset(self):
            episodes.append([])

        def act(self, column):
            episodes[-1].append(column)
            return int(column[8:].sum() > column[:8].sum())

    options = {"suites": ["vdcs"], "episodes": 1, "preprocess": shrink}
    result = score(lamp, Watching(), brighten, **options)
    row = next(r for r in result.rows if r["adapter"] and r["suite"] == "vdcs")

    policy, total, done = Watching(), 0, False
    env = shrink(aw.Adapt(aw.Corrupt(lamp(), "vdcs", frame_skip=2), aw.Adapter.load(brighten)))
    obs, _ = env.reset(seed=row["env_seed"])
    policy.reset()
    while not done:
        obs, reward, done, _, _ = env.step(policy.act(obs))
        total += reward
    assert (row["return"], row["length"]) == (total, 3)
    assert row["preprocess"].endswith(":shrink")
    *evaluated, plain = episodes
    assert any(np.array_equal(plain, one) for one in evaluated)


def test_wrappers_that_draw_their_own_picture_are_refused(lamp, score):
    def bypass(env):
        def step(self, action):
            return env.unwrapped.show(), *env.step(action)[1:]

        return type("Bypass", (gym.Wrapper,), {"step": step})(env)

    def detect(env):
        return gym.wrappers.TransformObservation(env, lamp.look, None)

    assert score(policy=lambda place: place, preprocess=detect).score("clean").mean.value == 6
    with pytest.raises(aw.InputError, match="does not reach what the policy sees"):
        score(preprocess=bypass)
    with pytest.raises(aw.InputError, match="allweather/toy-dot-v0"):
        score("toy-dot", "random", preprocess=bypass, max_steps=None)


def test_wrappers_that_drift_from_episode_to_episode_give_no_score(score, tmp_path):
    darkest = [255]

    def shared(env):
        def stretch(frame):
            darkest[0] = min(darkest[0], int(frame.max()))
            return frame if darkest[0] > 200 else frame[::-1]

        return gym.wrappers.TransformObservation(env, stretch, None)

    with pytest.raises(aw.InputError, match="carries over between episodes"):
        score(preprocess=shared, suites=["low_light@1"])
    assert not list(tmp_path.rglob("episodes.jsonl"))


def test_collect_records_the_camera_and_not_what_the_wrappers_make_of_it(tmp_path, monkeypatch):
    (tmp_path / "my_wrappers.py").write_text(
        "import gymnasium as gym\ndef flat(env):\n    return gym.wrappers.FlattenObservation(env)"
    )
    monkeypatch.chdir(tmp_path)
    line = "collect --task allweather/toy-dot-v0 --policy random --frames 8 --out a.h5"
    assert main([*line.split(), "--preprocess", "my_wrappers:flat"]) == 0
    assert EpisodeFile(tmp_path / "a.h5").shapes["frames"] == (32, 32, 3)


class Lives(gym.Wrapper):
    """Ends an episode at every other step. Only the reset after the game's end starts a new one."""

    over = True

    def reset(self, **options):
        return self.env.reset(**options) if self.over else (self.step(0)[0], {})

    def step(self, action):
        obs, reward, self.over, truncated, info = self.env.step(action)
        return obs, reward, self.over or self.unwrapped.t in (1, 3), truncated, info


def test_lives_and_clipped_rewards_score_as_in_evaluate_policy(lamp, score):
    def make():
        paying = gym.wrappers.TransformReward(lamp(), lambda reward: 10 * reward + 3)
        return gym.wrappers.ClipReward(Lives(Monitor(paying)), 0, 1)

    envs = VecFrameStack(DummyVecEnv([make]), 2)
    model = PPO("MlpPolicy", envs, n_steps=2, batch_size=2, seed=0)
    for row in score(make, model).rows[:4]:
        envs.seed(row["env_seed"])
        assert row["return"] == evaluate_policy(model, envs, 1)[0] >= 18


def test_a_reset_that_only_steps_is_no_count_of_resets(lamp, score):
    class Started(Lives):
        def reset(self, **options):
            super().reset(**options)
            return self.step(0)[0], {}

    fixed = type("Fixed", (lamp,), {"draw": lambda self: self.t % 2})
    assert {row["length"] for row in score(lambda: Started(Monitor(fixed()))).rows} == {3}


def test_an_end_outside_the_monitor_is_an_end(lamp, score):
    class Short(gym.Wrapper):
        def step(self, action):
            obs, reward, _, truncated, info = self.env.step(action)
            return obs, -reward, self.unwrapped.t == 2, truncated, info

    row = score(lambda: Short(gym.wrappers.RecordEpisodeStatistics(lamp()))).rows[0]
    assert (row["return"], row["length"]) == (2, 2)


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize("fallback", ["hold", "pass"])
def test_a_fallback_is_scored_as_adapt_applies_it(tmp_path, fallback):
    rule = {"fallback": fallback, "threshold": 1.0, "max_hold": 2}
    adapter, seen = aw.Adapter.load("dmc", "restored"), []

    def policy(frame):
        seen.append(frame)
        return [np.sin(frame.sum() % 7), 0]

    options = {"suites": ["snow"], "episodes": 1, "video": False, "out": tmp_path}
    row = aw.evaluate("toy-dot", policy, adapter, **options, **rule).rows[3]
    env, total, done = aw.Adapt(aw.make("toy-dot", "snow"), adapter, **rule), 0, False
    obs, _ = env.reset(seed=row["env_seed"])
    while not done:
        obs, reward, _, done, _ = env.step(np.float32(policy(obs)))
        total += reward
    assert (row["suite"], row["fallback"], row["return"]) == ("snow", rule, pytest.approx(total))
    with pytest.raises(aw.InputError, match="needs an adapter"):
        aw.evaluate("toy-dot", policy, **options, **rule)
