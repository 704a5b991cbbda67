import numpy as np
import pytest
from dm_control.mujoco import Physics
from dm_control.suite import walker
from PIL import Image

import allweather as aw
from allweather.corruptions.suites import STOCK_PALETTE, Palette, get_suite
from allweather.envs.registry import SIMULATORS

TASKS = [name for name, entry in SIMULATORS.items() if entry.family == "dm_control"]
PAPER_TASKS = [
    *("cartpole-swingup", "finger-spin", "finger-turn-hard", "hopper-stand", "hopper-hop"),
    *("cheetah-run", "walker-walk", "walker-run", "walker-stand", "cup-catch", "reacher-easy"),
]
ONE_PER_DOMAIN = list({task.split("-")[0]: task for task in reversed(TASKS)}.values())
MAGENTA = 255, 0, 255


@pytest.fixture(scope="module")
def magenta(tmp_path_factory):
    folder = tmp_path_factory.mktemp("magenta")
    Image.new("RGB", (8, 8), MAGENTA).save(folder / "0.png")
    return folder


def moved(env):
    env.reset(seed=0)
    env.reset(seed=1)
    for _ in range(3):
        obs, *_, info = env.step(np.full(env.action_space.shape, 0.5))
    return obs, info


@pytest.mark.parametrize("render", ["fast", "exact"])
@pytest.mark.parametrize("task", PAPER_TASKS)
def test_a_swap_leaves_the_foreground_and_no_sky_or_floor(task, render, magenta):
    clean, truth = moved(aw.make(task, render=render, masks=True))
    mask = truth["mask"]
    hard = moved(aw.make(task, "video-hard", render=render, backgrounds=magenta))[0]
    assert (hard[~mask] == MAGENTA).all()
    # A foot that has sunk into the floor shows once the floor is gone.
    sunk = mask & (hard != clean).any(-1)
    assert sunk.sum() <= 0.02 * mask.sum()
    assert (hard[sunk, 0] > hard[sunk, 2]).all()

    env = aw.make(task, "video-easy", render=render, backgrounds=magenta)
    easy = moved(env)[0]
    swapped = (easy == MAGENTA).all(-1)
    assert np.array_equal(easy[~swapped], clean[~swapped])
    assert not (swapped & mask).any()
    physics = env.unwrapped.physics
    physics.model.vis.quality.offsamples = 0
    sky = physics.render(84, 84, 0, segmentation=True)[..., 0] < 0
    assert (swapped != sky).mean() < 0.05  # edges, which the two draws sample differently


@pytest.mark.parametrize(
    ("task", "hide"),
    [
        ("cup-catch", "tendon_rgba"),
        ("finger-turn-hard", "site_size"),
        ("reacher-easy", "geom_size"),
    ],
)
def test_tendons_and_goal_markers_survive_a_swap(task, hide, magenta):
    env = aw.make(task, "video-hard", backgrounds=magenta)
    shown = (env.reset(seed=1)[0] != MAGENTA).any(-1).sum()
    getattr(env.unwrapped.physics.named.model, hide)[slice(None) if "cup" in task else "target"] = 0
    assert (env.unwrapped.render() != MAGENTA).any(-1).sum() < shown - 5


@pytest.mark.parametrize(
    ("task", "has_floor"), [("walker-walk", True), ("cartpole-swingup", False)]
)
@pytest.mark.parametrize("suite", ["video-uniform", "video-diverse"])
def test_grey_suites_keep_the_floor_that_is_walked_on(suite, task, has_floor):
    obs, info = aw.make(task, suite, masks=True).reset(seed=0)
    assert (obs[:8] == obs[:8, :, :1]).all()
    assert np.array_equal(obs[-4:], info["clean"][-4:]) == has_floor


@pytest.mark.parametrize("task", ONE_PER_DOMAIN)
def test_every_domain_takes_colours_and_video(task):
    for suite in ("color-hard", "video-hard"):
        obs, info = aw.make(task, suite, size=32, masks=True).reset(seed=2)
        assert info["corruption"] == suite
        assert np.abs(obs.astype(int) - info["clean"]).max() > 10


