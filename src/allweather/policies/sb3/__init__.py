"""Stable-Baselines3 policies, from a zip or a live model."""

import logging
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from allweather.core.errors import InputError
from allweather.core.files import file_hash
from allweather.core.imports import require
from allweather.policies.sb3.files import read_model, read_normaliser
from allweather.policies.sb3.last_obs import needs_statistics
from allweather.policies.sb3.policy import Sb3Policy
from allweather.policies.sb3.routes import Normalise, Route, read_routes
from allweather.rollout.policy import Policy

log = logging.getLogger(__name__)


def load_sb3(
    source: Any,
    name: str,
    normaliser: Path | None,
    device: torch.device,
    *,
    trust: bool = False,
    stochastic: bool = False,
) -> Policy:
    """Loads a zip onto `device`, or takes a live model where it is. See `load_policy`."""
    require("stable_baselines3", name)
    statistics = None if normaliser is None else read_normaliser(normaliser, trust)
    if not isinstance(source, Path):
        return _from_live(source, name, statistics, stochastic)
    model = read_model(source, trust)
    model.policy.to(device)
    if statistics is None:
        _check_unnormalised(model, name)
        for beside in sorted(source.parent.glob("*[nN]orm*.pkl"))[:1]:
            log.warning("%s is not loaded. If it is this policy's, pass --vecnormalize.", beside)
    policy = Sb3Policy(model, name, statistics or {}, {}, stochastic)
    policy.hash = "+".join(file_hash(path) for path in (source, normaliser) if path)
    if stochastic:
        policy.hash += "+stochastic"
    policy.training_seed = int(model.seed) if isinstance(model.seed, Integral) else None
    return policy


def _from_live(
    model: Any, name: str, statistics: Mapping[str, Normalise] | None, stochastic: bool
) -> Policy:
    known = {} if model.env is None else read_routes(model.env)
    if statistics is not None:
        return Sb3Policy(model, name, statistics, _with_statistics(known, statistics), stochastic)
    if model.get_vec_normalize_env() is None:
        _check_unnormalised(model, name)
    own = {key: stage for key, route in known.items() for stage in route.normalisers}
    return Sb3Policy(model, name, own, known, stochastic)


def _with_statistics(
    routes: Mapping[str, Route], statistics: Mapping[str, Normalise]
) -> dict[str, Route]:
    """Puts other statistics where a model's own are. Where it has none, the order is unknown."""
    if {*statistics} != {key for key, route in routes.items() if route.normalisers}:
        return {}
    return {
        key: Route(
            source, tuple(statistics[key] if isinstance(s, Normalise) else s for s in stages)
        )
        for key, (source, stages) in routes.items()
    }


def _check_unnormalised(model: Any, name: str) -> None:
    if needs_statistics(model):
        raise InputError(
            f"The last observations of {name} point to a VecNormalize in its training, and a model "
            "does not hold those statistics. Pass the file from VecNormalize.save as "
            "--vecnormalize. If observations were not normalised, say so with a file from "
            "`VecNormalize(envs, norm_obs=False).save(path)`."
        )
