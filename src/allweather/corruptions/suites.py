"""Suites and their changes to the scene, the named ones, and how a name becomes a suite."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from allweather.core.errors import InputError, check_choice, check_range, unknown
from allweather.core.files import StrPath, read_toml, short_hash
from allweather.corruptions import operators, vdcs
from allweather.corruptions.operators import OPERATORS, Operator, UserFormula, UserFunction
from allweather.corruptions.schedule import STAY, Chain, Mode, check_transitions, even_transitions

log = logging.getLogger(__name__)

MAX_CHAINS = 16
MAX_MODES = 256


class Palette(NamedTuple):
    """RGB in [0, 1] of the agent, the floor's darker squares and the top of the sky."""

    agent: np.ndarray
    floor: np.ndarray
    sky: np.ndarray


STOCK_PALETTE = Palette(*np.array([[0.7, 0.5, 0.3], [0.1, 0.2, 0.3], [0.4, 0.6, 0.8]]))


@dataclass(frozen=True)
class Colours:
    """DMC-GB's colours: for each episode, the stock ones plus N(0, spread²) in each channel."""

    name: str
    spread: float

    def palette(self, rng: np.random.Generator) -> Palette:
        """Draws an episode's colours."""
        return Palette(*rng.normal(STOCK_PALETTE, self.spread).clip(0, 1))


@dataclass(frozen=True)
class Video:
    """A video in place of the sky, and perhaps of the floor.

    Attributes:
        name: The suite's name.
        floor: Where the floor stays: on all tasks, on none, or on those whose agent treads on it.
        clips: How many clips the episodes take in turn. None means all that there are. One is
            for training: a run keeps the clip of its seed, and a test takes all in turn.
        grey: Whether the clips lose their colour.
        random_start: Whether an episode starts at a random frame of its clip, not at the first.
    """

    name: str
    floor: Literal["always", "never", "trodden"]
    clips: int | None
    grey: bool = False
    random_start: bool = False


SceneChange = Colours | Video


@dataclass(frozen=True)
class Suite:
    """A repeatable way to corrupt an episode.

    Attributes:
        name: What users call it.
        chains: Its schedules, whose operators apply one after the other.
        scene: How it changes the scene, before any operator.
        size: The side of the frames that it is defined for, where it has one.
        version: Raised by any change to the frames that a seed gives.
    """

    name: str
    chains: tuple[Chain, ...] = ()
    scene: SceneChange | None = None
    size: int | None = None
    version: int = 1

    def hash(self, fixed_pixels: bool = False, clips: str | None = None) -> str:
        """12 hex digits of the definition. Results with unlike hashes do not compare.

        Args:
            fixed_pixels: Whether the operators keep their lengths and counts for 84 px.
            clips: The hash of the background clips, for a suite that shows them.
        """
        scene = self.scene and dataclasses.astuple(self.scene)
        chains = [_definition(chain) for chain in self.chains]
        return short_hash(json.dumps([self.version, fixed_pixels, chains, scene, clips]))

    @property
    def code(self) -> str:
        """A hash of the user's operators with all that they reach, or "" if it has none.

        Reuse depends on it as well. It is no part of `hash`, which is the same on every machine.
        """
        formulas = [mode.operator.formula for mode in self.modes]
        return "".join(formula.code for formula in formulas if isinstance(formula, UserFormula))

    @property
    def modes(self) -> list[Mode]:
        """Each operator of the chains, with its base severity."""
        return list(dict.fromkeys(mode for chain in self.chains for mode in chain.modes))


def _definition(chain: Chain) -> list[Any]:
    """All that decides a chain's frames, as JSON."""
    modes = []
    for operator, severity in chain.modes:
        formula = operator.formula
        variant = formula.hash if isinstance(formula, UserFormula) else operator.variant
        modes.append([[operator.name, variant], severity])
    return [modes, np.round(chain.transitions, 9).tolist(), chain.band, chain.round_robin]


def _chain(members: Sequence[Operator], stay: float, **options: Any) -> Chain:
    modes = tuple(Mode(operator, operator.base) for operator in members)
    return Chain(modes, even_transitions(len(modes), stay), **options)


def _as_released(operator: Operator) -> Operator:
    formula = vdcs.fine_snow if operator.name == "snow" else operator.formula
    return dataclasses.replace(operator, formula=formula, fixed_pixels=True, variant="release")


