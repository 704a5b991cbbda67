"""Each operator against hand-worked values, and each fast path against a plain one."""

import colorsys
import io
import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import allweather as aw
from allweather.corruptions import camera, imaging, unseen, vdcs
from allweather.corruptions.imaging import Draws, StreamDraws
from allweather.corruptions.operators import OPERATORS
from allweather.corruptions.vdcs import libjpeg, tensor_jpeg
from allweather.media.frames import to_frames, to_tensor

BLUR = np.outer([1, 2, 1], [1, 2, 1]) / 16


class Given(Draws):
    """Hands out chosen values, or another source's, in place of random ones."""

    def __init__(self, values=None, source=None, device="cpu"):
        self.values, self.source, self.device = values, source, device

    def uniform(self, *shape):
        return self._draw("uniform", shape)

    def normal(self, *shape):
        return self._draw("normal", shape)

    def poisson(self, rates):
        return self.source.poisson(rates.cpu()).to(self.device)

    def _draw(self, kind, shape):
        if self.source:
            return getattr(self.source, kind)(*shape).to(self.device)
        return torch.tensor(self.values, dtype=torch.float32).expand(1, *shape).clone()


def apply(name, grey, severity, values, **memory):
    o = torch.as_tensor(grey, dtype=torch.float32).expand(1, 3, 84, 84)
    draw = Given(values)
    vars(draw).update(memory)
    return OPERATORS[name](o, torch.tensor([severity]), draw)[0, 0].numpy()


def numbers(*values):
    return np.reshape(values, (-1, 1, 1, 1))


def test_haze():
    x = apply("haze", 100, 0.6, None)
    # Row 21: a = 0.42 × √(1/4) = 0.21. Row 83: a = 0.4175.
    assert x[[0, 21, 83], 0].tolist() == [100, 121, 142]


def test_gaussian_noise():
    assert apply("gaussian_noise", 100, 0.5, 2.0)[0, 0] == 125
    assert apply("gaussian_noise", 250, 0.5, 2.0)[0, 0] == 255
    x = aw.corrupt(np.full((84, 84, 3), 128, np.uint8), "gaussian_noise", 0.5, seed=0)
    assert x.std() == pytest.approx(12.5, rel=0.02)
    assert abs(np.corrcoef(x[..., 0].ravel(), x[..., 1].ravel())[0, 1]) < 0.05


def test_low_light():
    assert apply("low_light", 200, 0.7, 2.0)[0, 0] == 109  # 0.44 × 200 + 2 × 10.5
    assert apply("low_light", 10, 0.7, -2.0)[0, 0] == 0


def test_one_vertical_streak():
    # Row 21, column 42, 3 + ⌊8 × 0.3⌋ = 5 px long, at 90°.
    x = apply("rain", 55, 1 / 500, np.array([0.25, 0.505, 0.3, 1.0]).reshape(4, 1, 1))
    assert x[23, 40:45].tolist() == [55, 70, 85, 70, 55]  # 55 + 0.3 × 200 × [0, ¼, ½, ¼, 0]
    assert np.flatnonzero(x[:, 42] > 55).tolist() == list(range(20, 27))


def test_one_flake():
    # A plus of five pixels at value 1: the blur leaves 12/16 at its centre.
    x = apply("snow", 55, 1 / 1000, np.array([0.5, 0.5, 0.0, 1.0]).reshape(4, 1, 1))
    assert x[42, 42] == 55 + 0.5 * 200 * 12 / 16
    assert (x > 55).sum() == 21


@pytest.mark.parametrize(("name", "most", "opacity"), [("rain", 500, 0.3), ("snow", 1000, 0.5)])
def test_painting_equals_a_plain_loop(name, most, opacity):
    u = np.random.default_rng(0).random((4, 1, most), np.float32)
    layer = np.zeros((84, 84))
    for y, x, size, other in u[:, 0, : round(0.7 * most)].T.tolist():
        if name == "rain":
            angle = math.radians(70 + 20 * other)
            for t in range(3 + int(8 * size)):
                row, column = 84 * y + t * math.sin(angle), 84 * x + t * math.cos(angle)
                layer[int(row) % 84, int(column) % 84] = 1
        else:
            for dy, dx in np.argwhere(np.ones((5, 5))) - 2:
                if math.hypot(dy, dx) <= 1 + int(2 * size):
                    layer[(int(84 * y) + dy) % 84, (int(84 * x) + dx) % 84] = (
                        200 + 55 * other
                    ) / 255
    m = opacity * ndimage.convolve(layer, BLUR, mode="mirror")
    assert np.abs(apply(name, 40, 0.7, u) - ((1 - m) * 40 + m * 255)).max() <= 0.501


def test_motion_blur_spreads_a_dot_along_a_line():
    dot = np.zeros((84, 84))
    dot[42, 42] = 225
    across, down = (apply("motion_blur", dot, 0.2, turn) for turn in (0.0, 0.25))
    assert across[42, 37:48].tolist() == [0] + [25] * 9 + [0]  # 5 + 20 × 0.2 = 9 px
    assert across.sum() == 225
    assert np.array_equal(down, across.T)


