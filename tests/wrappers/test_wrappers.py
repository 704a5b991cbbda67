import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_equal

import allweather as aw

RGB = spaces.Box(0, 255, (16, 24, 3), np.uint8)
ROBOT = spaces.Dict(
    front=RGB,
    arm=spaces.Dict(wrist=spaces.Box(0, 1, (3, 12, 12)), joints=spaces.Box(-1, 1, (7,))),
    depth=spaces.Box(0, 1, (16, 24, 1)),
    segmentation=RGB,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")


class Camera(gym.Env):
    """Someone else's environment, which hands out the same buffer and info at every step."""

    action_space, observation_space = spaces.Discrete(2), RGB

    def __init__(self):
        self.buffer, self.info = np.full(RGB.shape, 100, np.uint8), {"theirs": 1}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.buffer, self.info

    def step(self, action):
        return self.buffer, 1.0, True, False, self.info


def test_corrupt_wraps_any_environment():
    env = aw.Corrupt(Camera(), suite="vdcs")
    first, info = env.reset(seed=3)
    second, reward, *_ = env.step(0)
    assert (env.observation_space, info["theirs"], reward) == (RGB, 1, 1)
    assert (env.unwrapped.buffer == 100).all()
    assert env.unwrapped.info == {"theirs": 1}
    assert_equal([first, second], list(aw.Stream("vdcs", 3)(np.stack([Camera().buffer] * 2))))
    assert env.transform.streams[0][""].suite.name == "vdcs"


def test_an_inner_autoreset_starts_an_episode(film):
    inside = aw.Corrupt(gym.wrappers.Autoreset(film()))
    outside = gym.wrappers.Autoreset(aw.Corrupt(film()))
    assert_equal(inside.reset(seed=0), outside.reset(seed=0))
    for _ in range(10):
        assert_equal(inside.step(0), outside.step(0))


def test_each_camera_has_its_own_stream_and_the_rest_is_untouched(film):
    env = aw.Corrupt(film(ROBOT), "gaussian_noise")
    obs, info = env.reset(seed=1)
    clean = env.unwrapped.obs
    assert_equal(clean, film(ROBOT).reset(seed=1)[0])
    assert env.observation_space == ROBOT
    assert obs in ROBOT
    assert_equal(obs["front"], aw.Stream("gaussian_noise", 1, camera="front")(clean["front"]))
    assert np.abs(obs["arm"]["wrist"] - clean["arm"]["wrist"]).mean() > 0.02
    assert_equal(obs["arm"]["joints"], clean["arm"]["joints"])
    assert_equal([obs["depth"], obs["segmentation"]], [clean["depth"], clean["segmentation"]])
    assert info["corruption"] == {"front": "gaussian_noise", "arm/wrist": "gaussian_noise"}
    assert info["severity"]["front"] != info["severity"]["arm/wrist"]


def test_one_chosen_camera_is_corrupted_as_a_plain_frame_is(film):
    env = aw.Corrupt(film(ROBOT), "rain", cameras="front")
    obs, info = env.reset(seed=1)
    assert_equal(obs, env.unwrapped.obs | {"front": aw.Stream("rain", 1)(env.render()["front"])})
    assert info["corruption"] == "rain"


def test_a_camera_in_a_tuple(film):
    env = aw.Corrupt(film(spaces.Tuple([spaces.Discrete(9), RGB])), "rain")
    obs, (number, frame) = env.reset(seed=1)[0], env.unwrapped.obs
    assert_equal(obs, (number, aw.Stream("rain", 1)(frame)))


@pytest.mark.parametrize(
    ("space", "options", "fix"),
    [
        (ROBOT, {"cameras": ["fornt"]}, "Did you mean front"),
        (ROBOT, {"cameras": []}, "is empty"),
        (ROBOT, {"cameras": ["arm/joints"]}, "Camera 'arm/joints'.*not that of a usual image"),
        (ROBOT, {"layout": {"top": "HWC"}}, "Unknown camera"),
        (spaces.Dict(a=RGB, b=spaces.Discrete(2)), {"cameras": "b"}, "must be a Box"),
        (spaces.Dict(ir=spaces.Box(0, 1, (16, 24))), {}, r"cameras=\['ir'\]"),
        (spaces.Dict(a=spaces.Box(0, 1, (9, 16, 24))), {}, "Camera 'a'.*layout="),
        (RGB, {"cameras": "front"}, "Only a Dict"),
        (RGB, {"size": 64}, "Leave it out"),
        (RGB, {"suite": "color-hard"}, "allweather.make"),
    ],
)
def test_bad_arguments(film, space, options, fix):
    with pytest.raises(aw.InputError, match=fix):
        aw.Corrupt(film(space), **options)


def test_what_is_no_environment_or_no_adapter_is_refused(film):
    with pytest.raises(aw.InputError, match=r"gymnasium\.make"):
        aw.Corrupt("Pendulum-v1")
    with pytest.raises(aw.InputError, match=r"Adapter\.load"):
        aw.Adapt(film(), "dmc")


def test_nested_corruptions_are_joined(film):
    def report(space, *layers):
        env = film(space)
        for suite, cameras in layers:
            env = aw.Corrupt(env, suite, cameras=cameras)
        info = env.reset(seed=0)[1]
        return info["corruption"], info["severity"]

    strong, weak, clean = ("haze@0.9", None), ("rain@0.2", None), ("clean", None)
    severity = report(RGB, strong)[1]
    assert report(RGB, strong, weak) == ("haze+rain", severity)
    assert report(RGB, clean, strong, clean) == ("haze", severity)
    assert report(RGB, clean, clean) == ("clean", 0)
    names = report(ROBOT, strong, ("rain", "front"))[0]
    assert names == {"front": "haze+rain", "arm/wrist": "haze"}


def test_the_truth_moves_with_a_shaken_frame(film, play):
    rows = play(aw.Corrupt(film(masks=True), "camera_shake@1"))
    for obs, info in rows:
        assert_equal(info["clean"], obs)
    still = play(film(masks=True))
    assert any((a["mask"] != b["mask"]).any() for (_, a), (_, b) in zip(rows, still, strict=True))


@pytest.mark.parametrize("mask", [None, lambda obs, info: obs[..., 0] > 127])
def test_a_background_is_swapped_behind_the_mask(film, mask):
    env = aw.Corrupt(film(masks=mask is None), "video-hard", mask=mask)
    obs, info = env.reset(seed=0)
    clean = env.unwrapped.obs
    kept = clean[..., 0] > 127
    assert_equal(obs[kept], clean[kept])
    assert (obs[~kept] != clean[~kept]).mean() > 0.9
    assert (info["corruption"], info["clip"]) == ("video-hard", env.transform.streams[0][""].clip)


def test_masks_by_camera(film):
    masks = {"a": np.ones((16, 24), bool), "b": np.zeros((16, 24), bool)}
    env = aw.Corrupt(film(spaces.Dict(a=RGB, b=RGB)), "video-hard", mask=lambda obs, info: masks)
    obs, info = env.reset(seed=0)
    assert_equal(obs["a"], env.unwrapped.obs["a"])
    assert (obs["b"] != env.unwrapped.obs["b"]).mean() > 0.9
    assert set(info["clip"]) == {"a", "b"}


@pytest.mark.parametrize(
    ("space", "mask", "fix"),
    [
        (RGB, None, "mask="),
        (RGB, np.ones((4, 4)), r"shape \(16, 24\)"),
        (spaces.Dict(a=RGB, b=RGB), np.ones((16, 24)), "masks by camera"),
    ],
)
def test_a_background_needs_a_mask(film, space, mask, fix):
    with pytest.raises(aw.InputError, match=fix):
        aw.Corrupt(film(space), "video-hard", mask=mask).reset()


@pytest.mark.parametrize(("size", "shape"), [(None, (500, 500, 3)), ((32, 48), (32, 48, 3))])
def test_a_state_only_environment_is_seen_through_render(size, shape):
    env = aw.Corrupt(gym.make("Pendulum-v1", render_mode="rgb_array"), "haze", size=size)
    obs = env.reset(seed=0)[0]
    assert obs.shape == env.observation_space.shape == shape
    assert_equal(env.render(), obs)
    assert_equal(gym.make(env.spec).reset(seed=0)[0], obs)
    if size is None:
        assert_equal(obs, aw.Stream("haze", 0)(env.unwrapped.render()))


def test_without_a_render_mode_the_error_names_it():
    with pytest.raises(aw.InputError, match='render_mode="rgb_array"'):
        aw.Corrupt(gym.make("Pendulum-v1"))


def test_check_env(film, tiny_adapter):
    pendulum = gym.make("Pendulum-v1", render_mode="rgb_array")
    pendulum.metadata = pendulum.metadata | {"render_modes": ["rgb_array"]}
    stacked = gym.wrappers.FrameStackObservation(film(), 3)
    check_env(aw.Adapt(aw.Corrupt(pendulum, size=32), tiny_adapter))
    for env in (film(ROBOT), stacked):
        check_env(aw.Adapt(aw.Corrupt(env), tiny_adapter), skip_render_check=True)


def test_a_pickled_environment_carries_on(film, tiny_adapter):
    env = aw.Adapt(aw.Corrupt(gym.wrappers.FrameStackObservation(film(), 3)), tiny_adapter)
    env.reset(seed=0)
    assert_equal(pickle.loads(pickle.dumps(env)).step(0), env.step(0))


def test_adapt_repairs_each_frame(tiny_adapter):
    env = aw.make("walker-walk", "rain")
    adapted = aw.Adapt(env, tiny_adapter)
    assert adapted.observation_space == env.observation_space
    assert_equal(adapted.reset(seed=0)[0], tiny_adapter(env.reset(seed=0)[0]))


def test_a_recorder_gets_what_the_agent_saw(tiny_adapter):
    corrupted = aw.make("walker-walk", "snow")
    for env in (corrupted, aw.Adapt(corrupted, tiny_adapter)):
        env.reset(seed=0)
        assert_equal(env.step(np.ones(6))[0], env.render())


def test_adapt_flags_another_task(tiny_adapter, caplog):
    aw.Adapt(aw.make("fish-swim"), tiny_adapter)
    assert "not on fish-swim" in caplog.text
