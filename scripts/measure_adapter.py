"""Measures an adapter's monitor, and its ONNX export, on frames that the reference policies meet.

    python scripts/measure_adapter.py dmc [SUITE...]

For each task and suite, the policy runs behind the adapter for the first 100 steps of 12 episodes
of evaluation seed 2026. A frame is bad if its mask's IoU is under 0.7. Each is repaired by itself.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from scipy.stats import mannwhitneyu

import allweather as aw
from allweather.core.seeds import episode_seed
from allweather.corruptions.suites import get_suite
from allweather.rollout.runner import run_episodes

HARDEST = "unseen-at-1"  # each of its operators at severity 1
TASKS, SUITES = ("cartpole-swingup", "walker-walk"), ("storm", "unseen", "unseen+vdcs", HARDEST)
SEEDS = [episode_seed(2026, "evaluate", number) for number in range(12)]


def watch(task, suite, adapter, session):
    """Returns a row for each frame: IoU, confidence, repair size, stray pixels, largest error."""
    rows = []

    def see(frames, infos):
        outputs, seen = adapter.outputs(frames), adapter(frames)
        found, true = outputs.mask > 0.5, np.stack([info["mask"] for info in infos])
        iou = (found & true).sum((1, 2)) / (found | true).sum((1, 2))
        size = np.abs(outputs.restored.astype(int) - frames).mean((1, 2, 3))
        error = np.abs(session.run(None, {"frames": frames})[0].astype(int) - seen).max(-1)
        stray, largest = (error > 1).mean((1, 2)), error.max((1, 2))
        rows.extend(zip(iou, outputs.confidence, size, stray, largest, strict=True))
        return seen

    hardest = [f"{mode.operator.name}@1" for mode in get_suite("unseen").modes]
    suites = itertools.cycle(hardest if suite == HARDEST else [suite])
    envs = [aw.make(task, next(suites), masks=True) for _ in SEEDS]
    list(
        run_episodes(envs, SEEDS, aw.load_policy("reference", task), preprocess=see, max_steps=100)
    )
    return rows


def auroc(alarm, bad):
    """The chance that a bad frame has a higher alarm than a good one."""
    if not bad.any():
        return np.nan
    return mannwhitneyu(alarm[bad], alarm[~bad]).statistic / bad.sum() / (~bad).sum()


def main():
    adapter = aw.Adapter.load(sys.argv[1], device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        session = onnxruntime.InferenceSession(aw.export(sys.argv[1], Path(folder, "a.onnx")).path)
    print("suite,frames,bad_share,monitor_auroc,repair_size_auroc,onnx_stray_share,onnx_error")
    for suite in sys.argv[2:] or SUITES:
        rows = [row for task in TASKS for row in watch(task, suite, adapter, session)]
        iou, confidence, size, stray, largest = np.array(rows).T
        bad = iou < 0.7
        figures = bad.mean(), auroc(-confidence, bad), auroc(size, bad), stray.mean(), largest.max()
        print(suite, len(rows), *(f"{figure:.3g}" for figure in figures), sep=",", flush=True)


if __name__ == "__main__":
    main()
