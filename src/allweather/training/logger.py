"""A stage's log: rows of `metrics.jsonl` and, if asked, TensorBoard's files."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from allweather.agents.base import Counters
from allweather.core import files
from allweather.core.errors import AllweatherError
from allweather.core.runs import RunFolder
from allweather.rollout.runner import Episode


class MetricsLogger:
    """Gathers what happens between two rows. Rows past the checkpoint are dropped at the start."""

    def __init__(self, run: RunFolder, stage: str, counters: Counters, tensorboard: bool) -> None:
        self._run = run
        self._stage = stage
        self._board = None
        self._sums: dict[str, Tensor] = {}
        self._counts: Counter[str] = Counter()
        self.episodes: list[tuple[float, int]] = []  # the return and env steps of each whole one
        kept = [r for r in run.logged() if r["stage"] != stage or r["rounds"] <= counters.rounds]
        files.write_rows(run.metrics, kept)
        if tensorboard:
            self._board = _Board(run.path / "tensorboard" / stage)
            for row in kept:
                if row["stage"] == stage:
                    self._plot(row)

    def add_update(self, metrics: Mapping[str, Tensor]) -> None:
        """Notes an update's metrics, without waiting for their values."""
        for name, value in metrics.items():
            self._sums[name] = self._sums.get(name, 0) + value.float()
        self._counts.update(metrics.keys())

    def write(
        self, counters: Counters, evaluated: Mapping[str, Sequence[Episode]]
    ) -> dict[str, Any]:
        """Logs a row of means and returns it. A loss that is not finite stops the run.

        `evaluated` has episodes by suite. The first suite's also give `eval_return`.
        """
        row: dict[str, Any] = {"stage": self._stage, **vars(counters)}
        if self.episodes:
            reward, env_steps = np.mean(self.episodes, axis=0).tolist()
            row |= {"return": reward, "reward_per_env_step": reward / env_steps}
        for suite, episodes in evaluated.items():
            scores = {"eval_return": [episode.total_reward for episode in episodes]}
            if any(episode.success is not None for episode in episodes):
                scores["eval_success"] = [float(bool(episode.success)) for episode in episodes]
            for name, values in scores.items():
                row.setdefault(name, float(np.mean(values)))
                if suite:
                    row[f"{name}/{suite}"] = float(np.mean(values))
        means = {name: total.item() / self._counts[name] for name, total in self._sums.items()}
        if broken := [name for name, mean in means.items() if not math.isfinite(mean)]:
            raise AllweatherError(
                f"Training diverged: {broken[0]} is {means[broken[0]]} by update "
                f"{counters.updates}. {self._run.path} keeps the last good checkpoint, if any. "
                "Start again with a lower learning rate."
            )
        self._sums = {}
        self._counts = Counter()
        self.episodes = []
        self._run.log(row | means)
        self._plot(row | means)
        return row

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _plot(self, row: Mapping[str, Any]) -> None:
        if self._board:
            scalars = {name: row[name] for name in row.keys() - {"stage", "env_steps"}}
            self._board.add(row["env_steps"], scalars)


class _Board:
    """Replaces a folder's event files. `SummaryWriter` would meet a full disk in another thread."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        files.make_folder(folder)
        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        self._records = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self._write(file_version="brain.Event:2")

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._records.flush()
