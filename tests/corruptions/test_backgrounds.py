import os
import shutil

import numpy as np
import pytest
from PIL import Image

import allweather as aw
from allweather.corruptions import clip_folder
from allweather.corruptions.backgrounds import open_clips
from allweather.media.panels import write_clip
from allweather.workflows.train import resolve

BLACK, NOTHING = np.zeros((16, 24, 3), np.uint8), np.zeros((16, 24), bool)


def write_frames(folder, red, count=3):
    """A clip whose red names it and whose green counts its frames."""
    folder.mkdir(parents=True)
    for t in range(count):
        Image.new("RGB", (10, 10), (red, t, 0)).save(folder / f"{t}.png")


@pytest.fixture
def davis(tmp_path):
    for number in range(20):
        write_frames(tmp_path / "DAVIS" / "JPEGImages" / "480p" / f"clip{number}", number)
    write_frames(tmp_path / "DAVIS" / "Annotations" / "480p" / "clip0", 255)
    return tmp_path / "DAVIS"


def names(folder, split):
    clips = open_clips(folder, split)
    return {clips.name(number) for number in range(100)}


def test_clips_split_by_name_and_keep_their_side_as_the_folder_grows(davis):
    train, test = names(davis, "train"), names(davis, "test")
    assert (len(train | test), train & test) == (20, set())
    assert names(davis, "all") == train | test
    assert 2 <= len(test) < len(train)
    for number in range(20, 30):
        write_frames(davis / f"clip{number}", number)
    assert train < names(davis, "train")
    assert test <= names(davis, "test")


def test_two_clips_serve_both_splits_and_one_is_for_testing(tmp_path):
    write_frames(tmp_path / "a", 1)
    assert names(tmp_path, "test") == names(tmp_path / "a", "test") == {"a"}
    with pytest.raises(aw.InputError, match="one clip"):
        open_clips(tmp_path, "train")
    write_frames(tmp_path / "b", 2)
    assert sorted([*names(tmp_path, "train"), *names(tmp_path, "test")]) == ["a", "b"]


def test_frame_folders_of_one_name_split_by_their_parents(tmp_path):
    for number in range(4):
        write_frames(tmp_path / f"seq{number}" / "img", number)
    assert len(names(tmp_path, "train")) + len(names(tmp_path, "test")) == 4


def test_episodes_take_clips_in_turn_and_play_them_in_a_loop(davis):
    stream, count, seen = aw.Stream("video-hard", backgrounds=davis), len(names(davis, "test")), []
    for seed in range(count):
        stream.reset(seed)
        red, green, _ = np.array([stream(BLACK, NOTHING)[0, 0] for _ in range(5)]).T
        assert stream.clip == f"JPEGImages/480p/clip{red[0]}"
        assert green.tolist() == [0, 1, 2, 0, 1]
        seen.append(stream.clip)
    assert set(seen) == names(davis, "test")


def test_frames_play_in_natural_order(tmp_path):
    write_frames(tmp_path / "a", 1, count=12)
    clip = open_clips(tmp_path, "test").open(0, (8, 8))
    assert [clip(t)[0, 0, 1] for t in range(12)] == list(range(12))


def test_a_video_is_decoded_once_and_again_when_it_changes(tmp_path, monkeypatch):
    def first_pixel():
        return aw.Stream("video-hard", backgrounds=tmp_path)(BLACK, NOTHING)[0, 0, 0]

    decodes, decode = [], clip_folder._decode
    monkeypatch.setattr(clip_folder, "_decode", lambda *args: decodes.append(1) or decode(*args))
    write_clip(tmp_path / "a.mkv", [BLACK + 50] * 2, 10)
    assert (first_pixel(), first_pixel(), len(decodes)) == (50, 50, 1)
    write_clip(tmp_path / "a.mkv", [BLACK + 90] * 3, 10)
    assert (first_pixel(), len(decodes)) == (90, 2)


def test_the_hash_follows_the_clips_not_the_place(davis, tmp_path):
    copy = shutil.copytree(davis, tmp_path / "copy")
    assert open_clips(copy, "all").hash == open_clips(davis, "all").hash
    Image.new("RGB", (300, 10)).save(copy / "JPEGImages" / "480p" / "clip3" / "0.png")
    assert open_clips(copy, "all").hash != open_clips(davis, "all").hash


