"""Episode files whose cameras differ in size, as frames for fitting."""

import numpy as np
import pytest
import torch

from allweather.data.episodes import write_episodes
from allweather.fitting.data import DataSpec, load_by_size, load_split, open_files

SIZES = [(8, 12), (16, 24), (8, 12)]


def write(path, sizes=SIZES, action_shape=()):
    """Three episodes of 3, 4 and 5 frames. A frame's value is 100 episode + 10 camera + time."""
    header = {"groups": np.repeat(range(3), len(sizes)).tolist()}
    with write_episodes(path, header) as add:
        for episode in range(3):
            time = np.arange(3 + episode)
            for camera, size in enumerate(sizes):
                values = (100 * episode + 10 * camera + time).astype(np.uint8)
                frames = np.tile(values[:, None, None, None], (1, *size, 3))
                actions = np.multiply.outer(time, np.ones(action_shape, int))
                add({"frames": frames, "masks": frames[..., 0] % 2 == 1, "actions": actions})
    return path


def values(frames):
    return frames.full[:, 0, 0, 0].long()


@pytest.fixture
def files(tmp_path):
    return open_files([write(tmp_path / "e.h5")])


def test_each_size_has_its_frames_and_what_is_known_of_them(files):
    train, held = load_by_size(files, 0)
    assert DataSpec.of(*files).size == (16, 24)
    for side in (train, held):
        assert [part.full.shape[1:3] for part in side] == [(16, 24), (8, 12)]
    assert sum(len(part.full) for part in train + held) == 3 * 12
    assert len({int(value) // 100 for part in held for value in values(part)}) == 1
    for part in train + held:
        episode, camera, time = values(part) // 100, values(part) // 10 % 10, values(part) % 10
        assert torch.equal(part.ahead, 2 + episode - time)
        assert torch.equal(part.cameras, camera)
        assert torch.equal(part.actions, time[:, None].float())


def test_the_other_cameras_frames_of_a_step_are_found(files):
    (large, small), _ = load_by_size(files, 0)
    for camera, offset in ((0, -10), (2, 10)):
        rows = small.rows_of(camera, large.steps.flip(0))
        assert torch.equal(values(small)[rows], values(large).flip(0) + offset)


def test_one_size_is_the_largest(files):
    for whole, parts in zip(load_split(files, 0), load_by_size(files, 0), strict=True):
        assert whole.full.shape[1:3] == whole.masks.shape[1:] == (16, 24)
        assert sorted(values(whole)) == sorted(torch.cat([values(part) for part in parts]))
        assert torch.equal(whole.masks.all(1).all(1), values(whole) % 2 == 1)


def test_files_may_differ_in_size_and_then_unlike_actions_are_left_out(tmp_path):
    paths = write(tmp_path / "a.h5", [(8, 8)], (2,)), write(tmp_path / "b.h5", [(9, 9)], (3,))
    train, _ = load_by_size(open_files(paths), 0)
    assert [(part.full.shape[1], part.actions) for part in train] == [(9, None), (8, None)]
    assert load_by_size(open_files(paths[:1]), 0)[0][0].actions.shape[1:] == (2,)
