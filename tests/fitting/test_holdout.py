"""Which footage is held out: whole episodes, whatever the layout of their files."""

from pathlib import Path

import pytest

import allweather as aw
from allweather.fitting.grouping import find_episodes
from allweather.fitting.holdout import split
from allweather.media.recordings import Recording, Span, spread_runs

NAMED = ("top", "wrist_left", "wrist_right")
LAYOUTS = [
    ("{e}/{c}.mp4", "012"),
    ("{e}/{c}", NAMED),
    ("{e}/{c}.mp4", ("left", "right", "realsense")),
    ("{c}/{e}.mp4", ("kinect", "zed")),
    ("{c}/{e}", ("cam0", "cam1")),
    ("{c}/{e}_{c}.mp4", NAMED),
    ("{e}_{c}.mp4", NAMED),
    ("{e}_{c}.mp4", ("ext_left", "ext_right", "wrist_left", "wrist_right")),
    ("{c}-{e}.mkv", ("cam0", "cam1")),
    ("ep{e}_{c}.mp4", NAMED),
    ("videos/chunk-000/observation.images.{c}/episode_00000{e}.mp4", NAMED),
    ("videos/observation.images.{c}/chunk-000/file-00{e}.mp4", NAMED),
    ("lab/2024-05-0{e}/recordings/MP4/{c}.mp4", ("2334", "1871")),
]


def recording(name, length, fps=10.0):
    return Recording(Path(name), name, length, (16, 24), fps, name)


def lay_out(pattern, cameras, lengths, lag=0):
    return [
        [recording(pattern.format(e=e, c=c), length + lag * i) for i, c in enumerate(cameras)]
        for e, length in enumerate(lengths)
    ]


def is_found(episodes):
    found = find_episodes(sorted(each for episode in episodes for each in episode))
    return set(map(frozenset, found)) == set(map(frozenset, episodes))


@pytest.mark.parametrize(("pattern", "cameras"), LAYOUTS)
@pytest.mark.parametrize(
    ("lengths", "lag"),
    [([200], 0), ([200, 201], 0), ([200] * 5, 0), (range(200, 800, 60), 1)],
    ids=["one", "two", "equal", "ragged"],
)
def test_episodes_are_found_in_each_layout(pattern, cameras, lengths, lag):
    assert is_found(lay_out(pattern, cameras, lengths, lag))


@pytest.mark.parametrize(
    ("pattern", "cameras"), [("{e}/{c}.mp4", "012"), ("{c}/{e}.mp4", NAMED), ("{e}_{c}", NAMED)]
)
def test_cameras_that_stopped_at_other_times(pattern, cameras):
    assert is_found(lay_out(pattern, cameras, [100, 200, 300], lag=30))


def test_equal_lengths_join_names_that_say_nothing():
    assert is_found([[recording(n, 50) for n in "ad"], [recording(n, 70) for n in "bc"]])
    assert is_found([[recording("a", 100, fps=10), recording("b", 300, fps=30)]])


@pytest.mark.parametrize(
    ("pattern", "lengths"),
    [("{e}.mp4", [50, 70, 90]), ("clip{e}.mp4", [50] * 9), ("episode_{e}.mp4", [50] * 3)],
)
def test_unrelated_recordings_stay_apart(pattern, lengths):
    assert is_found(lay_out(pattern, "0", lengths))


def test_one_recording_is_split_in_time_with_a_gap():
    (training,), (held,), description = split([recording("a", 795)], 0)
    assert (training[1:], held[1:]) == ((0, 616), (636, 795))
    assert "split in time: frames 0 to 615 train and, after a gap, 636 to 794" in description


def test_the_cameras_of_one_episode_are_split_at_one_time():
    training, held, description = split([recording("top", 795), recording("wrist", 800)], 0)
    assert [span[1:] for span in training + held] == [(0, 616), (0, 616), (636, 795), (636, 800)]
    assert description.startswith("top, wrist seem to be cameras of one episode")
    with pytest.raises(aw.InputError, match="too short"):
        split([recording("top", 5), recording("wrist", 5)], 0)


@pytest.mark.parametrize("seed", range(4))
def test_several_are_split_whole_and_the_longest_trains(seed):
    training, held, _ = split([recording(str(n), 10 + n) for n in range(10)], seed)
    assert sorted(span.length for span in training + held) == list(range(10, 20))
    assert (len(held), training[-1].length) == (2, 19)


def test_an_episode_is_held_out_with_all_its_cameras():
    short, long = lay_out("{e}/{c}.mp4", "01", [20, 30])
    training, held, description = split(short + long, 0)
    assert [span.recording for span in held + training] == short + long
    assert description == "Holding out 1 of 2 episodes, with all their cameras: 0/0.mp4, 0/1.mp4."


def test_the_last_photographs_of_each_folder_are_held_out():
    _, held, _ = split([recording(f"{folder}/{n}.jpg", 1) for folder in "ab" for n in range(5)], 0)
    assert list(map(str, held)) == ["a/4.jpg", "b/4.jpg"]


def test_runs_are_spread_evenly_within_the_count():
    video = Span(recording("a", 100), 0, 100)
    assert [run[1:] for run in spread_runs([video], 25, 10)[video]] == [(20, 30), (70, 80)]
    photographs = [Span(recording(str(n), 1), 0, 1) for n in range(30)]
    assert len(spread_runs(photographs, 25, 10)) == 25
    for count in range(2, 140):
        runs = spread_runs([*photographs, video], count, 10).values()
        assert 0 < sum(run.length for some in runs for run in some) <= count
