"""Scripts for Door and Lift with the Panda. Lengths are in metres, and angles in radians."""

import abc

import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.envs.simulator import Script

GAIN = 25.0
# Where things lie in the state. The object's values, and then the arm's joints, follow.
GRIP, GRIP_AXES, TO_TARGET = slice(0, 3), slice(3, 12), slice(12, 15)
OPENING, OPENING_SPEED = 15, 16
HINGE, LATCH = 17, 18  # of the door


class PandaScript(Script):
    """Moves the hand, points it and closes it."""

    action_size, feature_size = 7, 5

    @abc.abstractmethod
    def plan(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns where the hand should move and point, (B, 3) each, and if it closes, (B,)."""

    def mode(self, state: Tensor) -> Tensor:
        move, pointing, closes = self.plan(state)
        rotation = torch.linalg.cross(state[:, GRIP_AXES][:, 2::3], pointing)
        return torch.cat([GAIN * move, rotation, 2.0 * closes[:, None] - 1], 1).clamp(-1, 1)

    def features(self, state: Tensor) -> Tensor:
        height, opening = state[:, GRIP][:, 2:] - 0.85, state[:, OPENING, None] - 0.05
        return torch.cat([30 * state[:, TO_TARGET], 10 * height, 30 * opening], 1).asinh()


class LiftScript(PandaScript):
    """Moves the open hand over the cube, lowers it, closes it, and lifts.

    It never rotates the hand to the cube: the fingers open wider than the cube's diagonal.
    """

    def plan(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        offset, opening = state[:, TO_TARGET], state[:, OPENING]
        aside, above = offset[:, :2].norm(dim=1), -offset[:, 2]
        # Closed on nothing, the fingers come nearer than any cube is wide.
        around = (aside < 0.025) & (above.abs() < 0.018) & (opening > 0.034)
        stopped = (opening < 0.066) & (state[:, OPENING_SPEED].abs() < 0.02)
        holds = around & (stopped | (opening < 0.052))

        # Until the hand is open and over the cube, it keeps above it.
        unready = 4 * (aside - 0.014) + 2 * (0.066 - opening).clamp(min=0) * ~around
        approach = torch.cat([offset[:, :2], (unready.clamp(0, 0.07) - above)[:, None]], 1)
        rise = F.pad(0.93 - state[:, GRIP][:, 2:], (2, 0))
        down = rise.new_tensor([0, 0, -1]).expand_as(rise)
        return torch.where(holds[:, None], rise, approach), down, around


class DoorScript(PandaScript):
    """Takes the handle from above, presses it down, and pulls. The open door may slip from it."""

    def plan(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hinge, latch = state[:, HINGE], state[:, LATCH]
        zero = torch.zeros_like(hinge)
        # Aiming nearer the pivot keeps the fingers from sliding off the handle's end.
        offset = state[:, TO_TARGET] + 0.025 * torch.stack([latch.cos(), zero, latch.sin()], 1)
        distance, aside = offset.norm(dim=1), offset[:, :2].norm(dim=1)
        holds = (distance < 0.05) & (state[:, OPENING] < 0.06) & (state[:, OPENING_SPEED] < 0.06)
        closing = (distance < 0.04) & (state[:, OPENING_SPEED] < -0.03)

        ajar = hinge > 0.08
        pull = (0.4 * (0.39 - hinge)).clamp(max=0.04) * (ajar | (latch > 1.05))
        press = (0.1 * (latch - torch.where(ajar, 0.6, 1.3))).clamp(-0.04, 0.04)
        work = offset / 2 + torch.stack([zero, pull, press], 1)
        approach = offset + F.pad((3 * (aside - 0.02)).clamp(0, 0.08)[:, None], (2, 0))
        # It leans away from the door, and rolls with the handle, so as to strike neither.
        pointing = torch.stack([(0.7 * latch).sin(), zero - 0.42, -(0.7 * latch).cos()], 1)
        closes = holds | closing | (distance < 0.02)
        return torch.where(holds[:, None], work, approach), pointing, closes
