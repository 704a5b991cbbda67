"""RoboDesk's `tv_green_hue`, from Denoised MDPs (Wang et al. 2022): press the green button."""

import copy
import functools
import importlib.util
import sys
import types
from typing import Any

import numpy as np
from PIL import Image

from allweather.core.seeds import derive_rng
from allweather.corruptions.backgrounds import Clips, open_clips, thumbnail
from allweather.envs import requirements
from allweather.envs.mujoco import gl
from allweather.envs.mujoco.base import Arm
from allweather.envs.robodesk import noise
from allweather.envs.simulator import RenderMode
from allweather.media.frames import Size

SIDE = 96
# A frame of 96 px is drawn at 180, and loses its top 39 rows.
DRAWN, DROPPED = 180 / 96, 39 / 180
PRESSED, TRAVEL = -0.00453, 0.005
SUBSTEPS = 10
FAINT = 0.03
ARM_JOINTS = tuple(f"panda0_joint{number}" for number in range(1, 7))
HOME = np.array([-0.30, -0.4, 0.28, -2.5, 0.13, 1.87, 0.91, 0.01, 0.01])
# How far a joint's first values may lie from the model's, as (low, high).
SCATTER: dict[str, list[tuple[float, float]]] = {
    "drawer_joint": [(-0.1, 0)],
    "slide_joint": [(0, 0.2)],
    "flat_block": [(0, 0.3), (0, 0.07)],
    "ball": [(0, 0.48), (0, 0.08)],
    "upright_block": [(0.05, 0.35), (0, 0.05)],
}


def reward(green: float, distance: float, q: float) -> float:
    """The published reward of an env step.

    Args:
        green: The mean of the TV's green channel, in [0, 1].
        distance: From the end effector to the green button, in metres.
        q: The position of the green light's joint.
    """
    near = min(max(1 - distance, 0), 1)
    return min(max(0.5 * green + 0.25 * near + 0.25 * (q < PRESSED), 0), 1)


