"""Format 2 of episode files, whose episodes may differ in frame size."""

from pathlib import Path

from allweather.data.episodes import EpisodeFile, write_episodes

V2 = Path(__file__).parent / "v2/frames.h5"


def test_version_2_opens():
    file = EpisodeFile(V2)
    assert (file.header["format"], file.header["cameras"]) == (2, ["wrist", "top"])
    assert file.frame_shapes == [(8, 8, 3), (8, 12, 3)] * 2
    assert [episode["frames"].mean() for episode in file.read()] == [0, 1, 2, 3]


def test_only_a_file_of_several_sizes_needs_it(tmp_path):
    for count in (1, 2):
        with write_episodes(tmp_path / "e.h5", {}) as add:
            for episode in list(EpisodeFile(V2).read())[:count]:
                add(episode)
        assert EpisodeFile(tmp_path / "e.h5").header["format"] == count
