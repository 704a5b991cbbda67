import numpy as np
import pytest
import torch

from allweather.evaluation import probes


def episodes(*shape, seed=0):
    return list(np.random.default_rng(seed).normal(size=(20, *shape)))


def test_r_squared_is_the_mean_over_the_targets_that_vary():
    truth = torch.tensor([[0.0, 0, 5], [2, 20, 5]])
    assert probes.r_squared(torch.tensor([[0.5, 10, 0], [1.5, 10, 0]]), truth) == (0.75 + 0) / 2


def test_ridge_equals_the_normal_equations():
    x, y = (torch.from_numpy(np.concatenate(episodes(3, n, seed=n))) for n in (4, 2))
    x -= x.mean(0)
    weights = torch.linalg.solve(x.T @ x / 60 + 0.1 * torch.eye(4), x.T @ y / 60)
    assert torch.allclose(probes.ridge(x, y, x)[4], y.mean(0) + x @ weights)


def test_a_probe_finds_the_share_of_a_target_that_is_in_the_features():
    x, hidden = episodes(200, 6), episodes(200, 1, seed=1)
    y = [9 + 3 * a[:, :1] + b for a, b in zip(x, hidden, strict=True)]
    assert probes.score(x, y) == pytest.approx(0.9, abs=0.02)
    assert probes.score(x, hidden) == pytest.approx(0, abs=0.01)
    assert probes.chance(y) == pytest.approx(0, abs=0.01)


def test_knowing_the_episode_by_heart_scores_nothing():
    x, y = ([np.repeat(e, 30, axis=0) for e in episodes(1, n, seed=n)] for n in (50, 8))
    assert probes.score(x, y) < 0.05


def test_classes_are_scored_by_accuracy():
    x = episodes(100, 5)
    y = [(e[:, 0] > 0.5).astype(int) + (e[:, 0] > 1.2) for e in x]
    assert probes.score(x, y) > 0.97
    assert probes.chance(y) == np.mean(np.concatenate(y[14:]) == 0)
    assert probes.score(episodes(100, 5, seed=1), y) == pytest.approx(probes.chance(y), abs=0.02)


def test_the_background_tells_nothing_of_where_the_foreground_is():
    frames, masks = np.full((2, 32, 32, 3), 51, np.uint8), np.zeros((2, 32, 32), bool)
    masks[0, :9, :9] = masks[1, 15:, 15:] = True
    frames[masks] = 255
    assert probes.thumbnails(frames, masks, 8) == pytest.approx(np.full((2, 192), 0.2), abs=1e-6)
    assert probes.thumbnails(frames, None, 8).max() == 1
