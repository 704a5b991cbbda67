import math
import shutil

import numpy as np
import pytest
from PIL import Image

import allweather as aw
from allweather.core.files import read_rows
from allweather.evaluation.footage import Tally, list_conditions, ssim_map
from allweather.reporting.footage_page import write_footage_page
from allweather.workflows.score import resolve

EVERYWHERE = np.ones((24, 24), bool)


def flat(level):
    return np.full((24, 24, 3), level, np.uint8)


def test_ssim_of_flat_frames_is_the_luminance_term():
    c1 = 2.55**2
    expected = (2 * 100 * 150 + c1) / (100**2 + 150**2 + c1)
    np.testing.assert_allclose(ssim_map(flat(100), flat(150)), expected)


def test_ssim_of_stripes_is_the_structure_term():
    # Under the window, alternate rows of 100 ± 10 have a mean of 100 and a variance of 100.
    stripes, c2 = flat(90), 7.65**2
    stripes[::2] = 110
    assert ssim_map(stripes, stripes) == pytest.approx(1)
    assert ssim_map(stripes, flat(100))[12, 12] == pytest.approx(c2 / (100 + c2), abs=1e-4)
    opposite = (c2 - 200) / (c2 + 200)
    assert ssim_map(stripes, 200 - stripes)[12, 12] == pytest.approx(opposite, abs=1e-4)


def test_psnr_pools_errors_and_keeps_moving_pixels_apart():
    tally, frame, moving = Tally(), flat(0), ~EVERYWHERE
    frame[:6], moving[:6] = 255, True
    tally.add(frame, flat(0), moving, follows=False)
    tally.add(flat(0), flat(0), moving, follows=False)
    scores = tally.scores()
    assert scores["psnr"] == pytest.approx(10 * math.log10(8))
    assert scores["moving_psnr"] == pytest.approx(10 * math.log10(2))
    assert scores["flicker"] is None


def test_flicker_ignores_motion_a_steady_error_and_cuts():
    tally = Tally()
    for clean, error, follows in [(50, 5, False), (90, 5, True), (20, -1, True), (70, 40, False)]:
        tally.add(flat(clean + error), flat(clean), EVERYWHERE, follows)
    assert tally.scores()["flicker"] == (0 + 6) / 2


def test_a_suite_is_scored_by_operator_and_a_stack_whole():
    names = [alone.name for _, alone in list_conditions(["vdcs", "rain+jpeg", "clean"])]
    assert (len(names), names[:2], names[-1]) == (9, ["clean", "rain@0.6"], "rain+jpeg")
    with pytest.raises(aw.InputError, match="changes the scene"):
        list_conditions(["video-hard"])


@pytest.fixture
def footage(tmp_path):
    """A white square of 4 px that crosses a grey frame."""
    (tmp_path / "<clip>").mkdir()
    for index in range(12):
        frame = flat(100)
        frame[4 * (index // 6) :][:4, 4 * (index % 6) :][:, :4] = 255
        Image.fromarray(frame).save(tmp_path / f"<clip>/{index}.png")
    return tmp_path / "<clip>"


def test_a_memorised_background_gains_nothing_on_moving_pixels(footage, tmp_path):
    memory = aw.Adapter.load(lambda frame: flat(100))
    result = aw.score(footage, memory, tmp_path / "out", suites=["low_light"], start=6)
    clean, dark = read_rows(tmp_path / "out/scores.jsonl")
    assert (dark["frames"], dark["moving_share"]) == (6, pytest.approx(16 / 24**2))
    assert dark["with"]["moving_psnr"] == pytest.approx(20 * math.log10(255 / 155))
    assert dark["with"]["psnr"] == pytest.approx(20 * math.log10(255 / 155 * 6))
    assert dark["with"]["psnr"] > dark["without"]["psnr"] + 5
    assert clean["without"]["psnr"] == 60
    assert result.verdict[0].startswith("Under low_light the adapter loses")
    assert result.verdict[1] == "It makes frames worse under low_light@0.7."
    assert f"({dark['without']['psnr']:.1f} to 19.9) over the whole frame" in result.verdict[0]
    assert result.verdict[2].startswith(
        "It damages clean frames: they go in exact and come out at 19.9 dB (4.3 dB"
    )
    page = result.report.read_text()
    assert f"<h1>{result.verdict[0]}</h1>" in page
    assert "frames 6 to 11 of &lt;clip&gt;" in page
    assert page.count('src="') == page.count('src="data:image/webp') == 2


def test_the_page_is_made_from_the_folder_alone(footage, tmp_path):
    result = aw.score(footage, "numpy:copy", tmp_path / "out", suites=["snow"], frames=6, size=16)
    page = result.report.read_text()
    assert "Frames of 24 × 24 px were scaled" in page
    result.report.unlink()
    shutil.rmtree(footage)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert write_footage_page(moved).report.read_text() == page


@pytest.mark.parametrize("wrong", [{"start": -1}, {"frames": 0}, {"size": 4}, {"scale": 2}])
def test_resolving_checks_and_writes_nothing(footage, tmp_path, wrong):
    assert resolve(footage, "numpy:copy", tmp_path / "out").protocol.suites == ["vdcs"]
    with pytest.raises(aw.InputError, match=f"{next(iter(wrong))} must be"):
        resolve(footage, "numpy:copy", tmp_path / "out", **wrong)
    assert not (tmp_path / "out").exists()


def test_adapters_meet_the_same_frames(footage, tmp_path):
    same, other = (
        aw.score(footage, aw.Adapter.load(function), tmp_path / name, suites=["snow"], frames=6)
        for name, function in (("a", np.copy), ("b", np.invert))
    )
    assert same.rows[1]["with"] == same.rows[1]["without"] == other.rows[1]["without"]
    assert same.verdict[-1] == "It leaves clean frames as they are."


def test_still_footage_says_so(tmp_path):
    (tmp_path / "still").mkdir()
    Image.fromarray(flat(100)).save(tmp_path / "still/0.png")
    result = aw.score(tmp_path / "still", aw.Adapter.load(np.copy), tmp_path / "a", suites=["haze"])
    assert result.rows[1]["with"]["moving_psnr"] is None
    assert result.verdict[1].startswith("Nothing moves")


def test_a_start_past_the_end_is_refused(footage, tmp_path):
    with pytest.raises(aw.InputError, match=r"past the last frame of .*, 11"):
        aw.score(footage, aw.Adapter.load(np.copy), tmp_path / "out", start=12)
