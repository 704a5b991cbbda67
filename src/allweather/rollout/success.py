"""Reading success from an environment's `info`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from allweather.envs.external.scored import one_number
from allweather.wrappers.transform import Info


@dataclass
class Success:
    """What an episode's infos have told. Only true or 1 is a success, and NaN tells nothing.

    Attributes:
        at_end: The last that was told.
        once: Whether any step was a success.
        unreadable: The entry that was neither true nor false, if there was one.

    >>> success = Success()
    >>> for told in ([True], {"task": False, "grasp": True}, math.nan):
    ...     success.read({"is_success": told})
    >>> success.at_end, success.once
    (False, True)
    """

    at_end: bool | None = None
    once: bool | None = None
    unreadable: str | None = None

    def read(self, info: Info) -> None:
        """Takes in a step's `is_success` or `success`."""
        key = "success" if info.get("is_success") is None else "is_success"
        if (told := info.get(key)) is None or self.unreadable:
            return
        # robomimic gives a dict, in which "task" stands for the whole.
        number = one_number(told.get("task") if isinstance(told, Mapping) else told)
        if number in (0, 1):
            self.at_end = bool(number)
            self.once = bool(self.once or number)
        elif number is None or not math.isnan(number):
            self.at_end = self.once = None
            self.unreadable = f'info["{key}"] = {told!r}'
