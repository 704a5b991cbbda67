"""What the page and the terminal say of faults, the decision and latency, and what clips show."""

import base64
import dataclasses
import inspect
import io
import itertools
import re
import shlex
import shutil

import av
import gymnasium as gym
import numpy as np
import pytest

import allweather as aw
from allweather.cli import COMMANDS, output
from allweather.envs.external.task import ENV_OPTIONS
from allweather.envs.make import find_task
from allweather.evaluation import clips, latency
from allweather.evaluation.film import Film, shoot, side_by_side
from allweather.evaluation.protocol import plan_protocol
from allweather.reporting import evaluation_faults as faults
from allweather.reporting.evaluation_clips import playback
from allweather.reporting.evaluation_page import describe_latency


class Lamp(gym.Env):
    """Pays 1 for naming the side of a lamp, which two cameras of unlike sizes show."""

    metadata = {"render_fps": 2}  # noqa: RUF012
    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        front=gym.spaces.Box(0, 255, (16, 16, 3), np.uint8),
        wrist=gym.spaces.Box(0, 255, (8, 16, 3), np.uint8),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        paid = bool(action == self.side)
        return self.observe(), float(paid), False, False, {"is_success": paid}

    def observe(self):
        self.side = int(self.np_random.integers(2))
        frame = np.zeros((16, 16, 3), np.uint8)
        frame[:, 8 * self.side :][:, :8] = 200
        return {"front": frame, "wrist": frame[:8].copy()}


def look(obs):
    return int(obs["front"][:, 8:].mean() > 100)


def gain(frame):
    return np.uint8(frame > 0) * 200


def black(frame):
    return 0 * frame


