"""Which entries are cameras, and the views and channels within one."""

import dataclasses
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Sequence
from gymnasium.wrappers import FrameStackObservation
from numpy.testing import assert_equal
from pydantic import TypeAdapter

import allweather as aw
from allweather.wrappers.cameras import Camera, find_cameras

H, W = 16, 24


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


RGB, GREY, UNIT = pixels(H, W, 3), pixels(H, W, 1), Box(0, 1, (H, W))


def beside_a_camera(name, space):
    return [camera.name for camera in find_cameras(Dict({"main": RGB, name: space}))]


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("screen", GREY),
        ("image", Box(0, 1, (H, W, 3, 3))),
        ("sensor_data/base_camera/rgb", RGB),
        ("robot0_eye_in_hand_image", RGB),
        ("birdview_image", RGB),
        ("observation.images.wrist", Box(0, 1, (3, H, W))),
        ("depth_camera_rgb", RGB),
        ("depthCamera/color", RGB),
        ("masked_rgb", RGB),
        ("pov", RGB),
        ("front_rgba", pixels(H, W, 4)),
        ("left", pixels(H, W)),
        ("grey_image", UNIT),
        ("wrist", Box(0, 1, (3, 12, 12))),
    ],
)
def test_cameras(name, space):
    assert name in beside_a_camera(name, space)


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("labels", GREY),
        ("automap", RGB),
        ("depth/front", GREY),
        ("frontDepthMap", RGB),
        ("depth_camera", Box(0, 1, (H, W, 1))),
        ("observation.images.top_depth", RGB),
        ("agentview_segmentation_instance", Box(0, 99, (H, W, 1), np.int32)),
        ("sensor_data/base_camera/position", Box(-9, 9, (H, W, 3), np.int16)),
        ("sensor_data/base_camera/normal", Box(-1, 1, (H, W, 3))),
        ("optical_flow", Box(-1, 1, (H, W, 2))),
        ("tactile_left", RGB),
        ("goal_image", RGB),
        ("occupancy_grid", pixels(H, W)),
        ("walls", Box(0, 1, (H, W), np.uint8)),
        ("image", pixels(7, 7, 3)),
        ("neighbours", Box(-1, 1, (10, 8))),
        ("features", Box(-np.inf, np.inf, (H, W))),
        ("camera_pose", Box(-1, 1, (4, 4))),
    ],
)
def test_what_is_left_alone(name, space):
    assert beside_a_camera(name, space) == ["main"]


@pytest.mark.parametrize(
    ("name", "space"),
    [
        ("thermal", UNIT),
        ("depth_camera", RGB),
        ("depth_rgb", RGB),
        ("goal_camera", RGB),
        ("rgb_depth", pixels(H, W, 4)),
        ("instance_0/rgb", RGB),
        ("camera_id_2", RGB),
        ("achieved_goal", RGB),
        ("rig", pixels(2, 3, H, W, 3)),
        ("side", pixels(2, H, W, 4)),
        ("side", pixels(H, W, 4)),
        ("side", Box(-np.inf, np.inf, (H, W, 3))),
        ("flat_image", pixels(H * W * 3)),
        ("frames", Sequence(RGB)),
    ],
)
def test_what_may_be_a_camera_is_asked_about(name, space):
    with pytest.raises(aw.InputError, match=f"{name}.*cameras="):
        beside_a_camera(name, space)
    assert len(find_cameras(Dict({"main": RGB, name: space}), "main")) == 1


def test_a_small_matrix_of_states_is_no_image():
    assert find_cameras(Box(-np.inf, np.inf, (15, 8))) == []


@pytest.mark.parametrize(
    ("shape", "layout", "split"),
    [
        ((2, H, W, 3), "VHWC", list),
        ((3, H, W, 2), "CHWV", lambda obs: list(obs.transpose(3, 1, 2, 0))),
        ((H, W, 6), "HW(VC)", lambda obs: np.split(obs, 2, -1)),
        ((2, H, W, 4), "VHWC", lambda obs: list(obs[..., :3])),
    ],
)
def test_each_view_is_a_camera(film, shape, layout, split):
    env = aw.Corrupt(film(pixels(*shape)), "rain", layout=layout)
    obs, info = env.reset(seed=0)
    views = split(env.unwrapped.obs)
    assert_equal(split(obs), [aw.Stream("rain", 0, camera=str(i))(views[i]) for i in range(2)])
    assert info["corruption"] == {"0": "rain", "1": "rain"}


def test_stacked_views_equal_stacking_afterwards(film, play):
    def rig():
        return film(Dict(rig=pixels(2, H, W, 3)))

    outside = aw.Corrupt(FrameStackObservation(rig(), 3), layout="TVHWC")
    assert_equal(play(outside), play(FrameStackObservation(aw.Corrupt(rig(), layout="VHWC"), 3)))


def test_one_view_can_be_chosen_in_a_batch(film):
    envs = gym.vector.SyncVectorEnv([lambda: film(Dict(rig=pixels(2, H, W, 3)))] * 3)
    clean = envs.reset(seed=0)[0]["rig"]
    obs = aw.Corrupt(envs, "haze", cameras="rig/1", layout="VHWC").reset(seed=0)[0]["rig"]
    assert_equal(obs[:, 0], clean[:, 0])
    assert_equal(obs[2, 1], aw.Stream("haze", 2)(clean[2, 1]))
    with pytest.raises(aw.InputError, match="Unknown camera 'rig/2'"):
        aw.Corrupt(envs, cameras="rig/2", layout="VHWC")


def test_a_fourth_channel_is_left_alone(film):
    env = aw.Corrupt(film(pixels(H, W, 4)), "haze", layout="HWC")
    obs, clean = env.reset(seed=0)[0], env.unwrapped.obs
    assert_equal(obs, np.dstack([aw.Stream("haze", 0)(clean[..., :3]), clean[..., 3]]))


def test_a_view_survives_a_policy_file():
    (camera,) = find_cameras(Dict(rig=pixels(2, H, W, 4)), "rig/1", "VHWC")
    stored = json.loads(json.dumps(dataclasses.asdict(camera)))
    assert TypeAdapter(Camera).validate_python(stored) == camera
