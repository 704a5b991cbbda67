import numpy as np
import pytest
import torch

from allweather.agents.samplers import Sampler
from allweather.training.replay import Replay, Shards

RNG = np.random.default_rng


def episode(first, rows):
    return {"rewards": np.arange(first, first + rows)}


def filled(capacity, *episodes, device="cpu"):
    replay = Replay(capacity, device)
    for first, rows in episodes:
        replay.add(episode(first, rows))
    return replay


def windows(replay, before, after):
    batch = replay.windows(RNG(0), 500, Sampler(before, after))
    rewards, valid = batch["rewards"].tolist(), batch["valid"].sum(1).tolist()
    return {(*r, v) for r, v in zip(rewards, valid, strict=True)}


def test_windows_stay_inside_their_episode(device):
    replay = filled(10, (10, 3), (20, 2), device=device)
    assert windows(replay, 0, 2) == {(10, 11, 12, 3), (11, 12, 12, 2), (20, 21, 21, 2)}
    assert windows(replay, 1, 0) == {
        (10, 10, 1),
        (10, 11, 2),
        (11, 12, 2),
        (20, 20, 1),
        (20, 21, 2),
    }


def test_an_overwritten_episode_leaves_whole():
    replay = filled(7, (10, 3), (20, 3), (30, 3))
    assert windows(replay, 0, 1) == {(20, 21, 2), (21, 22, 2), (30, 31, 2), (31, 32, 2)}


def test_sequences_cross_episodes_and_fresh_ones_come_first(device):
    replay = filled(8, (0, 4), (10, 4), (20, 4), device=device)
    batch = replay.sequences(RNG(0), 2, 3)
    assert batch["rewards"].tolist() == [[10, 11, 12], [12, 13, 20]]
    assert batch["first"].tolist() == [[True, False, False], [False, False, True]]
    assert batch["last"].tolist() == [[False, False, False], [False, True, False]]
    starts = replay.sequences(RNG(0), 200, 3)["rewards"][:, 0].tolist()
    assert starts[0] == 20
    assert set(starts) == {10, 11, 12, 13, 20, 21}


def test_renewed_columns_and_freshness_survive_a_restart(device):
    replay = Replay(8, device)
    for first in (0, 10, 20):
        replay.add(episode(first, 4) | {"h": torch.zeros(4, dtype=torch.long)})
    batch = replay.sequences(RNG(0), 2, 3)
    replay.write_back({"h": -batch["rewards"][:, 1:]})
    state = replay.state(["h"])
    state["h"] = torch.cat(state["h"])
    assert state["h"].tolist() == [0, -11, -12, -13, -20, 0, 0, 0]
    again = filled(8, (10, 4), (20, 4), device=device)
    again.restore(state)
    ours, theirs = (r.sequences(RNG(1), 5, 3) for r in (again, replay))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_shards_hold_the_replay_up_to_the_checkpoint(tmp_path):
    shards = Shards(tmp_path, 6, rounds=0)
    for number in range(4):
        shards.add(number, [episode(10 * number, 3)])
        if number < 3:
            shards.prune()
    assert not (tmp_path / "000000.h5").exists()
    shards = Shards(tmp_path, 6, rounds=3)
    assert [episode["rewards"][0] for episode in shards.read()] == [10, 20]
    shards.prune()
    assert sorted(path.name for path in tmp_path.glob("*.h5")) == ["000001.h5", "000002.h5"]


def test_a_missing_replay_is_named(tmp_path):
    with pytest.raises(ValueError, match="is gone"):
        Shards(tmp_path, 6, rounds=3)


def test_whole_windows_leave_only_an_episode_that_is_too_short():
    replay = Replay(20)
    for rewards in (np.arange(6), 10 + np.arange(2)):
        replay.add({"rewards": rewards})
    batch = replay.windows(np.random.default_rng(0), 200, Sampler(0, 3, inside=True))
    windows = {tuple(row) for row in batch["rewards"].tolist()}
    assert windows == {(0, 1, 2, 3), (1, 2, 3, 4), (2, 3, 4, 5), (10, 11, 11, 11)}
