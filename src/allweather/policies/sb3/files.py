"""Reading what acting needs from a model's zip and from a `VecNormalize` file."""

import base64
import contextlib
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from allweather.core.errors import AllweatherError, InputError
from allweather.policies.sb3.routes import Normalise, entries, normalise_stages
from allweather.policies.sb3.unpickle import Node, NotAllowedError, unpickle

# These are not needed to act. Nor are a zip's other entries and members, which stay unread.
_UNUSED_KWARGS = ("optimizer_class", "optimizer_kwargs", "sde_net_arch")
_ATTRIBUTES = ("seed", "exploration_rate", "buffer_size", "_last_original_obs")
_VEC_NORMALIZE = "stable_baselines3.common.vec_env.vec_normalize.VecNormalize"


def read_model(path: Path, trust: bool) -> SimpleNamespace:
    """Returns the `policy` of a zip, and the few other attributes of its model that are needed.

    `load` would run every pickle in it, make buffers and seed the global generators.
    """
    with _reading(path, "a Stable-Baselines3 model from model.save"):
        with zipfile.ZipFile(path) as archive:
            data = json.loads(archive.read("data"))
            weights = _read_weights(archive, trust)
        policy = _build_network(data, trust)
        policy.load_state_dict(_with_shared_extractors(weights, policy))
        attributes = {key: _entry(data, key, trust) for key in _ATTRIBUTES}
        if attributes["_last_original_obs"] is not None:
            attributes["_last_obs"] = _entry(data, "_last_obs", trust)
    return SimpleNamespace(policy=policy, **attributes)


def read_normaliser(path: Path, trust: bool) -> dict[str, Normalise]:
    """Returns what a saved `VecNormalize` does to each entry of an observation."""
    with _reading(path, "a file from VecNormalize.save"):
        found = unpickle(path.read_bytes(), trust, _pick_statistics)
        if not isinstance(found, dict):
            return normalise_stages(found)
        return {
            key: Normalise(SimpleNamespace(**rms), *rest) for key, (rms, *rest) in found.items()
        }


@contextlib.contextmanager
def _reading(path: Path, expected: str) -> Iterator[None]:
    try:
        yield
    except NotAllowedError as error:
        raise InputError(
            f"{path} holds {error}, which is outside the set of objects that are safe to load. "
            "Loading it can run any code. If you trust the file, pass --trust (trust=True)."
        ) from None
    except AllweatherError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path} is truncated, is from another version of Stable-Baselines3, or is not "
            f"{expected} ({type(error).__name__}: {' '.join(str(error).split())})."
        ) from error


def _entry(data: dict[str, Any], key: str, trust: bool) -> Any:
    value = data.get(key)
    if not isinstance(value, dict) or ":serialized:" not in value:
        return value
    content = base64.b64decode(value[":serialized:"])
    try:
        if key == "policy_kwargs":
            return unpickle(content, trust, _pick_kwargs)
        return unpickle(content, trust)
    except NotAllowedError as error:
        raise NotAllowedError(f"{error} in its {key}") from None


def _pick_kwargs(kwargs: Any) -> Any:
    if not isinstance(kwargs, dict):
        return kwargs
    return {key: value for key, value in kwargs.items() if key not in _UNUSED_KWARGS}


def _pick_statistics(normaliser: Any) -> dict[str, Any]:
    if not isinstance(normaliser, Node):
        raise TypeError(f"it holds a {type(normaliser).__name__}")
    if str(normaliser) != _VEC_NORMALIZE:
        raise NotAllowedError(str(normaliser))
    state = normaliser.state
    statistics = entries(state["obs_rms"]) if state["norm_obs"] else {}
    settings = state["epsilon"], state["clip_obs"]
    return {
        key: ({name: statistics[key].state[name] for name in ("mean", "var")}, *settings)
        for key in (statistics and state.get("norm_obs_keys")) or statistics
    }


def _read_weights(archive: zipfile.ZipFile, trust: bool) -> dict[str, Any]:
    with archive.open("policy.pth") as file:
        try:
            return torch.load(file, "cpu", weights_only=not trust)
        except pickle.UnpicklingError as error:
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise NotAllowedError(f"{named[1]} in its weights") from None
            raise ValueError("policy.pth does not hold tensors") from None


def _build_network(data: dict[str, Any], trust: bool) -> torch.nn.Module:
    from stable_baselines3.common.policies import ActorCriticPolicy

    kind = _entry(data, "policy_class", trust)
    kwargs = _entry(data, "policy_kwargs", trust)
    args = [_entry(data, key, trust) for key in ("observation_space", "action_space")]
    if "n_delta" not in data:  # ARS has no optimiser
        args.append(lambda progress: 0.0)
    if issubclass(kind, ActorCriticPolicy):
        kwargs["use_sde"] = data["use_sde"]
    match kwargs.get("net_arch"):
        case [dict(net_arch)]:  # as written before Stable-Baselines3 1.8
            kwargs["net_arch"] = net_arch
    with torch.random.fork_rng(devices=[]):
        return kind(*args, **kwargs)


def _with_shared_extractors(weights: dict[str, Any], policy: torch.nn.Module) -> dict[str, Any]:
    """Before Stable-Baselines3 1.7, a shared features extractor was saved under one name."""
    for key in policy.state_dict():
        if key not in weights and key.startswith(("pi_features", "vf_features")):
            weights[key] = weights[key.partition("_")[2]]
    return weights
