import gc
import threading

import mujoco
import numpy as np
import pytest
from scipy import ndimage

import allweather as aw
from allweather.envs.mujoco import gl, renderer
from allweather.envs.registry import SIMULATORS

TASKS = [name for name, entry in SIMULATORS.items() if entry.family == "dm_control"]
# The four dog gaits share one heavy model.
DISTINCT = [task for task in TASKS if task not in ("dog-stand", "dog-trot", "dog-run")]


def camera(task):
    return 2 if task.startswith("quadruped") else 0


@pytest.mark.parametrize("task", DISTINCT)
def test_exact_frames_and_masks_on_every_task(task):
    env = aw.make(task, render="exact", masks=True)
    env.reset(seed=0)
    env.reset(seed=1)  # moves targets and terrain after the first draw
    obs, *_, info = env.step(np.full(env.action_space.shape, 0.3))
    physics = env.unwrapped.physics
    assert np.array_equal(obs, physics.render(84, 84, camera(task)))
    physics.free()

    for masked in (info, aw.make(task, masks=True).reset(seed=1)[1]):
        assert np.array_equal(masked["mask"], masked["foreground"].any(-1))
        assert masked["mask"].mean() < 0.5
        assert masked["mask"].any() or task == "dog-fetch"  # whose camera rides on the ball


@pytest.mark.parametrize(
    "task", ["walker-walk", "cartpole-swingup", "reacher-easy", "finger-turn-hard", "cup-catch"]
)
def test_the_fast_mask_is_mujocos_segmentation(task):
    env = aw.make(task, masks=True)
    env.reset(seed=0)
    mask = env.reset(seed=1)[1]["mask"]
    physics = env.unwrapped.physics
    physics.model.vis.quality.offsamples = 0
    ids, kinds = physics.render(84, 84, 0, segmentation=True).transpose(2, 0, 1)
    planes = np.flatnonzero(physics.model.geom_type == int(mujoco.mjtGeom.mjGEOM_PLANE))
    objects = (ids >= 0) & ~((kinds == int(mujoco.mjtObj.mjOBJ_GEOM)) & np.isin(ids, planes))
    assert (mask & objects).sum() / (mask | objects).sum() > 0.93
    assert not (mask & ~ndimage.binary_dilation(objects, iterations=2)).any()


@pytest.mark.parametrize("task", ["walker-walk", "cartpole-swingup", "cheetah-run"])
def test_fast_is_close_to_exact(task):
    fast, exact = aw.make(task), aw.make(task, render="exact")
    errors = [fast.reset(seed=s)[0].astype(int) - exact.reset(seed=s)[0] for s in range(4)]
    assert np.abs(errors).mean() <= 1.5


def test_the_foreground_scene_is_the_foreground_of_the_full_one():
    full, info = aw.make("walker-walk", masks=True).reset(seed=0)
    foreground = aw.make("walker-walk", scene="foreground").reset(seed=0)[0]
    assert np.array_equal(foreground, info["foreground"])
    assert np.median(np.abs(full.astype(int) - foreground)[info["mask"]]) <= 1


def test_other_environments_and_renderers_leave_frames_alone():
    env = aw.make("walker-walk")
    expected = env.reset(seed=0)[0]
    model = mujoco.MjModel.from_xml_string(
        "<mujoco><worldbody><geom size='1'/></worldbody></mujoco>"
    )
    foreign = mujoco.Renderer(model, 32, 32)
    foreign.update_scene(mujoco.MjData(model))
    theirs = foreign.render()
    others = [aw.make("walker-walk"), aw.make("cheetah-run", size=64, render="exact")]
    for other in others:
        other.reset(seed=1)
        other.unwrapped.physics.render(32, 32)
        assert np.array_equal(env.reset(seed=0)[0], expected)
    assert np.array_equal(foreign.render(), theirs)
    env.render()
    foreign.close()
    others[0].close()
    del others, other
    renderer._newest.clear()
    gc.collect()
    aw.make("hopper-hop").reset()
    assert np.array_equal(env.reset(seed=0)[0], expected)


def test_environments_of_one_task_share_no_physics():
    first = aw.make("reacher-easy")
    expected = first.reset(seed=0)[0]
    first.unwrapped.physics.model.geom_rgba[:] = 1
    assert np.array_equal(aw.make("reacher-easy").reset(seed=0)[0], expected)
    assert not np.array_equal(first.unwrapped.render(), expected)


@pytest.mark.parametrize("render", ["fast", "exact"])
def test_buffers_outlive_their_environment_and_serve_any_size(render, monkeypatch):
    def frame(size):
        return aw.make("cheetah-run", size=size, render=render).reset(seed=0)[0]

    expected = {}
    for size in (32, (96, 48)):
        renderer._shared.clear()
        expected[size] = frame(size)
    monkeypatch.delattr(renderer.Renderer, "_new_buffers")
    for size, pixels in expected.items():
        assert np.array_equal(frame(size), pixels)


def test_a_texture_edited_before_the_first_draw_shows_in_that_environment_alone():
    expected = aw.make("cheetah-run").reset(seed=0)[0]
    edited = aw.make("cheetah-run")
    edited.unwrapped.physics.model.tex_data[:] //= 2
    assert edited.reset(seed=0)[0].mean() < 0.7 * expected.mean()
    assert np.array_equal(aw.make("cheetah-run").reset(seed=0)[0], expected)


def test_two_terrains_stay_apart():
    one, two = aw.make("quadruped-escape"), aw.make("quadruped-escape")
    frame = one.reset(seed=0)[0]
    two.reset(seed=1)
    assert np.array_equal(one.render(), frame)


def test_another_thread_can_draw():
    if gl.backend() != "egl":
        pytest.skip("only an EGL context moves between threads")
    env, frames = aw.make("walker-walk"), []
    expected = env.reset(seed=0)[0]
    thread = threading.Thread(target=lambda: frames.append(env.render()))
    thread.start()
    thread.join()
    assert np.array_equal(frames[0], expected)
