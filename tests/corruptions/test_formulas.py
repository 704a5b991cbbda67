"""Each operator against hand-worked values, and each fast path against a plain one."""

import io
import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import allweather as aw
from allweather.core.frames import to_frames, to_tensor
from allweather.corruptions import vdcs
from allweather.corruptions.draws import Draws, StreamDraws
from allweather.corruptions.jpeg import libjpeg, tensor_jpeg
from allweather.corruptions.operators import OPERATORS

BLUR = np.outer([1, 2, 1], [1, 2, 1]) / 16


class Given(Draws):
    """Hands out chosen values, or another source's, in place of random ones."""

    def __init__(self, values=None, source=None, device="cpu"):
        self.values, self.source, self.device = values, source, device

    def uniform(self, *shape):
        return self._draw("uniform", shape)

    def normal(self, *shape):
        return self._draw("normal", shape)

    def _draw(self, kind, shape):
        if self.source:
            return getattr(self.source, kind)(*shape).to(self.device)
        return torch.tensor(self.values, dtype=torch.float32).expand(1, *shape)


def apply(name, grey, severity, values):
    o = torch.as_tensor(grey, dtype=torch.float32).expand(1, 3, 84, 84)
    return OPERATORS[name](o, torch.tensor([severity]), Given(values))[0, 0].numpy()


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
    kernel = vdcs.line_kernel(torch.full((1, 1, 1, 1), 21.3), torch.full((1, 1, 1, 1), 0.7), 13)
    direct = ndimage.convolve(o[0, 0].numpy(), kernel[0, 0].numpy(), mode="mirror")
    assert np.abs(vdcs.convolve(o, kernel)[0, 0].numpy() - direct).max() < 1e-3


def test_jpeg_is_libjpeg_at_quality_34(walker_frames):
    buffer = io.BytesIO()
    Image.fromarray(walker_frames[0]).save(buffer, "JPEG", quality=34, subsampling=2)
    assert np.array_equal(aw.corrupt(walker_frames[0], "jpeg", 0.7), Image.open(buffer))


@pytest.mark.parametrize("quality", [10, 34, 66, 90])
@pytest.mark.parametrize("size", [(84, 84), (61, 75)])
def test_tensor_jpeg_follows_libjpeg(walker_frames, quality, size, device):
    o = to_tensor(walker_frames[:, : size[0], : size[1]])
    q = torch.full((len(o), 1, 1, 1), float(quality))
    real = libjpeg(o, q)
    ours = to_tensor(to_frames(tensor_jpeg(o.to(device), q.to(device))))
    assert (ours - real).abs().mean() < 0.25 * (o - real).abs().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in OPERATORS if name != "jpeg"])
def test_gpu_equals_cpu(walker_frames, name):
    o, s = to_tensor(walker_frames), torch.linspace(0, 1, 8)
    cpu = OPERATORS[name](o, s, StreamDraws(range(8)))
    gpu = OPERATORS[name](o.cuda(), s.cuda(), Given(source=StreamDraws(range(8)), device="cuda"))
    assert (gpu.cpu() - cpu).abs().mean() < 0.01
