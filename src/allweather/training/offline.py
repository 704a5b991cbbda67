"""Training on stored episodes, so that world models can be compared on the same data."""

from collections.abc import Sequence
from dataclasses import dataclass

import gymnasium as gym
import torch

from allweather.agents.base import Stage
from allweather.agents.pixel import PixelLearner
from allweather.core.progress import Progress
from allweather.core.runs import RunFolder
from allweather.core.seeds import derive_rng, derive_seed
from allweather.core.weights import Weights
from allweather.rollout.stored import StoredEpisodes
from allweather.training.loop import Job, Trainer
from allweather.training.replay import Replay

ROUND_UPDATES = 100


@dataclass(frozen=True)
class Offline:
    """A budget of updates on stored episodes, in place of one of env steps."""

    episodes: StoredEpisodes
    updates: int


class OfflineTrainer(Trainer):
    """Its rounds are updates alone. It meets the environment once, to be evaluated at the end."""

    def __init__(self, offline: Offline, stage: Stage, run: RunFolder, job: Job) -> None:
        self.offline = offline
        super().__init__(stage, run, job)

    def spent(self, env_steps: float | None = None) -> float:
        share = self.done.updates / self.offline.updates
        return min(max(share, self.done.seconds / self.job.seconds), 1.0)

    def train(self, envs: Sequence[gym.Env], bar: Progress) -> None:
        stage, done, seed = self.stage, self.done, self.job.seed
        self._begin(bar)
        while self.spent() < 1:
            self._rng = derive_rng(seed, stage.name, "replay", done.rounds)
            torch.manual_seed(derive_seed(seed, stage.name, "updates", done.rounds))
            for _ in range(ROUND_UPDATES):
                if self.spent() < 1:
                    self._update(self.spent())
            done.rounds += 1
            self._log(self._evaluate(envs) if stage.eval_every and self.spent() >= 1 else [])

    def _open_replay(self, run: RunFolder, saved: Weights | None) -> Replay:
        learner, episodes = self.learner, self.offline.episodes
        assert isinstance(learner, PixelLearner)
        replay = Replay(episodes.rows, self.job.replay_device)
        for episode in episodes.read(learner.net.size):
            replay.add(learner.stored(episode))
        return replay

    def _store(self) -> None:
        """The episodes are in their file already."""

    def _prune(self) -> None:
        """Likewise."""