@pytest.fixture(autouse=True)
def _suites():
    aw.register_operator("dim", lambda frame, severity, rng: frame // 4)
    aw.register_operator("tint", lambda frame, severity, rng: frame * 0.9)
    aw.register_operator("fade", lambda frame, severity, rng: frame * 0.8)
    aw.register_suite("mix", ["tint", "dim@0.7", "fade"])
    aw.register_suite("either", ["tint", "dim"], stay=1)


def evaluate(out, adapter=None, task=Lamp, policy=look, **options):
    options = {"suites": ["mix"], "episodes": 6, "max_steps": 20, "video": False} | options
    return aw.evaluate(task, policy, adapter, out=out, **options)


def texts(table):
    return [[cell.text for cell in row] for row in table.rows]


def films(result, clip):
    names = result.about["clips"][clip]["films"].values()
    return [Film.load(result.report.parent / "films" / name) for name in names]


@pytest.mark.usefixtures("no_page")
def test_a_mix_names_the_fault_that_does_most_damage_alone(tmp_path):
    result = evaluate(tmp_path, gain, episodes=8, max_steps=40, cameras=["front"])
    (ranking,) = faults.rank_within_suites(result)
    assert ranking.finding == "Under mix, most reward is lost after frames with dim."
    assert ranking.command == "aw.evaluate(..., suites=['mix', 'tint', 'dim@0.7', 'fade'])"
    env, lost = aw.Corrupt(Lamp(), "mix", cameras=["front"]), []
    for row in result.score("mix").rows:
        obs, info = env.reset(seed=row["env_seed"])
        for _ in range(40):
            is_dim = info["corruption"] == "dim"
            obs, reward, _, _, info = env.step(look(obs))
            lost += [1 - reward] if is_dim else []
    assert texts(ranking.table) == [
        ["dim", f"{np.mean(lost):.3f}", "0.000"],
        ["fade", "0.000", "0.000"],
        ["tint", "0.000", "0.000"],
    ]

    shutil.rmtree(tmp_path / "steps")
    (ranking,) = faults.rank_within_suites(result)
    assert (ranking.table, "cannot be ranked" in ranking.finding) == (None, True)


@pytest.mark.usefixtures("no_page")
def test_faults_that_were_run_alone_are_ranked_with_both_sides_on_a_row(tmp_path):
    result = evaluate(tmp_path, gain, suites=["tint", "mix", "dim@0.7", "fade"], episodes=2)
    rows = texts(faults.rank_suites(result).table)
    dim = result.score("dim@0.7").recovery.value
    assert rows[0] == ["dim@0.7", f"{dim:z.0%}", "100%"]
    assert [row[0] for row in rows[1:]] == ["mix", "clean", "tint", "fade"]
    assert not list(faults.rank_within_suites(result))


@pytest.mark.usefixtures("no_page")
def test_faults_that_last_an_episode_are_scored_on_their_episodes(tmp_path):
    result = evaluate(tmp_path, suites=["either"], cameras=["front"], episodes=8)
    (ranking,) = faults.rank_within_suites(result)
    random = np.array([row["return"] for row in result.rows if row["baseline"]])
    returns = np.array(result.score("either").returns)
    dim = returns < 20
    share = (returns - random)[dim].mean() / (20 - random)[dim].mean()
    assert texts(ranking.table) == [
        ["dim", str(dim.sum()), f"{share:z.0%}"],
        ["tint", str(8 - dim.sum()), "100%"],
    ]


def test_harm_comes_first_in_red_and_fails_harden(tmp_path, capsys, monkeypatch):
    result = evaluate(tmp_path, black, fail_under=0.5)
    page = result.report.read_text()
    assert re.search(r'<header>\s*<div class="answer do-not-deploy">\s*<h1>Do not deploy<', page)
    assert "<code>--fail-under 0.5</code> failed" in page
    sections = "What breaks the policy", "latency</h2>", "Success at any step", "The worst episode"
    assert sorted(sections, key=page.index) == list(sections)

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    ungated = dataclasses.replace(result, failures=[])
    assert output.show_hardened(ungated) == 1
    printed = capsys.readouterr().out
    assert printed.startswith("\x1b[1;31mDo not deploy.")
    assert "Adapter:" not in printed
    assert output.show_evaluation(ungated) == 0
    assert output.show_hardened(dataclasses.replace(ungated, decision="deploy")) == 0
    assert f"Adapter: {tmp_path / 'adapter.safetensors'}" in capsys.readouterr().out


def test_clips_show_what_each_camera_gave_the_policy_in_real_time(tmp_path):
    result = evaluate(tmp_path, black, suites=["tint"], episodes=3, max_steps=6, video=True)
    shown = [(clip["suite"], clip["as_scored"]) for clip in result.about["clips"]]
    assert shown == [("tint", True), ("clean", True), ("tint", True)]
    *_, worst = films(result, -1)
    assert worst.rewards.sum() == min(result.score("tint", adapted=True).returns)
    sizes = [view["output"].shape for view in worst.cameras.values()]
    assert sizes == [(7, 16, 16, 3), (7, 8, 16, 3)]
    page = result.report.read_text()
    assert "in real time (2 steps a second)" in page
    with av.open(io.BytesIO(base64.b64decode(re.search('mp4;base64,(.*?)"', page)[1]))) as video:
        assert video.duration / av.time_base == 7 / 2
        picture = next(video.decode(video=0)).to_ndarray(format="rgb24")
    for y in (200, 400):  # across each camera's row
        clean, tinted, adapted = (picture[y, 20 + 232 * i :][:200].max().item() for i in range(3))
        assert (clean, tinted, adapted) == pytest.approx((200, 180, 0), abs=8)


@pytest.mark.parametrize(
    ("rate", "stride", "fps", "text"),
    [
        (0.5, 1, 0.5, "in real time (0.5 steps"),
        (500, 1, 50, "10 times slower"),
        (500, 16, 31.25, "in real time"),
        (16, 8, 4, "2 times faster"),
        (None, 2, 20, "at 40 steps a second, as the environment gives no rate"),
    ],
)
def test_a_clip_plays_in_real_time_or_says_the_factor(rate, stride, fps, text):
    speed = playback(rate, stride)
    assert (speed.fps, speed.text[: len(text)]) == (fps, text)


@pytest.mark.usefixtures("no_page")
def test_a_long_worst_episode_is_kept_whole_in_fewer_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "MAX_FRAMES", 64)
    result = evaluate(tmp_path, episodes=1, max_steps=201, video=True)
    _, worst = films(result, -1)
    assert worst.steps.tolist() == [*range(0, 201, 4), 201]
    assert worst.rewards.sum() == result.score("mix").returns[0]