@pytest.mark.parametrize("side", [9, 84])
def test_fft_convolution_equals_a_direct_one(side):
    o = 255 * torch.rand(1, 1, side, side + 3, generator=torch.Generator().manual_seed(0))
    kernel = torch.zeros(1, 1, 27, 27)
    kernel[..., 5:-5, 5:-5] = torch.rand(17, 17, generator=torch.Generator().manual_seed(1)) / 17**2
    direct = ndimage.convolve(o[0, 0].numpy(), kernel[0, 0].numpy(), mode="mirror")
    assert np.abs(imaging.convolve(o, kernel)[0, 0].numpy() - direct).max() < 1e-3


def test_jpeg_is_libjpeg_at_quality_34(walker_frames):
    buffer = io.BytesIO()
    Image.fromarray(walker_frames[0]).save(buffer, "JPEG", quality=34, subsampling=2)
    assert np.array_equal(aw.corrupt(walker_frames[0], "jpeg", 0.7), Image.open(buffer))


@pytest.mark.parametrize("quality", [10, 34, 66, 90])
@pytest.mark.parametrize("size", [(84, 84), (61, 75)])
def test_tensor_jpeg_follows_libjpeg(walker_frames, quality, size, device):
    o = to_tensor(walker_frames[:, : size[0], : size[1]])
    q = torch.full((len(o), 1, 1, 1), float(quality))
    real = to_tensor(libjpeg(to_frames(o), q))
    ours = to_tensor(to_frames(tensor_jpeg(o.to(device), q.to(device))))
    assert (ours - real).abs().mean() < 0.25 * (o - real).abs().mean()


def test_the_releases_flakes_all_have_radius_1():
    draw = Given(np.array([0.5, 0.5, 0.99, 1.0]).reshape(4, 1, 1))
    o, s = torch.zeros(1, 3, 84, 84), torch.full((1, 1, 1, 1), 1 / 1000)
    assert [(f(o, s, draw, None)[0, 0] > 0).sum() for f in (vdcs.fine_snow, vdcs.snow)] == [21, 37]


def test_defocus_spreads_a_dot_over_a_disc():
    dot = np.zeros((84, 84))
    dot[42, 42] = 255
    # Radius 1: weights 1 at the centre, ½ beside it and 1.5 − √2 at the corners sum to 3.343.
    x = apply("defocus_blur", dot, 1 / 8, None)
    assert x[41:44, 41:44].tolist() == [[7, 38, 7], [38, 76, 38], [7, 38, 7]]
    assert np.count_nonzero(x) == 9


def test_defocus_equals_a_direct_convolution(walker_frames):
    disc = np.clip(4.5 - np.hypot(*np.mgrid[-4:5, -4:5]), 0, 1)[..., None]
    direct = ndimage.convolve(walker_frames[0].astype(float), disc / disc.sum(), mode="mirror")
    assert np.abs(aw.corrupt(walker_frames[0], "defocus_blur") - direct).max() <= 0.501


def test_frost():
    f = unseen.crystals(StreamDraws([1]), (84, 84), (84, 84))
    x = OPERATORS["frost"](torch.full_like(f, 100), torch.tensor([0.6]), StreamDraws([1]))
    assert (x - (79 + 0.42 * f)).abs().max() <= 0.501
    red, green, blue = f.mean((0, 2, 3))
    assert 100 < red < green < blue < 200
    assert f.std() > 20


def test_occlusion_is_a_grey_square_inside_the_frame():
    # A side of 21 leaves 64 places on each axis.
    rows, columns = np.nonzero(apply("occlusion_patch", 0, 0.5, numbers(0.25, 0.9999)) == 128)
    assert (len(rows), rows.min(), rows.max(), columns.min(), columns.max()) == (
        441,
        16,
        36,
        63,
        83,
    )


def test_saturation():
    # S = 0.2 becomes 0.6, and S = 0.5 is clipped to 1. Grey and black have none.
    pixels = np.array([[200, 180, 160], [100, 200, 150], [90, 90, 90], [0, 0, 0]], np.uint8)
    x = aw.corrupt(np.tile(pixels, (8, 2, 1)), "saturation", 0.5)
    assert x[0, :4].tolist() == [[200, 140, 80], [0, 200, 100], [90, 90, 90], [0, 0, 0]]


def test_saturation_equals_a_trip_through_hsv():
    frame = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in frame.reshape(-1, 3).tolist()]
    plain = [colorsys.hsv_to_rgb(h, min(1.4 * s, 1), v) for h, s, v in hsv]
    assert np.abs(aw.corrupt(frame, "saturation", 0.1).reshape(-1, 3) - plain).max() <= 0.501


def test_shadow():
    # The edge is x = 42, with the shade to the right: 200 × (1 − 0.4 × Φ(distance / 2)).
    x = apply("shadow", 200, 0.5, numbers(0.5, 0.5, 0.0))
    assert x[7, [0, 40, 41, 42, 43, 83]].tolist() == [200, 182, 168, 152, 138, 120]
    assert (x == x[0]).all()
    assert apply("shadow", 200, 0.5, numbers(0.0, 0.5, 0.25))[[20, 21], 7].tolist() == [168, 152]


