"""Records what a seed gives: frames, result rows, suite hashes, configs and weights.

It uses only documented names, so it runs on any release: `python record.py OUT.json [PART...]`.
"""

import hashlib
import json
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import safetensors.numpy
import torch

import allweather as aw

DMC = str(Path(__file__).absolute().with_name("dmc.safetensors"))  # as 0.1.0 shipped it
SEEDS = (0, 1, 2026)
SUITES = ["clean", "vdcs", "vdcs-release", "rain@0.9", "unseen", "camera", "color-hard", "storm"]
SUITES += ["video-easy", "video-diverse", "video-hard+vdcs"]
# video-uniform has changed since. So have three agents, which CHANGELOG.md says how to repeat.
AGENTS = ["drqv2", "svea", "tdmpc2", "dreamerv3", "ifactor", "denoised-mdp", "tia"]
IS_LATER = find_spec("allweather.corruptions.quick") is not None
AS_RELEASED = {
    "belief": {"glorot": True},
    "denoised-mdp": {"glorot": True, "beta": 0.25, "posterior_width": 16},
    "tia": {"seed_relu": True},
}


class Room(gym.Env):
    """A user's environment: a square that is pushed to the right, seen by one camera or two."""

    def __init__(self, side=84, cameras=1, discrete=False):
        self.side, self.names = side, ["front", "top"][:cameras]
        views = {name: gym.spaces.Box(0, 255, (side, side, 3), np.uint8) for name in self.names}
        self.observation_space = gym.spaces.Dict(views | {"place": gym.spaces.Box(-9, 9, (1,))})
        self.action_space = gym.spaces.Discrete(3) if discrete else gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-0.8, 0.2)
        return self.observe()

    def step(self, action):
        self.place = float(np.clip(self.place + 0.1 * np.ravel(action)[0], -1, 1))
        obs, info = self.observe()
        return obs, self.place, self.place > 0.7, False, info

    def observe(self):
        frame = np.full((self.side, self.side, 3), (20, 40, 70), np.uint8)
        left = round((self.place + 1) * 0.375 * self.side)
        frame[self.side // 4 : self.side // 2, left : left + self.side // 4] = (230, 150, 60)
        views = dict(zip(self.names, (frame, frame[::-1].copy()), strict=False))
        info = {"is_success": self.place > 0.7, "state": np.array([self.place])}
        return views | {"place": np.array([self.place], np.float32)}, info


def room(**options):
    return gym.wrappers.TimeLimit(Room(**options), 8)


def stacked_room():
    return gym.wrappers.FrameStackObservation(room(cameras=2), 3)


def blind(obs):
    return [1.0 + float(np.ravel(obs["place"])[-1])]


def seeing(obs):
    return [float(obs["front"].mean()) / 40]


def summary(arrays):
    """The `digest` repeats only on one kind of processor; the `means` hold on any."""
    arrays = [np.ascontiguousarray(array) for array in arrays]
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
    numeric = [array for array in arrays if array.dtype.kind != "S"]
    return {"digest": digest, "means": [round(float(array.mean()), 3) for array in numeric]}


def play(env, seed, steps=5):
    env.action_space.seed(seed)
    history = [env.reset(seed=seed)]
    history += [env.step(env.action_space.sample())[::4] for _ in range(steps)]
    arrays = [a for obs, _ in history for a in (obs.values() if isinstance(obs, dict) else [obs])]
    last = history[-1][1]
    arrays += [last[key] for key in ("mask", "clean", "foreground", "state") if key in last]
    told = {key: last.get(key) for key in ("corruption", "severity", "clip", "fallback")}
    return summary(arrays) | told | {"info": sorted(last)}


def config(path):
    return json.loads(Path(path).read_text())["config"]


def evaluation(name, task, policy, adapter=None, **options):
    result = aw.evaluate(task, policy, adapter, out=name, episodes=2, video=False, **options)
    return {"rows": result.rows, "verdict": result.verdict, "config": config(f"{name}/config.json")}


def episode_file(path):
    with h5py.File(path) as file:
        header = json.loads(file.attrs["allweather"])
        groups = list(file["episodes"].values())
        columns = {name: summary(group[name][()] for group in groups) for name in groups[0]}
    return {"header": header | {"provenance": None}, "columns": columns}


def weights(path):
    """Tensors are known by their values, since a format may rename them."""
    tensors = safetensors.numpy.load_file(path).values()
    return summary(sorted(tensors, key=lambda tensor: tensor.tobytes()))["digest"]


def frames():
    found = {}
    for suite in SUITES:
        env = aw.make("toy-dot", suite, masks=True, state=True)
        found |= {f"toy-dot {suite} {seed}": play(env, seed) for seed in SEEDS}
    for suite, scene in (("vdcs", "foreground"), ("color-easy", "full"), ("video-hard", "full")):
        env = aw.make("walker-walk", suite, scene, masks=True, state=True)
        found |= {f"walker-walk {suite} {seed}": play(env, seed, 2) for seed in SEEDS}
    for output in ("foreground", "restored", "masked"):
        env = aw.Adapt(aw.make("walker-walk", "vdcs"), aw.Adapter.load(DMC, output))
        found[f"walker-walk behind {output}"] = play(env, 0, 2)
    adapter = aw.Adapter.load(DMC, "restored")
    for seed in SEEDS:
        found[f"room {seed}"] = play(aw.Corrupt(stacked_room(), "vdcs"), seed)
        env = aw.Adapt(aw.Corrupt(stacked_room(), "vdcs"), adapter, fallback="hold", threshold=1)
        found[f"room behind the adapter {seed}"] = play(env, seed, 2)
    return found


def rows():
    found = {"suites": evaluation("suites", "toy-dot", "random", suites=SUITES[:2] + SUITES[3:])}
    for seed in SEEDS:
        found[f"toy-dot {seed}"] = evaluation(f"toy-{seed}", "toy-dot", "random", seed=seed)
        options = {"suites": ["vdcs", "video-hard"], "env_kwargs": {"side": 32}, "seed": seed}
        found[f"room {seed}"] = evaluation(f"room-{seed}", room, blind, **options)
    found["success"] = evaluation("success", stacked_room, blind, DMC, metric="success")
    found["pendulum"] = evaluation("pendulum", "Pendulum-v1", "random", size=32, max_steps=3)
    return found


def episodes():
    found = {}
    for seed in SEEDS[:2]:
        options = {"frames": 40, "seed": seed}
        toy = aw.collect("toy-dot", "random", f"{seed}.h5", tuples="video-diverse", **options)
        own = aw.collect(room, blind, f"r{seed}.h5", env_kwargs={"cameras": 2}, **options)
        found |= {f"toy-dot {seed}": episode_file(toy), f"room {seed}": episode_file(own)}
    return found


def control():
    """Here and below, rounding is magnified, so runs agree only on one kind of processor."""
    task, options = "cartpole-swingup", {"frames": 60, "episode_steps": 10}
    found = {
        "reference": evaluation("reference", task, "reference", DMC, suites=["video-easy+vdcs"]),
        "room": evaluation("seeing", stacked_room, seeing, DMC, severities=[0.5]),
        "collect": episode_file(aw.collect(task, "reference", "cartpole.h5", **options)),
    }
    options = {"minutes": 0.02, "episodes": 1, "video": False, "batch_size": 2, "widths": (4, 4)}
    options["experts"] = 1  # which chooses the network that the release had
    for name, task, policy in (("toy", "toy-dot", "random"), ("own", room, seeing)):
        aw.harden(task, policy, out=name, **options)
        found[f"harden {name}"] = config(f"{name}/harden.json")
    return found


def arms():
    if not find_spec("robosuite"):
        return {}
    found = {
        task: play(aw.make(task, "video-hard+vdcs", masks=True), 1, 2)
        for task in ("robosuite-lift@camera=frontview", "robodesk-tv")
    }
    options = {"frames": 20, "episode_steps": 4, "size": 32}
    found["script"] = episode_file(aw.collect("robosuite-door", "script", "door.h5", **options))
    found["rows"] = evaluation("lift", "robosuite-lift", "reference", "robosuite", suites=["clean"])
    return found


def fitting():
    data = aw.collect("toy-dot", "random", "toy.h5", frames=200, episode_steps=9)
    options = {"steps": 12, "batch_size": 4, "suites": ["vdcs", "video-hard", "color-hard"]}
    # A flag that only ACO-MoE has selects it.
    fits = {
        "compact": {"experts": 1},
        "experts": {"preset": "paper", "widths": (4, 8), "experts": 2},
    }
    found = {}
    for name, settings in fits.items():
        adapter = aw.fit(data, name, **options, **settings)
        found[name] = {"weights": weights(adapter), "config": config(f"{name}/config.json")}
        found[name]["config"]["data"] = None  # the hash of a file that holds its frame rate
    return found


def footage():
    from PIL import Image

    env = aw.make("walker-walk", size=(120, 160))
    Path("clean").mkdir()
    for seed in range(6):
        Image.fromarray(env.reset(seed=seed)[0]).save(f"clean/{seed}.png")
    aw.corrupt_files("clean", "wet", fps=10)
    aw.restore("wet", "dry", DMC, fps=10)
    aw.restore("wet", "tiled", DMC, scale=1, tile=32)
    found = {
        name: summary(np.array(Image.open(path)) for path in sorted(Path(name).glob("*.png")))
        for name in ("wet", "dry", "tiled")
    }
    return found | {"scores": aw.score("clean", DMC, "scores", frames=6).rows}


def training():
    runs = {agent: (agent, "toy-dot", {"suite": "vdcs"}) for agent in AGENTS}
    runs["distill"] = "distill", "toy-dot", {}
    runs["guided"] = "belief", "toy-dot", {"suite": "video-diverse", "guide": "simulator"}
    runs["adapted"] = "drqv2", "toy-dot", {"suite": "vdcs", "adapter": DMC, "size": 84}
    runs["room"] = "drqv2", room, {"suite": "vdcs", "adapter": DMC, "size": 32}
    runs["discrete"] = "dreamerv3", room, {"env_kwargs": {"discrete": True}, "size": 32}
    found = {}
    for name, (agent, task, options) in runs.items():
        former = AS_RELEASED.get(agent, {}) if IS_LATER else {}
        run = aw.train(agent, task, name, preset="debug", **options, **former)
        found[name] = {"weights": weights(run / "policy.safetensors")}
        found[name]["hash"] = aw.load_policy(run).hash
        found[name]["config"] = config(run / "config.json")
    options = {"frames": 160, "episode_steps": 20}
    found["probe"] = aw.probe("guided", "probe", **options)
    found["probe of a room"] = aw.probe(
        "discrete", "p", task=room, env_kwargs={"discrete": True}, **options
    )
    return found


PORTABLE = {part.__name__: part for part in (frames, rows, episodes)}
PARTS = PORTABLE | {part.__name__: part for part in (control, arms, fitting, footage, training)}


def record(part):
    """Returns one part as JSON would give it back. It writes to the current folder."""
    text = json.dumps(PARTS[part](), default=lambda value: value.tolist())
    return json.loads(text.replace(f'"{__name__}:', '"record:').replace(DMC, "dmc"))


if __name__ == "__main__":
    torch.set_num_threads(1)
    if IS_LATER:
        from allweather.corruptions.quick import QUICK

        QUICK.clear()  # they round otherwise, and test_quick.py holds them to the formulas
        os.environ["ALLWEATHER_CORES"] = "1"  # a worker would have them again
    out, recorded = Path(sys.argv[1]).absolute(), {}
    for name in sys.argv[2:] or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            recorded[name] = record(name)
    out.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")
