import numpy as np
import pytest
import torch

from allweather.corruptions.imaging import StreamDraws
from allweather.corruptions.quick import QUICK, plainly


@pytest.mark.parametrize("formula", QUICK, ids=lambda formula: formula.__name__)
@pytest.mark.parametrize("size", [(8, 9), (84, 84), (127, 95), (240, 320)])
@pytest.mark.parametrize("severity", [0.05, 0.35, 1.0])
def test_a_quick_way_gives_the_formulas_frames_in_any_batch(formula, size, severity):
    frames = np.random.default_rng(0).integers(256, size=(3, *size, 3), dtype=np.uint8)[..., ::-1]
    s = torch.full((3, 1, 1, 1), severity)
    for scale in (min(size) / 84, None):
        quick = QUICK[formula](frames, s, StreamDraws([0, 1, 2]), scale)
        plain = plainly(formula, frames, s, StreamDraws([0, 1, 2]), scale)
        errors = np.abs(quick.astype(int) - plain)
        assert errors.max() <= 1
        assert errors.sum() <= max(0.001 * errors.size, 1)
        assert np.array_equal(QUICK[formula](frames[2:], s[2:], StreamDraws([2]), scale), quick[2:])
