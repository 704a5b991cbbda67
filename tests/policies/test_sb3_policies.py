import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import vec_env as vec
from stable_baselines3.common.evaluation import evaluate_policy

import allweather as aw
from allweather.core.seeds import episode_seed

FRAME = spaces.Box(0, 255, (12, 16, 3), np.uint8)
ROBOT = spaces.Dict(top=FRAME, side=spaces.Box(0, 255, (8, 8, 1), np.uint8), arm=spaces.Box(3, 9))
TORQUE, CHOICE = spaces.Box(-2, 3, (2,)), spaces.Discrete(5)


class Noise(gym.Env):
    """Shows random observations, and pays more for a larger action, and more as time goes on."""

    def __init__(self, observations=FRAME, actions=TORQUE):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.length = 0, self.np_random.integers(5, 9)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        reward = self.steps * float(np.sum(action))
        return self.observe(), reward, self.steps == self.length, False, {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class Flat(sb3.common.torch_layers.BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, spaces.flatdim(space))

    def forward(self, obs):
        parts = [obs[key] for key in sorted(obs)] if isinstance(obs, dict) else [obs]
        return 10 * torch.cat([part.flatten(1) - 0.5 for part in parts], 1)


def build(algorithm, envs):
    kind = "MultiInputPolicy" if isinstance(envs.observation_space, spaces.Dict) else "MlpPolicy"
    small = {"n_steps": 64} if algorithm in (sb3.PPO, sb3.A2C) else {"buffer_size": 1}
    shape = {"features_extractor_class": Flat, "net_arch": [16]}
    return algorithm(kind, envs, policy_kwargs=shape, seed=1, **small)


def stacked(envs):
    return vec.VecFrameStack(envs, 3)


def normalised(envs):
    keys = ["arm"] if isinstance(envs.observation_space, spaces.Dict) else None
    return vec.VecNormalize(envs, norm_reward=False, norm_obs_keys=keys)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "wrappers"),
    [
        (sb3.PPO, FRAME, TORQUE, [stacked]),
        (sb3.A2C, FRAME, spaces.MultiDiscrete([3, 4]), [stacked, normalised]),
        (sb3.DQN, FRAME, CHOICE, [vec.VecTransposeImage, stacked]),
        (sb3.SAC, ROBOT, TORQUE, [normalised, stacked]),
        (sb3.TD3, ROBOT, TORQUE, [stacked, normalised]),
        (sb3.PPO, ROBOT, CHOICE, []),
    ],
)
def test_the_clean_score_is_sb3s_own(
    algorithm, observations, actions, wrappers, tmp_path, monkeypatch
):
    monkeypatch.setattr("allweather.workflows.evaluate.write_evaluation_page", lambda folder: None)
    envs = vec.DummyVecEnv([lambda: Noise(observations, actions)])
    for wrapper in wrappers:
        envs = wrapper(envs)
    model = build(algorithm, envs)
    model.save(tmp_path / "model.zip")
    options = {"env_kwargs": {"observations": observations, "actions": actions}}
    if normaliser := model.get_vec_normalize_env():
        for _ in range(9):
            envs.reset()
        normaliser.training = False
        normaliser.save(tmp_path / "statistics.pkl")
        options["vecnormalize"] = tmp_path / "statistics.pkl"
    theirs = []
    for number in range(3):
        envs.seed(episode_seed(0, "evaluate", number))
        theirs.append(evaluate_policy(model, model.env, 1)[0])
    result = aw.evaluate(
        Noise, tmp_path / "model.zip", suites=[], episodes=3, out=tmp_path / "run", **options
    )
    assert result.scores[0].returns == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    assert len(set(theirs)) > 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("sb3") / "model.zip"
    build(sb3.PPO, stacked(vec.DummyVecEnv([Noise]))).save(path)
    return path


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"actions": CHOICE}, r"gives actions in Box.* takes Discrete\(5\)"),
        ({"actions": spaces.Box(-1, 1, (2,))}, "gives actions in"),
        ({"observations": spaces.Box(0, 255, (16, 16, 3), np.uint8)}, r"\(9, 12, 16\), and the"),
        ({"observations": spaces.Box(0, 1, (12, 16, 3))}, "takes uint8 values"),
        ({"observations": ROBOT}, "no frame stack or transposition explains"),
    ],
)
def test_other_spaces_are_refused(model, kwargs, message, tmp_path):
    with pytest.raises(aw.InputError, match=message):
        aw.harden(Noise, model, env_kwargs=kwargs, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_only_the_named_files_are_loaded(model, tmp_path, caplog):
    (tmp_path / "model.zip").write_bytes(model.read_bytes())
    (tmp_path / "vecnormalize.pkl").write_text("not a pickle")
    assert aw.load_policy(tmp_path / "model.zip").act(FRAME.sample()).shape == (2,)
    assert "pass --vecnormalize" in caplog.text
    with pytest.raises(aw.InputError, match="Loading the VecNormalize statistics"):
        aw.load_policy(model, vecnormalize=tmp_path / "vecnormalize.pkl")
    (tmp_path / "model.zip").write_bytes(model.read_bytes()[:999])
    with pytest.raises(aw.InputError, match="truncated"):
        aw.load_policy(tmp_path / "model.zip")
