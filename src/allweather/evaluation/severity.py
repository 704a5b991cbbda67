"""Severity sweeps: each operator alone at rising severities."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from allweather.core.errors import InputError, check_range
from allweather.corruptions.suites import get_suite
from allweather.evaluation.statistics import Score

MAX_SEVERITIES = 50


@dataclass(frozen=True)
class SeveritySweep:
    """How the return falls as one operator grows stronger.

    Attributes:
        adapted: Whether the policy stood behind the adapter.
        severities: Those of `scores`. They rise from 0, which is clean input.
        half: The severity at which the return first falls to half of the bare policy's clean
            one, by linear interpolation. None if it never does.
    """

    operator: str
    adapted: bool
    severities: tuple[float, ...]
    scores: tuple[Score, ...]
    half: float | None


def plan_severities(
    suites: Sequence[str], severities: Sequence[float]
) -> dict[str, dict[str, float]]:
    """Maps each operator of the suites to the suites of its sweep, and those to their severity."""
    if isinstance(severities, str) or not hasattr(severities, "__len__"):
        raise InputError(f"`severities` is a list such as [0.25, 0.5, 1]; got {severities!r}.")
    if not len(severities):
        return {}
    steps = sorted({round(check_range("Each severity", s, 0, 1), 6) for s in severities} - {0})
    if not 1 <= len(steps) <= MAX_SEVERITIES:
        raise InputError(f"A sweep has 1 to {MAX_SEVERITIES} severities above 0; got {len(steps)}.")
    modes = [mode for suite in suites for mode in get_suite(suite).modes]
    if any(mode.operator.variant for mode in modes):
        raise InputError("A sweep uses the paper's operators, so sweep vdcs, not vdcs-release.")
    operators = [mode.corruption for mode in modes if mode.corruption != "clean"]
    if not operators:
        raise InputError(
            "A sweep varies the operators of the suites, and these have none. Add a suite such "
            "as vdcs or rain, or leave the severities out."
        )
    return {name: {f"{name}@{step:g}": step for step in steps} for name in operators}


def read_severities(
    plan: Mapping[str, Mapping[str, float]], scores: Sequence[Score]
) -> list[SeveritySweep]:
    """Gathers the scores of each planned sweep, without the adapter and with it."""
    found: dict[tuple[str, bool], Score] = {}
    for score in scores:
        found.setdefault((score.suite, score.adapter is not None), score)
    sweeps = []
    for (operator, steps), adapted in itertools.product(plan.items(), (False, True)):
        if ("clean", adapted) in found:
            severities = (0.0, *steps.values())
            curve = tuple(found[suite, adapted] for suite in ("clean", *steps))
            shares = [score.recovery.value for score in curve if score.recovery]
            half = half_severity(severities, shares) if shares else None
            sweeps.append(SeveritySweep(operator, adapted, severities, curve, half))
    return sweeps


def half_severity(severities: Sequence[float], shares: Sequence[float]) -> float | None:
    """Returns where the line through the shares of the clean return first reaches one half.

    >>> half_severity([0, 0.5, 1], [1, 0.75, 0.25])
    0.75
    """
    if shares[0] <= 0.5:
        return severities[0]
    for (s0, before), (s1, after) in itertools.pairwise(zip(severities, shares, strict=True)):
        if after <= 0.5:
            return s0 + (s1 - s0) * (before - 0.5) / (before - after)
    return None
