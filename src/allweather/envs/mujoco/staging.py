"""What a simulator tells the renderer of its model."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Staging:
    """How one model is drawn. Its parts are each a (geoms,) bool.

    Attributes:
        scenery: What is not foreground.
        sky: The part of it that counts as sky. The rest is the floor.
        arm: The robot, in a scene whose furniture can hide the foreground, as a desk does its
            drawer. The fast mode drops such a scene's faint reflections. None for dm_control.
        live_textures: The names of the textures that change at each step.
        hidden_groups: The groups of geoms that are never drawn.
        mesh_cell: The finest detail of a mesh that the fast mode keeps, in metres, or 0 for all.
    """

    scenery: np.ndarray
    sky: np.ndarray
    arm: np.ndarray | None = None
    live_textures: tuple[str, ...] = ()
    hidden_groups: tuple[int, ...] = ()
    mesh_cell: float = 0.0
