import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import allweather as aw
from allweather.core.files import file_hash, read_rows
from allweather.media.images import read_image
from allweather.media.panels import write_clip, write_picture
from allweather.media.video import read_frames
from allweather.workflows.corrupt_files import resolve
from allweather.workflows.file_plan import FilePlan
from allweather.workflows.map_files import Mapper

pytest.importorskip("av")

FRAMES = np.random.default_rng(0).integers(0, 256, (20, 17, 23, 3), np.uint8)


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(Path("in/a.mkv"), FRAMES, 10)
    write_clip(Path("in/sub/b.mkv"), FRAMES, 10)
    write_picture(Path("in/sub/c.png"), FRAMES[0])


@pytest.fixture
def sequence():
    for index in range(12):
        write_picture(Path(f"frames/{index}.png"), FRAMES[index])


def video(name):
    return np.stack(list(read_frames(Path(name))))


def tree(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return [path.relative_to(folder).as_posix() for path in paths]


def expected(frames, seed, stay=2.0):
    stream = aw.Stream("vdcs", seed, mean_stay=stay)
    return [(stream(frame, duration=0.1), stream.corruption, stream.severity) for frame in frames]


def test_a_lossless_output_and_its_record_equal_the_stream():
    outcome = aw.corrupt_files("in/a.mkv", "wet.mkv", "vdcs", 3, stay_seconds=0.3)
    assert (outcome.written, outcome.frames) == ([Path("wet.mkv")], 20)
    frames, names, severities = zip(*expected(FRAMES, 3, stay=0.3), strict=True)
    assert np.array_equal(video("wet.mkv"), frames)
    assert len(set(names)) > 2
    shared = {
        "format": 1,
        "suite": "vdcs",
        "suite_hash": aw.Stream("vdcs").suite.hash(False),
        "seed": 3,
        "stream_seed": 3,
        "stay_seconds": 0.3,
        "compact": False,
        "source_hash": file_hash(Path("in/a.mkv")),
    }
    assert read_rows(Path("wet.mkv.jsonl")) == [
        {"frame": i, "time": i / 10, "corruption": name, "severity": s, "severities": [s]} | shared
        for i, (name, s) in enumerate(zip(names, severities, strict=True))
    ]


@pytest.mark.parametrize("fps", [10, 40])
def test_the_stay_is_in_seconds(fps):
    write_clip(Path("long.mkv"), [FRAMES[0, :8, :8]] * 10 * fps, fps)
    aw.corrupt_files("long.mkv", "wet.mkv", stay_seconds=0.4)
    names = np.array([row["corruption"] for row in read_rows(Path("wet.mkv.jsonl"))])
    assert 13 <= (names[1:] != names[:-1]).sum() <= 38  # 25 are expected, give or take 5


def test_an_image_keeps_its_noise_and_its_profile():
    Image.fromarray(FRAMES[0]).save("a.png", icc_profile=b"a profile")
    wanted = aw.Stream("gaussian_noise", 1)(FRAMES[0]).astype(int)
    for name, tolerance in [("b.png", 0), ("b.webp", 0), ("b.JPG", 2.5)]:
        aw.corrupt_files("a.png", name, "gaussian_noise", 1)
        assert np.abs(read_image(Path(name)) - wanted).mean() <= tolerance
        with Image.open(name) as image:
            assert image.info["icc_profile"] == b"a profile"


def test_a_folder_is_mirrored_past_a_bad_file():
    Path("in/bad.mp4").write_text("junk")
    Path("in/notes.txt").write_text("notes")
    Path("in/._a.mkv").write_text("hidden")
    Path("in/gone.png").symlink_to("nowhere")
    write_picture(Path("in/tiny.png"), FRAMES[0, :4])
    write_clip(Path("in/moving.gif"), FRAMES[:3], 10)
    outcome = aw.corrupt_files("in", "out")
    assert [path.name for path in outcome.failed] == ["bad.mp4", "gone.png", "tiny.png"]
    assert all(str(path) in message for path, message in outcome.failed.items())
    names = ["a.mkv", "moving.gif.mkv", "sub/b.mkv", "sub/c.png"]
    assert tree("out") == [name + ending for name in names for ending in ("", ".jsonl")]
    assert len(video("out/moving.gif.mkv")) == 3


def test_each_file_has_its_own_stream_whatever_else_is_there():
    aw.corrupt_files("in", "one")
    shutil.copytree("in", "moved")
    shutil.copy("in/a.mkv", "moved/0.mkv")
    aw.corrupt_files("moved", "two")
    assert np.array_equal(video("one/sub/b.mkv"), video("two/sub/b.mkv"))
    assert not np.array_equal(video("one/a.mkv"), video("one/sub/b.mkv"))
    seed = read_rows(Path("one/a.mkv.jsonl"))[0]["stream_seed"]
    assert np.array_equal(video("one/a.mkv"), [step[0] for step in expected(FRAMES, seed)])


def test_new_endings_are_added_and_may_not_clash():
    aw.corrupt_files("in/sub", "out", "clean", video_ending="MP4", image_ending=".jpg")
    assert tree("out")[::2] == ["b.mkv.mp4", "c.png.jpg"]
    Path("in/a.mkv.mp4").touch()
    with pytest.raises(aw.InputError, match="would both be written"):
        aw.corrupt_files("in", "other", video_ending=".mp4")


@pytest.mark.usefixtures("sequence")
def test_images_are_independent_unless_given_a_rate(interrupt):
    aw.corrupt_files("frames", "apart")
    rows = [read_rows(Path(f"apart/{index}.png.jsonl"))[0] for index in range(12)]
    assert len({row["stream_seed"] for row in rows}) == 12

    wanted = [step[0] for step in expected(FRAMES[:12], 5)]
    aw.corrupt_files("frames", "joined.mkv", seed=5, fps=10)
    assert np.array_equal(video("joined.mkv"), wanted)
    interrupt(aw.Stream, "__call__", 8)
    with pytest.raises(KeyboardInterrupt):
        aw.corrupt_files("frames", "joined", seed=5, fps=10)
    assert len(aw.corrupt_files("frames", "joined", seed=5, fps=10).kept) == 7
    assert np.array_equal([read_image(Path(f"joined/{i}.png")) for i in range(12)], wanted)
    (row,) = read_rows(Path("joined/11.png.jsonl"))
    assert (row["frame"], row["time"]) == (11, 1.1)


def test_an_interrupted_folder_run_leaves_no_half_file_and_carries_on(interrupt):
    interrupt(aw.Stream, "__call__", 30)
    with pytest.raises(KeyboardInterrupt):
        aw.corrupt_files("in", "out")
    assert tree("out") == ["a.mkv", "a.mkv.jsonl"]
    outcome = aw.corrupt_files("in", "out")
    assert (outcome.kept, len(outcome.written), outcome.failed) == ([Path("out/a.mkv")], 2, {})


def test_outputs_of_other_settings_or_inputs_are_neither_kept_nor_replaced():
    aw.corrupt_files("in", "out")
    before = Path("out/a.mkv").read_bytes()
    assert "another seed" in aw.corrupt_files("in", "out", seed=1).failed[Path("in/a.mkv")]
    write_clip(Path("in/a.mkv"), FRAMES[:5], 10)
    assert list(aw.corrupt_files("in", "out").failed) == [Path("in/a.mkv")]
    assert Path("out/a.mkv").read_bytes() == before
    assert len(aw.corrupt_files("in", "out", overwrite=True).written) == 3
    assert len(video("out/a.mkv")) == 5


@pytest.mark.parametrize("name", ["wet.mkv", "wet.mkv.jsonl"])
def test_a_file_is_replaced_only_when_asked_and_only_when_done(name, interrupt):
    Path(name).write_text("mine")
    with pytest.raises(aw.InputError, match="--overwrite"):
        aw.corrupt_files("in/a.mkv", "wet.mkv")
    interrupt(aw.Stream, "__call__", 10)
    with pytest.raises(KeyboardInterrupt):
        aw.corrupt_files("in/a.mkv", "wet.mkv", overwrite=True)
    assert Path(name).read_text() == "mine"
    assert aw.corrupt_files("in/a.mkv", "wet.mkv", overwrite=True).frames == 20


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("in/a.mkv", "in/a.mkv"),
        ("in/a.mkv", "link/a.mkv"),
        ("in/a.mkv", "in/new/../a.mkv"),
        ("link.mkv", "in/a.mkv"),
        ("in", "link"),
        ("in", "link/sub"),
        ("in", "in/new"),
        ("in", "mirror"),
    ],
)
def test_the_input_is_never_replaced(source, out):
    Path("link").symlink_to("in")
    Path("link.mkv").symlink_to("in/a.mkv")
    Path("mirror").mkdir()
    Path("mirror/sub").symlink_to("../in/sub")
    with pytest.raises(aw.InputError, match="the input"):
        aw.corrupt_files(source, out, overwrite=True)
    assert np.array_equal([video("in/a.mkv"), video("in/sub/b.mkv")], [FRAMES, FRAMES])


