"""Fits an adapter with each kind of loss for equal time, and scores each in closed loop.

    python scripts/compare_policy_losses.py cheetah-run reference frames.h5 runs/losses

The task and the policy are as in `allweather evaluate`, and the frames come from `collect`.
"""

import argparse
from pathlib import Path
from unittest import mock

import numpy as np

import allweather as aw
from allweather.core.files import write_rows
from allweather.fitting.policy import study
from allweather.workflows import evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("task", "policy", "data", "out"):
        parser.add_argument(name)
    parser.add_argument("--minutes", type=float, default=1.5)
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--output", default="restored")
    args = parser.parse_args()
    for losses in ("pixels", "saliency", "saliency+features"):
        out = Path(args.out, losses)
        # A network that is too large to run again is a black box.
        with mock.patch.dict(study.MAX_MACS, {"cpu": 0} if losses == "saliency" else {}):
            policy = None if losses == "pixels" else args.policy
            adapter = aw.fit(
                args.data, out, policy=policy, minutes=args.minutes, output=args.output
            )
        protocol = evaluate.resolve(
            args.task, args.policy, adapter, suites=["vdcs"], seed=args.seed, video=False
        ).protocol
        condition, batch = protocol.condition("vdcs", adapted=True), protocol.findings.batch
        rows = []
        for first in range(0, args.episodes, batch):
            numbers = range(first, min(first + batch, args.episodes))
            episodes = protocol.run(condition, numbers)
            rows += [protocol.row(condition, numbers[e.index], e) for e in episodes]
        write_rows(out / "episodes.jsonl", rows)
        returns = [row["return"] for row in rows]
        error = np.std(returns, ddof=1) / np.sqrt(len(returns))
        print(f"{losses}: {np.mean(returns):.2f}, standard error {error:.2f}", flush=True)


if __name__ == "__main__":
    main()