def test_shot_noise_counts_photons():
    # n = 60, so a photon is 4.25 levels and grey 51 is 12 photons.
    x = aw.corrupt(np.full((84, 84, 3), 51, np.uint8), "shot_noise", 0.5, seed=0)
    counts = (x / 4.25).round()
    assert np.abs(x - 4.25 * counts).max() <= 0.501
    assert (counts.mean(), counts.var()) == pytest.approx((12, 12), rel=0.03)


def test_glare():
    # σ = 16 px. a = 0.4 × (0.15 + 1.5·bloom) is 0.66 at the centre and 0.424 at one σ.
    x = apply("glare", 55, 0.4, numbers(10.5 / 84, 10.5 / 84))
    assert [x[10, 10], x[10, 26], x[83, 83]] == [187, 140, 67]


def test_lens_dirt():
    # One speck of σ = 1.5 px in the frame, and 23 outside it.
    u = np.full((3, 1, 1, 24), 9.0)
    u[2], u[:2, ..., 0] = 0, 42.5 / 84
    x = apply("lens_dirt", 170, 0.5, u)
    assert x[42, [42, 45, 60]].tolist() == [80, 158, 170]  # 170 − 100 × 0.9 × [1, e⁻², 0]


def test_lens_dirt_equals_a_plain_sum_of_specks():
    u = np.random.default_rng(0).random((3, 1, 1, 24))
    y, x = np.indices((84, 84)) + 0.5
    specks = [
        np.exp(-((y - 84 * a) ** 2 + (x - 84 * b) ** 2) / (2 * (1.5 + 5.5 * c**2) ** 2))
        for a, b, c in u.reshape(3, 24).T
    ]
    ours = camera.specks(Given(u), (84, 84), (84, 84))[0, 0].numpy()
    assert np.abs(ours - np.minimum(sum(specks), 1)).max() < 1e-4


def test_exposure_swings_by_a_stop_each_way_at_0_4():
    period_20 = numbers(0.0, 0.5)
    levels = [apply("exposure", 100, 0.4, period_20, elapsed=t)[0, 0] for t in (0, 5, 10, 15)]
    assert levels == [100, 200, 100, 50]


def test_camera_shake_shifts():
    dot = np.zeros((84, 84))
    dot[40, 40] = 255
    x = apply("camera_shake", dot, 0.5, np.reshape([1.0, -2.0, 0.0], (3, 1, 1)))
    assert np.argwhere(x).tolist() == [[34, 43]]


def test_camera_shake_equals_a_plain_rotation(walker_frames):
    grey = walker_frames[0, ..., 0].astype(float)
    x = apply("camera_shake", grey, 0.5, np.reshape([0.0, 0.0, 2.0], (3, 1, 1)))
    plain = ndimage.rotate(grey, -6, reshape=False, order=1, mode="nearest")
    assert np.abs(x - plain).max() <= 0.51


def test_a_frame_drops_with_probability_0_9_s():
    last = torch.full((1, 3, 84, 84), 7.0)
    shown = [apply("dropped_frames", 99, 0.5, u, previous=last)[0, 0] for u in (0.44, 0.46)]
    assert shown == [7, 99]


@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "jpeg"])
def test_a_batch_of_mixed_severities_equals_its_frames_one_by_one(walker_frames, name):
    o, s = to_tensor(walker_frames[:4]), torch.linspace(0, 1, 4)
    batch = OPERATORS[name](o, s, StreamDraws(range(4)))
    singly = [OPERATORS[name](o[[i]], s[[i]], StreamDraws([i])) for i in range(4)]
    assert torch.equal(batch, torch.cat(singly))
    for i in range(4):
        frames = OPERATORS[name].on_frames(walker_frames[[i]], s[i].item(), StreamDraws([i]))
        assert np.abs(frames - to_frames(singly[i]).astype(int)).max() <= (
            name in ("rain", "snow", "motion_blur")
        )


@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "jpeg"])
def test_operators_stay_on_the_device_and_read_nothing_on_the_host(name):
    o, s = torch.empty(2, 3, 40, 60, device="meta"), torch.empty(2, device="meta")
    draw = Given(source=StreamDraws([0, 1]), device="meta")
    draw.poisson = torch.poisson
    x = OPERATORS[name](o, s, draw)
    assert (x.device.type, x.shape) == ("meta", o.shape)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "jpeg"])
def test_gpu_equals_cpu(walker_frames, name):
    o, s = to_tensor(walker_frames), torch.linspace(0, 1, 8)
    cpu = OPERATORS[name](o, s, StreamDraws(range(8)))
    gpu = OPERATORS[name](o.cuda(), s.cuda(), Given(source=StreamDraws(range(8)), device="cuda"))
    assert (gpu.cpu() - cpu).abs().mean() < 0.01
