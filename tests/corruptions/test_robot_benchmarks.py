import numpy as np
import pytest

import allweather as aw

RAMP = np.broadcast_to(3 * np.arange(84, dtype=np.uint8)[:, None], (84, 84, 3))


def test_zoom_blur_draws_a_ramp_towards_its_centre():
    row = aw.corrupt(RAMP, "zoom_blur", 0.5, seed=0)[10, :, 0]
    shrink = np.mean(1 / np.linspace(1, 1.2, 12))
    assert row == pytest.approx(3 * (41.5 + (np.arange(84) - 41.5) * shrink), abs=0.51)


def test_glass_blur_moves_pixels_by_a_few_places_and_the_pane_stays():
    first, second = aw.Stream("glass_blur@1", seed=0)(np.stack([RAMP, RAMP])).astype(int)
    assert 1 < np.abs(first - RAMP).max() / 3 <= 4
    assert np.abs(first - second).max() <= 2


def test_a_drop_shows_the_scene_turned_round():
    slopes = np.diff(aw.corrupt(RAMP, "water_drops", 0.6, seed=0)[..., 0].astype(int))
    assert np.mean(slopes == 3) > 0.5  # between the drops
    assert np.mean((slopes == -4) | (slopes == -5)) > 0.05  # 3 · (1 − 2.5)


def test_scan_lines_black_out_whole_rows():
    frames = aw.corrupt(np.full((40, 168, 200, 3), 99, np.uint8), "scan_lines", 0.6, seed=0)
    assert set(np.unique(frames)) == {0, 99}
    assert (frames == frames[:, :, :1]).all()
    assert (frames[:, ::2] == frames[:, 1::2]).all()
    assert np.mean(frames == 0) == pytest.approx(0.3, abs=0.03)


def test_late_frames_start_anew_with_each_episode():
    frames = np.arange(7, dtype=np.uint8).reshape(7, 1, 1, 1) * np.ones((8, 8, 3), np.uint8)
    stream = aw.Stream("latency", seed=0)
    assert stream(frames)[:, 0, 0, 0].tolist() == [0, 0, 0, 0, 1, 2, 3]
    stream.reset(1)
    shown = []
    for frame in frames + 10:
        shown.append(stream(frame)[0, 0, 0])
        stream.repeat_on(frame + 100)  # as rendering does
    assert shown == [10, 10, 10, 10, 11, 12, 13]
