"""Masks from the MuJoCo model inside a user's environment."""

import operator
from typing import Any, NamedTuple

import gymnasium as gym
import mujoco
import numpy as np

from allweather.envs.mujoco import gl
from allweather.envs.mujoco.renderer import Buffers
from allweather.media.frames import Size, resize, resize_masks, to_tensor

MIN_AGREEMENT = 0.85
_COMPARED_SIDE = 40
# Where Gymnasium, dm_control, Shimmy and robosuite keep the model and the data.
_PLACES = (
    ("model", "data"),
    ("physics.model.ptr", "physics.data.ptr"),
    ("_env.physics.model.ptr", "_env.physics.data.ptr"),
    ("sim.model._model", "sim.data._data"),
)
_GROUND = [int(mujoco.mjtGeom.mjGEOM_PLANE), int(mujoco.mjtGeom.mjGEOM_HFIELD)]
_SEGMENT = [int(mujoco.mjtRndFlag.mjRND_SEGMENT), int(mujoco.mjtRndFlag.mjRND_IDCOLOR)]


class View(NamedTuple):
    """A camera of the model (-1 is the free one, None is Gymnasium's viewer), perhaps upended."""

    camera: int | None
    flipped: bool


def find_physics(env: gym.Env) -> tuple[mujoco.MjModel, mujoco.MjData] | None:
    """Returns the environment's live model and data, if it has them in a usual place."""
    for place in _PLACES:
        try:
            model, data = operator.attrgetter(*place)(env.unwrapped)
        except AttributeError:
            continue
        if isinstance(model, mujoco.MjModel) and isinstance(data, mujoco.MjData):
            return model, data
    return None


class Segmenter:
    """Draws one environment in our GL context, without multisampling, which blends labels."""

    def __init__(self, env: gym.Env) -> None:
        self._env = env
        self._model: Any = None
        self._buffers: dict[Size, Buffers] = {}

    def mask(self, view: View, size: Size) -> np.ndarray:
        """Returns all but the floor and the sky, (H, W) bool."""
        labels = self._draw(view.camera, size, segment=True).astype(int) @ [1, 2**8, 2**16]
        kept = np.zeros(self._scene.ngeom + 2, bool)
        for geom in self._scene.geoms[: self._scene.ngeom]:
            if geom.segid >= 0:
                kept[geom.segid + 1] = int(geom.type) not in _GROUND
        mask = resize_masks(kept[labels.clip(max=len(kept) - 1)][None], size)[0]
        return mask[::-1].copy() if view.flipped else mask

    def agreement(self, frame: np.ndarray) -> dict[View, float]:
        """For each view, how well its edges correlate with those of an (H, W, 3) frame."""
        self._physics()
        scale = _COMPARED_SIDE / min(frame.shape[:2])
        size = round(scale * frame.shape[0]), round(scale * frame.shape[1])
        seen, found = _edges(frame, size), {}
        viewers = [None] if self._viewer() else []
        for camera in [*viewers, *range(-1, self._model.ncam)]:
            drawn = self._draw(camera, (3 * size[0], 3 * size[1]), segment=False)
            for flipped in (False, True):
                edges = _edges(drawn[::-1] if flipped else drawn, size)
                norm = np.linalg.norm(seen) * np.linalg.norm(edges)
                found[View(camera, flipped)] = float(seen @ edges / norm) if norm else 0.0
        return found

    def _viewer(self) -> Any:
        return getattr(getattr(self._env.unwrapped, "mujoco_renderer", None), "viewer", None)

    def _physics(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        physics = find_physics(self._env)
        assert physics
        if physics[0] is not self._model:  # some environments compile a new one at each reset
            self._model, self._buffers = physics[0], {}
            self._scene = mujoco.MjvScene(self._model, 2 * self._model.ngeom + 1000)
        return physics

    def _draw(self, index: int | None, size: Size, segment: bool) -> np.ndarray:
        model, data = self._physics()
        if index is None:
            viewer = self._viewer()
            camera, options = viewer.cam, viewer.vopt
            # The observation may have been squeezed from the viewer's shape.
            size = size[0], round(size[0] * viewer.viewport.width / viewer.viewport.height)
        else:
            camera, options = mujoco.MjvCamera(), mujoco.MjvOption()
            mujoco.mjv_defaultFreeCamera(model, camera)
            if index >= 0:
                camera.type, camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, index
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, data, options, None, camera, everything, self._scene)
        self._scene.flags[_SEGMENT] = segment
        if size not in self._buffers:
            self._buffers[size] = Buffers(model, size, fast=True)
        return gl.context().call(self._buffers[size].draw, self._scene, size)


def _edges(frame: np.ndarray, size: Size) -> np.ndarray:
    small = resize(to_tensor(frame[None]), size)[0].numpy()
    return np.concatenate([np.diff(small, axis=axis).ravel() for axis in (1, 2)])
