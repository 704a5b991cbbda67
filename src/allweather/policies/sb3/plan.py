"""Choosing the routes from an environment's observations to a network's inputs, or refusing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from allweather.core.errors import InputError
from allweather.policies.sb3.routes import Normalise, Route, infer_routes


def plan_routes(
    name: str,
    given: Mapping[str, Any],
    wanted: Mapping[str, Any],
    statistics: Mapping[str, Normalise],
    known: Mapping[str, Route],
) -> dict[str, Route]:
    """Returns the route to each input.

    Args:
        name: The policy's.
        given: The environment's entries, as spaces or as arrays.
        wanted: The network's spaces.
        statistics: What a `VecNormalize` does to each entry.
        known: The routes through a live model's wrappers. They are taken if they fit.
    """
    if known and all(_fits(known[key], given, space) for key, space in wanted.items()):
        routes = dict(known)
    else:
        routes = _infer(name, given, wanted, statistics)
        sizes = {route.stack_size for route in routes.values()}
        # The environment may stack by itself, but a live model rules out any other stack.
        if len(sizes) > 1 or (known and sizes - {1, *(r.stack_size for r in known.values())}):
            raise _other_shapes(name, given, wanted)
    for key, route in routes.items():
        dtypes = wanted[key].dtype, given[route.source].dtype
        is_box = hasattr(wanted[key], "low")
        if is_box and len({d == np.uint8 for d in dtypes}) > 1 and not route.normalisers:
            raise InputError(
                f"The policy {name} takes {dtypes[0]} values, and the environment gives "
                f"{dtypes[1]}. Convert them in a factory as in training, or pass --vecnormalize "
                "if a VecNormalize did."
            )
    return routes


def _fits(route: Route, given: Mapping[str, Any], wanted: Any) -> bool:
    shape = given[route.source].shape if route.source in given else None
    return shape is not None and route.output_shape(shape) == wanted.shape


def _infer(
    name: str,
    given: Mapping[str, Any],
    wanted: Mapping[str, Any],
    statistics: Mapping[str, Normalise],
) -> dict[str, Route]:
    if {*given} != {*wanted} or not all(
        given[key].shape is not None and infer_routes(key, given[key], space, None)
        for key, space in wanted.items()
    ):
        raise _other_shapes(name, given, wanted)
    options = {
        key: infer_routes(key, given[key], space, statistics.get(key))
        for key, space in wanted.items()
    }
    if {*statistics} - {*wanted} or not all(options.values()):
        shapes = _shapes({key: stage.rms.mean for key, stage in statistics.items()})
        raise InputError(
            f"The VecNormalize statistics of shape {shapes} do not fit the observations of "
            f"{name}. Pass the file that was saved with this policy."
        )
    if any(len(routes) > 1 for routes in options.values()):
        raise InputError(
            f"Observations of shape {_shapes(given)} become the {_shapes(wanted)} of the policy "
            f"{name} both with and without VecTransposeImage, and its zip does not say which. "
            "In Python, pass the model itself, loaded with the `env` of its training."
        )
    return {key: routes[0] for key, routes in options.items()}


def _other_shapes(name: str, given: Mapping[str, Any], wanted: Mapping[str, Any]) -> InputError:
    hint = ""
    if {*given} == {*wanted} == {""} and len(wanted[""].shape) < 2:
        hint = " This policy acts on state, so no corruption of frames can reach it."
    return InputError(
        f"The policy {name} takes observations of shape {_shapes(wanted)}, and the environment "
        f"gives {_shapes(given)}, which no frame stack or transposition explains. Apply the "
        f"wrappers of its training, in a factory or in --preprocess.{hint}"
    )


def _shapes(values: Mapping[str, Any]) -> Any:
    shapes = {key: value.shape for key, value in values.items()}
    return shapes.get("", shapes)
