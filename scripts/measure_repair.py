"""Measures how well adapters cut out and repair a robosuite task's frames, as its script plays.

    python scripts/measure_repair.py robosuite-door robosuite

It takes every third frame of the first 50 steps of 6 episodes of evaluation seed 2026, at 84 px.
PSNR is over the true foreground's pixels, of the input and then of the adapter's `foreground`.
"""

import sys

import numpy as np

import allweather as aw
from allweather.core.seeds import episode_seed
from allweather.envs.make import find_task
from allweather.rollout.policy import ScriptPolicy
from allweather.rollout.runner import run_episodes

SUITES = ("clean", "vdcs", "video-hard", "video-hard+vdcs")
SEEDS = [episode_seed(2026, "evaluate", number) for number in range(6)]


def watch(task, suite):
    """Returns the frames, their true foregrounds and their masks."""
    episodes = run_episodes(
        [aw.make(task, suite, size=84, masks=True, state=True) for _ in SEEDS],
        SEEDS,
        ScriptPolicy(find_task(task).require_script()),
        preprocess=lambda obs, infos: np.stack([info["state"] for info in infos]),
        record=lambda obs, info: {"x": obs, "true": info["foreground"], "mask": info["mask"]},
        max_steps=50,
    )
    columns = [episode.columns() for episode in episodes]
    return (np.concatenate([c[key][::3] for c in columns]) for key in ("x", "true", "mask"))


def psnr(frames, true, mask):
    error = np.square(frames.astype(float) - true)[mask].mean()
    return 10 * np.log10(255**2 / error) if error else np.inf


def main():
    task, *names = sys.argv[1:]
    print("suite,adapter,frames,iou,input_psnr,output_psnr")
    for suite in SUITES:
        frames, true, mask = watch(task, suite)
        for name in names:
            outputs = aw.Adapter.load(name, output="foreground").outputs(frames)
            found = outputs.mask > 0.5
            iou = np.mean((found & mask).sum((1, 2)) / (found | mask).sum((1, 2)))
            before, after = psnr(frames, true, mask), psnr(outputs.foreground, true, mask)
            print(f"{suite},{name},{len(frames)},{iou:.3f},{before:.1f},{after:.1f}", flush=True)


if __name__ == "__main__":
    main()
