"""Joining a command's two halves."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
Plan = TypeVar("Plan")
Result = TypeVar("Result")


def command(resolve: Callable[P, Plan], run: Callable[[Plan], Result]) -> Callable[P, Result]:
    """Returns the public function, named after its module, with the arguments of `resolve`.

    Args:
        resolve: Checks the arguments and returns a plan. It is quick and writes nothing, so
            `harden` and `sweep` can call it ahead of time. Its docstring is the command's.
        run: Does the work.
    """

    @functools.wraps(resolve)
    def function(*args: P.args, **kwargs: P.kwargs) -> Result:
        return run(resolve(*args, **kwargs))

    function.__name__ = function.__qualname__ = resolve.__module__.split(".")[2]
    returns = inspect.signature(run).return_annotation
    function.__signature__ = inspect.signature(resolve).replace(return_annotation=returns)  # type: ignore[attr-defined]
    return function
