"""The scene of the `robodesk` package (Kannan et al. 2021), with a TV and noisy indicators."""

import functools
import importlib.metadata
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from allweather.envs.mujoco.staging import Staging
from allweather.envs.robodesk.noise import TILE

COLOURS = ("red", "green", "blue")
CAMERA, LOOK_AT = np.array([0.05, -0.58, 2.3]), np.array([0.05, 0.78, 1.16])
MESH_CELL = 0.012

_BOX, _CYLINDER = mujoco.mjtGeom.mjGEOM_BOX, mujoco.mjtGeom.mjGEOM_CYLINDER
_VISUAL_ONLY = {"contype": 0, "conaffinity": 0, "group": 1, "density": 0}


def package_folder() -> Path:
    """Finds the package without importing it, as its code needs the old `gym`."""
    return Path(str(importlib.metadata.distribution("robodesk").locate_file("robodesk")))


@functools.cache
def compiled() -> Any:
    """Returns the model, for its users to copy. Nothing that is added collides or has mass."""
    spec = mujoco.MjSpec.from_file(str(package_folder() / "assets" / "desk.xml"))
    _add_tv(spec)
    for rgb, colour in zip(np.eye(3), COLOURS, strict=True):
        lamp = spec.body(f"{colour}_light")
        lamp.geoms[1].rgba = [*0.4 * rgb, 1]
        lamp.bodies[0].geoms[0].rgba[3] = 0  # the indicator that the joint itself moves
        for name, tint in (("bright", rgb), ("dark", np.zeros(3))):
            disc = {"type": _CYLINDER, "size": [0.06, 0.001, 0], "pos": [0, 0, 0.014]}
            lamp.add_geom(name=f"{colour}_{name}", rgba=[*tint, 0], **disc, **_VISUAL_ONLY)
    return spec.compile()


def _add_tv(spec: Any) -> None:
    texture = spec.add_texture(name="tv", type=mujoco.mjtTexture.mjTEXTURE_2D, nchannel=3)
    texture.height, texture.width, texture.data = TILE, 2 * TILE, bytes(TILE * 2 * TILE * 3)
    # It glows, so the lights hardly change it.
    material = spec.add_material(name="tv", emission=1, specular=0, reflectance=0)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = "tv"
    tv = spec.worldbody.add_body(name="tv", pos=[0.38, 1.03, 1.25], euler=[1.0, 0, 0])
    tv.add_geom(name="screen", type=_BOX, size=[0.32, 0.16, 0.002], material="tv", **_VISUAL_ONLY)
    case = {"size": [0.335, 0.175, 0.012], "pos": [0, 0, -0.0125], "rgba": [0.1, 0.1, 0.1, 1]}
    tv.add_geom(type=_BOX, **case, **_VISUAL_ONLY)


def staging(model: Any) -> Staging:
    """The arm, the TV and all that it can move or press are the foreground."""
    root = model.body_rootid[model.geom_bodyid]
    arm = root == model.body_rootid[model.site("end_effector").bodyid[0]]
    room = model.geom_bodyid == 0
    bin_body = model.geom_bodyid[model.geom_matid == model.mat("bin_metal_material").id]
    furniture = np.isin(model.geom_bodyid, [model.body("desk").id, *bin_body])
    return Staging(furniture | room, room, arm, live_textures=("tv",), mesh_cell=MESH_CELL)


def look_at(position: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Returns the quaternion of a level camera at `position` that looks at `target`."""
    back = (position - target) / np.linalg.norm(position - target)
    right = np.array([-back[1], back[0], 0]) / np.hypot(*back[:2])
    quaternion = np.empty(4)
    mujoco.mju_mat2Quat(quaternion, np.stack([right, np.cross(back, right), back], 1).ravel())
    return quaternion
