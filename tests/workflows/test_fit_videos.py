import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import allweather as aw
from allweather.cli import main
from allweather.core.files import read_rows
from allweather.data.episodes import EpisodeFile, write_episodes
from allweather.fitting import recordings
from allweather.fitting.mending import MenderFit
from allweather.media.panels import write_clip

pytest.importorskip("av")

TINY = {"steps": 3, "batch_size": 2, "widths": (4, 4), "monitor": False, "suites": ["haze"]}


def square(length=20, size=(16, 24)):
    """Frames with their index in the first pixel, and the masks of a square that moves."""
    masks = np.zeros((length, *size), bool)
    for index in range(length):
        masks[index, 8:12, index % 20 :][:, :4] = True
    frames = np.repeat(np.where(masks, 250, 60)[..., None], 3, -1).astype(np.uint8)
    frames[:, 0, 0, 0] = np.arange(length)
    return frames, masks


def write_folder(folder, pictures):
    Path(folder).mkdir(parents=True)
    for index, picture in enumerate(pictures):
        Image.fromarray(picture).save(f"{folder}/{index}.png")


def episodes(run="run"):
    file = EpisodeFile(Path(run, "frames.h5"))
    return file.header, list(file.read())


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(Path("in/a.mkv"), square()[0], 10)


def test_the_command_samples_fits_and_reports_with_no_simulator(python):
    line = "fit --videos in --out run --max-frames 5 --steps 2 --batch-size 2 --widths 4 4"
    result = python(
        "import sys\nfrom allweather.cli import main\n"
        f"assert main('{line} --suites haze'.split()) == 0\n"
        "assert main('restore in/a.mkv b.mkv --adapter run'.split()) == 0\n"
        "assert not {'mujoco', 'dm_control', 'OpenGL', 'glfw'} & set(sys.modules)\n"
    )
    assert result.returncode == 0, result.stderr
    assert "split in time" in result.stderr
    assert "It learns from 5 of 15 frames" in result.stderr
    assert "Under haze the adapter" in result.stdout
    header, parts = episodes()
    assert header["held_out"] == [1]
    assert [part["frames"][:, 0, 0, 0].tolist() for part in parts] == [
        [5, 6, 7, 8, 9],
        [16, 17, 18, 19],
    ]
    adapter = aw.Adapter.load("run")
    assert (adapter.size, adapter.output, adapter.has_mask) == ((16, 24), "restored", False)
    again = aw.score("in", "run", "again", suites=["haze"], start=16)
    assert again.rows == read_rows(Path("run/scores.jsonl"))
    assert all(0 <= row["confidence"] <= 1 for row in read_rows(Path("b.mkv.jsonl")))


def test_a_stopped_fit_ends_as_an_unbroken_one(interrupt):
    whole = aw.Adapter.load(aw.fit(videos="in", out="whole", **TINY))
    interrupt(MenderFit, "update", 3)
    with pytest.raises(KeyboardInterrupt):
        aw.fit(videos="in", out="run", **TINY)
    assert aw.Adapter.load(aw.fit(videos="in", out="run", **TINY)).hash == whole.hash
    page = Path("run/report.html").read_text()
    assert "The held-out frames are the end of the recording" in page
    Path("run/report.html").unlink()
    aw.fit(videos="in", out="run", **TINY)
    assert Path("run/report.html").read_text() == page
    write_clip(Path("in/a.mkv"), square(21)[0], 10)
    with pytest.raises(aw.InputError, match="footage was"):
        aw.fit(videos="in", out="run", **TINY)


def test_imported_masks_follow_their_frames_at_any_shape(caplog):
    frames, masks = square(12, (32, 32))
    write_folder("in/day/b", frames)
    write_folder("in/masks/day/b", masks.astype(np.uint8))  # labels of 0 and 1
    write_clip(Path("in/masks/a.mp4"), np.repeat(square()[1][..., None], 3, -1) * np.uint8(255), 10)
    Path("in/junk.mp4").write_text("junk")
    aw.fit(videos="in", masks="in/masks", out="run", size=16, **TINY)
    header, (a, b) = episodes()
    assert (header["recordings"], header["held_out"]) == (["a.mkv", "day/b"], [1])
    np.testing.assert_array_equal(a["masks"], square()[1])
    assert b["frames"].shape == (12, 16, 24, 3)
    np.testing.assert_array_equal(b["masks"], b["frames"][..., 1] > 154)
    assert aw.Adapter.load("run").has_mask
    assert "Skipped a recording: in/junk.mp4" in caplog.text


def stored(videos, masks=None, size=None, max_frames=None):
    found = recordings.media.find_recordings(Path(videos), recordings.mask_folder(masks))
    footage = recordings.FootageSplit(found, masks, size, max_frames, 0)
    footage.write(Path("frames.h5"))
    return footage, *episodes(".")


def test_each_camera_is_learnt_at_its_own_size():
    for episode, length in enumerate((12, 16)):
        write_folder(f"robot/{episode}/top", square(length, (32, 24))[0])
        write_folder(f"robot/{episode}/wrist", square(length)[0])
    aw.fit(videos="robot", out="run", **TINY)
    header, parts = episodes()
    assert header["recordings"] == ["1/top", "1/wrist", "0/top", "0/wrist"]
    assert header["held_out"] == [2, 3]
    assert [part["frames"].shape[1:3] for part in parts] == [(32, 24), (16, 24)] * 2
    assert "held out: 0/top, 0/wrist" in Path("run/report.html").read_text()


