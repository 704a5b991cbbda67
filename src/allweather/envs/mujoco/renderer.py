"""Drawing a MuJoCo model: the full scene, or the foreground on black with its mask."""

import collections
import copy
import functools
import weakref
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mujoco
import numpy as np

from allweather.corruptions.suites import STOCK_PALETTE, Palette
from allweather.envs.mujoco import gl
from allweather.envs.mujoco.staging import Staging
from allweather.media.frames import Size

FAST_QUALITY = {"shadowsize": 256, "offsamples": 0, "numslices": 12, "numstacks": 8, "numquads": 1}
_BACKGROUND_EFFECTS = [
    int(getattr(mujoco.mjtRndFlag, f"mjRND_{effect}"))
    for effect in ("SHADOW", "REFLECTION", "SKYBOX", "HAZE", "FOG")
]
_SHADOW = _BACKGROUND_EFFECTS[0]
_FLAT = [int(mujoco.mjtRndFlag.mjRND_SEGMENT), int(mujoco.mjtRndFlag.mjRND_IDCOLOR)]
_NO_RED, _ALL_RED = 255, 254  # the red of a geom's flat colour is the low byte of its number + 1
_HIDDEN_GROUP = 5
_FONT_SCALE = mujoco.mjtFontScale.mjFONTSCALE_50
MIN_FACES = 200
TEXTURES = ("grid", "skybox")
_AGENT_MATERIALS = ("self", "skin")  # the dog has a skin


class Buffers:
    """Framebuffers, textures and meshes in GL memory. Like environments share one set."""

    def __init__(self, model: mujoco.MjModel, size: Size, fast: bool, mesh_cell: float = 0) -> None:
        while _retired:
            gl.context().call(_retired.pop().free)
        settings = copy.copy(model)
        settings.vis.global_.offheight, settings.vis.global_.offwidth = size
        if fast:
            for name, value in FAST_QUALITY.items():
                setattr(settings.vis.quality, name, value)
            if mesh_cell:
                decimate(settings, mesh_cell)
        self.mjr = gl.context().call(mujoco.MjrContext, settings, _FONT_SCALE)
        self.mjr.readDepthMap = mujoco.mjtDepthMap.mjDEPTH_ZEROFAR
        weakref.finalize(self, _retired.append, self.mjr)

    def draw(self, scene: mujoco.MjvScene, size: Size, depth: Any = None) -> np.ndarray:
        """Returns (H, W, 3) uint8, and fills `depth` bottom up. Run it in the GL context."""
        pixels, viewport = np.empty((*size, 3), np.uint8), mujoco.MjrRect(0, 0, size[1], size[0])
        # Another environment may have drawn last.
        if (self.mjr.offHeight, self.mjr.offWidth) != size:
            mujoco.mjr_resizeOffscreen(*size[::-1], self.mjr)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self.mjr)
        mujoco.mjr_render(viewport, scene, self.mjr)
        mujoco.mjr_readPixels(pixels, depth, viewport, self.mjr)
        return pixels[::-1].copy()


_shared: weakref.WeakValueDictionary[Hashable, Buffers] = weakref.WeakValueDictionary()
# The newest outlive their environments, as the next condition of a run builds the same again.
_newest: collections.deque[Buffers] = collections.deque(maxlen=4)
# The garbage collector may run in the middle of anyone's draw, so unused buffers wait here.
_retired: list[mujoco.MjrContext] = []


