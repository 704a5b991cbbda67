"""What a user may say of their environment."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from allweather.core.bounds import Count, check_fields
from allweather.core.errors import InputError
from allweather.envs.external.masks import MaskChoice
from allweather.wrappers.cameras import Axes, Names, Ranges


@dataclass(frozen=True)
class EnvOptions:
    """How to build and read a user's environment.

    Attributes:
        env_kwargs: Arguments for a Gymnasium id or a factory; as flags, g=9.8 and so on. Also
            the options of a manipulation task, such as camera=frontview.
        max_steps: Cuts its episodes off. The default is its time limit, or else 1000.
        masks: Where its foreground masks come from: auto, info, mujoco, colour, none, or
            module:function, a function of (obs, info).
        cameras: The keys of its cameras. The default is every entry that is plainly an image.
        layout: Their axes, such as CHW or THW, where the shape does not settle them.
        value_range: Their black and white, where the space's bounds do not settle them.
    """

    env_kwargs: Mapping[str, Any] | None = None
    max_steps: Count | None = None
    masks: MaskChoice = "auto"
    cameras: Names = None
    layout: Axes = None
    value_range: Ranges = None

    def __post_init__(self) -> None:
        check_fields(self)
        if not isinstance(self.env_kwargs, Mapping | None):
            raise InputError(f"`env_kwargs` must be a dict; got {self.env_kwargs!r}.")


ENV_OPTIONS = tuple(field.name for field in dataclasses.fields(EnvOptions))


def pop_env_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Takes the fields of `EnvOptions` out of a command's `**settings`."""
    return {key: settings.pop(key) for key in ENV_OPTIONS if key in settings}
