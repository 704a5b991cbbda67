import base64
import functools
import io
import json
import pickle
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import allweather as aw
from allweather.policies.sb3.unpickle import NotAllowedError, unpickle

OBS = np.array([0.3, -0.8, 2], np.float32)


class Touch:
    """Makes an empty file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def pendulum(**options):
    return PPO("MlpPolicy", "Pendulum-v1", n_steps=2, batch_size=2, seed=3, **options)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = tmp_path_factory.mktemp("sb3") / "plain.zip"
    pendulum().save(path)
    return path


def rewrite(source, target, members=None, **entries):
    """Copies a zip with other members, and other pickled entries in its data."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        contents = {name: old.read(name) for name in old.namelist()} | (members or {})
        data = json.loads(contents["data"])
        for key, value in entries.items():
            data[key] = {":serialized:": base64.b64encode(cloudpickle.dumps(value)).decode()}
        for name, content in (contents | {"data": json.dumps(data)}).items():
            new.writestr(name, content)
    return target


def torch_bytes(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def test_what_acting_does_not_need_is_never_read(plain, tmp_path):
    touch = Touch(tmp_path / "ran")
    members = dict.fromkeys(["policy.optimizer.pth", "pytorch_variables.pth"], torch_bytes(touch))
    entries = dict.fromkeys(["_last_obs", "lr_schedule", "env", "anything"], touch)
    kwargs = {"optimizer_kwargs": touch}
    path = rewrite(plain, tmp_path / "a.zip", members, policy_kwargs=kwargs, **entries)
    for trust in (False, True):
        assert aw.load_policy(path, trust=trust).act(OBS) == aw.load_policy(plain).act(OBS)
    assert not touch.path.exists()


@pytest.mark.parametrize(
    "key", ["policy_class", "policy_kwargs", "observation_space", "seed", "_last_original_obs"]
)
def test_a_call_in_a_needed_entry_is_refused_by_name(plain, key, tmp_path):
    path = rewrite(plain, tmp_path / "a.zip", **{key: Touch(tmp_path / "ran")})
    with pytest.raises(aw.InputError, match=rf"Path\.touch in its {key}.*--trust"):
        aw.load_policy(path)
    assert not (tmp_path / "ran").exists()


def test_no_allowed_object_carries_a_call(plain, tmp_path):
    ran = tmp_path / "ran"
    for value in (
        functools.partial(Path.touch, ran),
        functools.partial(torch.nn.ReLU, Touch(ran)),
        np.array([Touch(ran)]),
        OrderedDict(a=Touch(ran)),
        lambda: ran.touch(),
        torch.load,
        torch.nn.ReLU(),
    ):
        path = rewrite(plain, tmp_path / "a.zip", policy_kwargs={"activation_fn": value})
        with pytest.raises(aw.InputError, match="--trust"):
            aw.load_policy(path)
    path = rewrite(plain, tmp_path / "a.zip", {"policy.pth": torch_bytes({"a": Touch(ran)})})
    with pytest.raises(aw.InputError, match=r"in its weights.*--trust"):
        aw.load_policy(path)
    assert not ran.exists()


def test_a_pickle_neither_reaches_through_an_allowed_module_nor_changes_a_class():
    for name in (b"torch", b"F", b"torch.load", b"ReLU.forward"):
        with pytest.raises(NotAllowedError):
            unpickle(b"\x80\x04ctorch.nn.modules.activation\n" + name + b"\n.", trust=False)
    sets_attribute = b"ctorch.nn.modules.activation\nReLU\n(N(Vmarked\nI1\ndtb."
    assert unpickle(sets_attribute, trust=False) is torch.nn.ReLU
    assert not hasattr(torch.nn.ReLU, "marked")


def test_a_normaliser_runs_nothing(plain, tmp_path):
    touch, path = Touch(tmp_path / "ran"), tmp_path / "statistics.pkl"
    normaliser = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    normaliser.observation_space.seed(0)
    normaliser.obs_rms.mean += 1
    normaliser.old_obs = touch
    normaliser.save(path)
    action = aw.load_policy(plain, vecnormalize=path).act(OBS)
    assert action == pytest.approx(aw.load_policy(plain).act(OBS - 1))
    normaliser.obs_rms.var = touch
    for value in (normaliser, touch):
        path.write_bytes(pickle.dumps(value))
        with pytest.raises(aw.InputError, match=r"Path\.touch.*--trust"):
            aw.load_policy(plain, vecnormalize=path)
    assert not touch.path.exists()


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_arrays_and_spaces_are_rebuilt(protocol):
    array = np.arange(24.0).reshape(2, 3, 4)
    arrays = [array, array.T, array.transpose(1, 0, 2), array.astype(">i2"), array > 3, array.sum()]
    for value in arrays:
        np.testing.assert_array_equal(unpickle(pickle.dumps(value, protocol), False), value)
    parts = {
        "z": spaces.Box(-array, array + 1, dtype=np.float64),
        "y": spaces.Discrete(3, start=1),
        "x": spaces.MultiDiscrete([2, 3]),
        "w": spaces.MultiBinary(4),
    }
    space = spaces.Dict(list(parts.items()), seed=0)
    found = unpickle(pickle.dumps(space, protocol), trust=False)
    assert list(found.items()) == list(parts.items())


def test_numpy_1_and_gym_names_are_read():
    space = spaces.Box(0, 255, (2, 2), np.uint8)
    content = pickle.dumps(space, 3).replace(b"numpy._core", b"numpy.core")
    assert unpickle(content.replace(b"gymnasium", b"gym"), trust=False) == space


@pytest.mark.parametrize(
    "kwargs",
    [
        {"activation_fn": torch.nn.ELU, "net_arch": {"pi": [np.int64(7)], "vf": (5, 5)}},
        {"activation_fn": functools.partial(torch.nn.LeakyReLU, negative_slope=0.3)},
        {"optimizer_class": RMSpropTFLike, "optimizer_kwargs": {"eps": 1e-5}},
        {"features_extractor_class": FlattenExtractor, "share_features_extractor": False},
    ],
)
def test_ordinary_arguments_need_no_trust(kwargs, tmp_path):
    model = pendulum(policy_kwargs=kwargs, learning_rate=lambda left: left, clip_range=lambda _: 1)
    model.save(tmp_path / "a.zip")
    policy = aw.load_policy(tmp_path / "a.zip")
    assert policy.act(OBS) == model.predict(OBS, deterministic=True)[0]
    assert policy.training_seed == 3


def test_sb3s_image_extractors_need_no_trust(tmp_path):
    env = gym.make("Pendulum-v1")
    parts = [("z", spaces.Box(0, 255, (36, 36, 1), np.uint8)), ("a", spaces.Discrete(3))]
    env.observation_space = spaces.Dict(parts, seed=0)
    kwargs = {"features_extractor_class": CombinedExtractor}
    kwargs["features_extractor_kwargs"] = {"cnn_output_dim": 4}
    model = A2C("MultiInputPolicy", env, policy_kwargs=kwargs)
    model.save(tmp_path / "a.zip")
    obs = env.observation_space.sample()
    action = aw.load_policy(tmp_path / "a.zip").act(obs)
    assert action == pytest.approx(model.predict(obs, deterministic=True)[0])


def test_an_extractor_of_ones_own_needs_trust(tmp_path):
    class Doubling(FlattenExtractor):
        def forward(self, obs):
            return 2 * obs

    model = pendulum(policy_kwargs={"features_extractor_class": Doubling})
    model.save(tmp_path / "a.zip")
    with pytest.raises(aw.InputError, match=r"the class Doubling in its policy_kwargs.*--trust"):
        aw.load_policy(tmp_path / "a.zip")
    action = aw.load_policy(tmp_path / "a.zip", trust=True).act(OBS)
    assert action == model.predict(OBS, deterministic=True)[0]


def test_a_module_in_the_current_folder_is_imported_only_on_trust(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("own_layers.py").write_text("open('ran', 'w').close()\nLayer = 7\n")
    with pytest.raises(NotAllowedError, match=r"own_layers\.Layer"):
        unpickle(b"cown_layers\nLayer\n.", trust=False)
    assert not Path("ran").exists()
    assert unpickle(b"cown_layers\nLayer\n.", trust=True) == 7


def test_other_files_are_refused_and_only_the_named_ones_read(plain, tmp_path, caplog):
    path, statistics = tmp_path / "model.zip", tmp_path / "vecnormalize.pkl"
    path.write_bytes(plain.read_bytes())
    for content in (b"not a pickle", pickle.dumps([1]), b""):
        statistics.write_bytes(content)
        with pytest.raises(aw.InputError, match=r"not a file from VecNormalize\.save"):
            aw.load_policy(path, vecnormalize=statistics)
    assert aw.load_policy(path).act(OBS).shape == (1,)
    assert "pass --vecnormalize" in caplog.text
    with pytest.raises(aw.InputError, match="Cannot read"):
        aw.load_policy(path, vecnormalize=tmp_path / "missing.pkl")
    path.write_bytes(plain.read_bytes()[:999])
    with pytest.raises(aw.InputError, match="truncated"):
        aw.load_policy(path)
