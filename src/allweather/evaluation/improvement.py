"""The probability of improvement (Agarwal et al. 2021): how likely a run of one method is to beat a
run of another, on a task drawn at random.

Their bootstrap has no width once all of a few runs lie on one side. The interval here is
Newcombe's (2006) score interval for the Mann-Whitney statistic, which keeps its width.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from allweather.evaluation.intervals import TAIL, Estimate

Scores = Sequence[Sequence[float]]


def probability_of_improvement(first: Scores, second: Scores) -> Estimate:
    """Each has, for the same tasks, the score of each run. A tie counts half.

    >>> probability_of_improvement([[3, 1]], [[2, 1]]).value
    0.625
    """
    tasks = list(zip(first, second, strict=True))
    value = float(np.mean([np.sign(np.subtract.outer(x, y)).mean() / 2 + 0.5 for x, y in tasks]))
    theta = np.linspace(0, 1, 2001)
    spread = (1 - theta) / (2 - theta) + theta / (1 + theta)
    counts = [(len(x), len(y)) for x, y in tasks]
    variances = [
        theta * (1 - theta) * (1 + ((m + n) / 2 - 1) * spread) / (m * n) for m, n in counts
    ]
    error = np.sqrt(np.sum(variances, axis=0)) / len(tasks)
    plausible = theta[np.abs(theta - value) <= ndtri(1 - TAIL) * error + 1e-9]
    return Estimate.between(value, plausible.min(initial=value), plausible.max(initial=value))