def test_large_footage_is_bounded_unless_asked(monkeypatch):
    monkeypatch.setattr(recordings, "DEFAULT_SIDE", 16)
    monkeypatch.setattr(recordings, "DEFAULT_PIXELS", 24 * 16 * 24)
    write_folder("large", square(100, (32, 48))[0])
    footage, header, parts = stored("large")
    assert "short side of 16 (--size). It learns from 24 of 75 frames" in footage.description
    assert header["starts"] == [12, 48, 80]
    assert [part["frames"].shape[:3] for part in parts[:2]] == [(12, 16, 24)] * 2
    footage, header, parts = stored("large", size=32, max_frames=72)
    assert (footage.side, header["starts"]) == (None, [0, 80])
    assert parts[0]["frames"][:, 0, 0, 0].tolist() == list(range(72))


def test_photographs_of_many_sizes_are_cut_to_a_few_with_their_masks():
    pairs = [square(1, (16 + n, 40 - n)) for n in range(20)]
    write_folder("photos", [frames[0] for frames, _ in pairs])
    write_folder("masks", [masks[0] for _, masks in pairs])
    footage, _, parts = stored("photos", "masks")
    assert footage.description.startswith("Holding out 4 of 20 photographs: 16.png")
    assert [len(part["frames"]) for part in parts] == [1] * 20
    assert len({part["frames"].shape for part in parts}) <= 6
    for part in parts:
        assert (part["masks"] == (part["frames"][..., 1] > 154)).mean() > 0.995
    aw.fit(videos="photos", out="run", **TINY)
    assert read_rows(Path("run/scores.jsonl"))[0]["frames"] == 4


def test_a_stored_split_by_files_is_not_scored_on_what_it_learnt():
    write_clip(Path("in/b.mkv"), square()[0], 10)
    with write_episodes(Path("old.h5"), {"recordings": ["a.mkv", "b.mkv"], "held_out": [1]}) as add:
        add({"frames": square()[0]})
    with pytest.raises(aw.InputError, match=r"learnt from a\.mkv"):
        stored("in")[0].check_unseen(Path("old.h5"))


def test_masks_that_cover_everything_are_refused():
    write_folder("masks", 1 + square()[1].astype(np.uint16))
    with pytest.raises(aw.InputError, match="cover every pixel"):
        aw.fit(videos="in", masks="masks", out="run", **TINY)


def test_masks_from_motion_find_what_moves():
    aw.fit(videos="in/a.mkv", masks="motion", out="run", **TINY)
    found, true = episodes()[1][0]["masks"], square()[1][:15]
    assert not (found & ~true).any()
    assert found[1:].sum((1, 2)).tolist() == [12] * 14  # the square without its corners


def test_motion_needs_a_fixed_camera_and_leaves_the_folder_free():
    write_folder("shaky", np.random.default_rng(0).integers(256, size=(10, 16, 16, 3), dtype="u1"))
    with pytest.raises(aw.InputError, match="need a fixed camera"):
        aw.fit(videos="shaky", masks="motion", out="run", **TINY)
    aw.fit(videos="shaky", out="run", **TINY)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--videos in --masks few", "holds 19 masks for the 20 frames of in/a.mkv"),
        ("--videos in --masks small", "are 12 × 8 pixels, and the frames of in/a.mkv are 24 × 16"),
        ("--videos in --masks empty", "holds no masks for a.mkv"),
        ("--videos in --masks in", "is the footage itself"),
        ("--videos empty", "empty holds no readable video. Give a folder of videos"),
        ("--videos junk", "junk holds no readable video. junk/a.mp4 cannot be read"),
        ("--videos nowhere", "no file or folder at nowhere"),
        ("--videos few/0.png", "is an image"),
        ("--videos mixed", "frames of 12 × 8 and of 24 × 16"),
        ("--videos short", "needs 10 frames, and has 2"),
        ("--videos in --suites video-hard", "video-hard needs masks"),
        ("--videos in --output foreground", "foreground output needs masks"),
        ("--videos in --foreground-weight 2", "foreground_weight, need masks"),
        ("--videos in --init nothing", "no adapter 'nothing'"),
        ("--videos in --data a.h5", "either --data"),
        ("--data a.h5 --masks motion", "are for --videos"),
        ("--videos in --out in/run", "is within the footage"),
    ],
)
def test_bad_input_is_one_error_before_any_work(line, message, capsys):
    masks = square()[1]
    write_folder("few", masks[:19])
    write_folder("small", masks[:, ::2, ::2])
    write_folder("mixed", [masks[0, ::2, ::2], *masks])
    write_folder("short", masks[:2])
    write_folder("empty", [])
    shutil.copytree("empty", "junk")
    Path("junk/a.mp4").write_text("junk")
    assert main(["fit", *["--out", "run"] * ("--out " not in line), *line.split()]) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert not Path("run").exists()
