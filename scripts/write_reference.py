"""Writes docs/reference.md from the signatures and docstrings of all that `allweather` exports.

python scripts/write_reference.py
"""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import allweather as aw
from allweather.cli import COMMANDS
from allweather.envs.external.task import EnvOptions
from allweather.evaluation.outcome import Evaluation
from allweather.fitting.recipe import Recipe

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
# A documented name is a promise, so the methods that only allweather calls are left out.
METHODS = {
    "Adapter": "load __call__ stream with_confidence outputs",
    "Evaluation": "score",
    "Policy": "reset act step",
    "Stream": "__call__ reset",
}
INTRODUCTION = """<!-- Written by scripts/write_reference.py from the docstrings. Do not edit. -->

# Reference

A command is the function of its name, with a flag for each argument: `env_steps` is `--env-steps`.
`allweather train AGENT --help` lists an agent's settings."""


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def prose(thing: Any, defaults: dict[str, str]) -> Iterator[str]:
    """Yields a docstring's paragraphs, with its lists as tables and its examples as code."""
    for paragraph in inspect.cleandoc(thing.__doc__ or "").split("\n\n"):
        head, _, body = paragraph.partition("\n")
        if head in ("Args:", "Attributes:"):
            rows = [f"| {'Argument' if head == 'Args:' else 'Attribute'} | Default | Meaning |"]
            rows.append("|---|---|---|")
            for name, text in re.findall(r"^    ([*\w]+): (.*(?:\n {8}.*)*)", body, re.M):
                rows.append(f"| `{name}` | {cell(defaults.get(name, ''))} | {cell(text)} |")
            yield "\n".join(rows)
        elif head in ("Returns:", "Yields:", "Raises:"):
            yield f"{head} {' '.join(body.split())}"
        elif head.startswith((">>>", "    ")):
            yield f"```text\n{paragraph}\n```"
        else:
            yield paragraph


def describe(name: str, thing: Any, level: int) -> Iterator[str]:
    """Yields the section of a function or a class, with those of its methods."""
    is_error = isinstance(thing, type) and issubclass(thing, Exception)
    parameters = {} if is_error else dict(inspect.signature(thing).parameters)
    parameters.pop("self", None)
    defaults = {n: f"`{p.default!r}`" for n, p in parameters.items() if p.default is not p.empty}
    yield f"{'#' * level} `{name}`"
    if not is_error:
        required = [
            str(p.replace(annotation=p.empty)) for n, p in parameters.items() if n not in defaults
        ]
        plain = [text for text in required if not text.startswith("*")]
        shown = defaults if len(defaults) <= 3 else {}
        rest = [f"{n}={text.strip('`')}" for n, text in shown.items()]
        rest += ["..."] if len(plain) + len(rest) < len(parameters) else []
        yield f"`{name}({', '.join([*plain, *rest])})`"
    yield from prose(thing, defaults)
    for method in METHODS.get(name, "").split():
        yield from describe(f"{name}.{method}", getattr(thing, method), level + 1)


def reference() -> str:
    functions = {name: one.function or f"allweather:{name}" for name, one in COMMANDS.items()}
    commands = {name: pkgutil.resolve_name(place) for name, place in functions.items()}
    parts = [INTRODUCTION, "## Commands"]
    for name, function in commands.items():
        heading, *rest = describe(function.__name__, function, 3)
        other = f"The command is `allweather {name}`."
        if function is not getattr(aw, function.__name__, None):
            rest[0] = "This is only a command."
        parts += [heading, *rest, *([other] if name != function.__name__ else [])]
    parts.append("## The library")
    for name in sorted(aw.__all__, key=str.lower):
        if callable(thing := getattr(aw, name)) and thing not in commands.values():
            parts += describe(name, thing, 3)
    parts.append("## Settings and results")
    for kind in (EnvOptions, Recipe, Evaluation):
        parts += describe(kind.__name__, kind, 3)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
