import copy
import itertools
from collections import Counter

import numpy as np
import pytest

import allweather as aw
from allweather.corruptions.schedule import Walk
from allweather.corruptions.suites import get_suite

BASES = {
    "rain": 0.6,
    "snow": 0.6,
    "haze": 0.6,
    "motion_blur": 0.35,
    "gaussian_noise": 0.5,
    "low_light": 0.7,
    "jpeg": 0.7,
}


def walk(suite, steps, seed=0):
    (chain,) = get_suite(suite).chains
    return list(itertools.islice(Walk(chain, np.random.default_rng(seed)), steps))


def test_the_mode_stays_four_times_in_five_and_else_moves_evenly():
    names = [mode.corruption for mode in walk("vdcs", 100_000)]
    moves = Counter((a, b) for a, b in itertools.pairwise(names) if a != b)
    assert moves.total() / len(names) == pytest.approx(0.2, abs=0.005)
    assert len(moves) == 7 * 6
    assert all(count == pytest.approx(20_000 / 42, rel=0.2) for count in moves.values())


def test_the_first_mode_is_uniform():
    firsts = Counter(walk("vdcs", 1, seed)[0].corruption for seed in range(2100))
    assert set(firsts) == set(BASES)
    assert all(count == pytest.approx(300, rel=0.2) for count in firsts.values())


def test_severity_fills_its_band():
    modes = walk("vdcs", 20_000)
    for name, base in BASES.items():
        seen = [mode.severity for mode in modes if mode.corruption == name]
        assert (min(seen), max(seen)) == pytest.approx((0.9 * base, 1.1 * base))


def test_one_operator_stays_and_its_severity_drifts():
    names, severities = zip(*walk("rain@0.9", 20_000), strict=True)
    assert set(names) == {"rain"}
    inside = np.abs(np.array(severities[:-1]) - 0.9) < 0.03
    assert np.diff(severities)[inside].std() == pytest.approx(0.02, rel=0.05)
    assert max(mode.severity for mode in walk("rain@1", 500)) == 1


def test_streams_repeat_under_a_seed_and_differ_otherwise(walker_frames):
    clip = aw.Stream("vdcs", 3)(walker_frames)
    stream = aw.Stream("vdcs", 3)
    assert np.array_equal([stream(frame) for frame in walker_frames], clip)
    stream.reset()
    assert not np.array_equal(stream(walker_frames), clip)
    stream.reset(3)
    assert np.array_equal(stream(walker_frames), clip)
    assert not np.array_equal(aw.Stream("vdcs", 4)(walker_frames), clip)


def test_a_copied_stream_carries_on_alike(walker_frames):
    stream = aw.Stream("vdcs", 3)
    stream(walker_frames)
    assert np.array_equal(copy.deepcopy(stream)(walker_frames), stream(walker_frames))


def test_hashes_follow_the_definition():
    assert get_suite("rain").hash() == get_suite("rain@0.6").hash() != get_suite("rain@0.7").hash()
    assert get_suite("rain").hash() != get_suite("rain").hash(fixed_pixels=True)


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        ("vcds", "Did you mean vdcs"),
        ("rain@7", r"in \[0, 1\]"),
        ("rain@nan", r"in \[0, 1\]"),
        ("rain@heavy", r"in \[0, 1\]"),
        ("vdcs@0.5", "Only one operator"),
    ],
)
def test_bad_suites(suite, message):
    with pytest.raises(aw.InputError, match=message):
        aw.Stream(suite)
