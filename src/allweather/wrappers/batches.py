"""Batches of observations, which are arrays, or dicts and tuples of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def stack(members: Sequence[Any]) -> Any:
    """Joins observations into one of the same form, with a batch axis on each array."""
    first = members[0]
    if isinstance(first, Mapping):
        return {key: stack([member[key] for member in members]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(stack, zip(*members, strict=True)))
    return np.stack(members)


def unstack(batch: Any) -> list[Any]:
    """Undoes `stack`.

    >>> unstack(stack([{"a": (1, 2)}, {"a": (3, 4)}])) == [{"a": (1, 2)}, {"a": (3, 4)}]
    True
    """
    if isinstance(batch, Mapping):
        return [dict(zip(batch, parts, strict=True)) for parts in unstack(tuple(batch.values()))]
    if isinstance(batch, tuple):
        return list(zip(*map(unstack, batch), strict=True))
    return list(batch)