@pytest.mark.parametrize(
    ("source", "out", "options", "message"),
    [
        ("none.mp4", "b.mp4", {}, "no file or folder at none.mp4"),
        ("in/a.mkv", "b.png", {}, "video must end in one of .mp4"),
        ("in/sub/c.png", "b.mp4", {}, "image must end in one of .png"),
        ("in/a.mkv", "in/sub", {}, "is a folder"),
        ("in", "b.mp4", {}, "--fps"),
        ("in/a.mkv", "b.mp4", {"fps": 5}, "folder of images"),
        ("in", "out", {"video_ending": "mk"}, "Did you mean .mkv"),
        ("in", "out", {"suite": "storm"}, "needs a simulator or masks.*Use vdcs"),
        ("in", "out", {"suite": "color-hard"}, "needs a simulator or masks"),
        ("in", "out", {"stay_seconds": 0}, "stay_seconds must be"),
        ("in", "out", {"seed": -1}, "seed must be"),
        ("in", "out", {"fps": 0}, "fps must be"),
    ],
)
def test_bad_arguments_write_nothing(source, out, options, message):
    with pytest.raises(aw.InputError, match=message):
        aw.corrupt_files(source, out, **options)
    assert [path.name for path in Path().iterdir()] == ["in"]


def test_resolving_lists_the_outputs_and_follows_no_link(caplog):
    Path("in/link").symlink_to("sub")
    targets = [output.target.as_posix() for output in resolve("in", "out").plan.outputs]
    assert targets == ["out/a.mkv", "out/sub/b.mkv", "out/sub/c.png"]
    assert "in/link is a link to a folder" in caplog.text
    assert not Path("out").exists()


def test_any_function_can_be_mapped_and_frames_are_not_held():
    seen = []

    def invert(frame, seconds):
        result = 255 - frame
        seen.extend([weakref.ref(frame), weakref.ref(result)])
        return result, {"alive": sum(ref() is not None for ref in seen)}

    Mapper(FilePlan("in/a.mkv", "b.mkv"), lambda name: invert, {}).run()
    assert np.array_equal(video("b.mkv"), 255 - FRAMES)
    assert max(row["alive"] for row in read_rows(Path("b.mkv.jsonl"))) <= 5


def test_a_single_image_has_no_frame_to_drop(sequence, caplog):
    aw.corrupt_files("in/a.mkv", "a.mkv", "dropped_frames")
    aw.corrupt_files("frames", "sequence", "dropped_frames", fps=10)
    aw.corrupt_files("in/sub/c.png", "rain.png", "rain")
    assert "changed nothing" not in caplog.text
    aw.corrupt_files("in/sub/c.png", "c.png", "dropped_frames@0.9")
    aw.corrupt_files("frames", "each", "dropped_frames")
    assert "changed nothing in in/sub/c.png" in caplog.text
    assert "changed nothing in 12 files" in caplog.text
