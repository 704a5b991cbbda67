"""Which fault of a switching suite costs reward, from the steps of its episodes.

The schedule picks faults by chance, whatever the policy does. So if more is lost after the frames
of one fault than after others, that fault is the cause. How much it would cost alone does not
follow, since what one fault did goes on costing under the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from allweather.evaluation.steps import Steps

LEVEL = 0.05
_DRAWS = 2000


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

    Chance is what the losses give when each episode's faults are shifted round by a random number
    of steps. That keeps how long faults last and how losses linger, and breaks the link between.
    """
    rng, shape = np.random.default_rng(0), (len(WINDOWS), len(faults))
    sums, shifted, frames = np.zeros(shape), np.zeros((*shape, _DRAWS)), np.zeros(len(faults))
    for steps, clean in pairs:
        ahead, count = losses_ahead(steps.rewards, clean.rewards), len(steps.rewards)
        active = np.array([[fault in names for names in steps.faults] for fault in faults], float)
        sums += ahead @ active.T
        frames += active.sum(1)
        by_shift = np.fft.irfft(np.fft.rfft(ahead)[:, None] * np.fft.rfft(active).conj(), count)
        shifted += by_shift[..., rng.integers(count, size=_DRAWS)]
    centre, spread = shifted.mean(-1), shifted.std(-1)
    spread[spread <= 1e-6 * np.abs(shifted).max()] = (
        np.inf
    )  # no shift changes these but by rounding
    by_chance = np.abs((shifted - centre[..., None]) / spread[..., None]).max((0, 1))
    threshold = float(np.quantile(by_chance, 1 - LEVEL)) + 1e-6
    lost = sums / np.where(frames > 0, frames, np.nan)
    return Breakdown(lost, (sums - centre) / spread, threshold)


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
