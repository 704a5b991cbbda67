"""Telling from the two observations that a model keeps whether a `VecNormalize` changed its input.

`_last_obs` is the network's latest input. Behind a `VecNormalize` of any kind, `_last_original_obs`
is an input of that wrapper: the first of the run if the algorithm is on-policy, and otherwise the
latest. With no such wrapper it is None, or for an off-policy algorithm the input before the latest.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.special import ndtr

from allweather.policies.sb3.routes import entries

Entries = dict[str, Any]

# `VecNormalize`'s default bound, in standard deviations.
_CLIP = 10


def needs_statistics(model: Any) -> bool:
    """Whether a model was trained behind a `VecNormalize` that may have changed observations."""
    if model._last_original_obs is None:
        return False
    wanted = entries(model.policy.observation_space)
    original = entries(model._last_original_obs)
    last = {} if model._last_obs is None else entries(model._last_obs)
    is_off_policy = getattr(model, "buffer_size", None) is not None
    if is_off_policy and not _is_one_observation(last, original, wanted):
        return False
    return not all(_is_raw(last.get(key), original.get(key), wanted[key]) for key in wanted)


def _is_one_observation(last: Entries, original: Entries, wanted: Entries) -> bool:
    """Whether these are the two sides of a `VecNormalize`, and not two steps of an episode."""
    boxes = [key for key in last if isinstance(wanted[key], spaces.Box)]
    if frames := [key for key in boxes if last[key].dtype == np.uint8]:
        return all(np.array_equal(last[key], original[key]) for key in frames)
    return any(
        _has_changed(last[key], original[key], wanted[key])
        or np.abs(original[key]).mean() > _CLIP * max(1, np.abs(last[key]).mean())
        for key in boxes
    )


def _has_changed(last: np.ndarray, original: np.ndarray, space: spaces.Box) -> bool:
    """Whether an input has another dtype than the environment gave, or has left its bounds."""
    kept_bounds = space.low.min() <= original.min() and original.max() <= space.high.max()
    return original.dtype != last.dtype or (kept_bounds and not _is_within(last, space))


def _is_raw(last: Any, original: Any, space: Any) -> bool:
    """Whether an input is plainly not the float32 standard scores that a `VecNormalize` gives."""
    if not isinstance(space, spaces.Box):
        return True
    if last is None:
        return space.dtype == np.uint8
    if last.dtype.kind != "f" or (last != last.astype(np.float32)).any():
        return True
    if original is None or _has_changed(last, original, space):
        return False
    nonzero = last[last != 0]
    if not nonzero.size or np.isin(nonzero, original).mean() >= 0.05:
        return True
    if np.abs(last).max() > _CLIP or np.median(np.abs(last)) > 4:
        return True
    # The chance that so many scores keep to the bounds. A constant's score is near 0, so proves
    # nothing.
    chances = np.where(np.abs(last) > 0.1, ndtr(space.high) - ndtr(space.low), 1.0)
    return _is_within(last, space) and chances.prod() < 1e-6


def _is_within(batch: np.ndarray, space: spaces.Box) -> bool:
    return bool(((space.low <= batch) & (batch <= space.high)).all())
