import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import allweather as aw
from allweather.corruptions.imaging import Draws
from allweather.corruptions.operators import OPERATORS
from allweather.media.frames import to_tensor

NAMES = list(OPERATORS)
ON_STILLS = [name for name in NAMES if not OPERATORS[name].needs_sequence]
each_operator = pytest.mark.parametrize("name", ON_STILLS)


@each_operator
def test_severity_zero_is_the_identity(walker_frames, name):
    assert np.array_equal(aw.corrupt(walker_frames, name, 0, seed=0), walker_frames)
    assert not np.array_equal(aw.corrupt(walker_frames, name, 0.1, seed=0), walker_frames)


@pytest.mark.parametrize("severity", [float("nan"), 7, -0.1, "0.5"])
def test_a_bad_severity_states_the_range(walker_frames, severity):
    with pytest.raises(ValueError, match=r"in \[0, 1\]"):
        aw.corrupt(walker_frames, "rain", severity)


@pytest.mark.parametrize(
    ("frames", "fix"),
    [
        (np.zeros((3, 84, 84), np.uint8), "channels last"),
        (np.zeros((84, 84), np.uint8), "RGB"),
        (np.zeros((84, 84, 3), np.float32), "0..255"),
        (np.zeros((2, 84, 3), np.uint8), "from 8 to 8192"),
        ([[[0, 0, 0]]], "np.asarray"),
    ],
)
def test_bad_frames_name_the_fix(frames, fix):
    with pytest.raises(aw.InputError, match=fix):
        aw.corrupt(frames, "rain")


def test_an_unknown_corruption_lists_the_nearest(walker_frames):
    with pytest.raises(aw.InputError, match="Did you mean motion_blur"):
        aw.corrupt(walker_frames, "motion-blur")


@each_operator
def test_read_only_and_strided_input_works_and_is_unchanged(walker_frames, name):
    view = walker_frames[::2, ::-1, :, ::-1]
    copy = view.copy()
    assert np.array_equal(aw.corrupt(view, name, seed=1), aw.corrupt(copy, name, seed=1))
    assert np.array_equal(view, copy)


@given(
    name=st.sampled_from(NAMES),
    lead=st.lists(st.integers(0, 2), max_size=2),
    height=st.integers(8, 130),
    width=st.integers(8, 130),
    severity=st.floats(0, 1),
    fixed=st.booleans(),
)
def test_shape_and_dtype_come_back(name, lead, height, width, severity, fixed):
    frames = np.full((*lead, height, width, 3), 90, np.uint8)
    result = aw.corrupt(frames, name, severity, seed=0, fixed_pixels=fixed)
    assert (result.shape, result.dtype) == (frames.shape, np.uint8)


@each_operator
def test_a_frame_does_not_depend_on_its_batch(walker_frames, name):
    whole = aw.corrupt(walker_frames, name, seed=5)
    for count in (1, 3):
        assert np.array_equal(aw.corrupt(walker_frames[:count], name, seed=5), whole[:count])


@pytest.mark.parametrize("name", ["rain", "snow", "motion_blur", "gaussian_noise", "low_light"])
def test_frames_and_seeds_have_their_own_noise(walker_frames, name):
    twins = walker_frames[[0, 0]]
    first, second = aw.corrupt(twins, name, seed=0)
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, aw.corrupt(twins, name, seed=1)[0])


def test_global_generators_are_left_alone(walker_frames):
    def states():
        numpy = np.random.get_state()  # noqa: NPY002
        return random.getstate(), numpy[1].tobytes(), numpy[2], torch.get_rng_state().tolist()

    before = states()
    for name in NAMES:
        aw.corrupt(walker_frames, name)
    aw.Stream("vdcs")(walker_frames)
    assert states() == before


# Zoom blur grows towards the edge, so a wide frame has more of it.
@pytest.mark.parametrize("name", [n for n in ON_STILLS if n not in ("jpeg", "zoom_blur")])
@pytest.mark.parametrize("size", [(32, 32), (95, 127), (720, 1280)])
def test_damage_is_alike_at_each_size(name, size):
    def damage(height, width, frames):
        # Squares of a sixth of the short side, so that blur has the same edges to work on.
        y, x = np.indices((height, width)) * 6 // min(height, width)
        board = np.repeat((60 + 100 * ((y + x) % 2)).astype(np.uint8)[..., None], 3, -1)
        board[..., 0] += 40
        result = aw.corrupt(np.stack([board] * frames), name, seed=0)
        # These have one shape to a frame, so a wide frame has more room around it.
        room = max(height, width) / min(height, width) if name == "occlusion_patch" else 1
        return room * np.abs(result.astype(int) - board).mean()

    frames = 3 if size[0] > 100 else 16
    assert damage(*size, frames) == pytest.approx(
        damage(84, 84, frames), rel=0.3 if name in ("glare", "lens_dirt") else 0.2
    )


@pytest.mark.parametrize("size", [(32, 32), (95, 127), (720, 1280)])
def test_jpeg_runs_at_each_size(walker_frames, size):
    frame = np.asarray(Image.fromarray(walker_frames[0]).resize(size[::-1]))
    assert 0.3 < np.abs(aw.corrupt(frame, "jpeg").astype(int) - frame).mean() < 12


def test_fixed_pixels_keeps_the_count():
    def light(side, fixed):
        black = np.zeros((side, side, 3), np.uint8)
        return aw.corrupt(black, "rain", 0.1, seed=0, fixed_pixels=fixed).sum(dtype=int)

    assert light(168, fixed=True) == pytest.approx(light(84, fixed=False), rel=0.1)
    assert light(168, fixed=False) == pytest.approx(4 * light(84, fixed=False), rel=0.1)


@each_operator
def test_a_training_batch_takes_a_severity_for_each_frame(walker_frames, name, device):
    o = to_tensor(walker_frames[[0] * 12], device)
    draw = Draws([torch.Generator(device).manual_seed(0)], 12)
    x = OPERATORS[name](o, torch.tensor([0, 0.1, 1] * 4, device=device), draw)
    none, slight, heavy = (x - o).abs().view(4, 3, -1).mean((0, 2)).tolist()
    assert 0 == none < slight < heavy
