from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pytest
from annotated_types import Interval

from allweather.core.bounds import Count, Share, check_fields, check_value, checked
from allweather.core.errors import InputError


@pytest.mark.parametrize(
    ("value", "hint", "message"),
    [
        (0, Count, "x must be a whole number of at least 1; got 0"),
        (2.0, Count, "a whole number"),
        (True, Count, "a whole number"),
        ("3", Count | None, "x must be a whole number of at least 1; got '3'"),
        (9, Annotated[int, Interval(ge=1, le=8)], "from 1 to 8"),
        (float("nan"), Share, r"a number in \[0, 1\]"),
        (float("inf"), Annotated[float, Interval(gt=0)], r"a number in \(0, inf\)"),
        ("ful", Literal["full", "foreground"] | None, "Unknown x 'ful'. Did you mean full"),
    ],
)
def test_a_refusal_states_the_bounds(value, hint, message):
    with pytest.raises(InputError, match=message):
        check_value("x", value, hint)


def test_fields_are_checked_only_where_they_state_bounds():
    @dataclass(frozen=True)
    class Settings:
        widths: tuple[Count, ...] = (1,)
        frame_rate: float = 30

        def __post_init__(self):
            check_fields(self)

    assert vars(Settings([np.int64(2), 3], None)) == {"widths": (2, 3), "frame_rate": None}
    with pytest.raises(InputError, match="widths must be a list"):
        Settings((0,))


def test_arguments_are_checked_however_they_are_passed():
    @checked
    def repeat(text: str, times: Count = 1, **others):
        return text * times, type(times), others

    assert repeat("a", np.int32(2), more=0) == ("aa", int, {"more": 0})
    with pytest.raises(InputError, match="times must be"):
        repeat("a", times=0)
