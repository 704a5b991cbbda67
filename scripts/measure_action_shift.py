"""How well `action_shift` foretells the return that the shipped policies lose in closed loop.

    python scripts/measure_action_shift.py FOLDER

A cell is a task, one of the 13 operators, and a side: bare or behind `dmc`. Its loss comes from
results/dmc/. Its shift and its pixel error, that of the frames which the policy is given, come from
four short episodes that are collected into FOLDER.
"""

import sys
from pathlib import Path

import numpy as np
from scipy import stats

import allweather as aw
from allweather.core.files import read_rows
from allweather.corruptions.operators import UNSEEN, VDCS
from allweather.data.episodes import EpisodeFile

RESULTS = Path(__file__).parents[1] / "results/dmc"
OPERATORS = [operator.name for operator in (*VDCS, *UNSEEN)]
EPISODES, STEPS, LARGE_LOSS = 4, 30, 0.2


def loss(rows: list[dict], suite: str, adapted: bool) -> float:
    def returns(suite: str, adapted: bool) -> dict[int, float]:
        own = (r for r in rows if (r["suite"], bool(r["adapter"])) == (suite, adapted))
        return {r["episode"]: r["return"] for r in own if adapted or r["scene"] == "foreground"}

    played, clean = returns(suite, adapted), returns("clean", False)
    return 1 - sum(played.values()) / sum(clean[episode] for episode in played)


def pixel_error(data: Path, suite: str, adapter: aw.Adapter | None) -> float:
    errors = []
    for seed, episode in enumerate(EpisodeFile(data).read(["frames", "foreground"])):
        seen = aw.Stream(suite, seed)(episode["frames" if adapter else "foreground"][::3])
        seen = adapter.stream()(seen) if adapter else seen
        errors.append(np.abs(seen - episode["foreground"][::3].astype(float)).mean())
    return float(np.mean(errors))


def cells(path: Path, folder: Path) -> np.ndarray:
    """Returns (26, 3): the loss, the shift and the pixel error."""
    task, rows, adapter = path.stem, read_rows(path), aw.Adapter.load("dmc")
    data = folder / f"{task}.h5"
    aw.collect(task, "reference", data, frames=EPISODES * STEPS, episode_steps=STEPS - 1)
    scores = aw.score(data, adapter, folder / task, policy="reference", suites=OPERATORS, frames=1)
    return np.array(
        [
            [
                loss(rows, row["suite"], side == "with"),
                row[side]["action_shift"],
                pixel_error(data, row["suite"], adapter if side == "with" else None),
            ]
            for row in scores.rows[1:]
            for side in ("without", "with")
        ]
    )


def main() -> None:
    tasks = [cells(path, Path(sys.argv[1])) for path in sorted(RESULTS.glob("*.jsonl"))]
    pooled = np.concatenate(tasks)
    is_large = pooled[:, 0] > LARGE_LOSS
    print(f"{len(pooled)} cells, of which {is_large.sum()} lose over a fifth")
    for column, name in ((1, "action shift"), (2, "pixel error")):
        ranks = [stats.spearmanr(one[:, 0], one[:, column]).statistic for one in tasks]
        large, small = pooled[is_large, column], pooled[~is_large, column]
        auroc = stats.mannwhitneyu(large, small).statistic / (len(large) * len(small))
        print(f"{name}: mean Spearman {np.mean(ranks):.3f} {np.round(ranks, 2)}, AUROC {auroc:.3f}")


if __name__ == "__main__":
    main()
