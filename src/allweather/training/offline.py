"""Training on stored episodes, so that world models can be compared on the same data."""

from collections.abc import Sequence
from dataclasses import dataclass

import gymnasium as gym

from allweather.agents.base import Stage
from allweather.agents.pixel import PixelLearner
from allweather.agents.schedule import Schedule
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.progress import Progress
from allweather.core.runs import RunFolder
from allweather.data.episodes import StoredEpisodes
from allweather.training.loop import StageConfig, Trainer
from allweather.training.replay import Replay

DEFAULT_UPDATES = 10_000
ROUND_UPDATES = 100
ONLINE_ONLY = {*vars(Schedule())} - {"episode_steps", "batch_size", "eval_every", "eval_episodes"}


@dataclass(frozen=True)
class Offline:
    """A budget of updates on stored episodes, in place of one of env steps."""

    episodes: StoredEpisodes
    updates: int

    def refuse(self, options: Sequence[str]) -> None:
        """Refuses options that would have no effect."""
        if options:
            raise InputError(
                f"{self.episodes.path} fixes the frames, and `updates` is the budget. Leave out "
                f"{', '.join(sorted(options))}."
            )

    def check(self, agent: str, stages: Sequence[Stage]) -> None:
        """Refuses an agent that cannot learn from these episodes."""
        if not all(stage.online for stage in stages):
            raise InputError(f"{agent} cannot learn from stored episodes. Leave `data` out.")
        if (needed := stages[0].make_learner().sampler.length) > self.episodes.rows:
            raise InputError(
                f"{agent} learns from {needed} steps in a row, and {self.episodes.path} has only "
                f"{self.episodes.rows}. Collect more frames."
            )


def open_offline(data: StrPath | None, updates: int | None, task: str) -> Offline | None:
    """Reads the two options of `train`."""
    if data is not None:
        budget = DEFAULT_UPDATES if updates is None else updates
        return Offline(StoredEpisodes(data, task), budget)
    if updates is not None:
        raise InputError("`updates` is the budget with `data`. Without it, give `env_steps`.")
    return None


class OfflineTrainer(Trainer):
    """Its rounds are updates alone. It meets the environment once, to be evaluated at the end."""

    def __init__(self, offline: Offline, stage: Stage, run: RunFolder, cfg: StageConfig) -> None:
        self.offline = offline
        super().__init__(stage, run, cfg)

    def progress(self, env_steps: float | None = None) -> float:
        share = self.counters.updates / self.offline.updates
        return min(max(share, self.counters.seconds / self.cfg.seconds), 1.0)

    def train(self, envs: Sequence[gym.Env], bar: Progress) -> None:
        stage = self.stage
        self._start_clock(bar)
        while self.progress() < 1:
            self._seed_round()
            for _ in range(ROUND_UPDATES):
                if self.progress() < 1:
                    self._update(self.progress())
            self.counters.rounds += 1
            self._log(self._evaluate(envs) if stage.eval_every and self.progress() >= 1 else [])

    def _open_replay(self, run: RunFolder) -> Replay:
        learner = self.learner
        assert isinstance(learner, PixelLearner)
        replay = Replay(self.offline.episodes.rows, self.cfg.replay_device)
        for episode in self.offline.episodes.read(learner.net.size):
            replay.add(learner.stored(episode))
        return replay

    def _store(self) -> None:
        """The episodes are in their file already."""

    def _prune(self) -> None:
        """It has no shards."""
