"""robosuite's Door and Lift (Zhu et al. 2020), with the shaped reward.

robosuite builds the model, starts the episodes, sets the controller's goals and gives the reward.
The frames are drawn here, once an agent step and upright, in the process's one GL context.
"""

import functools
import gc
from collections.abc import Callable
from typing import Any

import numpy as np

from allweather.envs.mujoco.base import Arm
from allweather.envs.mujoco.staging import Staging
from allweather.envs.registry import CAMERAS, ROBOTS
from allweather.envs.robosuite import compat
from allweather.envs.robosuite.scripts import OPENING_SPEED, DoorScript, LiftScript
from allweather.envs.simulator import RenderMode, Script
from allweather.media.frames import Size

SIDE = 168
MESH_CELL = 0.008


def stock_env(task: str, robot: str = ROBOTS[0], **options: Any) -> Any:
    """Builds robosuite's environment, by default with no camera."""
    defaults = {"has_offscreen_renderer": False, "use_camera_obs": False, "renderer": "mujoco"}
    # A hard reset would compile the model again, only to draw the cube's size within 2 mm.
    defaults |= {"reward_shaping": True, "ignore_done": True, "hard_reset": False, "seed": 0}
    return compat.load().make(task, robots=robot, **defaults | options)


def stock_robosuite(task: str) -> Any:
    """Returns robosuite's Door or Lift, which draws `agentview_image` at every env step."""
    camera: dict[str, Any] = {"camera_heights": SIDE, "camera_widths": SIDE, "use_camera_obs": True}
    return stock_env(task, has_offscreen_renderer=True, **camera)


class Robosuite(Arm):
    """A `Simulator`. Actions move the hand (3) and rotate it (3), and then close the gripper."""

    max_env_steps = 200
    has_success = True

    def __init__(
        self,
        task: str,
        size: Size | None,
        render: RenderMode,
        robot: str = ROBOTS[0],
        camera: str = CAMERAS[0],
    ) -> None:
        super().__init__(task, size, render, robot, camera)
        # Dropped ones lie in reference cycles, at 100 MiB each, which Python seldom looks for.
        gc.collect()
        self._env = env = stock_env(task, robot)
        from allweather.envs.mujoco.renderer import Renderer

        self.name = f"robosuite-{task.lower()}"
        self.size = size or (SIDE, SIDE)
        self.action_size: int = env.action_dim
        self.step_seconds: float = env.control_timestep
        self.physics, self._robot = env.sim, env.robots[0]
        self._model, self._data = model, data = env.sim.model._model, env.sim.data._data
        bodies = [model.body(body).name for body in model.geom_bodyid]
        arm, furniture, room = (
            np.array([name.startswith(prefixes) for name in bodies])
            for prefixes in (("robot0", "gripper0"), ("table", "fixed_mount0"), "world")
        )
        staging = Staging(furniture | room, room, arm, hidden_groups=(0,), mesh_cell=MESH_CELL)
        view, fast = model.cam(camera).id, render == "fast"
        self._renderer = Renderer(model, data, view, self.size, fast, (task, robot), staging)
        self.reset(0)

    def _reset(self, seed: int) -> None:
        # In place, since the sampler of the objects' places holds the same generator.
        self._env.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        self._env.reset()

    def _step(self, action: np.ndarray) -> float:
        """robosuite's step, less the observations and look-ups of each of its 25 substeps."""
        import mujoco

        env, model, data = self._env, self._model, self._data
        mujoco.mj_step1(model, data)
        env._pre_action(action, policy_step=True)
        mujoco.mj_step2(model, data)
        # The IIWA's and the XArm7's goals are set in a frame that turns with their first joint.
        if model.body_weldid[model.site("robot0_right_center").bodyid[0]]:
            hold: Callable[[], None] = functools.partial(env._pre_action, action, policy_step=False)
        else:
            hold = _goal_controller(self._robot, model, data)
        for _ in range(round(env.control_timestep / env.model_timestep) - 1):
            mujoco.mj_step1(model, data)
            hold()
            mujoco.mj_step2(model, data)
        return float(env.reward(action))

    def facts(self) -> dict[str, Any]:
        return {"success": bool(self._env._check_success())}

    def script(self) -> Script | None:
        if self._robot.name != "Panda":
            return None
        return LiftScript() if self.name == "robosuite-lift" else DoorScript()

    def state(self) -> np.ndarray:
        env, robot, data = self._env, self._robot, self._data
        grip = data.site(robot.eef_site_id["right"])
        if self.name == "robosuite-lift":
            target, pose = data.xpos[env.cube_body_id], data.xquat[env.cube_body_id]
        else:
            target, pose = env._handle_xpos, data.qpos[[env.hinge_qpos_addr, env.handle_qpos_addr]]
        fingers = data.qpos[robot._ref_gripper_joint_pos_indexes["right"]]
        speeds = data.qvel[robot._ref_gripper_joint_vel_indexes["right"]]
        opening = np.array([np.abs(fingers).sum(), np.sign(fingers) @ speeds])
        joints = data.qpos[robot._ref_joint_pos_indexes], data.qvel[robot._ref_joint_vel_indexes]
        parts = grip.xpos, grip.xmat, target - grip.xpos, opening, pose, *joints
        return np.concatenate(parts, dtype=np.float32)

    def positions(self) -> np.ndarray:
        visible = np.ones(len(self.state()), bool)
        visible[OPENING_SPEED] = False
        visible[-len(self._robot._ref_joint_vel_indexes) :] = False
        return visible


def _goal_controller(robot: Any, model: Any, data: Any) -> Callable[[], None]:
    """Returns what sets the torques that pull the hand to the controller's present goal.

    This is robosuite's operational space control (Khatib 1987) for a fixed base, on its formulas.
    """
    import mujoco
    from robosuite.utils import control_utils as formulas

    osc = robot.part_controllers["right"]
    goal = osc.origin_pos + osc.origin_ori @ osc.goal_pos
    goal_axes = osc.origin_ori @ osc.goal_ori
    site = model.site(osc.ref_name).id
    at, axes = data.site_xpos[site], data.site_xmat[site].reshape(3, 3)
    dofs, motors = _span(osc.qvel_index), _span(robot._ref_actuators_indexes_dict["right"])
    q, dq = data.qpos[_span(osc.qpos_index)], data.qvel[dofs]
    gravity, torques = data.qfrc_bias[dofs], data.ctrl[motors]
    low, high = model.actuator_ctrlrange[motors].T
    jacobians, masses = np.empty((6, model.nv)), np.empty((model.nv, model.nv))
    mass_args = (masses, data.qM) if hasattr(data, "qM") else (data, masses)  # see `compat`

    def hold() -> None:
        mujoco.mj_jacSite(model, data, jacobians[:3], jacobians[3:], site)
        mujoco.mj_fullM(model, *mass_args)
        J, M = jacobians[:, dofs].copy(), masses[dofs, dofs].copy()
        error = np.concatenate([goal - at, formulas.orientation_error(goal_axes, axes)])
        desired = osc.kp * error - osc.kd * (J @ dq)
        _, linear, angular, nullspace = formulas.opspace_matrices(M, J, J[:3], J[3:])
        wrench = np.concatenate([linear @ desired[:3], angular @ desired[3:]])
        posture = formulas.nullspace_torques(M, nullspace, osc.initial_joint, q, dq)
        np.minimum(np.maximum(J.T @ wrench + gravity + posture, low), high, out=torques)

    return hold


def _span(indices: list[int]) -> slice:
    assert list(indices) == list(range(indices[0], indices[-1] + 1))
    return slice(indices[0], indices[-1] + 1)