def test_new_pixels_of_the_same_size_and_time_are_seen(tmp_path):
    def look(red):
        for t in range(3):
            Image.new("RGB", (8, 8), (red * (t == 1), 0, 0)).save(tmp_path / f"{t}.bmp")
            os.utime(tmp_path / f"{t}.bmp", (0, 0))
        clips = open_clips(tmp_path, "all")
        assert clips.open(0, (8, 8))(1)[0, 0, 0] == red
        return clips.hash

    assert look(50) != look(90) != look(50) == look(50)


def test_the_cache_is_bounded_and_survives_damage(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ALLWEATHER_CACHE", str(tmp_path))
    monkeypatch.setattr(clip_folder, "MAX_CACHE_BYTES", 35_000)
    for number in range(9):
        clip_folder.cached_array(str(number), lambda n=number: np.full(10_000, n, np.uint8))
    files = list(tmp_path.rglob("*.npy"))
    assert len(files) == 3
    assert clip_folder.cached_array("8", None)[0] == 8
    for file in files:
        file.write_bytes(file.read_bytes()[:500])
    assert clip_folder.cached_array("8", lambda: np.ones(1))[0] == 1
    monkeypatch.setenv("ALLWEATHER_CACHE", str(files[0]))
    assert clip_folder.cached_array("9", lambda: np.ones(1))[0] == 1
    assert "ALLWEATHER_CACHE" in caplog.text


def test_bad_folders(tmp_path):
    with pytest.raises(aw.InputError, match="no folder"):
        aw.Stream("video-hard", backgrounds=tmp_path / "missing")
    with pytest.raises(aw.InputError, match="holds no clip"):
        aw.Stream("video-hard", backgrounds=tmp_path)
    (tmp_path / "broken.mp4").write_text("not a video")
    with pytest.raises(aw.InputError, match=r"broken\.mp4"):
        aw.Stream("video-hard", backgrounds=tmp_path)(BLACK, NOTHING)
    with pytest.raises(aw.InputError, match="needs a mask"):
        aw.Stream("video-hard")(BLACK)


@pytest.mark.parametrize(
    ("suite", "count"),
    [("video-easy", 10), ("video-hard", 100), ("video-uniform", 300), ("video-diverse", 300)],
)
def test_how_many_clips_each_suite_has(suite, count):
    clips = {aw.Stream(suite, seed).clip for seed in range(300)}
    assert len(clips) == count
    assert not clips & {aw.Stream(suite, seed, split="train").clip for seed in range(300)}


def test_generated_scenes_move_smoothly_and_differ_by_split_and_number():
    def distance(a, b):
        return np.abs(a.astype(int) - b).mean()

    test, train = open_clips(None, "test"), open_clips(None, "train")
    clip = test.open(0, (84, 84))
    assert 0 < distance(clip(0), clip(1)) < distance(clip(0), clip(100))
    assert np.array_equal(clip(7), test.open(0, (84, 84))(7))
    for other in (test.open(1, (84, 84)), train.open(0, (84, 84))):
        assert distance(clip(0), other(0)) > 15
    large = Image.fromarray(test.open(0, (252, 252))(0)).reduce(3)
    assert distance(clip(0), np.asarray(large)) < 10


def test_generated_scenes_have_a_natural_spectrum():
    clips = open_clips(None, "train")
    grey = np.stack([clips.open(n, (84, 84))(0).mean(-1) for n in range(16)])
    window = np.outer(*[np.hanning(84)] * 2)
    power = np.abs(np.fft.fft2((grey - grey.mean((1, 2), keepdims=True)) * window)) ** 2
    rings = np.hypot(*np.meshgrid(*[np.fft.fftfreq(84, 1 / 84)] * 2)).round()
    spectrum = [power[:, rings == f].mean() for f in range(4, 30)]
    slope = np.polyfit(np.log(np.arange(4, 30)), np.log(spectrum), 1)[0]
    assert -3.2 < slope < -1.6  # photographs have about −2; white noise has 0


def test_a_run_under_video_uniform_keeps_the_one_clip_of_its_seed():
    def clips(seed):
        plan = resolve("drqv2", "toy-dot", "unused", suite="video-uniform", seed=seed)
        with plan.stages[0].make_env() as env:
            return {env.reset(seed=episode)[1]["clip"] for episode in range(3)}

    assert [clips(0), clips(4)] == [{"train-0"}, {"train-4"}]
