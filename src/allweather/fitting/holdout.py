"""Choosing the footage that a fit does not learn from, and is scored on."""

import itertools
from collections.abc import Sequence

from allweather.core.errors import InputError
from allweather.core.seeds import derive_rng
from allweather.fitting.grouping import Episode, find_episodes, have_one_length
from allweather.media.recordings import Recording, Span

HELD_OUT_SHARE = 0.2
GAP_SECONDS = 2.0
LARGEST_GAP_SHARE = 0.05
FEWEST_FRAMES = 10
NAMES_SHOWN = 6

Split = tuple[list[Span], list[Span], str]


def split(recordings: Sequence[Recording], seed: int) -> Split:
    """Holds out a fifth of the episodes, or the end of a lone one, and a fifth of any photographs.

    Returns:
        What trains, what is held out, and a sentence or two that say so.
    """
    photographs = [each for each in recordings if each.length == 1]
    if len(photographs) < 2:
        photographs = []
    episodes = find_episodes([each for each in recordings if each.length > 1 or not photographs])
    parts = []
    if len(episodes) > 1:
        parts.append(_split_episodes(episodes, seed))
    elif episodes:
        parts.append(_split_in_time(episodes[0]))
    if photographs:
        parts.append(_split_photographs(photographs))
    training, held_out, sentences = zip(*parts, strict=True)
    return [*itertools.chain(*training)], [*itertools.chain(*held_out)], " ".join(sentences)


def _split_episodes(episodes: Sequence[Episode], seed: int) -> Split:
    # The longest is too much of the footage to hold out.
    longest = max(episodes, key=lambda episode: sum(each.length for each in episode))
    order = derive_rng(seed, "split").permutation(len(episodes))
    count = max(round(HELD_OUT_SHARE * len(episodes)), 1)
    chosen = sorted([i for i in order if episodes[i] is not longest][:count])
    held = [each for i in chosen for each in episodes[i]]
    recordings = [each for episode in episodes for each in episode]
    what = "recordings" if len(recordings) == len(episodes) else "episodes, with all their cameras"
    return _split_whole(recordings, held, f"{count} of {len(episodes)} {what}")


def _split_photographs(photographs: Sequence[Recording]) -> Split:
    """Takes the last of each folder, as photographs that follow each other are often alike."""
    held = []
    for _, members in itertools.groupby(photographs, lambda each: each.path.parent):
        folder = list(members)
        held += folder[len(folder) - round(HELD_OUT_SHARE * len(folder)) :]
    held = held or [photographs[-1]]
    return _split_whole(photographs, held, f"{len(held)} of {len(photographs)} photographs")


def _split_whole(recordings: Sequence[Recording], held: Sequence[Recording], what: str) -> Split:
    spans = {each: Span(each, 0, each.length) for each in recordings}
    held_out = [spans.pop(each) for each in held]
    return list(spans.values()), held_out, f"Holding out {what}: {_names(held)}."


def _split_in_time(episode: Episode) -> Split:
    shortest = min(episode, key=lambda each: each.length)
    if shortest.length < FEWEST_FRAMES:
        raise InputError(
            f"{shortest.path} is too short to hold a part out: it needs {FEWEST_FRAMES} frames, "
            f"and has {shortest.length}. Give more footage."
        )
    training, held_out = [], []
    for recording in episode:
        # Cameras of one frame rate are cut at the same frame, and others at the same share.
        clock = shortest if have_one_length(episode) else recording
        start = clock.length - round(HELD_OUT_SHARE * clock.length)
        gap = max(round(min(GAP_SECONDS * clock.fps, LARGEST_GAP_SHARE * clock.length)), 1)
        training.append(Span(recording, 0, start - gap))
        held_out.append(Span(recording, start, recording.length))
    cut = (
        f"split in time: frames 0 to {training[0].stop - 1} train and, after a gap, "
        f"{held_out[0].start} to {held_out[0].stop - 1} are held out."
    )
    description = f"There is one recording, so it is {cut} Add recordings to test on other scenes."
    if len(episode) > 1:
        description = (
            f"{_names(episode)} seem to be cameras of one episode, so all are {cut} If they are "
            "separate episodes, name them episode_1, episode_2 and so on."
        )
    return training, held_out, description


def _names(recordings: Sequence[Recording]) -> str:
    names = ", ".join(each.name for each in recordings[:NAMES_SHOWN])
    more = len(recordings) - NAMES_SHOWN
    return f"{names} and {more} more" if more > 0 else names
