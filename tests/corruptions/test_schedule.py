import copy
import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import allweather as aw
from allweather.corruptions.operators import OPERATORS
from allweather.corruptions.schedule import Walk
from allweather.corruptions.suites import SUITES, get_suite

TINY = np.zeros((8, 8, 3), np.uint8)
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
    chain = get_suite(suite).chains[0]
    walker = Walk(chain, np.random.default_rng(seed))
    return [walker.step() for _ in range(steps)]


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
    operators, severities = zip(*walk("rain@0.9", 20_000), strict=True)
    assert {operator.name for operator in operators} == {"rain"}
    inside = np.abs(np.array(severities[:-1]) - 0.9) < 0.03
    assert np.diff(severities)[inside].std() == pytest.approx(0.02, rel=0.05)
    assert max(mode.severity for mode in walk("rain@1", 500)) == 1


def test_the_release_stays_19_times_in_20():
    names = [mode.corruption for mode in walk("vdcs-release", 50_000)]
    assert np.mean([a == b for a, b in itertools.pairwise(names)]) == pytest.approx(0.95, abs=0.004)
    assert aw.make("walker-walk", "vdcs-release").observation_space.shape == (64, 64, 3)
    assert all(mode.operator.fixed_pixels for mode in get_suite("vdcs-release").modes)


def test_storm_stacks_three_independent_chains_with_severities_from_0_3_to_1():
    seen = []
    for seed in range(150):
        stream = aw.Stream(replace(get_suite("storm"), scene=None), seed)
        stream(TINY)
        seen.append(stream.modes)
    severities = [mode.severity for modes in seen for mode in modes]
    assert stats.kstest(severities, stats.uniform(0.3, 0.7).cdf).pvalue > 0.01
    assert np.mean([a.operator == b.operator for a, b, _ in seen]) == pytest.approx(1 / 7, abs=0.08)
    assert get_suite("storm").scene.name == "video-hard"


@pytest.mark.parametrize(("suite", "count"), [("unseen", 6), ("camera", 5)])
def test_consecutive_episodes_cover_a_family_evenly(suite, count):
    def operators(seeds):
        stream, names = aw.Stream(suite), []
        for seed in seeds:
            stream.reset(seed)
            (name,) = {(stream(TINY), stream.corruption)[1] for _ in range(10)}
            names.append(name)
        return names

    seeded = operators(range(41, 41 + 2 * count))
    assert list(Counter(seeded).values()) == [2] * count
    assert operators([41] + [None] * (2 * count - 1)) == seeded


def test_joined_suites_apply_in_order():
    grey = np.full((84, 84, 3), 200, np.uint8)
    stream = aw.Stream("occlusion_patch+low_light@1", seed=0)
    assert (stream(grey) == 128).mean() < 0.001
    assert (stream.corruption, stream.severity >= 0.9) == ("occlusion_patch+low_light", True)
    assert (aw.Stream("low_light@1+occlusion_patch", seed=0)(grey) == 128).mean() > 0.04


@pytest.mark.parametrize("name", ["frost", "occlusion_patch", "shadow", "glare", "lens_dirt"])
def test_a_layout_is_held_while_its_operator_stays(name):
    def likeness(a, b):
        return np.corrcoef(a[..., 0].ravel(), b[..., 0].ravel())[0, 1]

    grey = np.full((12, 84, 84, 3), 200, np.uint8)
    stream = aw.Stream(name, seed=0)
    clip = stream(grey)
    assert min(likeness(clip[0], frame) for frame in clip) > 0.8
    others = [aw.Stream(name, seed)(grey[0]) for seed in range(1, 6)]
    assert np.mean([likeness(clip[0], frame) for frame in others]) < 0.5


def test_dropped_frames_repeat_the_last_one_shown_with_its_mask():
    stream, shown = aw.Stream("dropped_frames", seed=0), []
    for t in range(250):
        mask = np.arange(64).reshape(8, 8) == t % 64
        frame, truth = stream.step(np.full((8, 8, 3), t, np.uint8), {"mask": mask})
        shown.append(int(frame[0, 0, 0]))
        assert truth["mask"].argmax() == shown[-1] % 64
    assert all(now in (t, before) for t, (before, now) in enumerate(itertools.pairwise(shown), 1))
    assert np.mean(np.diff(shown) == 0) == pytest.approx(0.45, abs=0.08)


def test_the_mean_stay_can_be_given_in_seconds():
    walker = Walk(get_suite("vdcs").chains[0], np.random.default_rng(0))
    changes = sum((walker.step(pace=0.1), walker.entered)[1] for _ in range(50_000))
    assert changes == pytest.approx(1000, rel=0.1)
    stream = aw.Stream("vdcs", seed=0, mean_stay=0.5)
    names = [(stream(TINY, duration=0.05), stream.corruption)[1] for _ in range(1500)]
    assert len(list(itertools.groupby(names))) == pytest.approx(150, rel=0.2)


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
    names = [*SUITES, *OPERATORS, "video-hard+vdcs", "rain+snow", "snow+rain"]
    assert len({get_suite(name).hash() for name in names}) == len(names)


@pytest.mark.parametrize(
    ("suite", "message"),
    [
        ("vcds", "Did you mean vdcs"),
        ("rain@7", r"in \[0, 1\]"),
        ("rain@nan", r"in \[0, 1\]"),
        ("rain@heavy", r"in \[0, 1\]"),
        ("vdcs@0.5", "Only one operator"),
        ("vdcs+video-hard", "only the first part may change the scene"),
        ("rain+", "Unknown suite ''"),
        ("+".join(["rain"] * 17), "at most 16"),
        ("color-hard", "only through allweather.make"),
    ],
)
def test_bad_suites(suite, message):
    with pytest.raises(aw.InputError, match=message):
        aw.Stream(suite)
