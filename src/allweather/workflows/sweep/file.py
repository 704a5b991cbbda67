"""Reading a sweep file into stages, whose options and types come from the commands' signatures."""

import contextlib
import dataclasses
import difflib
import functools
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from allweather.agents.registry import get_agent
from allweather.core.bounds import Count, check_value, resolve_preset
from allweather.core.errors import InputError, check_choice, unknown
from allweather.core.files import read_toml
from allweather.envs.external.task import ENV_OPTIONS, EnvOptions
from allweather.fitting.recipe import PRESETS
from allweather.workflows.inputs import PATHS
from allweather.workflows.sweep.jobs import COMMANDS, listed, workflow
from allweather.workflows.sweep.sbatch import check_resources

FORMAT = 1
MAX_FILES = 64
MAX_STAGES = 256
STAGE_KEYS = ("grid", "variants", "slurm")
_HINTS = {
    "out": str,
    **dict.fromkeys(("include", "stages"), str | Sequence[str]),
    **dict.fromkeys(("slurm", "reduced"), dict),
    **dict.fromkeys(("format", *COMMANDS), Any),
}
_RESERVED = ("out", "overwrite", "fail_under", "trust")
_TOML_TYPES = (bool, int, float, str, NoneType, tuple, list, dict, Sequence, Mapping, Literal)

Table = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """A table such as `[train.agents]`: one command, on every combination of its options.

    Attributes:
        place: Where it is written, for an error.
        fixed: The options of all its jobs.
        grid: The options that vary, each with its values.
        variants: Named sets of options, which together are one more axis.
        slurm: What its jobs ask of Slurm, beside the file's own table.
    """

    name: str
    command: str
    place: str
    fixed: Table
    grid: dict[str, list[Any]]
    variants: dict[str, Table]
    slurm: Table

    def written(self) -> Iterator[tuple[str, Any]]:
        """Yields each option with each value that it is given anywhere."""
        for table in (self.fixed, *self.variants.values()):
            yield from table.items()
        yield from ((key, value) for key, values in self.grid.items() for value in values)

    def with_overlay(self, overlay: "Stage") -> "Stage":
        """Returns it with the overlay's options in place of the same ones, wherever those stand."""
        replaced = overlay.fixed.keys() | overlay.grid.keys()

        def kept(table: Table) -> Table:
            return {key: value for key, value in table.items() if key not in replaced}

        return dataclasses.replace(
            self,
            fixed=kept(self.fixed) | overlay.fixed,
            grid=kept(self.grid) | overlay.grid,
            variants=overlay.variants or {name: kept(v) for name, v in self.variants.items()},
            slurm=self.slurm | overlay.slurm,
        )


@dataclass
class SweepFile:
    """A file with all that it includes.

    Attributes:
        stages: By name, in the order in which they are written.
        reduced: The stages that `[reduced]` changes, in that form.
        targets: The stages to run. Others run only as far as these need them.
        slurm: What every job asks of Slurm.
    """

    stages: dict[str, Stage] = field(default_factory=dict)
    reduced: dict[str, Stage] = field(default_factory=dict)
    targets: list[str] = field(default_factory=list)
    out: str | None = None
    slurm: Table = field(default_factory=dict)


@contextlib.contextmanager
def located(place: object) -> Iterator[None]:
    """Puts a place before the message of an input error."""
    try:
        yield
    except InputError as error:
        raise InputError(f"In {place}: {error}") from None


def read_sweep(path: Path) -> SweepFile:
    """Reads a sweep file and checks its structure. What the options mean is checked later."""
    sweep = SweepFile()
    sweep.targets = _add(sweep, path, {})
    if not sweep.targets:
        raise InputError(f"{path} has no stage. Add a table such as [evaluate.scores].")
    if len(sweep.stages) > MAX_STAGES:
        raise InputError(f"{path} has over {MAX_STAGES} stages. Split it.")
    return sweep


def _add(sweep: SweepFile, path: Path, seen: dict[Path, list[str] | None]) -> list[str]:
    """Adds a file, once, after those that it includes. Returns the stages that it runs."""
    if path.resolve() in seen:
        if (targets := seen[path.resolve()]) is None:
            raise InputError(f"{path} includes itself, perhaps through another. Break the circle.")
        return targets
    if len(seen) == MAX_FILES:
        raise InputError(f"A sweep has at most {MAX_FILES} files, and {path} is one more.")
    seen[path.resolve()] = None
    content = _parse(path)
    with located(path):
        if check_value("format", content.get("format", FORMAT), Count) > FORMAT:
            raise InputError(f"This release reads up to format {FORMAT}. Upgrade allweather.")
        for key, value in content.items():
            check_choice("key", key, _HINTS)
            check_value(f"`{key}`", value, _HINTS[key])
        if content.get("out") == "":
            raise InputError("`out` is empty. Give a folder's path.")
    included = listed(content.get("include", []))
    inherited = [target for name in included for target in _add(sweep, path.parent / name, seen)]
    defined = list(_stages(content, path, ""))
    with located(path):
        for stage in defined:
            if other := sweep.stages.get(stage.name):
                raise InputError(f"The stage name {stage.name} is taken by {other.place}.")
            sweep.stages[stage.name] = stage
        reduced = content.get("reduced", {})
        for key in reduced:
            check_choice("key in [reduced]", key, COMMANDS)
        sweep.out = content.get("out", sweep.out)
        sweep.slurm |= check_resources(content.get("slurm", {}))
        targets = listed(content.get("stages", []))
        for name in targets:
            check_choice("stage", name, sweep.stages)
    for overlay in _stages(reduced, path, "reduced."):
        with located(f"{path}, [reduced]"):
            known = [f"{stage.command}.{stage.name}" for stage in sweep.stages.values()]
            check_choice("stage", f"{overlay.command}.{overlay.name}", known)
        stage = (sweep.stages | sweep.reduced)[overlay.name]
        sweep.reduced[stage.name] = stage.with_overlay(overlay)
    targets = targets or [stage.name for stage in defined] or inherited
    seen[path.resolve()] = targets
    return targets


