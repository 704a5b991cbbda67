"""What `bench --sims` times: the manipulation tasks, each beside its simulator as it ships."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from allweather.envs import stock
from allweather.envs.make import make

TASKS = ("robosuite-door", "robosuite-lift", "robodesk-tv")
POSES = 4


class Pair(NamedTuple):
    """A call of ours, and the one that it replaces."""

    name: str
    ours: Callable[[], object]
    baseline: str
    theirs: Callable[[], object]
    note: str = ""


def sim_calls(task: str) -> Iterator[Pair]:
    """Yields a frame and an agent step, which is two env steps, under random actions."""
    fast, rng = make(task), np.random.default_rng(0)
    note = f"mean error {_error(fast, make(task, render='exact')):.2f} levels"
    simulator, _, name = task.partition("-")
    if simulator == "robosuite":
        theirs = stock.robosuite_with_camera(name.title())
        height, width, _ = fast.observation_space.shape or ()
        draw = functools.partial(theirs.sim.render, width, height, camera_name="agentview")
    else:
        theirs = stock.robodesk()
        draw = functools.partial(theirs.render, resize=False)
    theirs.reset()

    def step_ours() -> None:
        if fast.step(rng.uniform(-1, 1, fast.action_space.shape))[3]:
            fast.reset()

    def step_theirs() -> None:
        action = rng.uniform(-1, 1, fast.action_space.shape)
        theirs.step(action), theirs.step(action)
        if simulator == "robodesk":  # robosuite's steps draw by themselves
            draw()

    yield Pair(f"render, {task}", fast.unwrapped.render, simulator, draw, note)
    yield Pair(f"step, {task}", step_ours, simulator, step_theirs)


def _error(fast: gym.Env, exact: gym.Env) -> float:
    frames = np.array(
        [[env.reset(seed=s)[0] for s in range(POSES)] for env in (fast, exact)], float
    )
    return float(np.abs(frames[0] - frames[1]).mean())
