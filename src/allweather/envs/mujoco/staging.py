"""What the renderer must know of a model: which geoms are scenery, and how to repaint it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from allweather.corruptions.scenes import Palette
from allweather.envs.mujoco import paint


@dataclass(frozen=True)
class Staging:
    """How one model is drawn.

    Attributes:
        scenery: The geoms that are not foreground.
        backcloth: Those among them that count as sky. The rest are the floor.
        repainted: Returns a copy of the model in other colours.
        painted_textures: The names of the textures that it changes.
        live_textures: The names of those that change at each step.
        hidden_groups: The groups of geoms that are never drawn.
        mesh_cell: The finest detail of a mesh that the fast mode keeps, in metres, or 0 for all.
        furnished: Whether scenery can hide the foreground, as a desk does its drawer. The fast
            mode then also drops the reflections, which are faint.
    """

    scenery: np.ndarray
    backcloth: np.ndarray
    repainted: Callable[[Any, Palette], Any]
    painted_textures: tuple[str, ...] = ()
    live_textures: tuple[str, ...] = ()
    hidden_groups: tuple[int, ...] = ()
    mesh_cell: float = 0.0
    furnished: bool = False

    @classmethod
    def of_dm_control(cls, model: Any) -> "Staging":
        """Planes and height fields are the scenery."""
        ground = [int(mujoco.mjtGeom.mjGEOM_PLANE), int(mujoco.mjtGeom.mjGEOM_HFIELD)]
        # The manipulator and the stacker stand before a wall, which counts as their sky.
        wall = [i for i in range(model.nmat) if model.mat(i).name == "background"]
        return cls(
            np.flatnonzero(np.isin(model.geom_type, ground)),
            np.flatnonzero(np.isin(model.geom_matid, wall)),
            paint.repainted,
            paint.TEXTURES,
        )

    @classmethod
    def of_arm(
        cls, arm: np.ndarray, furniture: np.ndarray, backcloth: np.ndarray, **rest: Any
    ) -> "Staging":
        """Takes a (geoms,) bool for each part. The furniture counts as the floor."""

        def repainted(model: Any, palette: Palette) -> Any:
            return paint.tinted(model, palette, (arm, furniture, backcloth))

        scenery, sky = np.flatnonzero(furniture | backcloth), np.flatnonzero(backcloth)
        return cls(scenery, sky, repainted, furnished=True, **rest)
