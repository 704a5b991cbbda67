"""Repainting a model as if its XML had other colours, without compiling it again."""

import copy

import mujoco
import numpy as np

from allweather.corruptions.suites import STOCK_PALETTE, Palette
from allweather.envs.mujoco.base import Staging

TEXTURES = ("grid", "skybox")
_AGENT_MATERIALS = ("self", "skin")  # the dog has a skin


def repainted(model: mujoco.MjModel, palette: Palette) -> mujoco.MjModel:
    """Returns a dm_control model in new colours. Markers, effectors and stars keep theirs."""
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


def tinted(model: mujoco.MjModel, palette: Palette, staging: Staging) -> mujoco.MjModel:
    """Returns an arm's model, with its colours moved as far as the palette is from the stock."""
    model = copy.copy(model)
    parts = staging.arm, staging.scenery & ~staging.sky, staging.sky
    for geoms, new, stock in zip(parts, palette, STOCK_PALETTE, strict=True):
        # A geom's colour counts only where it is not MuJoCo's default. Else its material's does.
        has_rgba = (model.geom_matid < 0) | (model.geom_rgba != (0.5, 0.5, 0.5, 1)).any(1)
        materials = np.unique(model.geom_matid[geoms & ~has_rgba])
        for table, rows in ((model.geom_rgba, geoms & has_rgba), (model.mat_rgba, materials)):
            table[rows, :3] = (table[rows, :3] + new - stock).clip(0, None)
    return model


def _texels(model: mujoco.MjModel, name: str) -> np.ndarray:
    """Returns a view of a texture, (H, W, 3) uint8."""
    index = model.tex(name).id
    shape = model.tex_height[index], model.tex_width[index], model.tex_nchannel[index]
    return model.tex_data[model.tex_adr[index] :][: np.prod(shape)].reshape(shape)
