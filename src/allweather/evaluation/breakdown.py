"""Which fault of a switching suite costs reward, from the steps of its episodes.

The schedule picks faults by chance, whatever the policy does. So if more is lost after the frames
of one fault than after others, that fault is the cause. How much it would cost alone does not
follow, since what one fault did goes on costing under the next.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allweather.evaluation.steps import Steps

LEVEL = 0.025  # for each side of an adapter
_DRAWS = 2000
_PART_STEPS, _MAX_PARTS = 30, 20


class Window(NamedTuple):
    """So many steps from a frame on. A `rise` counts only what is lost beyond the step before."""

    steps: int
    rise: bool = False


# A mistake may cost at once, or when the ball has passed. One that leaves the agent on the floor
# costs under every later fault too, so only the rise of the loss tells its cause.
WINDOWS = (Window(1), Window(5), Window(20), Window(80), Window(5, True), Window(20, True))


@dataclass(frozen=True)
class Breakdown:
    """Reward lost against the paired clean episode, by the fault on the frame that was acted on.

    Attributes:
        lost: (windows, faults): the mean loss from a frame with the fault on.
        excess: (windows, faults): by how many standard deviations that is above chance.
        threshold: Chance takes any excess this far from 0 in only `LEVEL` of evaluations.
    """

    lost: np.ndarray
    excess: np.ndarray
    threshold: float

    @property
    def clearest(self) -> int | None:
        """The window in which the faults differ most, or None if they may all be alike."""
        differ = np.abs(self.excess).max(1) > self.threshold
        return int(np.argmax(differ * (self.excess**2).sum(1))) if differ.any() else None


def break_down(pairs: Sequence[tuple[Steps, Steps]], faults: Sequence[str]) -> Breakdown:
    """Takes each episode with its clean one. A fault that is on no frame loses NaN.

    Chance is what the losses give when the faults swap names at random in each part of an episode.
    That keeps how long faults last and how losses linger, and breaks the link between the two.
    """
    rng, shape = np.random.default_rng(0), (len(WINDOWS), len(faults))
    sums, frames = np.zeros(shape), np.zeros(len(faults))
    # Along the draws, the faults have their own names first.
    surplus, exposure = (
        np.zeros((len(WINDOWS), _DRAWS, len(faults))),
        np.zeros((_DRAWS, len(faults))),
    )
    for steps, clean in pairs:
        ahead = losses_ahead(steps.rewards, clean.rewards)
        active = np.array([[fault in names for fault in faults] for names in steps.faults], float)
        sums += ahead @ active
        frames += active.sum(0)
        centred = ahead - ahead.mean(1, keepdims=True)
        centred[np.abs(centred) < 1e-9 * np.abs(ahead).max()] = 0  # rounding is no loss
        for part in _parts(steps.faults):
            names = np.tile(np.arange(len(faults)), (_DRAWS, 1))
            names[1:] = rng.permuted(names[1:], axis=1)
            surplus += (centred[:, part] @ active[part])[:, names]
            exposure += (active[part].sum(0) * (1 - active.mean(0)))[names]
    scores = surplus / np.sqrt(np.maximum(exposure, 1))
    spread = scores.std((1, 2), keepdims=True)
    scores /= np.where(spread > 0, spread, 1)
    threshold = float(np.quantile(np.abs(scores).max((0, 2)), 1 - LEVEL)) + 1e-6
    return Breakdown(sums / np.where(frames > 0, frames, np.nan), scores[:, 0], threshold)


def _parts(faults: Sequence[frozenset[str]]) -> list[slice]:
    """Cuts a long episode where the fault changes, so that a few such episodes can tell enough."""
    least, cuts = max(_PART_STEPS, len(faults) // _MAX_PARTS), [0]
    for t in range(1, len(faults) - least // 2):
        if t - cuts[-1] >= least and faults[t] != faults[t - 1]:
            cuts.append(t)
    return [slice(*ends) for ends in itertools.pairwise([*cuts, len(faults)])]


def losses_ahead(rewards: np.ndarray, clean: np.ndarray) -> np.ndarray:
    """Returns (windows, T): how much more `clean` earns in each window, from each step on.

    An episode that has ended earns nothing, so an early end is a loss too.

    >>> losses = losses_ahead(np.array([1, 0, 0]), np.array([1, 1, 1, 1]))
    >>> losses[0].tolist(), losses[1].tolist(), losses[4].tolist()
    ([0.0, 1.0, 1.0], [3.0, 3.0, 2.0], [3.0, 3.0, 0.0])
    """
    gaps = np.zeros(max(len(rewards), len(clean)))
    gaps[: len(clean)] += clean
    gaps[: len(rewards)] -= rewards
    running, starts = np.concatenate([[0], gaps.cumsum()]), np.arange(len(rewards))
    before = np.concatenate([[0], gaps])[starts]
    losses = []
    for window in WINDOWS:
        ends = np.minimum(starts + window.steps, len(gaps))
        loss = running[ends] - running[starts]
        losses.append(loss - before * (ends - starts) if window.rise else loss)
    return np.array(losses)
