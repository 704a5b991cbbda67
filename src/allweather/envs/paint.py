"""Repainting a dm_control model as if its XML had other colours, without compiling it again."""

import copy

import mujoco
import numpy as np

from allweather.corruptions.scenes import STOCK_PALETTE, Palette

TEXTURES = ("grid", "skybox")
_AGENT_MATERIALS = ("self", "skin")  # the dog has a skin


def repainted(model: mujoco.MjModel, palette: Palette) -> mujoco.MjModel:
    """Returns a copy in new colours. Goal markers, effectors, floor marks and stars keep theirs."""
    model = copy.copy(model)
    for material in map(model.mat, range(model.nmat)):
        if material.name in _AGENT_MATERIALS:
            material.rgba[:3] = (material.rgba[:3] + palette.agent - STOCK_PALETTE.agent).clip(0, 1)

    floor, sky = (_texels(model, name) for name in TEXTURES)
    squares = floor[1:-1, 1:-1]  # the border is the edge mark
    is_light = squares[..., 2:] > squares[..., 2].mean()
    squares[:] = (255 * (palette.floor + 0.1 * is_light).clip(0, 1)).round()

    # The sky fades from its colour to black, so a table for each channel rescales it.
    stars = sky[..., 0] == 255
    for channel, gain in enumerate(palette.sky / STOCK_PALETTE.sky):
        table = (gain * (np.arange(256) + 0.5)).clip(0, 255).astype(np.uint8)
        sky[..., channel] = table.take(sky[..., channel])
    sky[stars] = 255
    return model


def _texels(model: mujoco.MjModel, name: str) -> np.ndarray:
    """Returns a view of a texture, (H, W, 3) uint8."""
    index = model.tex(name).id
    shape = model.tex_height[index], model.tex_width[index], model.tex_nchannel[index]
    return model.tex_data[model.tex_adr[index] :][: np.prod(shape)].reshape(shape)
