"""A teacher that is written, not learnt."""

import abc

from torch import Tensor


class Script(abc.ABC):
    """Acts from the true state alone, as DAgger needs."""

    action_size: int
    feature_size: int

    @abc.abstractmethod
    def mode(self, state: Tensor) -> Tensor:
        """Maps (B, D) states to (B, A) actions."""

    @abc.abstractmethod
    def features(self, state: Tensor) -> Tensor:
        """Returns what it looks at most, on a scale of 1, for a student to predict."""
