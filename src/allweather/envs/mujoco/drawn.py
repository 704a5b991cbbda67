"""The drawing half of a `Simulator`, for those that MuJoCo renders. It does not load MuJoCo."""

from typing import TYPE_CHECKING

import numpy as np

from allweather.corruptions.scenes import Palette
from allweather.envs.simulator import Simulator

if TYPE_CHECKING:
    from allweather.envs.mujoco.renderer import Renderer


class Drawn(Simulator):
    """A subclass sets `_renderer`."""

    _renderer: "Renderer"

    def repaint(self, palette: Palette) -> None:
        self._renderer.repaint(palette)

    def draw_full(self, painted: bool = False) -> np.ndarray:
        return self._renderer.full(painted)

    def draw_foreground(self, painted: bool = False) -> tuple[np.ndarray, np.ndarray]:
        return self._renderer.foreground(painted)

    def draw_cutout(self, floor: bool) -> tuple[np.ndarray, np.ndarray]:
        return self._renderer.cutout(floor)

    def close(self) -> None:
        self._renderer.close()
