"""Which files of a folder are frames, and that none is lost."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence, features

import allweather as aw
from allweather.media.clips import named_clips
from allweather.media.recordings import find_recordings
from allweather.media.video import open_video


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, *levels, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    first, *rest = (Image.new("RGB", (16, 8), (level,) * 3) for level in levels or [0])
    first.save(name, **({"save_all": True, "append_images": rest} if rest else {}), **options)


def levels(source):
    return {
        clip.name: [frame[0, 0, 0] for frame in clip.read(range(clip.length))]
        for clip in find_recordings(Path(source))
    }


def test_frames_stay_beside_subfolders_and_videos(caplog):
    for index in range(5):
        for folder in ("yard", "yard/thumbs", "yard/later"):
            save(f"{folder}/{index}.png", index)
    Path("yard/preview.mp4").touch()
    assert list(named_clips(Path("yard"))) == ["yard/", "later", "preview.mp4"]
    assert "Skipped yard/thumbs as thumbnails" in caplog.text
    assert levels("yard") == {"yard/": [0, 1, 2, 3, 4], "later": [0, 1, 2, 3, 4]}


def test_covers_are_no_clip_and_are_named(caplog):
    for name in ("cover.png", "logo.png", "day1.png", "day2.png", "day1/0.png", "day2/0.png"):
        save(f"in/{name}")
    assert list(named_clips(Path("in"))) == ["day1", "day2"]
    assert "Skipped in/cover.png and 3 more" in caplog.text


def test_every_usual_ending_is_a_frame():
    endings = ["PNG", "jfif", "jpe", "jp2", "pnm", "tga"]
    if "avif" in features.get_supported_modules():
        endings.append("avif")
    for index, ending in enumerate(endings):
        save(f"in/{index}.{ending}", 30 * index)
    assert levels("in")["in"] == pytest.approx(30 * np.arange(len(endings)), abs=1)
    Path("in/9.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(aw.InputError, match=r"9\.heic cannot be read.*Convert it"):
        levels("in")


def pages(name):
    with Image.open(name) as image:
        return [page.getpixel((0, 0))[0] for page in ImageSequence.Iterator(image)]


def test_a_tiff_keeps_its_pages():
    pytest.importorskip("av")
    save("in/0.png", 5)
    save("in/1.tif", 10, 20, 30)
    assert levels("in") == {"in/": [5], "1.tif": [10, 20, 30]}
    assert aw.corrupt_files("in", "out", "clean").frames == 4
    assert pages("out/1.tif") == [10, 20, 30]
    for source, wanted in [("in/1.tif", [10, 20, 30]), ("in", [5, 10, 20, 30])]:
        aw.corrupt_files(source, "a.mkv", "clean", fps=4, overwrite=True)
        with open_video(Path("a.mkv")) as footage:
            found = [(frame.pixels[0, 0, 0], frame.time) for frame in footage.frames]
        assert found == [(level, index / 4) for index, level in enumerate(wanted)]
    with pytest.raises(aw.InputError, match="TIFF of several pages must end in"):
        aw.corrupt_files("in/1.tif", "a.png")


def test_a_tiffs_thumbnail_is_no_page():
    save("a.tif", 10, 20, tiffinfo={254: 1})
    assert aw.corrupt_files("a.tif", "a.png", "clean").frames == 1
