"""Named settings, and departures from them."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from allweather.core.errors import check_choice

log = logging.getLogger(__name__)


def resolve_preset(
    presets: Mapping[str, Any], name: str, changes: Mapping[str, Any], quiet: bool = False
) -> Any:
    """Returns a preset's frozen dataclass with `changes` made, and says which were made."""
    check_choice("preset", name, presets)
    preset = presets[name]
    for key in changes:
        check_choice("setting", key, vars(preset))
    settings = dataclasses.replace(preset, **changes)
    if not quiet:
        log_departures(name, preset, settings)
    return settings


def log_departures(name: str, preset: Any, settings: Any) -> None:
    """Says where `settings` differ from the preset of that name."""
    departures = [f"{k}={v}" for k, v in vars(settings).items() if v != getattr(preset, k)]
    if departures:
        log.info("Preset %s, except %s.", name, ", ".join(departures))
