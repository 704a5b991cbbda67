"""Giving a run a larger budget than it started with."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from allweather.core import files
from allweather.core.errors import InputError
from allweather.core.runs import check_same, set_aside
from allweather.training.plan import Plan

log = logging.getLogger(__name__)

BUDGETS = ("env_steps", "minutes", "updates")


def larger_budgets(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of the new budgets that exceed the old. No minutes are no limit.

    >>> larger_budgets({"env_steps": 5, "minutes": 2, "updates": 9}, {"env_steps": 6, "updates": 8})
    {'env_steps': 6, 'minutes': None}
    """
    grown = {key: new[key] for key in BUDGETS if (new.get(key) or 0) > (old.get(key) or math.inf)}
    return grown | ({"minutes": None} if old.get("minutes") and not new.get("minutes") else {})


def extend_budget(plan: Plan, check_inputs: Callable[[], None]) -> None:
    """Lets the run in the plan's folder carry on, if the plan differs only by a larger budget.

    The caller has the folder's lock. `check_inputs` refuses a run whose files have changed.
    """
    folder = plan.setup.folder
    path = folder / "config.json"
    saved = files.read_json(path) if path.exists() else {}
    if saved.get("job") != "train" or not (larger := larger_budgets(saved["config"], plan.config)):
        return
    check_same(path, "train", plan.config | {key: saved["config"][key] for key in larger})
    check_inputs()
    if len(plan.stages) > 1 or not plan.stages[0].online:
        raise InputError(
            f"{plan.config['agent']} lays its schedule out over its budget, so {folder} cannot "
            "take a larger one. Repeat its budget, or start from it with --init in another folder."
        )
    needed = ["checkpoint.safetensors", *([] if plan.data else ["replay/manifest.json"])]
    if (folder / "policy.safetensors").exists():
        if missing := [name for name in needed if not (folder / "policy" / name).exists()]:
            raise InputError(
                f"{folder / 'policy' / missing[0]} is gone, so this run cannot carry on. Start "
                "from it with --init in another folder."
            )
        kept = set_aside(folder, ["policy.safetensors"])
        log.info("The budget has grown. The policy that the run had ended with is in %s.", kept)
    files.write_json(path, saved | {"config": saved["config"] | larger})