class Renderer:
    """Draws the live model and data, so that whatever a task changes at reset shows.

    Args:
        camera: The index of a camera in the model.
        fast: Whether to trade the model's quality settings for `FAST_QUALITY`.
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
        staging: Staging,
    ) -> None:
        self._model, self._data, self._size, self._fast = model, data, size, fast
        self._assets = assets
        self._scene = mujoco.MjvScene(model, maxgeom=2 * (model.ngeom + model.nsite) + 1000)
        self._effects = self._scene.flags[_BACKGROUND_EFFECTS].copy()
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._camera.fixedcamid = camera
        self._options = mujoco.MjvOption()
        self._options.flags[mujoco.mjtVisFlag.mjVIS_RANGEFINDER] = False  # as dm_control does
        self._staging = staging
        self._furnished = staging.arm is not None
        self._effects[1] &= not (fast and self._furnished)
        self._culls = fast and self._furnished and not model.light_castshadow.any()
        self._options.geomgroup[list(staging.hidden_groups)] = False
        self.palette: Palette | None = None
        self._paints: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    @functools.cached_property
    def _buffers(self) -> Buffers:
        """Made at the first draw, so that building an environment is safe before a fork."""
        model = self._model
        if model.nhfield:  # it can differ between two environments of one task
            return self._new_buffers()
        # A sample of the textures tells apart a model that a user has edited by now.
        texels = None if self._staging.live_textures else model.tex_data[::1009].tobytes()
        key = self._assets, self._fast, str(model.vis.quality), texels
        if (buffers := _shared.get(key)) is None:
            buffers = _shared[key] = self._new_buffers()
            _newest.append(buffers)
        return buffers

    @functools.cached_property
    def _painted_buffers(self) -> Buffers:
        """Not shared where they hold this environment's repainted textures."""
        return self._buffers if self._furnished else self._new_buffers()

    def _new_buffers(self) -> Buffers:
        return Buffers(self._model, self._size, self._fast, self._staging.mesh_cell)

    def reload_terrain(self) -> None:
        """Copies the model's height fields to GL memory, after a task has changed them."""
        for buffers in [value for value in vars(self).values() if isinstance(value, Buffers)]:
            for index in range(self._model.nhfield):
                gl.context().call(mujoco.mjr_uploadHField, self._model, buffers.mjr, index)

    def repaint(self, palette: Palette) -> None:
        """Sets the colours of draws that ask to be painted. The live model is left as it is."""
        if self._furnished:
            model = tinted(self._model, palette, self._staging)
        else:
            model = repainted(self._model, palette)
            for name in TEXTURES:
                texture = model, self._painted_buffers.mjr, model.tex(name).id
                gl.context().call(mujoco.mjr_uploadTexture, *texture)
        self.palette = palette
        self._paints = []
        for name in ("mat_rgba", "geom_rgba"):
            new, live = getattr(model, name), getattr(self._model, name)
            self._paints.append((live, new != live, new[new != live]))

    def full(self, painted: bool = False) -> np.ndarray:
        """Returns the whole scene, (H, W, 3) uint8."""
        self._update_scene(painted=painted)
        self._scene.flags[_BACKGROUND_EFFECTS] = self._effects
        return self._draw(None, self._painted_buffers if painted else self._buffers)

    def foreground(self, painted: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scene with no floor, wall, sky, shadow or reflection, and its mask."""
        return self._without(self._staging.scenery, painted=painted)

    def cutout(self, floor: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns a frame, and the mask of its foreground, with the floor if that is asked for.

        Inside the mask the frame is the whole scene's.
        """
        if self._fast and not floor:
            # The floor, its reflection and the sky are most of the cost of the whole scene.
            return self._without(self._staging.scenery, shadows=True)
        return self.full(), self.mask(floor)

    def mask(self, floor: bool) -> np.ndarray:
        """Returns that mask alone."""
        geoms = self._staging.sky if floor else self._staging.scenery
        return self._outside(geoms) if self._furnished else self._without(geoms)[1]

    def close(self) -> None:
        """Lets go of the GL buffers. Another draw takes them again."""
        self.__dict__.pop("_buffers", None)
        self.__dict__.pop("_painted_buffers", None)

    def _without(
        self, geoms: np.ndarray, shadows: bool = False, painted: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draws on black without `geoms`, and returns the frame and every pixel that it touched.

        Colour finds translucent markers, which write no depth. Depth finds black objects, but
        has stray pixels under multisampling, so only the fast mode reads it.
        """
        with _changed(self._model.geom_group, geoms, _HIDDEN_GROUP):
            self._update_scene(painted)
        self._scene.flags[_BACKGROUND_EFFECTS] = False
        self._scene.flags[_SHADOW] = shadows
        if self._furnished:
            frame = self._draw(None, self._buffers)
            mask = self._outside(geoms)
            return frame * mask[..., None], mask
        depth = np.zeros(self._size, np.float32)
        frame = self._draw(depth if self._fast else None, self._buffers)
        return frame, (depth[::-1] > 0) | (frame[..., 0] | frame[..., 1] | frame[..., 2] > 0)

    def _outside(self, geoms: np.ndarray) -> np.ndarray:
        """Returns the pixels that show anything but `geoms`, which still hide what is behind them.

        Two flat colours bear multisampling, where a colour for each geom would blend into others.
        """
        with _changed(self._model.geom_group, self._staging.sky, _HIDDEN_GROUP):
            self._update_scene(painted=False)
        scene = self._scene
        for geom in scene.geoms[: scene.ngeom]:
            is_black = geom.objtype == mujoco.mjtObj.mjOBJ_GEOM and geoms[geom.objid]
            geom.segid = _NO_RED if is_black else _ALL_RED
        scene.flags[_BACKGROUND_EFFECTS] = False
        with _changed(scene.flags, _FLAT, True):
            return self._draw(None, self._buffers)[..., 0] > 0

    def _update_scene(self, painted: bool) -> None:
        model, everything = self._model, mujoco.mjtCatBit.mjCAT_ALL
        with ExitStack() as stack:
            for change in self._paints if painted else ():
                stack.enter_context(_changed(*change))
            if self._furnished:  # robosuite's guide lines have an opacity below zero
                clear = model.site_rgba[:, 3] <= 0
                stack.enter_context(_changed(model.site_group, clear, _HIDDEN_GROUP))
            if self._culls:
                unseen = out_of_view(model, self._data, self._camera.fixedcamid, self._size)
                stack.enter_context(_changed(model.geom_group, unseen, _HIDDEN_GROUP))
            mujoco.mjv_updateScene(
                model, self._data, self._options, None, self._camera, everything, self._scene
            )

    def _draw(self, depth: np.ndarray | None, buffers: Buffers) -> np.ndarray:
        for name in self._staging.live_textures:
            texture = self._model.tex(name).id
            gl.context().call(mujoco.mjr_uploadTexture, self._model, buffers.mjr, texture)
        return gl.context().call(buffers.draw, self._scene, self._size, depth)


@contextmanager
def _changed(array: np.ndarray, where: Any, values: Any) -> Iterator[None]:
    """Changes part of the live model for the length of a block."""
    saved = array[where].copy()
    array[where] = values
    try:
        yield
    finally:
        array[where] = saved


def decimate(model: Any, cell: float) -> None:
    """Merges the vertices of each large mesh that share a cube of side `cell`, in place.

    This is vertex clustering (Rossignac and Borrel 1993). Faces keep their normals and texture
    coordinates. A robot has far more of them than a frame has pixels. The model is then fit only
    for drawing.
    """
    for mesh in np.flatnonzero(model.mesh_facenum >= MIN_FACES):
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        faces = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
        cubes = np.floor(vertices / cell).astype(np.int64)
        _, cluster = np.unique(cubes @ (2**40, 2**20, 1), return_inverse=True)  # quicker than rows
        sums = np.stack([np.bincount(cluster, axis) for axis in vertices.T], 1)
        vertices[:] = (sums / np.bincount(cluster)[:, None])[cluster]

        corners = cluster[model.mesh_face[faces]]
        kept = np.flatnonzero((corners != np.roll(corners, 1, 1)).all(1))
        for table in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
            table[faces][: len(kept)] = table[faces][kept]
        model.mesh_facenum[mesh] = len(kept)


def out_of_view(model: Any, data: Any, camera: int, size: Size) -> np.ndarray:
    """Returns (geoms,) bool: those whose bounding spheres lie wholly beside a camera's view."""
    seen = (data.geom_xpos - data.cam_xpos[camera]) @ data.cam_xmat[camera].reshape(3, 3)
    slopes = np.tan(np.radians(model.cam_fovy[camera]) / 2) * np.array([size[1] / size[0], 1])
    beyond = (np.abs(seen[:, :2]) + slopes * seen[:, 2:]) / np.hypot(1, slopes)  # it looks down −z
    return (beyond.max(1) > model.geom_rbound) & (model.geom_rbound > 0)  # a plane has no bound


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
