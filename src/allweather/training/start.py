"""Starting from an earlier run's weights."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from allweather.agents.base import Learner
from allweather.compute.weights import Weights
from allweather.core.errors import InputError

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

    def __call__(self, learner: Learner) -> None:
        """Gives a new learner the weights."""
        try:
            with torch.no_grad():
                learner.start_from(self.policy, self.checkpoint)
        except InputError:
            raise InputError(
                f"The networks in {self.path} have another shape than these. Use its preset, its "
                "size and the other settings in its config.json, among them any whose default "
                "follows the suite, on a task with the same actions."
            ) from None
