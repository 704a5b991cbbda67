"""A small environment of a user's, which tests change in one way each."""

import itertools

import gymnasium as gym
import numpy as np
import pytest

import allweather as aw


class Lamp(gym.Env):
    """A lamp shines at the top or at the bottom. Naming its place pays 1, for six steps."""

    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(), {}

    def step(self, action):
        reward, self.t = float(action == self.place), self.t + 1
        return self.show(), reward, self.t == 6, False, self.tell()

    def draw(self):
        return int(self.np_random.integers(2))

    def tell(self):
        return {}

    def show(self):
        self.place = self.draw()
        frame = np.full((16, 16, 3), 40, np.uint8)
        frame[2 + 8 * self.place : 6 + 8 * self.place, 6:10] = 250
        return frame

    @staticmethod
    def look(frame):
        return int(frame[8:].mean() > frame[:8].mean())


@pytest.fixture
def lamp():
    return Lamp


@pytest.fixture
def score(tmp_path, no_page):
    """Evaluates with small defaults."""
    numbers = itertools.count()

    def evaluate(task=Lamp, policy=Lamp.look, adapter=None, **options):
        options = {"suites": [], "episodes": 4, "max_steps": 60, "video": False} | options
        # Other code would be refused in one folder, and an id is to meet its earlier rows.
        name = task if isinstance(task, str) else str(next(numbers))
        return aw.evaluate(task, policy, adapter, out=tmp_path / name, **options)

    return evaluate
