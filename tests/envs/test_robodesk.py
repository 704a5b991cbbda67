import numpy as np
import pytest
from PIL import Image

import allweather as aw
from allweather.corruptions.backgrounds import open_clips
from allweather.envs.make import find_task, task_name
from allweather.envs.registry import DISTRACTORS
from allweather.envs.robodesk import noise
from allweather.envs.robodesk.simulator import reward, stock_robodesk
from allweather.envs.task import EnvConfig

QUIET = dict.fromkeys(DISTRACTORS, False)


def make_state_env(task, action_repeat=None):
    return find_task(task).make(EnvConfig(action_repeat=action_repeat, pixels=False))


def press(state):
    """Moves the closed hand over the green button, and then down."""
    above = 0 if np.hypot(*state[:2]) < 0.03 else 0.12
    return np.r_[(40 * (state[:3] + np.array([0, 0, above]))).clip(-1, 1), 0, -1]


@pytest.mark.parametrize(
    ("green", "distance", "q", "expected"),
    [
        (0.4, 0.2, 0.0, 0.2 + 0.2),
        (0.4, 0.2, -0.00453, 0.4),
        (0.8, 0.04, -0.0046, 0.4 + 0.24 + 0.25),
        (0.0, 1.7, 0.0, 0.0),
        (1.0, 0.0, -0.005, 1.0),
    ],
)
def test_the_reward_by_hand(green, distance, q, expected):
    assert reward(green, distance, q) == pytest.approx(expected)


def test_the_tv_and_the_indicators_by_hand():
    picture = np.array([[[10.0, 55.0, 30.0]]])
    greens = [noise.greened(picture, b)[0, 0].tolist() for b in (-1, 1, 2)]
    assert greens == [[10, 55, 30], [10, 205, 30], [10, 255, 30]]
    assert noise.opacity(np.array([-1, 0, 0.12, 1])) == pytest.approx([-1, -0.32, 0.4, 1])
    spot = np.full((5, 5, 3), 127, np.uint8)
    spot[2, 2] = 147  # 27.4 above the rest, once the contrast is raised
    assert noise.enhanced(spot)[2, :3, 0] == pytest.approx([127, 127 - 13.7, 127 + 82.2])


def test_the_video_scrolls_a_pixel_a_step():
    class Still:
        name = staticmethod(str)

        def open(self, number, size):
            frame = np.random.default_rng(number).integers(256, size=(*size, 3), dtype=np.uint8)
            return lambda step: frame

    video = noise.Television(np.random.default_rng(0), Still())
    first = video.picture()
    video.advance()
    assert first.shape == (60, 120, 3)
    assert not np.array_equal(first[:, :60], first[:, 60:])
    assert np.array_equal(video.picture(), np.roll(first, 1, axis=1))


def test_each_half_of_the_tv_has_a_pool_of_its_own():
    played = set()

    class Watched:
        name = staticmethod(str)

        def open(self, number, size):
            return lambda step: played.add((number, step)) or np.zeros((2, 2, 3))

    for seed in range(2):
        video = noise.Television(np.random.default_rng(seed), Watched())
        for _ in range(1000):
            video.advance(), video.picture()
    assert played == {(number, step) for number in range(8) for step in range(250)}


@pytest.mark.sims
def test_the_true_state_comes_with_the_tvs_picture_before_it_is_greened():
    infos = [
        aw.make("robodesk-tv", size=16, state=True, **switches).reset(seed=0)[1]
        for switches in ({}, {"button": np.False_}, {"video": False})
    ]
    assert infos[0]["background"].shape == (8, 8, 3)
    assert np.array_equal(infos[0]["background"], infos[1]["background"])
    assert "background" not in infos[2]


def test_the_distractors_statistics():
    def trace(kind, read):
        distractor = kind(np.random.default_rng(0))
        return np.array([distractor.advance() or read(distractor) for _ in range(4000)])

    # The drift settles at a deviation of √((1 − κ) / (1 + κ)) = 0.101.
    error = trace(noise.ButtonNoise, lambda b: b.error)[300:]
    assert error.std() == pytest.approx(np.hypot(0.295 * 0.101, 0.0125), rel=0.15)
    steps = np.diff(trace(noise.Swing, lambda s: s.angle), axis=0)
    assert steps.mean(0) == pytest.approx([0.0745, 0.0333, 0.0192], rel=0.04)
    light = trace(noise.Flicker, lambda f: f.diffuse)
    periods = 4000 / (1 + np.abs(np.fft.rfft(light, axis=0))[1:].argmax(0))
    assert periods == pytest.approx([94.2, 33.3, 17.8], rel=0.02)
    reach = np.linalg.norm(trace(noise.Jitter, lambda j: j.p), axis=-1)
    assert 0.04 < reach.mean() < 0.075 < reach.max() < 0.2