_VIDEO_HARD = Video("video-hard", "never", clips=100)
_SCENES: tuple[SceneChange, ...] = (
    Colours("color-easy", 0.1),
    Colours("color-hard", 0.2),
    Video("video-easy", "always", clips=10),
    _VIDEO_HARD,
    Video("video-uniform", "trodden", clips=1, grey=True, random_start=True),
    Video("video-diverse", "trodden", clips=None, grey=True, random_start=True),
)
_VERSIONS = {"video-uniform": 2}
BUILT_IN = (
    Suite("clean"),
    Suite("vdcs", (_chain(operators.VDCS, STAY),)),
    Suite("vdcs-release", (_chain([_as_released(o) for o in operators.VDCS], 0.95),), size=64),
    Suite("unseen", (_chain(operators.UNSEEN, stay=1.0, round_robin=True),)),
    Suite("camera", (_chain(operators.CAMERA, stay=1.0, round_robin=True),)),
    *(Suite(scene.name, scene=scene, version=_VERSIONS.get(scene.name, 1)) for scene in _SCENES),
    Suite("storm", (_chain(operators.VDCS, STAY, band=(0.3, 1.0)),) * 3, _VIDEO_HARD),
)
SUITES = {suite.name: suite for suite in BUILT_IN}
RESERVED = frozenset([*SUITES, *OPERATORS])


def get_suite(name: "str | Suite") -> Suite:
    """Returns the suite that a name stands for.

    It is a registered suite; an operator, as in "rain" or "rain@0.9"; a TOML file; or several
    of those joined by "+", of which only the first may change the scene.

    >>> suite = get_suite("video-hard+vdcs+jpeg@0.9")
    >>> suite.scene.name, [len(chain.modes) for chain in suite.chains]
    ('video-hard', [7, 1])
    """
    if isinstance(name, Suite):
        return name
    if not isinstance(name, str):
        raise InputError(f"A suite is given by its name, such as 'vdcs'; got {name!r}.")
    parts = [_single(part) for part in suite_parts(name)]
    if len(parts) == 1:
        return parts[0]
    for part in parts[1:]:
        if part.scene:
            raise InputError(
                f"In {name!r}, only the first part may change the scene, as in video-hard+vdcs; "
                f"{part.name} does so later."
            )
    chains = tuple(chain for part in parts for chain in part.chains)
    if len(chains) > MAX_CHAINS:
        raise InputError(f"A suite stacks at most {MAX_CHAINS} schedules; got {len(chains)}.")
    size = next((part.size for part in parts if part.size), None)
    return Suite(name, chains, parts[0].scene, size, 1 + sum(part.version - 1 for part in parts))


def suite_parts(name: str) -> list[str]:
    """Splits a name at each "+", unless it is a file's."""
    if "+" not in name or (_is_toml(name) and Path(name).is_file()):
        return [name]
    return [part.strip() for part in name.split("+")]


def named_code(name: str) -> list[str]:
    """Lists each `module:function` that `get_suite` would import, and imports none.

    >>> named_code("video-hard+faults:smear@0.9+rain")
    ['faults:smear']
    """
    parts = suite_parts(name)
    return _code_in([m for p in parts for m in (_read(p)["modes"] if _is_toml(p) else [p])])


def stored_suite(name: str, source: StrPath) -> str:
    """Returns the name of a suite that a file of data or weights gave. It may not name code."""
    if code := named_code(name):
        raise InputError(
            f"{source} was made under the suite {name}, which imports {', '.join(code)}. If you "
            "trust that code, name the suite yourself, with --suite."
        )
    return name


def suite_names(suites: "str | Suite | Sequence[str | Suite]") -> list[str]:
    """Returns one suite or several as a list of names, each once."""
    listed = suites if isinstance(suites, Sequence) and not isinstance(suites, str) else [suites]
    return list(dict.fromkeys(s if isinstance(s, str) else get_suite(s).name for s in listed))


def register_operator(name: str, function: UserFunction, base: float = 0.5) -> None:
    """Adds a corruption, which then works wherever a built-in one does.

    Args:
        name: What suites call it. Registering one of your names again replaces it.
        function: `function(frame, severity, rng)` returns the corrupted frame, 0 to 255. It gets
            an (H, W, 3) uint8 copy, a severity in (0, 1] and a `numpy.random.Generator`.
        base: Its usual severity.

    >>> register_operator("fade", lambda frame, severity, rng: frame * (1 - severity))
    >>> get_suite("fade@0.2").modes[0].severity
    0.2
    """
    _check_new_name(name)
    OPERATORS[name] = Operator(name, UserFormula(function, name), check_range("base", base, 0, 1))
    SUITES.pop(name, None)


