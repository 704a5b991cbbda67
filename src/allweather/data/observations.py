"""A user's observation as JSON, without its pictures, so that a policy can be shown it again."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

MAX_VALUES = 1024  # a larger array keeps only its shape and dtype, and comes back as zeros


def dump_observation(obs: Any) -> np.bytes_:
    """Returns a row of an episode file's `observations`.

    >>> load_observation(dump_observation({"top": np.ones((48, 64)), "task": "lift"}))["task"]
    'lift'
    """
    return np.bytes_(json.dumps(_encode(obs)).encode())


def load_observation(row: bytes) -> Any:
    """Undoes `dump_observation`. What was no container, array, number or text is None."""
    return _decode(json.loads(row))


def _encode(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key), _encode(part)] for key, part in value.items()]}
    if isinstance(value, tuple | list):
        return {"tuple" if isinstance(value, tuple) else "list": [*map(_encode, value)]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        values = value.tolist() if value.size <= MAX_VALUES else 0
        return {"dtype": value.dtype.name, "shape": value.shape, "values": values}
    return value if isinstance(value, str | int | float) else None


def _decode(value: Any) -> Any:
    match value:
        case {"dict": pairs}:
            return {_decode(key): _decode(part) for key, part in pairs}
        case {"tuple": parts}:
            return tuple(map(_decode, parts))
        case {"list": parts}:
            return [*map(_decode, parts)]
        case {"dtype": dtype, "shape": shape, "values": values}:
            return np.full(shape, values, dtype)[()]
    return value