@pytest.mark.sims
def test_pressing_the_button_turns_the_tv_green_and_pays():
    env, rng = make_state_env("robodesk-tv"), np.random.default_rng(0)
    totals = {}
    for name, act in {"script": press, "random": lambda _: rng.uniform(-1, 1, 5)}.items():
        state, totals[name] = env.reset(seed=0)[0], 0
        for _ in range(300):
            state, earned, *_ = env.step(act(state))
            totals[name] += earned
        if name == "script":
            assert env.simulator.tv[..., 1].min() > 150
            frame = env.simulator.draw_full().astype(int)
            screen = frame[12:28, 58:80].mean((0, 1))
            assert screen[1] > 200
            assert screen[1] > screen[[0, 2]].max() + 30
    assert totals["script"] > 1.4 * totals["random"]


@pytest.mark.sims
def test_a_step_pays_the_formula_on_the_live_state():
    env = aw.make("robodesk-tv", action_repeat=1, size=16, **QUIET)
    env.reset(seed=0)
    earned, named = env.step(np.zeros(5))[1], env.unwrapped.physics.named.data
    distance = np.linalg.norm(named.xpos["green_button"] - named.site_xpos["end_effector"])
    green = env.unwrapped.simulator.tv[..., 1].mean() / 255
    assert 0.49 < green < 0.6
    assert earned == pytest.approx(0.5 * green + 0.25 * (1 - distance))


@pytest.mark.sims
def test_the_physics_are_the_packages():
    ours, theirs, rng = make_state_env("robodesk-tv", 1), stock_robodesk(), np.random.default_rng(0)
    ours.reset(seed=0)
    with theirs.physics.reset_context():
        theirs.physics.data.qpos[:] = theirs.physics_copy.data.qpos[:] = ours.physics.data.qpos
    for action in rng.uniform(-1, 1, (20, 5)):
        ours.step(action), theirs.step(action)
    np.testing.assert_allclose(ours.physics.data.qpos, theirs.physics.data.qpos, atol=1e-6)


@pytest.mark.sims
def test_each_distractor_has_a_switch_and_none_moves_the_arm():
    def play(**switches):
        env = aw.make("robodesk-tv", size=48, state=True, **switches)
        env.reset(seed=1)
        frame, *_, info = [env.step(np.ones(5)) for _ in range(2)][-1]
        return frame.tobytes(), info["state"].tobytes()

    runs = [play(**QUIET), *(play(**QUIET | {name: True}) for name in DISTRACTORS)]
    frames, states = map(set, zip(*runs, strict=True))
    assert (len(frames), len(states)) == (6, 1)


@pytest.mark.sims
def test_two_desks_do_not_share_a_tv():
    first, second = (aw.make("robodesk-tv", size=48) for _ in range(2))
    frame = first.reset(seed=0)[0]
    second.reset(seed=1)
    assert np.array_equal(first.unwrapped.render(), frame)


@pytest.mark.sims
@pytest.mark.usefixtures("short_episodes")
def test_training_and_evaluation_show_different_clips(tmp_path, monkeypatch):
    for number in range(12):
        (tmp_path / "clips" / f"c{number}").mkdir(parents=True)
        for step in range(2):
            picture = Image.new("RGB", (16, 16), (20 * number, 9 * step, 0))
            picture.save(tmp_path / "clips" / f"c{number}" / f"{step}.png")
    folder, shown, start = tmp_path / "clips", set(), noise.Television.__init__
    splits = {s: {open_clips(folder, s).name(n) for n in range(12)} for s in ("train", "test")}

    def watched(video, rng, clips):
        start(video, rng, clips)
        shown.update(video.name.split("|") if clips.source != "built-in" else ())

    monkeypatch.setattr(noise.Television, "__init__", watched)
    options = {"size": 24, "backgrounds": folder}
    aw.train("drqv2", "robodesk-tv", tmp_path / "run", preset="debug", env_steps=48, **options)
    assert shown
    assert shown <= splits["train"]
    shown.clear()
    result = aw.evaluate(
        "robodesk-tv", tmp_path / "run", suites=[], episodes=1, out=tmp_path / "e", **options
    )
    assert set(result.rows[0]["clip"].split("|")) <= shown <= splits["test"]
    assert result.rows[0]["split"] == "test"
    assert task_name("allweather/robodesk-tv-v0") == "robodesk-tv"
    assert not splits["train"] & splits["test"]
