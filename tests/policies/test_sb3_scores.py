import copy
import itertools
import pickle

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3.common import vec_env as vec
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

import allweather as aw

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FRAME = spaces.Box(0, 255, (14, 16, 3), np.uint8)
ROBOT = spaces.Dict(top=FRAME, side=spaces.Box(0, 255, (8, 8, 1), np.uint8), arm=spaces.Box(3, 9))
TORQUE, CHOICE = spaces.Box(-2, 3, (2,)), spaces.Discrete(5)
ALGORITHMS = {
    **dict.fromkeys([sb3.PPO, sb3.SAC, sb3.TD3, sb3.DDPG], TORQUE),
    **dict.fromkeys([contrib.RecurrentPPO, contrib.TQC, contrib.TRPO, contrib.ARS], TORQUE),
    **dict.fromkeys([sb3.DQN, contrib.QRDQN, contrib.MaskablePPO], CHOICE),
    contrib.CrossQ: TORQUE,
    sb3.A2C: spaces.MultiDiscrete([3, 4]),
}


class Noise(gym.Env):
    """Shows random observations, and pays more for a larger action, and more as time goes on."""

    def __init__(self, observations=FRAME, actions=TORQUE):
        # VecNormalize changes a Dict space in place.
        self.observation_space, self.action_space = copy.deepcopy(observations), actions
        self.source = copy.deepcopy(observations)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.length = 0, self.np_random.integers(5, 9)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        reward = self.steps * float(np.sum(action))
        return self.observe(), reward, self.steps == self.length, False, {}

    def observe(self):
        self.source.seed(int(self.np_random.integers(2**31)))
        return self.source.sample()

    def action_masks(self):
        return (np.arange(5) + self.length + self.steps) % 5 < 2


def stack(envs):
    return vec.VecFrameStack(envs, 3)


def stack_first(envs):
    return vec.VecFrameStack(envs, 2, "first")


def transpose(envs):
    return vec.VecTransposeImage(envs)


def normalise(envs):
    return vec.VecNormalize(envs, norm_reward=False, clip_obs=1.5)


def normalise_arm(envs):
    return vec.VecNormalize(envs, norm_reward=False, norm_obs_keys=["arm"])


def normalise_rewards(envs):
    return vec.VecNormalize(envs, norm_obs=False)


class Flat(sb3.common.torch_layers.BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, spaces.flatdim(space))

    def forward(self, obs):
        parts = [obs[key] for key in sorted(obs)] if isinstance(obs, dict) else [obs]
        return torch.cat([part.flatten(1) - 0.5 for part in parts], 1)


def build(algorithm, observations=FRAME, wrappers=(), **options):
    envs = vec.DummyVecEnv([lambda: Noise(observations, ALGORITHMS[algorithm])])
    for wrapper in wrappers:
        envs = wrapper(envs)
    kind, shape = "Mlp", {"net_arch": [8]}
    if isinstance(envs.observation_space, spaces.Dict):
        kind = "MultiInput"
        shape["features_extractor_class"] = Flat
    if algorithm is contrib.RecurrentPPO:
        kind += "Lstm"
        shape["lstm_hidden_size"] = 8
    if algorithm is contrib.ARS:
        options |= {"n_delta": 1, "zero_policy": False}
    elif issubclass(algorithm, OffPolicyAlgorithm):
        options |= {"buffer_size": 16}
    else:
        options |= {"n_steps": 4}
    return algorithm(f"{kind}Policy", envs, policy_kwargs=shape, seed=1, device="cpu", **options)


def save(model, folder):
    """Returns a model's zip and the options that load it."""
    model.save(folder / "model.zip")
    options = {"trust": isinstance(model.observation_space, spaces.Dict)}
    if normaliser := model.get_vec_normalize_env():
        normaliser.training = False
        normaliser.save(folder / "statistics.pkl")
        options["vecnormalize"] = folder / "statistics.pkl"
    return folder / "model.zip", options


def sb3_returns(model, seeds):
    evaluate = evaluate_masked if isinstance(model, contrib.MaskablePPO) else evaluate_policy
    returns = []
    for seed in seeds:
        model.env.seed(seed)
        returns.append(evaluate(model, model.env, 1)[0])
    return pytest.approx(returns, rel=1e-5, abs=1e-5)


def loop_returns(policy, env, seeds):
    returns = []
    for seed in seeds:
        obs, _ = env.reset(seed=seed)
        policy.reset(seed)
        returns.append(0)
        terminated = False
        while not terminated:
            obs, reward, terminated, _, _ = env.step(policy.act(obs, env.action_masks()))
            returns[-1] += reward
    return returns


def assert_acts_as_sb3(model, observations, folder):
    path, options = save(model.learn(8), folder)
    env, theirs = Noise(observations, model.action_space), sb3_returns(model, range(3))
    assert loop_returns(aw.load_policy(path, **options), env, range(3)) == theirs
    assert loop_returns(aw.load_policy(model), env, range(3)) == theirs


