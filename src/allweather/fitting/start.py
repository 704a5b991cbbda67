"""Building on a trained adapter, as a fit's starting point or as its specialist."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from allweather.adapter.backends.network import load_net
from allweather.adapter.models.aco_moe import AcoMoe
from allweather.adapter.sources import load_weights
from allweather.core.errors import InputError
from allweather.core.presets import resolve_preset
from allweather.fitting.recipe import PRESETS, Recipe

log = logging.getLogger(__name__)


def resolve_recipe(preset: str, settings: Mapping[str, Any], quiet: bool = False) -> Recipe:
    """Returns a preset with `settings` changed, and with the shape of its `init` if it has one."""
    recipe = resolve_preset(PRESETS, preset, settings, quiet or bool(settings.get("init")))
    if not recipe.init:
        return recipe
    shape, defaults = vars(load_plain(recipe.init).shape), vars(PRESETS[preset])
    # The command line passes every setting, so there only a departure shows that it was given.
    is_complete = settings.keys() == defaults.keys()
    for name, own in shape.items():
        asked = getattr(recipe, name)
        if name in settings and asked != own and not (is_complete and asked == defaults[name]):
            raise InputError(
                f"The adapter {recipe.init} has {name}={own}, and init keeps its shape; got "
                f"{name}={asked}. Drop one of the two settings."
            )
    if not quiet:
        resolve_preset(PRESETS, preset, {k: v for k, v in settings.items() if k not in shape})
        listed = ", ".join(f"{name}={own}" for name, own in shape.items())
        log.info("The shape is that of %s: %s.", recipe.init, listed)
    return dataclasses.replace(recipe, **shape)


def describe_recipe(recipe: Recipe) -> dict[str, Any]:
    """What a resumed run must share. `init` is known by its weights, wherever they lie."""
    return dataclasses.asdict(recipe) | {"init": recipe.init and load_weights(recipe.init).hash}


def load_plain(source: str) -> AcoMoe:
    """Loads a trained network to build on. Its monitor would not suit the result."""
    net = load_net(load_weights(source))
    if net.mask_heads > 1 or net.specialist:
        raise InputError(
            f"{source} has task heads or a specialist, so it cannot be built on. Name an adapter "
            "that has neither."
        )
    net.monitor = None
    return net


def load_specialist(source: str) -> AcoMoe:
    """Loads a trained network of one expert."""
    net = load_plain(source)
    if len(net.experts) > 1:
        raise InputError(
            f"The specialist {source} must have one expert. Fit it with the preset compact."
        )
    return net
