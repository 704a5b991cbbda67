"""Teachers that are written, not learnt. Each acts from the state alone, as DAgger needs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.envs.robosuite import GRIP, GRIP_AXES, OPENING, OPENING_SPEED, TO_TARGET
from allweather.rollout.policy import Policy, Rngs


class LiftScript(Policy):
    """Moves the Panda's open hand over the cube, lowers it, closes it, and lifts.

    It never turns the hand to the cube: the fingers open wider than the cube's diagonal.
    Lengths are in metres.
    """

    action_size, feature_size = 7, 5
    GAIN, HOLD_AT = 25.0, 0.93

    def mode(self, state: Tensor) -> Tensor:
        """Maps (B, D) states to (B, 7) actions."""
        offset, opening = state[:, TO_TARGET], state[:, OPENING]
        aside, above = offset[:, :2].norm(dim=1), -offset[:, 2]
        # Closed on nothing, the fingers come nearer than any cube is wide.
        around = (aside < 0.025) & (above.abs() < 0.018) & (opening > 0.034)
        stopped = (opening < 0.066) & (state[:, OPENING_SPEED].abs() < 0.02)
        holds = around & (stopped | (opening < 0.052))

        # Until the hand is open and over the cube, it keeps above it.
        unready = 4 * (aside - 0.014) + 2 * (0.066 - opening).clamp(min=0) * ~around
        approach = torch.cat([offset[:, :2], (unready.clamp(0, 0.07) - above)[:, None]], 1)
        rise = F.pad(self.HOLD_AT - state[:, GRIP][:, 2:], (2, 0))
        move = self.GAIN * torch.where(holds[:, None], rise, approach)

        pointing = state[:, GRIP_AXES][:, 2::3]
        down = pointing.new_tensor([0, 0, -1]).expand_as(pointing)
        close = torch.where(around, 1.0, -1.0)[:, None]
        return torch.cat([move, torch.linalg.cross(pointing, down), close], 1).clamp(-1, 1)

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        return self.mode(torch.as_tensor(obs)).numpy(), None

    def features(self, state: Tensor) -> Tensor:
        """What the script looks at, on a scale of 1, for the student to predict."""
        height, opening = state[:, GRIP][:, 2:] - 0.85, state[:, OPENING, None] - 0.05
        return torch.cat([30 * state[:, TO_TARGET], 10 * height, 30 * opening], 1).asinh()


SCRIPTS = {"robosuite-lift": LiftScript}