def register_suite(
    name: str, modes: Sequence[str], transitions: ArrayLike | None = None, stay: float | None = None
) -> Suite:
    """Adds a Markov schedule over modes of your choice. An episode starts in a random one.

    Args:
        name: What `suite=` calls it. Registering one of your names again replaces it.
        modes: Up to 256 operators such as "rain" or "rain@0.9", and perhaps "clean".
        transitions: Row i holds the chances of each mode at the next step, after mode i.
        stay: In place of a matrix: the chance that a mode stays, 0.8 by default. The other
            modes share the rest.

    Returns:
        The suite. Unlike its name, it also works in a process where it was not registered.

    >>> showers = register_suite("showers", ["clean", "rain@0.9"], [[0.9, 0.1], [0.3, 0.7]])
    >>> get_suite("showers") == showers
    True
    """
    _check_new_name(name)
    SUITES[name] = _markov(name, modes, transitions, stay)
    OPERATORS.pop(name, None)
    return SUITES[name]


def _check_new_name(name: str) -> None:
    """Refuses the name of a built-in suite or operator, and one that a suite cannot spell."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise InputError(f"A name has only letters, digits, '_' and '-'; got {name!r}.")
    if name in RESERVED:
        raise InputError(
            f"{name} is built in, and published results rely on it. Choose another name."
        )


def _single(name: str) -> Suite:
    if name in SUITES:
        return SUITES[name]
    if _is_toml(name):
        return _from_file(name)
    operator = name.partition("@")[0]
    if operator in SUITES:
        raise InputError(f"Only one operator takes a severity, as in rain@0.9; got {name!r}.")
    if operator not in OPERATORS and ":" not in operator:
        raise unknown("suite", operator, [*SUITES, *OPERATORS])
    return _markov(name, [name])


def _mode(text: str) -> Mode:
    name, at, number = text.partition("@")
    operator = operators.CLEAN if text == "clean" else operators.get_operator(name)
    try:
        base = float(number) if at else operator.base
    except ValueError:
        raise InputError(f"The severity in {text!r} must be a number in [0, 1].") from None
    return Mode(operator, check_range(f"The severity in {text!r}", base, 0, 1))


def _markov(
    name: str,
    modes: Sequence[str] = (),
    transitions: ArrayLike | None = None,
    stay: float | None = None,
) -> Suite:
    _check_modes(modes)
    if transitions is None:
        matrix = even_transitions(len(modes), STAY if stay is None else stay)
    elif stay is None:
        matrix = check_transitions(transitions, modes)
    else:
        raise InputError("Give `transitions` or `stay`, not both.")
    return Suite(name, (Chain(tuple(map(_mode, modes)), matrix),))


def _check_modes(modes: object) -> None:
    if (
        not isinstance(modes, list | tuple)
        or not all(isinstance(mode, str) for mode in modes)
        or not 1 <= len(modes) <= MAX_MODES
    ):
        raise InputError(
            f'`modes` lists 1 to {MAX_MODES} names, such as ["clean", "rain@0.9"]; got {modes!r}.'
        )


def _is_toml(name: str) -> bool:
    return name.lower().endswith(".toml")


def _code_in(modes: Sequence[str]) -> list[str]:
    names = (mode.partition("@")[0] for mode in modes)
    return list(dict.fromkeys(name for name in names if ":" in name))


def _read(name: str) -> dict[str, Any]:
    """Reads a TOML file whose keys are the arguments of `register_suite`."""
    settings = read_toml(Path(name).expanduser())
    with _in_file(name):
        for key in settings:
            check_choice("key", key, ("modes", "transitions", "stay"))
        _check_modes(settings.get("modes", ()))
    return settings


def _from_file(name: str) -> Suite:
    settings = _read(name)
    if code := _code_in(settings["modes"]):
        _announce(Path(name).absolute(), ", ".join(code))
    with _in_file(name):
        return _markov(name, **settings)


@functools.cache
def _announce(file: Path, code: str) -> None:
    log.warning("%s names Python code, which is now imported: %s.", file.name, code)


@contextlib.contextmanager
def _in_file(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the suite file {name}: {error}") from None