@pytest.fixture(autouse=True)
def _log_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_acts_as_in_evaluate_policy(algorithm, tmp_path):
    assert_acts_as_sb3(build(algorithm, FRAME, [stack]), FRAME, tmp_path)


@pytest.mark.parametrize("algorithm", [sb3.PPO, sb3.SAC])
def test_gsde_acts_as_in_evaluate_policy(algorithm, tmp_path):
    assert_acts_as_sb3(build(algorithm, use_sde=True), FRAME, tmp_path)


@pytest.mark.parametrize(
    ("observations", "wrappers"),
    [
        (FRAME, [normalise]),
        (FRAME, [stack_first]),
        (FRAME, [normalise, stack]),
        (FRAME, [stack, normalise]),
        (FRAME, [transpose, stack]),
        (FRAME, [transpose, normalise, stack]),
        (FRAME, [transpose, normalise, stack_first]),
        (FRAME, [transpose, stack, normalise]),
        (FRAME, [stack, transpose, normalise]),
        (ROBOT, [normalise, stack]),
        *((ROBOT, order) for order in itertools.permutations([stack, transpose, normalise_arm])),
    ],
)
def test_every_order_of_wrappers_acts_as_in_evaluate_policy(observations, wrappers, tmp_path):
    assert_acts_as_sb3(build(sb3.A2C, observations, wrappers), observations, tmp_path)


@pytest.mark.parametrize("algorithm", [contrib.MaskablePPO, contrib.RecurrentPPO])
def test_the_clean_score_is_sb3s_own(algorithm, tmp_path):
    model = build(algorithm, FRAME, [transpose, normalise, stack_first]).learn(8)
    path, options = save(model, tmp_path)
    result = aw.evaluate(
        Noise,
        path,
        env_kwargs={"actions": ALGORITHMS[algorithm]},
        vecnormalize=options["vecnormalize"],
        suites=[],
        episodes=3,
        video=False,
        out=tmp_path / "run",
    )
    rows = [row for row in result.rows if row["suite"] == "clean"][:3]
    seeds = [row["env_seed"] for row in rows]
    assert result.score("clean").returns == sb3_returns(model, seeds)


def test_a_masked_policy_without_masks_is_refused():
    with pytest.raises(aw.InputError, match="needs action masks"):
        aw.load_policy(build(contrib.MaskablePPO)).act(FRAME.sample())


def test_an_order_that_shapes_do_not_tell_needs_the_live_model(tmp_path):
    square = spaces.Box(0, 255, (9, 9, 3), np.uint8)
    for wrappers in ([stack], [transpose, stack]):
        model = build(sb3.PPO, square, wrappers)
        ours = loop_returns(aw.load_policy(model), Noise(square), [0])
        assert ours == sb3_returns(model, [0])
    with pytest.raises(aw.InputError, match="with and without VecTransposeImage"):
        aw.load_policy(save(model, tmp_path)[0]).act(square.sample())


def test_a_live_models_wrappers_are_followed_or_refused():
    class Inverted(vec.VecMonitor):
        def step_wait(self):
            obs, *rest = super().step_wait()
            return 255 - obs, *rest

    model = build(sb3.PPO, ROBOT, [lambda envs: vec.VecExtractDictObs(envs, "top"), vec.VecMonitor])
    assert loop_returns(aw.load_policy(model), Noise(ROBOT), [0]) == sb3_returns(model, [0])
    with pytest.raises(aw.InputError, match="wrapped in Inverted"):
        aw.load_policy(build(sb3.PPO, FRAME, [Inverted]))
    with pytest.raises(aw.InputError, match="no frame stack"):  # three of them make one RGB frame
        aw.load_policy(build(sb3.PPO)).act(FRAME.sample()[..., :1])


def with_arm(low, high, dtype=np.float32, frame=FRAME):
    return spaces.Dict(top=frame, arm=spaces.Box(low, high, (3,), dtype))


CHANNELS_FIRST = spaces.Box(0, 255, (3, 8, 8), np.uint8)
OBSERVATIONS = [
    FRAME,
    spaces.Box(0, 1, (3, 8, 8)),
    with_arm(5, 9),
    with_arm(-1, 1, np.float64),
    with_arm(-99, 99, frame=CHANNELS_FIRST),
]