@pytest.mark.usefixtures("no_page")
def test_a_replay_that_goes_otherwise_is_not_passed_off_as_the_scored_run(tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "MAX_FILM_PIXELS", 1)
    monkeypatch.setattr(clips, "shoot", lambda p, c, n, _, w, whole: shoot(p, c, n, 99, w, whole))
    result = evaluate(tmp_path, suites=["dim"], episodes=1, video=True)
    assert [clip["as_scored"] for clip in result.about["clips"]] == [True, False]


def skipping(env):
    front = env.observation_space["front"]
    env = gym.wrappers.TransformObservation(env, lambda obs: obs["front"], front)
    return gym.wrappers.GrayscaleObservation(gym.wrappers.MaxAndSkipObservation(env, 4))


def test_a_frame_skip_slows_the_film_and_adds_up_the_latency(monkeypatch):
    task = find_task(Lamp, {"max_steps": 12}, skipping)
    protocol = plan_protocol(task, "random", aw.Adapter.load(black))
    film = shoot(protocol, protocol.condition("tint", adapted=True), 3)
    (given,) = film.inputs.values()
    assert (film.fps, film.steps.tolist(), given["frames"].max()) == (2 / 4, [0, 1, 2, 3], 0)

    clock = type("Clock", (), {"perf_counter": itertools.count(step=0.01).__next__})
    monkeypatch.setattr(latency, "time", clock)
    found = latency.measure_latency(protocol, "tint")
    assert describe_latency(found) == (
        "The adapter takes 40 ms a step for 2 cameras, 2% of the 2000 ms that a step of the "
        "environment lasts."
    )
    assert "would not keep up" in describe_latency(dataclasses.replace(found, step_ms=39))


def test_held_frames_are_filmed_and_marked():
    protocol = plan_protocol(find_task("cartpole-swingup"), "reference", "dmc")
    condition = protocol.condition("vdcs", adapted=True)
    confidence = shoot(protocol, condition, 12).columns["confidence"]
    rule = dataclasses.replace(protocol.fallback, fallback="hold", threshold=float(confidence[0]))
    film = shoot(dataclasses.replace(protocol, fallback=rule), condition, 12)
    held = film.columns["fallback"] == "hold"
    first = held.argmax()
    assert first > 0
    assert np.array_equal(film.columns["output"][first], film.columns["output"][first - 1])
    marked = [(one == (255, 159, 28)).all(-1).sum() > 3000 for one in side_by_side({"": film})]
    assert marked == held.tolist()


@pytest.mark.usefixtures("no_page")
def test_the_command_for_each_fault_alone_parses_after_evaluate_and_harden(tmp_path):
    result = evaluate(tmp_path, gain, episodes=1, max_steps=2)
    shared = "--task 'my env:make' --policy a:b --env-kwargs g=1 h=2 --no-video --seed=3"
    for start in ("evaluate --suites x y --adapter gain", "harden --minutes 1 --widths 8 8"):
        result.about["command"] = f"allweather {start} {shared}"
        words = shlex.split(faults.single_faults_command(result, ["rain"]))
        found = COMMANDS[words[1]].parse(words[1:]).keywords
        names = "task", "adapter", "env_kwargs", "video", "seed"
        assert [found[name] for name in names] == ["my env:make", "gain", {"g": 1, "h": 2}, 0, 3]
        assert list(found["suites"]) == ["mix", "rain"]
    both = set(inspect.signature(aw.harden).parameters) & set(
        inspect.signature(aw.evaluate).parameters
    )
    flags = {name.replace("_", "-") for name in (*both, *ENV_OPTIONS)}
    assert flags - {"suites", "out"} == faults.SHARED_FLAGS
