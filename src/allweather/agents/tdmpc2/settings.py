"""The settings of TD-MPC2."""

from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge

from allweather.agents.base import PresetFrames
from allweather.agents.schedule import STACK_DEBUG, STACK_SMALL, Magnitude, Sizes, StackSchedule
from allweather.agents.setup import Setup
from allweather.core.bounds import Count, Natural, Share
from allweather.core.errors import InputError, check_int

GROUP = 8


@dataclass(frozen=True)
class Settings(StackSchedule):
    """TD-MPC2. None means the published value for the task.

    Attributes:
        latent: The size of z, a multiple of 8.
        critics: Q networks, of which two at random give each value.
        horizon: Steps that are learnt from and planned over.
        consistency_weight: How much the loss on the predicted latents counts.
        encoder_rate: The encoder's learning rate.
        termination: Whether to learn where episodes end, and plan for it. None means only in
            your own environment.
        iterations: Rounds of MPPI.
        samples: Sequences of actions that each round scores.
        policy_samples: Those among them that come from the policy.
        elites: The best ones, to which the next round's distribution is fitted.
    """

    warmup_steps: Natural | None = None
    first_updates: Natural | None = None
    shift: Natural = 3
    kernels: Sizes = (7, 5, 3, 3)
    strides: Sizes = (2, 2, 2, 1)
    latent: Count = 512
    width: Count = 512
    critics: Annotated[int, Ge(2)] = 5
    horizon: Count = 3
    consistency_weight: Magnitude = 20.0
    rate: Share = 3e-4
    encoder_rate: Share = 9e-5
    discount: Share | None = None  # type: ignore[assignment]
    termination: bool | None = None
    iterations: Count | None = None
    samples: Count = 512
    policy_samples: Count = 24
    elites: Count = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.latent % GROUP:
            raise InputError(f"latent must be a multiple of {GROUP}; got {self.latent}.")
        check_int("policy_samples", self.policy_samples, 1, self.samples - 1)
        check_int("elites", self.elites, 1, self.samples)

    def published(self, setup: Setup) -> dict[str, Any]:
        return {
            "warmup_steps": max(1000, 5 * setup.episode_steps),
            "discount": min(max(1 - 5 / setup.episode_steps, 0.95), 0.995),
            "termination": setup.task.may_terminate,
            "iterations": 8 if setup.actions.size >= 20 else 6,
        }


FRAMES = {"robosuite": PresetFrames(168, fixed_pixels=True)}
PRESETS = {
    "default": Settings(),
    "robosuite": Settings(env_steps=200_000),
    "small": Settings(
        **STACK_SMALL,
        env_steps=22_000,
        batch_size=32,
        warmup_steps=8000,
        first_updates=1200,
        updates_per_step=0.4,
        stack=2,
        shift=1,
        latent=64,
        width=96,
        critics=2,
        horizon=2,
        consistency_weight=2.0,
        rate=1e-3,
        encoder_rate=1e-3,
        tau=0.02,
        iterations=3,
        samples=64,
        policy_samples=8,
        elites=8,
    ),
    "debug": Settings(
        **STACK_DEBUG, latent=16, critics=3, iterations=2, samples=12, policy_samples=2, elites=4
    ),
}
