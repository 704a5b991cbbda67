import errno
import os
import tracemalloc

import gymnasium as gym
import h5py
import numpy as np
import pytest

import allweather as aw
from allweather.data import parts
from allweather.data.episodes import EpisodeFile

OPTIONS = {"frames": 80, "episode_steps": 4, "size": 16}


class Cameras(gym.Env):
    """Episodes of uneven length, whose brightness comes from the environment's variables."""

    image = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    observation_space = gym.spaces.Dict(left=image, right=image)
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(2, 7)
        return self.observe(), {}

    def step(self, action):
        self.left -= 1
        return self.observe(), float(action[0]), bool(self.left == 0), False, {}

    def observe(self):
        high = int(os.environ.get("BRIGHTEST", 255))
        draw = self.np_random.integers
        return {name: draw(high, size=(32, 32, 3), dtype=np.uint8) for name in ("left", "right")}


class Counting(Cameras):
    """Its start follows how often it has been reset, whatever the seed."""

    resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=self.resets)


def content(path):
    file = EpisodeFile(path)
    return file.header.get("groups"), list(file.read())


def stopped(interrupt, *args, **options):
    interrupt(parts.Counters, "add", nth=10)
    with pytest.raises(KeyboardInterrupt):
        aw.collect(*args, **options)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("toy-dot", OPTIONS | {"tuples": "vdcs"}),
        (Cameras, {"frames": 120}),
        (Counting, {"frames": 120}),
    ],
)
def test_a_stopped_collection_keeps_the_old_file_and_carries_on(
    task, options, tmp_path, interrupt, caplog
):
    whole = content(aw.collect(task, "random", tmp_path / "a.h5", **options))
    (path := tmp_path / "b.h5").write_text("old")
    stopped(interrupt, task, "random", path, overwrite=True, **options)
    assert path.read_text() == "old"
    with caplog.at_level("INFO"):
        aw.collect(task, "random", path, overwrite=True, **options)
    assert "Carrying on from" in caplog.text
    np.testing.assert_equal(content(path), whole)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.h5", "b.h5"]


@pytest.mark.parametrize("change", ["seed", "policy", "outside", "damage"])
def test_parts_that_were_made_otherwise_are_not_used(change, tmp_path, interrupt, monkeypatch):
    def policy(gain):
        # The first steps of every episode are the same, whatever the gain.
        return lambda obs: np.float32([gain if obs["left"][0, 0, 0] == 7 else 0])

    options = {"policy": policy(1), "frames": 120}
    stopped(interrupt, Cameras, out=tmp_path / "a.h5", **options)
    folder = tmp_path / ".a.h5.parts"
    if change == "damage":
        min(folder.iterdir()).write_bytes(b"half")
    elif change == "outside":
        monkeypatch.setenv("BRIGHTEST", "200")
    else:
        options |= {"seed": 1} if change == "seed" else {"policy": policy(-1)}
    for part in folder.glob("*[1-9].part"):
        with h5py.File(part, "r+") as file:
            file["episodes/000000/rewards"][0] = 99
    results = [aw.collect(Cameras, out=tmp_path / name, **options) for name in ("a.h5", "b.h5")]
    np.testing.assert_equal(*map(content, results))
    assert not folder.exists()


@pytest.mark.parametrize(("worth", "left"), [(60, []), (0, [".a.h5.parts"])])
def test_a_full_disk_keeps_parts_that_took_long(worth, left, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(parts, "_SECONDS_WORTH_KEEPING", worth)
    monkeypatch.setattr(parts, "join_episodes", fail)
    with pytest.raises(OSError, match="No space"):
        aw.collect("toy-dot", "random", tmp_path / "a.h5", **OPTIONS)
    assert [path.name for path in tmp_path.iterdir()] == left


def test_behind_wrappers_the_cameras_own_frames_are_stored(tmp_path):
    def one_camera(env):
        return gym.wrappers.FilterObservation(env, ["left"])

    def policy(obs):
        assert list(obs) == ["left"]
        return np.float32([0])

    path = aw.collect(Cameras, policy, tmp_path / "a.h5", frames=16, preprocess=one_camera)
    plain = aw.collect(Cameras, lambda obs: np.float32([0]), tmp_path / "b.h5", frames=16)
    np.testing.assert_equal(content(path), content(plain))


def test_memory_does_not_grow_with_the_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr("allweather.data.spool._BYTES_IN_MEMORY", 2**18)
    monkeypatch.setattr("allweather.data.episodes._BYTES_PER_CHUNK", 2**18)
    options = {"frames": 2, "size": 96}
    short = content(aw.collect("toy-dot", "random", tmp_path / "a.h5", episode_steps=2, **options))
    tracemalloc.start()
    aw.collect("toy-dot", "random", tmp_path / "b.h5", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 51 * 96 * 96 * 7 / 3  # a third of the images of a batch
    np.testing.assert_equal(content(tmp_path / "b.h5")[1][1]["frames"][:3], short[1][1]["frames"])
