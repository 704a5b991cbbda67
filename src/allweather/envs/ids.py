"""Gymnasium ids for the tasks. It loads nothing heavy, because `import allweather` runs it."""

from typing import Any

import wrapt

from allweather.envs.names import TASK_NAMES


def register_ids() -> None:
    """Gives every shipped task an id, now or as soon as Gymnasium is imported."""
    for task in TASK_NAMES:
        register_id(task)


def register_id(task: str) -> None:
    """Does so for one task, as `allweather/TASK-v0`."""

    # Importing Gymnasium sets environment variables, so that is left to whoever uses it.
    @wrapt.when_imported("gymnasium")
    def register(gymnasium: Any) -> None:
        name = f"allweather/{task}-v0"
        if name not in gymnasium.registry:
            gymnasium.register(name, "allweather.envs.entry_point:make_task", kwargs={"task": task})