def _parse(path: Path) -> Table:
    content = read_toml(path)
    try:
        text = json.dumps(content, allow_nan=False)
    except (TypeError, ValueError):
        raise InputError(
            f"{path} holds a date, a time, inf or nan, which no option takes. Put text in quotes."
        ) from None
    if "\\u0000" in text:
        raise InputError(f"{path} holds a null character, which no name can. Remove it.")
    return content


def _stages(content: Mapping[str, Any], path: Path, prefix: str) -> Iterator[Stage]:
    for command in (key for key in content if key in COMMANDS):
        tables = content[command]
        if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
            raise InputError(
                f"In {path}: A stage has a name, and single brackets, as in "
                f"[{prefix}{command}.main]."
            )
        for name, table in tables.items():
            place = f"{path}, [{prefix}{command}.{name}]"
            with located(place):
                yield _stage(name, command, place, dict(table))


def _stage(name: str, command: str, place: str, fixed: Table) -> Stage:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
        raise InputError("A stage's name is up to 64 lower-case letters, digits, - and _.")
    for key in STAGE_KEYS:
        check_value(f"`{key}`", fixed.get(key, {}), dict)
    grid, variants, slurm = (fixed.pop(key, {}) for key in STAGE_KEYS)
    for variant, options in variants.items():
        check_value(f"`variants.{variant}`", options, dict)
        if not variant.strip():
            raise InputError("A variant's name is empty. Name it.")
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"grid.{key} must be a list of one or more values; got {values!r}.")
        if any(key in table for table in (fixed, *variants.values())):
            raise InputError(f"{key} is set both in the grid and outside it. Keep one.")
    return Stage(name, command, place, fixed, grid, variants, check_resources(slurm))


def read_options(command: str, written: Mapping[str, Any]) -> dict[str, Any]:
    """Checks a job's keys, types and bounds, and turns "none" into None where that is taken."""
    agent = None
    presets: Mapping[str, Any] = PRESETS if command == "fit" else {}
    if command == "train":
        if "agent" not in written:
            typos = difflib.get_close_matches("agent", written, cutoff=0.55)
            question = f" Is {typos[0]!r} meant to be that?" if typos else ""
            raise InputError(f"`agent` is missing.{question}")
        agent = _read_value("agent", written["agent"], str)
        presets = get_agent(agent).presets
    settings: type | None = type(next(iter(presets.values()))) if presets else None
    hints = _hints(command, settings)
    for key in written:
        if key == "trust":
            raise InputError(
                "A file cannot grant `trust`. Leave it out, and if you trust the SB3 files that "
                "it names, run the sweep with --trust."
            )
        if key in _RESERVED:
            raise InputError(f"A stage does not take `{key}`. Leave it out.")
        if key not in hints:
            kind = f"key for {agent}" if agent else "key"
            raise unknown(kind, key, [*hints, *STAGE_KEYS])
        if key in PATHS and "" in listed(written[key]):
            raise InputError(f"`{key}` is empty. Give a name or a path, or leave it out.")
    options = {key: _read_value(key, value, hints[key]) for key, value in written.items()}
    if presets:  # a job's `resolve` may not be given all of its settings before it starts
        parameters = inspect.signature(workflow(command).resolve).parameters
        others = (*parameters, *ENV_OPTIONS, *COMMANDS[command].label_keys, "task")
        changes = {key: value for key, value in options.items() if key not in others}
        resolve_preset(presets, options.get("preset", parameters["preset"].default), changes)
    return options


def _read_value(key: str, value: Any, hint: Any) -> Any:
    if value in ("none", "None") and _fits(None, hint):
        return None
    if isinstance(value, str) and hint == Sequence[str]:
        return [value]
    try:
        check_value(key, value, hint)
    except InputError as error:
        if isinstance(value, list) and value and all(_fits(item, hint) for item in value):
            raise InputError(f"{error} For a job with each value, write grid.{key}.") from None
        if NoneType in get_args(hint):
            raise InputError(f'{error} For None, write "none".') from None
        raise
    return value


def _fits(value: Any, hint: Any) -> bool:
    try:
        check_value("", value, hint)
    except InputError:
        return False
    return True


@functools.cache
def _hints(command: str, settings: type | None) -> dict[str, Any]:
    hints = {
        name: parameter.annotation
        for name, parameter in inspect.signature(workflow(command).resolve).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD and name not in _RESERVED
    }
    if settings:
        hints |= _field_hints(settings)
    # A fit has no environment. Its task only picks among the jobs that it refers to.
    hints |= {"task": str} if command == "fit" else _field_hints(EnvOptions)
    hints |= dict.fromkeys(COMMANDS[command].label_keys, str)
    return {name: _toml_hint(hint) for name, hint in hints.items()}


def _field_hints(settings: type) -> dict[str, Any]:
    hints = get_type_hints(settings, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(settings)}


def _toml_hint(hint: Any) -> Any:
    """Drops the alternatives of a type that a file cannot give, such as a function."""
    origin, args = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        kept = [arg for arg in args if (get_origin(arg) or arg) in (*_TOML_TYPES, Annotated)]
        return Union[tuple(map(_toml_hint, kept or args))]  # noqa: UP007
    if origin in (list, Sequence):
        return Sequence[_toml_hint(args[0])]  # type: ignore[misc]
    return hint
