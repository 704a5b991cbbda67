"""How often the intervals hold the truth. `pytest -m slow -s` prints the figures of the docs."""

import numpy as np
import pytest
from scipy.stats import t, trim_mean

from allweather.evaluation import intervals, pooling
from allweather.evaluation.intervals import Sample


def wins(rate, noise=0):
    return lambda rng, n: 1000 * (rng.random(n) < rate) + rng.normal(0, noise, n)


# Each has a way to draw n returns, and their true mean.
RETURNS = {
    "normal, tight": (lambda rng, n: rng.normal(950, 20, n), 950),
    "normal, wide": (lambda rng, n: rng.normal(500, 200, n), 500),
    "exponential": (lambda rng, n: rng.exponential(300, n), 300),
    "lognormal": (lambda rng, n: 200 * rng.lognormal(0, 1, n), 200 * np.exp(0.5)),
    "left-skewed": (lambda rng, n: 1000 - 100 * rng.lognormal(0, 1, n), 1000 - 100 * np.exp(0.5)),
    "all or nothing, 85%": (wins(0.85), 850),
    "all or nothing, 50%": (wins(0.5), 500),
    "all or nothing, 15%": (wins(0.15), 150),
    "all or nothing, 85%, noisy": (wins(0.85, 20), 850),
}
COSTS = {
    "normal, negative": (lambda rng, n: rng.normal(-200, 30, n), -200),
    "lognormal, negative": (lambda rng, n: -rng.lognormal(0, 1, n), -np.exp(0.5)),
    "counts": (lambda rng, n: rng.poisson(1, n), 1),
}
COUNTS = 5, 10, 50


def coverage(estimates, truth):
    ends = [(e and e.interval) or (-np.inf, np.inf) for e in estimates]
    return np.mean([low <= truth <= high for low, high in ends])


def means(name, count, trials):
    draw, truth = (RETURNS | COSTS)[name]
    drawn = draw(np.random.default_rng(0), (trials, count))
    found = [intervals.mean(Sample.of_returns(returns)) for returns in drawn]
    width = np.median([np.ptp(e.interval) if e.interval else np.inf for e in found])
    t_width = 2 * t.ppf(0.975, count - 1) * np.median(drawn.std(1, ddof=1)) / count**0.5
    return coverage(found, truth), width / t_width if t_width else np.inf


def paired(name, clean_name, count, trials, alike=False):
    """Returns the coverage of the share and of the gain. `alike` sides share their luck."""
    (draw, truth), (draw_clean, clean_truth) = RETURNS[name], RETURNS[clean_name]
    drawn = draw(np.random.default_rng(0), (trials, count))
    cleans = draw_clean(np.random.default_rng(0 if alike else 1), (trials, count))
    pairs = [
        (Sample.of_returns(returns, clean), Sample.of_returns(clean))
        for returns, clean in zip(drawn, cleans, strict=True)
    ]
    return (
        coverage([intervals.share(*pair) for pair in pairs], truth / clean_truth),
        coverage([intervals.gain(*pair) for pair in pairs], truth - clean_truth),
    )


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("name", ["normal, wide", "lognormal", "all or nothing, 85%, noisy"])
def test_means_and_shares_hold_the_truth(name, count):
    assert means(name, count, 100)[0] >= 0.93
    assert min(paired(name, "normal, tight", count, 100)) >= 0.93


@pytest.mark.slow
@pytest.mark.parametrize("name", RETURNS | COSTS)
def test_means(name):
    found = [means(name, count, 2000) for count in COUNTS]
    print(f"\n| {name} |", *(f"{held:.1%}, {width:.1f}× |" for held, width in found))
    assert min(held for held, _ in found) >= 0.93


@pytest.mark.slow
@pytest.mark.parametrize("name", RETURNS)
def test_shares_and_gains(name):
    cases = [("normal, tight", False), (name, False), ("all or nothing, 85%", True)]
    found = [[paired(name, c, count, 400, alike) for c, alike in cases] for count in COUNTS]
    print(f"\n| {name} |", *(f"{held:.1%} |" for held in np.min(found, axis=(1, 2))))
    assert np.min(found) >= 0.93


POOLED = {
    "normal": lambda rng, level, n: rng.normal(level, 0.15, n),
    "lognormal": lambda rng, level, n: level * rng.lognormal(-0.5, 1, n),
    "all or nothing": lambda rng, level, n: 1.0 * (rng.random(n) < level),
}


def pooled(name, tasks, seeds, count, trials):
    """Returns the coverage of the mean and the IQM of shares. With several seeds, those differ."""
    rng = np.random.default_rng(0)
    levels, spread = np.linspace(0.8, 0.6, tasks), 0.2 if seeds > 1 else 0
    population = levels + rng.uniform(-spread, spread, (10_000, tasks))
    middle = trim_mean(population, tasks * seeds // 4 / (tasks * seeds), axis=None)

    def run(level):
        level += rng.uniform(-spread, spread)
        values, clean = POOLED[name](rng, level, count), POOLED[name](rng, 1, count)
        return pooling.RunScores(Sample.of_returns(values, clean), Sample.of_returns(clean))

    drawn = [[[run(level) for _ in range(seeds)] for level in levels] for _ in range(trials)]
    return (
        coverage(map(pooling.mean, drawn), levels.mean()),
        coverage(map(pooling.interquartile_mean, drawn), middle),
    )


def test_pooled_shares_hold_the_truth():
    assert min(pooled("all or nothing", 2, 3, 10, 60)) >= 0.93


@pytest.mark.slow
@pytest.mark.parametrize("name", POOLED)
def test_pooled_shares(name):
    shapes = [(1, 2), (1, 5), (3, 2), (8, 1)]
    found = [[pooled(name, *shape, count, 200) for shape in shapes] for count in COUNTS]
    print(f"\n| {name} |", *(f"{held:.1%} |" for held in np.min(found, axis=(1, 2))))
    assert np.min(found) >= 0.93