@pytest.mark.parametrize("algorithm", [sb3.A2C, sb3.SAC])
@pytest.mark.parametrize("observations", OBSERVATIONS)
def test_only_missing_statistics_of_observations_are_refused(algorithm, observations, tmp_path):
    def load(*wrappers):
        path, options = save(build(algorithm, observations, wrappers).learn(8), tmp_path)
        return aw.load_policy(path, trust=options["trust"])

    def orders(wrapper):
        # An off-policy algorithm trains only if no wrapper changes shapes after the normaliser.
        inner = sb3.PPO._wrap_env
        return [
            [stack, inner, wrapper],
            [inner, wrapper] if algorithm is sb3.SAC else [wrapper, stack],
        ]

    for wrappers in ([], *orders(normalise_rewards)):
        assert load(*wrappers).act(observations.sample()).shape == ALGORITHMS[algorithm].shape
    for wrappers in orders(normalise_arm if isinstance(observations, spaces.Dict) else normalise):
        with pytest.raises(aw.InputError, match=r"VecNormalize\.save as --vecnormalize"):
            load(*wrappers)


def test_inputs_that_look_like_standard_scores_need_the_file(tmp_path):
    observations = with_arm(-np.inf, np.inf)
    path, options = save(build(sb3.A2C, observations, [normalise_rewards]).learn(8), tmp_path)
    with pytest.raises(aw.InputError, match="norm_obs=False"):
        aw.load_policy(path, trust=True)
    assert aw.load_policy(path, **options).act(observations.sample()).shape == (2,)


@pytest.mark.parametrize("algorithm", [sb3.A2C, sb3.SAC])
def test_a_best_model_needs_its_statistics_also_once_loaded(algorithm, tmp_path):
    model = build(algorithm, ROBOT, [transpose, normalise_arm])
    envs = build(algorithm, ROBOT, [transpose, normalise_arm]).env
    best = EvalCallback(envs, n_eval_episodes=1, eval_freq=6, best_model_save_path=tmp_path)
    model.learn(8, best)
    path = tmp_path / "best_model.zip"
    for source in (path, algorithm.load(path)):
        with pytest.raises(aw.InputError, match="--vecnormalize"):
            aw.load_policy(source, trust=True)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(sb3.PPO, {}), (sb3.SAC, {"use_sde": True}), (sb3.DQN, {}), (contrib.CrossQ, {})],
)
def test_sampling_is_seeded_and_leaves_a_live_model_as_found(algorithm, options, tmp_path):
    model = build(algorithm, FRAME, [normalise], **options).learn(8)
    model.exploration_rate = 0.5 if algorithm is sb3.DQN else None
    model.policy.set_training_mode(True)

    def snapshot():
        noise = model.actor.action_dist.exploration_mat.tolist() if options else None
        return pickle.dumps(
            [
                [module.training for module in model.policy.modules()],
                [weights.tolist() for weights in model.policy.state_dict().values()],
                [model.get_vec_normalize_env(), model.action_space, noise],
                [torch.get_rng_state().tolist(), np.random.get_state()],  # noqa: NPY002
            ]
        )

    before = snapshot()
    env, policy = Noise(FRAME, model.action_space), aw.load_policy(model, stochastic=True)
    sampled = loop_returns(policy, env, [0, 1, 0])
    assert sampled[0] == sampled[2]
    assert sampled != loop_returns(aw.load_policy(model), env, [0, 1, 0])
    assert snapshot() == before
    path, files = save(model, tmp_path)
    from_zip = aw.load_policy(path, stochastic=True, **files)
    assert loop_returns(from_zip, env, [0, 1, 0]) == sampled
    assert from_zip.hash != aw.load_policy(path, **files).hash


def test_sampled_actions_have_the_networks_distribution():
    model = build(contrib.MaskablePPO)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data = torch.tensor([1.0, 3, 9, 9, 9]).log()
    policy, obs = aw.load_policy(model, stochastic=True), FRAME.sample()
    policy.reset(0)
    actions = [policy.act(obs, np.arange(5) < 2) for _ in range(300)]
    assert np.bincount(actions) / 300 == pytest.approx([0.25, 0.75], abs=0.07)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (FRAME, CHOICE, r"gives actions in Box.* takes Discrete\(5\)"),
        (FRAME, spaces.Box(-1, 1, (2,)), "gives actions in"),
        (spaces.Box(0, 255, (16, 16, 3), np.uint8), TORQUE, r"\(9, 14, 16\), and the"),
        (spaces.Box(0, 1, (14, 16, 3)), TORQUE, "takes uint8 values"),
        (ROBOT, TORQUE, "no frame stack or transposition explains"),
    ],
)
def test_other_spaces_are_refused(observations, actions, message, tmp_path):
    path, _ = save(build(sb3.PPO, FRAME, [stack]), tmp_path)
    kwargs = {"observations": observations, "actions": actions}
    with pytest.raises(aw.InputError, match=message):
        aw.harden(Noise, path, env_kwargs=kwargs, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_another_policys_statistics_are_refused(tmp_path):
    _, options = save(build(sb3.PPO, CHANNELS_FIRST, [normalise]), tmp_path)
    path, _ = save(build(sb3.PPO, FRAME, [stack]), tmp_path)
    with pytest.raises(aw.InputError, match=r"statistics of shape \(3, 8, 8\) do not fit"):
        aw.load_policy(path, **options).act(FRAME.sample())
