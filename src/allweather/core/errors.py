"""The errors that users see, and the checks that raise them."""

import difflib
import math
import numbers
from collections.abc import Iterable


class AllweatherError(Exception):
    """A failure whose message names the cause and the fix. Commands print it with no traceback."""


class InputError(AllweatherError, ValueError):
    """An argument or a file is not what was expected."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Builds the error for a name that is not in `known`, listing the nearest ones.

    >>> print(unknown("scene", "ful", ["full", "foreground"]))
    Unknown scene 'ful'. Did you mean full? Choose from: full, foreground.
    """
    names = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=3, cutoff=0.55)
    hint = f" Did you mean {' or '.join(nearest)}?" if nearest else ""
    choices = f" Choose from: {', '.join(names)}." if len(names) <= 20 or not nearest else ""
    return InputError(f"Unknown {kind} {name!r}.{hint}{choices}")


def check_choice(kind: str, name: object, known: Iterable[str]) -> None:
    """Raises `unknown` unless `name` is one of `known`."""
    names = list(known)
    if name not in names:
        raise unknown(kind, name, names)


def check_int(name: str, value: object, low: int, high: float = math.inf) -> int:
    """Returns `value` if it is a whole number in [low, high]."""
    if isinstance(value, numbers.Integral) and low <= int(value) <= high:
        return int(value)
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    raise InputError(f"{name} must be a whole number {bounds}; got {value!r}.")


def check_range(name: str, value: object, low: float, high: float) -> float:
    """Returns `value` if it is a number in [low, high]. NaN is not."""
    if isinstance(value, numbers.Real) and low <= float(value) <= high:
        return float(value)
    raise InputError(f"{name} must be a number in [{low:g}, {high:g}]; got {value!r}.")