def test_the_video_moves_with_steps_not_with_renders_and_masks_change_nothing():
    env, masked = (aw.make("walker-walk", "video-hard+rain", masks=m) for m in (False, True))
    first, info = env.reset(seed=5)
    assert (info["corruption"], info["clip"]) == ("video-hard+rain", "test-5")
    assert np.array_equal(first, env.render())
    assert np.array_equal(first, masked.reset(seed=5)[0])
    assert np.array_equal(env.step(np.ones(6))[0], masked.step(np.ones(6))[0])
    env = aw.make("walker-walk", "video-hard")
    assert not np.array_equal(env.reset(seed=5)[0][:4], env.step(np.ones(6))[0][:4])


def test_repainting_equals_compiling_the_model_with_those_colours():
    palette = Palette(*np.array([[0.2, 0.9, 0.4], [0.5, 0.0, 0.35], [0.9, 0.3, 0.1]]))
    xml, assets = walker.get_model_and_assets()
    edits = {
        b'name="self" rgba=".7 .5 .3 1"': b'name="self" rgba=".2 .9 .4 1"',
        b'rgb1=".1 .2 .3" rgb2=".2 .3 .4"': b'rgb1=".5 0 .35" rgb2=".6 .1 .45"',
        b'rgb1=".4 .6 .8"': b'rgb1=".9 .3 .1"',
    }
    for old, new in edits.items():
        assets = {name: content.replace(old, new) for name, content in assets.items()}
    env = aw.make("walker-walk", render="exact").unwrapped
    stock = env.reset(seed=0)[0]
    env.simulator.repaint(palette)
    compiled = Physics.from_xml_string(xml, assets)
    with compiled.reset_context():
        compiled.set_state(env.physics.get_state())
    difference = env.simulator.draw_full(painted=True).astype(int) - compiled.render(84, 84, 0)
    assert np.abs(difference).max() <= 3  # the sky's 8-bit red is scaled by 2.25
    assert np.abs(difference).mean() < 0.5
    assert np.array_equal(env.simulator.draw_full(), stock)


@pytest.mark.parametrize(("suite", "spread"), [("color-easy", 0.1), ("color-hard", 0.2)])
def test_colours_follow_the_stated_distribution(suite, spread):
    rng = np.random.default_rng(0)
    drawn = np.array([get_suite(suite).scene.palette(rng) for _ in range(3000)])
    assert np.median(drawn, 0) == pytest.approx(np.array(STOCK_PALETTE), abs=0.015)
    assert drawn[:, 0, 1].std() == pytest.approx(spread, rel=0.05)
    assert 0 <= drawn.min() < drawn.max() <= 1


def test_each_environment_keeps_its_own_colours_all_episode():
    one, two = (
        aw.make("walker-walk", "color-hard", masks=True),
        aw.make("walker-walk", "color-hard"),
    )
    first, info = one.reset(seed=0)
    other = two.reset(seed=1)[0]
    assert np.array_equal(one.unwrapped.render(), first)
    assert np.abs(first[:4].astype(int) - other[:4]).mean() > 5
    assert np.abs(first[:4].astype(int) - one.step(np.zeros(6))[0][:4]).mean() < 3
    assert np.array_equal(info["clean"], aw.make("walker-walk").reset(seed=0)[0])
    assert np.array_equal(two.reset(seed=0)[0], first)


def test_the_mask_moves_with_a_shaken_frame():
    obs, info = aw.make("walker-walk", "camera_shake@1", "foreground", masks=True).reset(seed=0)
    still = aw.make("walker-walk", masks=True).reset(seed=0)[1]["mask"]
    bright = obs[..., 0] > 90
    assert (bright & info["mask"]).sum() / (bright | info["mask"]).sum() > 0.85
    assert (bright & still).sum() / (bright | still).sum() < 0.6
