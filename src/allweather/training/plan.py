"""What a training run is to do, and the earlier run that it starts from."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allweather.agents.base import AgentSettings, Learner, Stage
from allweather.agents.setup import Setup
from allweather.compute.weights import Weights
from allweather.core.errors import InputError
from allweather.data.episodes import StoredEpisodes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """An earlier run's policy and, if its folder was given, its last checkpoint."""

    path: Path
    policy: Weights
    checkpoint: Weights | None

    @classmethod
    def load(cls, path: Path, agent: str) -> "Start":
        """Reads a run folder or a policy file, which must be of the same agent."""
        policy = Weights.load(path / "policy.safetensors" if path.is_dir() else path, "policy")
        if policy.config.get("agent") != agent:
            raise InputError(
                f"{path} was trained by {policy.config.get('agent')}, not {agent}. Start from a "
                "run of the same agent."
            )
        checkpoint = path / "policy" / "checkpoint.safetensors"
        if checkpoint.exists():
            return cls(path, policy, Weights.load(checkpoint, "checkpoint", agent))
        log.info("%s holds only the policy, so all else that is learnt starts afresh.", path)
        return cls(path, policy, None)

    def fill(self, learner: Learner) -> None:
        """Gives a new learner the weights."""
        try:
            learner.start_from(self.policy, self.checkpoint)
        except InputError:
            raise InputError(
                f"The networks in {self.path} have another shape than these. Use its preset, its "
                "size and the other settings in its config.json, among them any whose default "
                "follows the suite, on a task with the same actions."
            ) from None


@dataclass(frozen=True)
class Plan:
    """A training run, with its `stages` in order. `workers` and `tensorboard` are as in `train`.

    Attributes:
        config: The settings that a resumed run must share.
        preset: The name of the preset from which the user's `settings` depart.
        data: The stored episodes that it learns from, in place of the environment.
        evaluations: By suite, where the policy is evaluated, if not where it learns.
    """

    setup: Setup
    stages: list[Stage]
    config: dict[str, Any]
    preset: str
    settings: AgentSettings
    start: Start | None
    data: StoredEpisodes | None
    workers: int | None
    tensorboard: bool
    evaluations: Mapping[str, Setup]

    def replay_rows(self, stage: Stage) -> int:
        """The replay's capacity: at least one round, and no more than the stage can fill."""
        if self.data:
            return self.data.rows
        cfg = stage.schedule
        episodes = math.ceil(cfg.env_steps / self.config["action_repeat"] / cfg.episode_steps)
        round_rows = cfg.envs * (cfg.episode_steps + 1)
        all_rows = episodes * (cfg.episode_steps + 1)
        return max(min(cfg.replay_rows, all_rows + round_rows), round_rows)
