"""Drawing a MuJoCo model: the full scene, or the foreground on black with its mask."""

import copy
import functools
import weakref
from collections.abc import Hashable

import mujoco
import numpy as np

from allweather.core.frames import Size
from allweather.envs import gl

FAST_QUALITY = {"shadowsize": 256, "offsamples": 0, "numslices": 12, "numstacks": 8, "numquads": 1}
_BACKGROUND_EFFECTS = [
    int(getattr(mujoco.mjtRndFlag, f"mjRND_{effect}"))
    for effect in ("SHADOW", "REFLECTION", "SKYBOX", "HAZE", "FOG")
]
_HIDDEN_GROUP = 5


class _Buffers:
    """Framebuffers, textures and meshes in GL memory. Like environments share one set."""

    def __init__(self, model: mujoco.MjModel, size: Size, fast: bool) -> None:
        settings = copy.copy(model)
        settings.vis.global_.offheight, settings.vis.global_.offwidth = size
        if fast:
            for name, value in FAST_QUALITY.items():
                setattr(settings.vis.quality, name, value)
        context = gl.context()
        self.mjr = context.call(
            lambda: mujoco.MjrContext(settings, mujoco.mjtFontScale.mjFONTSCALE_50)
        )
        self.mjr.readDepthMap = mujoco.mjtDepthMap.mjDEPTH_ZEROFAR
        weakref.finalize(self, _retired.append, self.mjr)


_shared: weakref.WeakValueDictionary[Hashable, _Buffers] = weakref.WeakValueDictionary()
# The garbage collector may run in the middle of anyone's draw, so unused buffers wait here.
_retired: list[mujoco.MjrContext] = []


class Renderer:
    """Draws the live model and data, so that whatever a task changes at reset shows.

    Args:
        model: The model to draw.
        data: Its state.
        camera: The index of a camera in the model.
        size: (H, W).
        fast: Whether to trade the model's own quality settings for `FAST_QUALITY`.
        assets: Names the model's textures and meshes. Renderers with the same share them.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        data: mujoco.MjData,
        camera: int,
        size: Size,
        fast: bool,
        assets: Hashable,
    ) -> None:
        self._model, self._data, self._size, self._fast = model, data, size, fast
        # A height field can differ between two environments of one task.
        self._key = (assets, size, fast, id(self) if model.nhfield else None)
        self._scene = mujoco.MjvScene(model, maxgeom=2 * (model.ngeom + model.nsite) + 1000)
        self._effects = self._scene.flags[_BACKGROUND_EFFECTS].copy()
        self._camera = mujoco.MjvCamera()
        self._camera.type, self._camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, camera
        self._options = mujoco.MjvOption()
        self._options.flags[mujoco.mjtVisFlag.mjVIS_RANGEFINDER] = False  # as dm_control does
        self._viewport = mujoco.MjrRect(0, 0, size[1], size[0])
        ground = [int(mujoco.mjtGeom.mjGEOM_PLANE), int(mujoco.mjtGeom.mjGEOM_HFIELD)]
        self._background = np.flatnonzero(np.isin(model.geom_type, ground))

    @functools.cached_property
    def _buffers(self) -> _Buffers:
        """Made at the first draw, so that building an environment is safe before a fork."""
        while _retired:
            gl.context().call(_retired.pop().free)
        buffers = _shared.get(self._key) or _Buffers(self._model, self._size, self._fast)
        _shared[self._key] = buffers
        return buffers

    def reload_terrain(self) -> None:
        """Copies the model's height fields to GL memory, after a task has changed them."""
        if "_buffers" in self.__dict__:
            for index in range(self._model.nhfield):
                field = self._model, self._buffers.mjr, index
                gl.context().call(functools.partial(mujoco.mjr_uploadHField, *field))

    def full(self) -> np.ndarray:
        """Returns the whole scene, (H, W, 3) uint8."""
        self._update_scene()
        self._scene.flags[_BACKGROUND_EFFECTS] = self._effects
        return self._draw(None)

    def foreground(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scene with no floor, wall, sky, shadow or reflection, and its mask.

        The mask, (H, W) bool, is every pixel that this draw touched. Colour finds translucent
        markers, which write no depth. Depth finds black objects, but has stray pixels under
        multisampling, so only the fast mode reads it.
        """
        groups = self._model.geom_group
        shown = groups[self._background]
        groups[self._background] = _HIDDEN_GROUP
        try:
            self._update_scene()
        finally:
            groups[self._background] = shown
        self._scene.flags[_BACKGROUND_EFFECTS] = False
        depth = np.zeros(self._size, np.float32)
        frame = self._draw(depth if self._fast else None)
        return frame, (depth[::-1] > 0) | (frame[..., 0] | frame[..., 1] | frame[..., 2] > 0)

    def close(self) -> None:
        """Lets go of the GL buffers. Another draw takes them again."""
        self.__dict__.pop("_buffers", None)

    def _update_scene(self) -> None:
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            self._model, self._data, self._options, None, self._camera, everything, self._scene
        )

    def _draw(self, depth: np.ndarray | None) -> np.ndarray:
        pixels = np.empty((*self._size, 3), np.uint8)
        mjr = self._buffers.mjr

        def draw() -> None:
            mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, mjr)
            mujoco.mjr_render(self._viewport, self._scene, mjr)
            mujoco.mjr_readPixels(pixels, depth, self._viewport, mjr)

        gl.context().call(draw)
        return pixels[::-1].copy()
