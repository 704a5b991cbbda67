"""Generated backgrounds: layers of textured shapes, under a camera that drifts.

Overlapping shapes whose sizes follow a power law (the dead leaves model) have the 1/f spectrum
and the sharp edges of natural images.
"""

import math

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor
from torch.nn import functional as F

from allweather.core.seeds import derive_rng
from allweather.corruptions.imaging import StreamDraws, fractal_noise, pixel_centres
from allweather.corruptions.suites import STOCK_PALETTE
from allweather.media.frames import Size, to_frames

VERSION = 1
# How many shapes each layer has, from the back, and their least radius as a share of its side.
LAYERS = ((260, 0.018), (24, 0.025), (8, 0.04))
DECOY_SHARE = 0.4  # of scenes in which some shapes have the agent's colour
# Natural colours vary more from warm to cool than from green to magenta.
_OPPONENTS = np.array([[1, 0.2, -1.2], [-0.35, 0.45, -0.35]])


class GeneratedClips:
    """Endlessly many scenes. The splits have different seeds."""

    lone = 0

    def __init__(self, split: str) -> None:
        self.source = "built-in"
        self.split = split
        self.hash = f"{self.source}-{VERSION}-{split}"

    def name(self, number: int) -> str:
        return f"{self.split}-{number}"

    def open(self, number: int, size: Size) -> "Scene":
        return Scene(derive_rng(number, "background", self.split), size)


class Scene:
    """One moving scene. It looks the same at any size."""

    def __init__(self, rng: np.random.Generator, size: Size) -> None:
        side = min(max(2 ** math.ceil(math.log2(1.5 * min(size))), 128), 512)
        palette = _palette(rng)
        decoys = rng.random() < DECOY_SHARE
        self._layers = torch.stack(
            [_layer(rng, side, palette, depth, decoys) for depth in range(len(LAYERS))]
        )
        # The motions are x, y, roll and zoom. Each drifts and sways; near layers do so faster.
        nearness = np.arange(1.0, len(LAYERS) + 1)[:, None]
        speed = 0.01 * rng.lognormal(0, 0.6)
        drift = nearness * rng.normal(size=4) + rng.normal(0, 0.5, (len(LAYERS), 4))
        self._drift = speed * drift * [1, 0.5, 0.1, 0]
        self._sway = rng.random(4) * [0.2, 0.1, 0.1, 0.2] * np.sqrt(nearness)
        self._frequency = rng.uniform(0.01, 0.08, 4)
        self._phase = rng.uniform(0, 2 * math.pi, 4)
        y, x = pixel_centres(size, torch.device("cpu"))
        y, x = torch.broadcast_tensors(y - size[0] / 2, x - size[1] / 2)
        reach = rng.uniform(0.9, 1.5) / min(size)
        self._pixels = torch.stack([x * reach, y * reach, torch.ones_like(x)], -1)

    def __call__(self, step: int) -> np.ndarray:
        """Returns the frame of a step, (H, W, 3) uint8."""
        motion = self._drift * step + self._sway * np.sin(self._frequency * step + self._phase)
        x, y, roll, zoom = motion.T
        cos, sin = np.exp(zoom) * np.cos(roll), np.exp(zoom) * np.sin(roll)
        views = np.array([[cos, sin], [-sin, cos], [x, y]], np.float32).transpose(2, 0, 1)
        with torch.inference_mode():
            grid = self._pixels.flatten(0, 1) @ torch.from_numpy(views)
            grid = grid.unflatten(1, self._pixels.shape[:2])
            rgba = F.grid_sample(self._layers, grid, padding_mode="reflection", align_corners=False)
            picture = rgba[0, :3]
            for layer in rgba[1:]:
                picture = torch.addcmul(layer[:3], picture, layer[3])
            return to_frames(picture[None])[0]


def _palette(rng: np.random.Generator) -> np.ndarray:
    """Returns (8, 3) colours near [0, 1]. As in photographs, most are dull and share a cast."""
    brightness = rng.uniform(0.15, 0.75)
    contrast = rng.uniform(0.08, 0.3)
    colourfulness = rng.uniform(0.15, 1) ** 2 * 0.25
    hues = rng.normal(0, 0.06, 2) + rng.normal(0, colourfulness, (8, 2))
    return rng.normal(brightness, contrast, (8, 1)) + hues @ _OPPONENTS


def _layer(
    rng: np.random.Generator, side: int, palette: np.ndarray, depth: int, decoys: bool
) -> Tensor:
    """Returns (4, side, side): RGB times opacity, 0 to 255, and the share that shows through."""
    max_count, min_radius = LAYERS[depth]
    count = round(max_count * rng.uniform(0.2, 1))
    colours = palette[rng.integers(len(palette), size=count)] + rng.normal(0, 0.05, (count, 1))
    if decoys:
        lit = STOCK_PALETTE.agent * rng.uniform(0.7, 1.4, (count, 1))
        colours = np.where(rng.random((count, 1)) < 0.25, lit, colours)
    # The density of the radius r is proportional to 1/r³. Large shapes lie underneath.
    radii = np.sort(min_radius / np.sqrt(1 - rng.random(count)))[::-1].clip(max=0.4 / (1 + depth))
    fine = 2 * side  # and then halved, for smooth edges
    image = Image.new("RGBA", (fine, fine), _fill(palette[0]) if depth == 0 else 0)
    pen = ImageDraw.Draw(image)
    upright = rng.random()
    for colour, radius in zip(colours, radii, strict=True):
        outline = fine * (complex(*rng.random(2)) + radius * _outline(rng, upright))
        pen.polygon(outline.view(float).tolist(), _fill(colour))
    image = image.convert("RGBa").reduce(2)
    image = image.filter(ImageFilter.GaussianBlur(side / 128 * max(rng.normal(0, 0.6), 0)))
    rgba = torch.from_numpy(np.array(image)).permute(2, 0, 1).float()
    noise = fractal_noise(StreamDraws([int(rng.integers(2**63))]), 4, (side, side))[0]
    shade = torch.exp(rng.uniform(0.05, 0.35) * noise[:1] + rng.uniform(0, 0.08) * noise[1:])
    return torch.cat([torch.minimum(rgba[:3] * shade, rgba[3:]), 1 - rgba[3:] / 255])


def _outline(rng: np.random.Generator, upright: float) -> np.ndarray:
    """Returns the corners, as complex numbers, of a shape about as large as the unit circle."""
    corners = (3, 4, 4, 4, 7, 16, 16)[rng.integers(7)]
    points = np.exp(2j * math.pi * (np.arange(corners) + 0.5) / corners)
    if corners == 7:
        points *= rng.uniform(0.5, 1.4, corners)
    stretch = rng.lognormal(0, 0.7)
    angle = 0 if rng.random() < upright else rng.uniform(0, 2 * math.pi)
    return (points.real * stretch + 1j * points.imag / stretch) * np.exp(1j * angle)


def _fill(colour: np.ndarray) -> tuple[int, ...]:
    return *(min(max(round(255 * value), 0), 255) for value in colour.tolist()), 255
