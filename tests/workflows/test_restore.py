import numpy as np
import pytest
import torch
from PIL import Image

import allweather as aw
from allweather.adapter.backends.base import Traits
from allweather.adapter.runtime import Adapter
from allweather.core.files import read_rows
from allweather.media.images import read_image
from allweather.media.panels import write_clip
from allweather.media.video import read_frames


def noise(*shape):
    return np.random.default_rng(0).integers(40, 200, (*shape, 3), dtype=np.uint8)


class Stub:
    """A restorer that works at 16 px, and whose confidence is the width that it was shown."""

    traits = Traits(size=(16, 16), has_monitor=True, stride=2, reach=0)

    def __init__(self, function):
        self.function = function

    def step(self, frames, state, is_first, names):
        confidence = torch.tensor([float(frames.shape[3])])
        return {"restored": self.function(frames), "confidence": confidence}, state


def test_tiles_equal_one_pass():
    adapter, frame = aw.Adapter.load("dmc", "restored", "cpu"), noise(333, 411)
    tiled = adapter.with_scale(1, tile=64)(frame)
    difference = np.abs(tiled.astype(int) - adapter.with_scale(1)(frame))
    assert difference.max() <= 1
    assert difference.mean() < 0.001


def test_tiles_that_disagree_are_blended():
    levels = iter([0, 128])
    stub = Adapter(Stub(lambda frames: torch.full_like(frames, next(levels))), "stub")
    row = stub.with_scale(1, tile=64)(noise(8, 160))[0, :, 0].astype(int)
    assert (row[0], row[-1], np.diff(row).min(), np.diff(row).max()) == (0, 128, 0, 4)


@pytest.mark.parametrize(("scale", "width"), [(None, 24), (0.5, 48), (1, 96)])
def test_the_detail_stays_at_any_scale(scale, width):
    frame = noise(64, 96)
    adapter = Adapter(Stub(lambda frames: frames + 20), "stub").with_scale(scale)
    pixels, confidence = adapter.with_confidence(frame)
    np.testing.assert_array_equal(pixels, frame + 20)
    assert confidence == width


def test_a_video_comes_back_frame_for_frame_beside_its_input(tmp_path):
    pytest.importorskip("av")
    frames = noise(3, 17, 23)
    write_clip(tmp_path / "a.mkv", frames, 10)
    aw.restore(tmp_path / "a.mkv", tmp_path / "b.mkv", "numpy:invert", side_by_side=True)
    expected = np.concatenate([frames, 255 - frames], axis=2)
    np.testing.assert_array_equal(list(read_frames(tmp_path / "b.mkv")), expected)
    rows = read_rows(tmp_path / "b.mkv.jsonl")
    assert [(row["time"], row["confidence"]) for row in rows] == [(t, None) for t in (0, 0.1, 0.2)]


def test_a_folder_carries_on_only_with_the_same_adapter(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    source.mkdir()
    Image.fromarray(noise(9, 9)).save(source / "a.png")
    assert aw.restore(source, out, "numpy:invert").frames == 1
    np.testing.assert_array_equal(read_image(out / "a.png"), 255 - noise(9, 9))
    assert aw.restore(source, out, "numpy:invert").kept == [out / "a.png"]
    assert "another adapter" in aw.restore(source, out, "numpy:copy").failed[source / "a.png"]


@pytest.mark.parametrize("option", [{"scale": 0}, {"scale": 2}, {"tile": 8}])
def test_bad_options_are_named(option):
    with pytest.raises(aw.InputError, match=f"{next(iter(option))} must be"):
        aw.restore("a.png", "b.png", "numpy:copy", **option)
