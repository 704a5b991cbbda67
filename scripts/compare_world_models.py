"""Trains, scores and probes the world models, for the tables in docs/results.md.

    python scripts/compare_world_models.py FOLDER [CASE...]

Each case adds a row to FOLDER/rows.jsonl. All take an hour of one core, and finished work is kept.
"""

import sys
from pathlib import Path

import allweather as aw
from allweather.core.files import append_row, read_rows
from allweather.envs import toy

MODELS = ("belief", "denoised-mdp", "tia", "ifactor")
DIVERSE = {"suite": "video-diverse", "env_steps": 44_000, "minutes": 45}
TOY = {
    **{f"{agent}-0": (agent, {"minutes": 30}) for agent in MODELS},
    **{f"guided-{n}": ("belief", DIVERSE | {"guide": "simulator", "seed": n}) for n in (0, 1)},
    **{f"diverse-{agent}": (agent, DIVERSE) for agent in (*MODELS, "dreamerv3")},
    "symmetric": ("belief", DIVERSE | {"symmetric": True}),
    "no-reward": ("belief", DIVERSE | {"reward_shapes": False}),
    "no-kl": ("belief", DIVERSE | {"kl_shapes": False}),
}
SMALL = {"preset": "small", "device": "cpu"}


def on_toy(run):
    agent, options = TOY[run.name]
    suite = options.get("suite", "clean")
    aw.train(agent, "toy-dot", run, **SMALL, **options)
    protocol = {"suites": [suite], "episodes": 100, "seed": 2026, "video": False}
    result = aw.evaluate("toy-dot", run, out=run / "scores", **protocol)
    row = {"normalised_return": toy.normalise(result.score(suite).mean.value)}
    return row if suite == "clean" else row | probed(run, policy="random")


def on_walker(run):
    files = {split: run.parent / f"walker-{split}.h5" for split in ("train", "test")}
    for seed, (split, frames) in enumerate([("train", 16_000), ("test", 6000)]):
        if not files[split].exists():
            options = {"frames": frames, "tuples": "video-diverse", "split": split, "seed": seed}
            aw.collect("walker-walk", "reference", files[split], episode_steps=62, **options)
    settings = {"size": 32, "moments": 0, "depth": 16, "image_weight": 20.0, "reward_weight": 10.0}
    settings |= {"updates": 1500, "model_only_updates": 1500, "model_rate": 1e-3, "eval_every": 0}
    guide = "simulator" if run.name == "walker-guided" else None
    aw.train("belief", "walker-walk", run, data=files["train"], guide=guide, **SMALL, **settings)
    return probed(run, data=files["test"])


def under_vdcs(run):
    adapter = None
    if run.name == "vdcs-adapted":
        frames, adapter = run.parent / "toy.h5", run.parent / "toy-adapter"
        if not frames.exists():
            aw.collect("toy-dot", "random", frames)
        aw.fit(frames, adapter, steps=1000, device="cpu")
        adapter = aw.Adapter.load(adapter, output="foreground")
    settings = {"moments": 0, "channels": (16, 16), "env_steps": 28_000, "eval_every": 0}
    aw.train("dreamerv3", "toy-dot", run, suite="vdcs", adapter=adapter, **SMALL, **settings)
    return probed(run, policy="random", adapter=adapter, frames=5000)


def probed(run, **options):
    return {"probe": aw.probe(run, run / "probe", baselines=True, overwrite=True, **options)}


CASES = dict.fromkeys(TOY, on_toy)
CASES |= dict.fromkeys(("walker-guided", "walker-unguided"), on_walker)
CASES |= dict.fromkeys(("vdcs-bare", "vdcs-adapted"), under_vdcs)


def main():
    folder = Path(sys.argv[1])
    for name in sys.argv[2:] or CASES:
        if name not in {row["case"] for row in read_rows(folder / "rows.jsonl")}:
            row = CASES[name](folder / name)
            last = read_rows(folder / name / "metrics.jsonl")[-1]
            budget = {key: last[key] for key in ("env_steps", "updates", "seconds")}
            append_row(folder / "rows.jsonl", {"case": name, **budget, **row})
            print(name, row, flush=True)


if __name__ == "__main__":
    main()
