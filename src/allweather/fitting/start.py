"""The recipe and the network that a fit starts from, which may build on a trained adapter."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import torch

from allweather.adapter.backends.network import load_net
from allweather.adapter.models.aco_moe import AcoMoe
from allweather.adapter.sources import load_weights
from allweather.core.bounds import log_departures, resolve_preset
from allweather.core.errors import InputError
from allweather.core.seeds import derive_seed
from allweather.fitting.recipe import PRESETS, Recipe

log = logging.getLogger(__name__)


def resolve_recipe(preset: str, settings: Mapping[str, Any]) -> Recipe:
    """Returns a preset with `settings` changed, and with the shape of its `init` if it has one."""
    recipe = resolve_preset(PRESETS, preset, settings)
    if not recipe.init:
        return recipe
    shape = vars(_load_plain(recipe.init).shape)
    for name, value in shape.items():
        if name in settings and getattr(recipe, name) != value:
            raise InputError(
                f"The adapter {recipe.init} has {name}={value}, and init keeps its shape; got "
                f"{name}={getattr(recipe, name)}. Drop one of the two settings."
            )
    return dataclasses.replace(recipe, **shape)


def log_recipe(preset: str, recipe: Recipe) -> None:
    """Says where a recipe departs from its preset, and which shape `init` brought."""
    shape = vars(recipe.architecture) if recipe.init else {}
    log_departures(preset, dataclasses.replace(PRESETS[preset], **shape), recipe)
    if shape:
        listed = ", ".join(f"{name}={value}" for name, value in shape.items())
        log.info("The shape is that of %s: %s.", recipe.init, listed)


def describe_recipe(recipe: Recipe) -> dict[str, Any]:
    """What a resumed run must share. `init` is known by its weights, wherever they lie."""
    return dataclasses.asdict(recipe) | {"init": recipe.init and load_weights(recipe.init).hash}


def build_net(recipe: Recipe, seed: int, num_tasks: int) -> AcoMoe:
    """Returns the network before its first update, and leaves the global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "adapter"))
        if recipe.init:
            return _load_plain(recipe.init)
        specialist = _load_plain(recipe.specialist) if recipe.specialist else None
        if specialist and len(specialist.experts) > 1:
            raise InputError(
                f"The specialist {recipe.specialist} must have one expert. Fit it with the preset "
                "compact."
            )
        return AcoMoe(recipe.architecture, num_tasks if recipe.task_heads else 1, specialist)


def _load_plain(source: str) -> AcoMoe:
    """Loads a trained network to build on. Its monitor would not suit the result."""
    net = load_net(load_weights(source))
    if net.mask_heads > 1 or net.specialist:
        raise InputError(
            f"{source} has task heads or a specialist, so it cannot be built on. Name an adapter "
            "that has neither."
        )
    net.monitor = None
    return net
