"""Reading a sweep file, with those that it includes, into stages."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from allweather.core.bounds import Count, check_value
from allweather.core.errors import InputError, check_choice
from allweather.core.files import read_toml
from allweather.workflows.sweep.jobs import COMMANDS, listed
from allweather.workflows.sweep.slurm import check_resources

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

Table = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    """A table such as `[train.agents]`: one command, on every combination of its options.

    Attributes:
        name: What references and folders call it.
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
        out: The folder that it names, if any.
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
                stage = _stage(name, command, place, dict(table))
            yield stage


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
