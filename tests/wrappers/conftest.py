import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces


class Film(gym.Env):
    """Shows samples of a space, in episodes whose lengths depend on the seed."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, length=None, masks=False):
        self.observation_space = copy.deepcopy(space) or spaces.Box(0, 255, (16, 24, 3), np.uint8)
        self.length, self.masks = length, masks
        self.render_mode, self.metadata = "rgb_array", {"render_modes": ["rgb_array"]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.left = self.length or int(self.np_random.integers(2, 6))
        return self._observe()

    def step(self, action):
        self.left -= 1
        obs, info = self._observe()
        return obs, 1.0, self.left == 0, False, info

    def render(self):
        return self.obs

    def _observe(self):
        self.obs, info = self.observation_space.sample(), {"left": self.left}
        if isinstance(self.obs, np.ndarray):
            self.obs.flags.writeable = False
        if self.masks:
            info |= {"mask": self.obs[..., 0] > 127, "clean": self.obs.copy()}
        return self.obs, info


@pytest.fixture
def film():
    """Builds someone else's environment."""
    return Film


@pytest.fixture
def play():
    """Returns the (obs, info) of a seeded episode, and of the unseeded one after it."""

    def run(env, seed=0):
        rows = []
        for start in (seed, None):
            rows.append(env.reset(seed=start))
            done = False
            while not done:
                obs, _, done, _, info = env.step(0)
                rows.append((obs, info))
        return rows

    return run
