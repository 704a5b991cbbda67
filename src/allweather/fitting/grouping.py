"""Telling from their names and lengths which recordings show one episode from several cameras."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from allweather.media.recordings import Recording, clip_key

MAX_CAMERAS = 8
LENGTH_TOLERANCE = 0.02
_EPISODE = re.compile(
    r"(?<![a-z])(episode|ep|demo|traj|trajectory|rollout|trial|take|run|seq|sequence)[ _-]?0*(\d+)"
)
_CAMERA = re.compile(
    r"cam.*|.*(cam|camera|view)|wrist|hand|gripper|head|ego|top|overhead|front|back|rear|side|left|"
    r"right|high|low|ext|exterior|external|rgb|color|depth"
)

Episode = list[Recording]


class _Evidence(NamedTuple):
    """What speaks for one way of grouping, the weightiest first."""

    groups_most: bool
    lengths_agree: bool
    names_cameras: bool
    has_several_episodes: bool
    num_grouped: int
    closeness: float
    num_episodes: int  # there are usually more episodes than cameras


def find_episodes(recordings: Sequence[Recording]) -> list[Episode]:
    """Groups recordings, in their order. Doubt joins them, which leaks nothing into a test."""
    numbers = {each: tuple(_EPISODE.findall(each.name.lower())) for each in recordings}
    numbered = [each for each in recordings if numbers[each]]
    episodes = _grouped(numbered, (numbers[each] for each in numbered))
    if len(episodes) < 2:
        return _likeliest(recordings)
    episodes += _likeliest([each for each in recordings if not numbers[each]])
    places = {each: place for place, each in enumerate(recordings)}
    return sorted(episodes, key=lambda episode: places[episode[0]])


def have_one_length(episode: Episode) -> bool:
    """Whether the recordings have about the same number of frames."""
    lengths = [each.length for each in episode]
    return max(lengths) - min(lengths) <= 1 + LENGTH_TOLERANCE * max(lengths)


def _likeliest(recordings: Sequence[Recording]) -> list[Episode]:
    """Tries leaving each part out of the names, as the one that names the camera."""
    words = {each: _words(each) for each in recordings}
    folders = _grouped(recordings, (PurePosixPath(each.name).parent for each in recordings))
    best, most = [[each] for each in recordings], None
    for episodes in (folders, *(_grouped(recordings, keys) for keys in _keys(words))):
        if not 1 < max(map(len, episodes), default=0) <= MAX_CAMERAS:
            continue
        found = _weigh(episodes, words)
        is_named = found.has_several_episodes and (found.names_cameras or episodes is folders)
        if (found.lengths_agree or is_named) and (most is None or found > most):
            best, most = episodes, found
    return best


def _keys(words: dict[Recording, tuple[str, ...]]) -> Iterator[list[Hashable]]:
    """Yields ways to name each recording's episode."""
    paths, names = [PurePosixPath(each.name).parts for each in words], words.values()
    for level in range(2, max(map(len, paths), default=0) + 1):
        yield [(path[:-level], path[1 - level :]) for path in paths]
    longest = max(map(len, names), default=0)
    for first in range(longest):
        for last in range(longest - first):
            yield [(name[:first], name[::-1][:last]) for name in names]
    yield [tuple(filter(str.isdecimal, name)) for name in names]
    yield [(path[:-1], each.length) for path, each in zip(paths, words, strict=True)]


def _weigh(episodes: Sequence[Episode], words: dict[Recording, tuple[str, ...]]) -> _Evidence:
    groups = [episode for episode in episodes if len(episode) > 1]
    num_grouped = sum(map(len, groups))
    agreeing = [g for g in groups if have_one_length(g) or _spread(g) <= LENGTH_TOLERANCE]
    shared = [set.intersection(*(set(words[each]) for each in episode)) for episode in episodes]
    differ_within = any(_differ_by_camera([set(words[each]) for each in g]) for g in groups)
    return _Evidence(
        groups_most=num_grouped > 0.8 * len(words),
        lengths_agree=sum(map(len, agreeing)) > len(words) / 2,
        names_cameras=differ_within and not _differ_by_camera(shared),
        has_several_episodes=len(episodes) > 1,
        num_grouped=num_grouped,
        closeness=-sum(map(_spread, groups)) / len(groups),
        num_episodes=len(episodes),
    )


def _differ_by_camera(names: Sequence[set[str]]) -> bool:
    return any(map(_CAMERA.fullmatch, set.union(*names) - set.intersection(*names)))


def _spread(episode: Episode) -> float:
    """Returns the share by which the recordings differ, in frames or in seconds if that is less."""
    frames = [each.length for each in episode]
    seconds = [each.length / each.fps for each in episode]
    return 1 - max(min(frames) / max(frames), min(seconds) / max(seconds))


def _words(recording: Recording) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+|[^\W\d_]+", clip_key(recording.name).lower()))


def _grouped(recordings: Sequence[Recording], keys: Iterable[Hashable]) -> list[Episode]:
    groups: dict[Hashable, Episode] = {}
    for recording, key in zip(recordings, keys, strict=True):
        groups.setdefault(key, []).append(recording)
    return list(groups.values())
