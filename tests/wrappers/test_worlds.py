"""Tensors, and many worlds in one environment."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector.utils import batch_space

import allweather as aw

SPACE = gym.spaces.Dict(
    rgb=gym.spaces.Box(0, 255, (24, 32, 3), np.uint8), joints=gym.spaces.Box(0, 99, (1,))
)


class World(gym.Env):
    """Its frames brighten with time, and it ends after `length` steps."""

    observation_space, action_space = SPACE, gym.spaces.Discrete(1)

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), 0.0, self.t == self.length, False, {}

    def observe(self):
        return {"rgb": np.full((24, 32, 3), 90 + self.t, np.uint8), "joints": np.float32([self.t])}


def worlds(mode):
    return gym.vector.SyncVectorEnv([lambda: World(2), lambda: World(3)], autoreset_mode=mode)


class Batched(gym.Env):
    """Two worlds in tensors. With `auto_reset`, last observations come as ManiSkill's do."""

    num_envs, single_observation_space = 2, SPACE
    observation_space, action_space = batch_space(SPACE, 2), gym.spaces.MultiDiscrete([1, 1])

    def __init__(self, auto_reset, device):
        self.auto_reset, self.device, self.inner = auto_reset, device, worlds("Disabled")

    def reset(self, *, seed=None, options=None):
        mask = np.isin([0, 1], options["env_idx"].tolist() if options else [0, 1])
        return self.tensors(self.inner.reset(options={"reset_mask": mask})[0]), {}

    def step(self, action):
        obs, *rest, _ = self.inner.step([0, 0])
        obs, rest, info = self.tensors(obs), self.tensors(dict(enumerate(rest))), {}
        if self.auto_reset and rest[1].any():
            info = {"final_observation": obs, "_final_observation": rest[1]}
            obs = self.reset(options={"env_idx": rest[1].nonzero()[:, 0]})[0]
        return obs, *rest.values(), info

    def tensors(self, arrays):
        return {key: torch.tensor(array, device=self.device) for key, array in arrays.items()}


@pytest.fixture
def wrap(tiny_adapter):
    return lambda env: aw.Adapt(aw.Corrupt(env, "vdcs"), tiny_adapter)


def test_each_world_is_as_a_member_of_a_vector_environment(wrap, device):
    ours, plain = wrap(Batched(True, device)), wrap(worlds("SameStep"))
    assert isinstance(ours, gym.Wrapper)
    first, second = ours.reset(seed=5)[0]["rgb"], plain.reset(seed=5)[0]["rgb"]
    assert first.tolist() == second.tolist()
    assert second[0].tolist() != second[1].tolist()
    for _ in range(7):
        (obs, *_, info), (wanted, _, ended, _, told) = ours.step(None), plain.step([0, 0])
        assert (obs["rgb"].dtype, obs["rgb"].device.type) == (torch.uint8, device.type)
        assert obs["rgb"].tolist() == wanted["rgb"].tolist()
        assert list(info["corruption"]) == list(told["corruption"])
        for i in np.flatnonzero(ended):
            last = info["final_observation"]["rgb"][i]
            assert last.tolist() == told["final_obs"][i]["rgb"].tolist()


def test_a_world_that_is_reset_by_its_index_starts_anew_alone(wrap):
    ours, plain = wrap(Batched(False, "cpu")), wrap(worlds("Disabled"))
    for env, options in (
        (ours, {"env_idx": torch.tensor([0])}),
        (plain, {"reset_mask": np.array([True, False])}),
    ):
        env.reset(seed=1)
        env.seen = [env.step([0, 0])[0] for _ in range(2)]
        env.seen += [env.reset(options=options)[0], env.step([0, 0])[0]]
    assert [obs["rgb"].tolist() for obs in ours.seen] == [obs["rgb"].tolist() for obs in plain.seen]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_environment_may_give_tensors(dtype, device):
    def convert(obs):
        return torch.tensor(obs["rgb"] / 255, device=device).permute(2, 0, 1).to(dtype)

    env = gym.wrappers.TransformObservation(World(), convert, gym.spaces.Box(0, 1, (3, 24, 32)))
    obs = aw.Corrupt(env, "haze").reset(seed=0)[0]
    assert (obs.dtype, obs.device.type) == (dtype, device.type)
    wanted = aw.Corrupt(World(), "haze").reset(seed=0)[0]["rgb"]
    assert 255 * obs.permute(1, 2, 0).float().cpu().numpy() == pytest.approx(wanted, abs=0.6)


def test_calls_and_attributes_reach_the_members(wrap):
    envs = wrap(gym.wrappers.vector.RecordEpisodeStatistics(worlds("NextStep")))
    envs.reset()
    envs.set_attr("length", [7, 8])
    assert envs.get_attr("length") == envs.call("length") == (7, 8)
    assert [obs["joints"] for obs in envs.call("observe")] == [0, 0]
    assert envs.envs[1].length == 8