class RoboDesk(Arm):
    """A `Simulator`. Actions move the hand (3), rotate the wrist, and open the gripper."""

    name = "robodesk-tv"
    action_size = 5
    max_env_steps = 1000
    has_success = False

    def __init__(
        self, size: Size | None, render: RenderMode, clips: Clips | None = None, **switches: str
    ) -> None:
        super().__init__(size, render, clips, **switches)
        gl.backend()
        from dm_control.mujoco import Physics, wrapper

        from allweather.envs.mujoco.renderer import Renderer
        from allweather.envs.robodesk import scene

        self._scene, self.size = scene, size or (SIDE, SIDE)
        self.physics = Physics.from_model(wrapper.MjModel(copy.copy(scene.compiled())))
        self._fast = render == "fast"
        self._planner = self.physics.copy(share_model=True)
        self._model, self._data = model, data = self.physics.model.ptr, self.physics.data.ptr
        self.step_seconds: float = SUBSTEPS * model.opt.timestep
        self._lamps = [model.joint(f"{c}_light").qposadr[0] for c in scene.COLOURS]

        video = functools.partial(noise.Television, clips=clips or open_clips(None, "train"))
        kinds: dict[str, Any] = {"video": video, "button": noise.ButtonNoise}
        kinds |= {"flicker": noise.Flicker, "swing": noise.Swing, "jitter": noise.Jitter}
        self._kinds = {name: kind for name, kind in kinds.items() if switches.get(name) != "off"}
        if "flicker" in self._kinds:
            model.vis.headlight.diffuse[:] = noise.Flicker.HEADLIGHT

        drawn = round(DRAWN * self.size[0]), round(DRAWN * self.size[1])
        staging, camera = scene.staging(model), model.cam("fixed").id
        self._renderer = Renderer(model, data, camera, drawn, self._fast, self.name, staging)
        self.reset(0)

    def _reset(self, seed: int) -> None:
        rng, data = derive_rng(seed, "physics"), self._data
        with self.physics.reset_context():
            for joint, ranges in SCATTER.items():
                data.joint(joint).qpos[: len(ranges)] += rng.uniform(*np.transpose(ranges))
            data.qpos[: len(HOME)] = HOME + 0.15 * rng.uniform(*self._model.actuator_ctrlrange.T)
        self._noise = {name: kind(derive_rng(seed, name)) for name, kind in self._kinds.items()}
        self._sense()

    def _step(self, action: np.ndarray) -> float:
        data, arm = self._data, slice(len(HOME))
        data.ctrl[:] = self._joint_targets(action)
        for _ in range(SUBSTEPS):
            data.qfrc_applied[arm] = data.qfrc_bias[arm]  # the arm bears its own weight
            self.physics.step()
        for distractor in self._noise.values():
            distractor.advance()
        self._sense()
        distance = float(np.linalg.norm(self._to_button()))
        green = float(self.tv[..., 1].mean()) / 255
        return reward(green, distance, float(data.qpos[self._lamps[1]]))

    def _joint_targets(self, action: np.ndarray) -> np.ndarray:
        from dm_control.utils.inverse_kinematics import qpos_from_site_pose

        self._planner.data.qpos[:] = self._data.qpos
        target = self._data.site("end_effector").xpos + 0.01 * action[:3]
        solved = qpos_from_site_pose(
            self._planner, "end_effector", target, joint_names=ARM_JOINTS, inplace=True
        )
        wrist, finger = self._model.actuator_ctrlrange[6:8]
        angle = self._data.qpos[6] + 0.02 * np.interp(action[3], (-1, 1), wrist)
        opening = np.interp(action[4], (-1, 1), finger)
        return np.r_[solved.qpos[:6], np.clip(angle, *wrist), opening, opening]

    def _to_button(self) -> np.ndarray:
        return self._data.body("green_button").xpos - self._data.site("end_effector").xpos

    def _sense(self) -> None:
        """Reads the buttons, and from them works out `tv`, the (60, 120, 3) uint8 on the screen."""
        video, button = self._noise.get("video"), self._noise.get("button")
        self._readings = -self._data.qpos[self._lamps] / TRAVEL + (button.error if button else 0)
        picture = video.picture() if video else np.full((noise.TILE, 2 * noise.TILE, 3), 127.0)
        self._picture = picture
        self.tv = noise.greened(picture, self._readings[1])

    def facts(self) -> dict[str, Any]:
        return {"clip": video.name} if (video := self._noise.get("video")) else {}

    def distractions(self) -> dict[str, np.ndarray]:
        if "video" not in self._noise:
            return {}
        return {"background": thumbnail(self._picture.round().astype(np.uint8))}

    def state(self) -> np.ndarray:
        """The way from the hand to the green button, the joints' positions, and their speeds."""
        return np.concatenate([self._to_button(), self._data.qpos, self._data.qvel], dtype="f4")

    def positions(self) -> np.ndarray:
        return np.arange(len(self.state())) < 3 + self._model.nq

    def draw_full(self, painted: bool = False) -> np.ndarray:
        self._apply_distractors()
        return self._resize(super().draw_full(painted), Image.Resampling.LANCZOS)

    def draw_foreground(self, painted: bool = False) -> tuple[np.ndarray, np.ndarray]:
        self._apply_distractors()
        frame, mask = super().draw_foreground(painted)
        mask = self._resize_mask(mask)
        return self._resize(frame, Image.Resampling.LANCZOS) * mask[..., None], mask

    def draw_cutout(self, floor: bool) -> tuple[np.ndarray, np.ndarray]:
        # Resizing mixes the scenery into the edges, so the whole scene must be drawn.
        return self.draw_full(), self._resize_mask(self._renderer.mask(floor))

    def _apply_distractors(self) -> None:
        """Writes the distractors into the model. None of what it writes bears on the physics."""
        import mujoco

        model, scene, stock = self._model, self._scene, self._scene.compiled()
        model.tex_data[model.tex("tv").adr[0] :][: self.tv.size] = self.tv.ravel()
        for colour, opacity in zip(scene.COLOURS, noise.opacity(self._readings), strict=True):
            model.geom(f"{colour}_bright").rgba[3] = max(opacity, 0)
            model.geom(f"{colour}_dark").rgba[3] = max(-opacity, 0)

        flicker, swing, jitter = map(self._noise.get, ("flicker", "swing", "jitter"))
        model.light_pos[:] = stock.light_pos + (swing.offsets() if swing else 0)
        near, far = (np.linalg.norm(m.light_pos, axis=1, keepdims=True) for m in (stock, model))
        model.light_dir[:] = -model.light_pos / far
        diffuse = flicker.diffuse[:, None] if flicker else stock.light_diffuse
        model.light_diffuse[:] = diffuse * (near / far) ** 2
        if self._fast:  # each shadow costs two more passes, and a flickering light is mostly dark
            model.light_castshadow[:] = model.light_diffuse[:, 0] > FAINT

        offsets = jitter.offsets() if jitter else 0
        position, target = np.array([scene.CAMERA, scene.LOOK_AT]) + offsets
        model.cam("fixed").pos = position
        model.cam("fixed").quat = scene.look_at(position, target)
        mujoco.mj_camlight(model, self._data)

    def _resize(self, image: np.ndarray, resample: Image.Resampling) -> np.ndarray:
        kept = Image.fromarray(image[round(DROPPED * len(image)) :])
        return np.array(kept.resize(self.size[::-1], resample))

    def _resize_mask(self, mask: np.ndarray) -> np.ndarray:
        return self._resize(255 * mask.astype(np.uint8), Image.Resampling.BILINEAR) > 127


def stock_robodesk() -> Any:
    """Returns the package's environment, with no TV, to compare. Call `render(resize=False)`."""
    requirements.require("robodesk")
    gl.backend()
    from allweather.envs.robodesk.scene import package_folder

    spec = importlib.util.spec_from_file_location("_robodesk", package_folder() / "robodesk.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    old_gym = sys.modules.get("gym")
    sys.modules["gym"] = types.SimpleNamespace(Env=object)  # type: ignore[assignment]
    try:
        spec.loader.exec_module(module)
    finally:
        del sys.modules["gym"]
        if old_gym:
            sys.modules["gym"] = old_gym
    env = module.RoboDesk("push_green", episode_length=0)
    env._get_obs = dict  # its resizing needs an old Pillow
    return env
