import numpy as np

from allweather.training.replay import Replay, Shards


def episode(first, rows):
    return {"rewards": np.arange(first, first + rows)}


def windows(replay, before, after):
    batch = replay.sample(np.random.default_rng(0), 500, before, after)
    return {(*r, v.sum()) for r, v in zip(batch["rewards"], batch["valid"], strict=True)}


def test_windows_stay_inside_their_episode():
    replay = Replay(10)
    replay.add(episode(10, 3))
    replay.add(episode(20, 2))
    assert windows(replay, 0, 2) == {(10, 11, 12, 3), (11, 12, 12, 2), (20, 21, 21, 2)}
    assert windows(replay, 1, 0) == {
        (10, 10, 1),
        (10, 11, 2),
        (11, 12, 2),
        (20, 20, 1),
        (20, 21, 2),
    }


def test_an_overwritten_episode_leaves_whole():
    replay = Replay(7)
    for first in (10, 20, 30):
        replay.add(episode(first, 3))
    assert windows(replay, 0, 1) == {(20, 21, 2), (21, 22, 2), (30, 31, 2), (31, 32, 2)}


def test_shards_rebuild_the_replay_up_to_the_checkpoint(tmp_path):
    shards = Shards(tmp_path, Replay(6), rounds=0)
    for number in range(4):
        shards.add(number, [episode(10 * number, 3)])
        if number < 3:
            shards.prune()
    assert not (tmp_path / "000000.h5").exists()
    replay = Replay(6)
    Shards(tmp_path, replay, rounds=3)
    assert {value for value, _ in windows(replay, 0, 0)} == {10, 11, 12, 20, 21, 22}
