"""What operators and generated backgrounds have in common: convolution, noise and geometry."""

import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.corruptions.draws import Draws
from allweather.media.frames import Size


def convolve(o: Tensor, kernel: Tensor) -> Tensor:
    """Convolves each frame with its own (K, K) kernel. By FFT, long kernels cost no more."""
    height, width = o.shape[-2:]
    reach = kernel.shape[-1] - 1
    padded = reflect(o.contiguous(), reach // 2)
    size = [_fft_size(side) for side in padded.shape[-2:]]
    blurred = torch.fft.irfft2(torch.fft.rfft2(padded, size) * torch.fft.rfft2(kernel, size), size)
    return blurred[..., reach : reach + height, reach : reach + width]


def reflect(x: Tensor, border: int) -> Tensor:
    """Pads by reflection, several times over if the border is wider than the frame."""
    while border:
        step = min(border, min(x.shape[-2:]) - 1)
        x = F.pad(x, [step] * 4, mode="reflect")
        border -= step
    return x


def pixel_centres(size: Size, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the (H, 1) rows and the (W,) columns of the pixels' centres."""
    y, x = (torch.arange(side, device=device) + 0.5 for side in size)
    return y[:, None], x


def canvas_size(o: Tensor, scale: float | None) -> Size:
    """The frame's size in the pixels of the formulas, which have 84 to the short side."""
    return round(o.shape[-2] / (scale or 1)), round(o.shape[-1] / (scale or 1))


def colour(o: Tensor, red: float, green: float, blue: float) -> Tensor:
    """Returns a (3, 1, 1) colour on the device of `o`, with no copy from the host."""
    return torch.stack([o.new_full((1, 1), value) for value in (red, green, blue)])


def fractal_noise(draw: Draws, channels: int, size: Size) -> Tensor:
    """Returns (B, channels, H, W) noise of deviation near 1, with equal power in each octave.

    That is the 1/f amplitude spectrum of natural images. Coarse octaves are drawn first, so the
    same draws give the same picture at any size, with more detail at a larger one.
    """
    octaves = max(min(size).bit_length() - 2, 1)
    noise = draw.normal(channels, 2, 2)
    for octave in range(octaves):
        sides = [round(side * 2 ** (octave + 2) / min(size)) for side in size]
        noise = F.interpolate(noise, sides, mode="bilinear") + draw.normal(channels, *sides)
    return F.interpolate(noise, size, mode="bilinear") / (0.5 * octaves + 0.5) ** 0.5


def _fft_size(side: int) -> int:
    """The next multiple of 16 with no prime factor over 7. FFTs are slow at other sizes."""
    blocks = -(-side // 16)
    while 210**12 % blocks:
        blocks += 1
    return 16 * blocks
