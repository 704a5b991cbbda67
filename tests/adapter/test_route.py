"""What is scored is what is deployed: every command gives an adapter's frames by one route."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import allweather as aw
from allweather.adapter.backends.base import Traits
from allweather.agents.setup import Setup
from allweather.envs.make import find_task
from allweather.envs.task import EnvConfig
from allweather.media.images import read_image
from allweather.rollout.policy import RandomPolicy
from allweather.rollout.runner import run_episodes

STEPS = 3


class Slides(gym.Env):
    """Shows fixed frames in turn."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, frames):
        self.frames, self.observation_space = frames, gym.spaces.Box(0, 255, frames[0].shape, "u1")

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.frames[0], {}

    def step(self, action):
        self.t += 1
        return self.frames[self.t], 1.0, False, self.t == len(self.frames) - 1, {}


class Counting:
    """Adds to each frame how many its stream has shown before."""

    traits = Traits(stride=2, reach=0)

    def step(self, frames, state, is_first, names):
        (count,) = state or (torch.zeros(len(frames)),)
        count = torch.where(is_first, 0, count + 1)
        return {"restored": (frames + count.view(-1, 1, 1, 1)).clamp(max=255)}, (count,)


def psnr(frames, clean):
    return 10 * np.log10(255**2 / np.square(frames - clean.astype(float)).mean())


def deployed(frames, adapter):
    env = aw.Adapt(Slides(frames), adapter)
    return np.array([env.reset()[0], *(env.step([0])[0] for _ in frames[1:])])


@pytest.mark.parametrize(
    ("kind", "size"),
    [("shipped", (84, 84)), ("shipped", (120, 160)), ("stateful", (48, 48)), ("mender", (45, 62))],
)
def test_every_route_gives_the_same_frames(
    kind, size, walker_frames, mender_file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    scaled = [Image.fromarray(frame).resize(size[::-1]) for frame in walker_frames[:STEPS]]
    frames = aw.corrupt(np.array(scaled), "rain", seed=0)
    if kind == "stateful":
        adapter = aw.Adapter(Counting(), "n")
    else:
        adapter = aw.Adapter.load("dmc" if kind == "shipped" else mender_file, "restored")
    expected = np.array(list(map(adapter.stream(), frames)))
    np.testing.assert_array_equal(deployed(frames, adapter), expected)
    assert (expected[-1] != frames[-1]).mean() > 0.5
    np.testing.assert_array_equal(adapter(frames[0]), expected[0])

    seen, factory = [], lambda: Slides(frames)
    options = {"suites": [], "episodes": 1, "video": False}
    aw.evaluate(factory, lambda obs: seen.append(obs) or [0], adapter, **options)
    assert expected[:-1].tobytes() in np.array(seen).tobytes()

    setup = Setup.of(find_task(factory), EnvConfig(), size, adapter=adapter)
    (episode,) = run_episodes(
        [setup.env_factory()()],
        [0],
        RandomPolicy(setup.actions.space),
        transforms=setup.transforms(),
        record=lambda obs, info: {"frames": obs},
    )
    np.testing.assert_array_equal(episode.columns()["frames"], expected)

    (tmp_path / "wet").mkdir()
    for t, frame in enumerate(frames):
        Image.fromarray(frame).save(f"wet/{t}.png")
    written = aw.restore("wet", "dry", adapter, fps=10).written
    np.testing.assert_array_equal([read_image(path) for path in written], expected)

    clean_row = aw.score("wet", adapter, "scores", suites=["haze"]).rows[0]
    assert clean_row["with"]["psnr"] == pytest.approx(psnr(expected, frames), abs=1e-9)


@pytest.mark.parametrize("side", [48, 168])
def test_frames_of_another_size_keep_their_detail(side, moe_file):
    frame, info = aw.make("walker-walk", size=side, masks=True).reset(seed=0)
    outputs = aw.Adapter.load(moe_file).outputs(frame)
    assert psnr(outputs.restored, frame) > 35  # scaling the repair itself gives 30
    assert psnr(outputs.foreground, info["foreground"]) > 29
    assert np.abs(outputs.foreground - outputs.restored * outputs.mask[..., None]).max() <= 0.5


def test_each_member_of_a_batch_has_its_own_state():
    black = np.zeros((4, 8, 8, 3), np.uint8)
    members = [lambda: Slides(black[:2]), lambda: Slides(black)]
    envs = gym.vector.SyncVectorEnv(members, autoreset_mode="SameStep")
    envs = aw.Adapt(envs, aw.Adapter(Counting(), "n"))
    envs.reset()
    steps = [envs.step(np.zeros((2, 1))) for _ in range(3)]
    assert [obs[:, 0, 0, 0].tolist() for obs, *_ in steps] == [[0, 1], [0, 2], [0, 0]]
    assert [final.max() for final in steps[-1][-1]["final_obs"]] == [1, 3]


def test_the_new_frames_of_a_stack_are_stepped_in_order():
    stacks = np.arange(4, dtype=np.uint8).reshape(2, 2, 1, 1, 1) * np.full((8, 8, 3), 10, np.uint8)
    levels = deployed(stacks, aw.Adapter(Counting(), "n"))[..., 0, 0, 0]
    assert levels.tolist() == [[0, 10], [21, 32]]  # black padding is not a frame


def test_each_tile_keeps_its_state():
    stream = aw.Adapter(Counting(), "n").with_scale(1, tile=32).stream()
    assert [np.unique(one).item() for one in stream(np.zeros((3, 100, 130, 3), "u1"))] == [0, 1, 2]
