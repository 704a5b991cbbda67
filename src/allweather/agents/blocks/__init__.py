"""Parts that several agents share, and that yours may use."""

from allweather.agents.blocks.augmentations import (
    centre_crop,
    overlay_pictures,
    random_conv,
    random_crop,
    random_overlay,
    random_shift,
    to_channels,
)
from allweather.agents.blocks.returns import lambda_returns, n_step_return, n_step_transition
from allweather.agents.blocks.twohot import TwoHot

__all__ = [
    "TwoHot",
    "centre_crop",
    "lambda_returns",
    "n_step_return",
    "n_step_transition",
    "overlay_pictures",
    "random_conv",
    "random_crop",
    "random_overlay",
    "random_shift",
    "to_channels",
]
