"""Break a pixel policy repeatably, measure the damage, and mend it.

Each name is imported on first use, so `import allweather` loads neither PyTorch nor MuJoCo.
"""

import importlib
from typing import TYPE_CHECKING, Any

from allweather.core.errors import AllweatherError, InputError
from allweather.core.version import __version__
from allweather.envs import registry as _registry

if TYPE_CHECKING:
    from allweather.adapter.adapt import Adapt
    from allweather.adapter.runtime import Adapter
    from allweather.agents.registry import register_agent
    from allweather.corruptions.operators import corrupt
    from allweather.corruptions.stream import Stream
    from allweather.corruptions.suites import register_operator, register_suite
    from allweather.envs.make import make
    from allweather.envs.registry import register_task
    from allweather.policies.load import load_policy
    from allweather.rollout.policy import Policy, PolicySpec
    from allweather.workflows.collect import collect
    from allweather.workflows.corrupt_files import corrupt_files
    from allweather.workflows.evaluate import evaluate
    from allweather.workflows.export import export
    from allweather.workflows.fit import fit
    from allweather.workflows.harden import harden
    from allweather.workflows.imagine import imagine
    from allweather.workflows.preview import preview
    from allweather.workflows.probe import probe
    from allweather.workflows.report import report
    from allweather.workflows.restore import restore
    from allweather.workflows.score import score
    from allweather.workflows.sweep.run import sweep
    from allweather.workflows.train import train
    from allweather.wrappers.corrupt import Corrupt

_HOMES = {
    "Adapt": "adapter.adapt",
    "Adapter": "adapter.runtime",
    "Corrupt": "wrappers.corrupt",
    "Policy": "rollout.policy",
    "PolicySpec": "rollout.policy",
    "Stream": "corruptions.stream",
    "collect": "workflows.collect",
    "corrupt": "corruptions.operators",
    "corrupt_files": "workflows.corrupt_files",
    "evaluate": "workflows.evaluate",
    "fit": "workflows.fit",
    "export": "workflows.export",
    "harden": "workflows.harden",
    "imagine": "workflows.imagine",
    "load_policy": "policies.load",
    "make": "envs.make",
    "preview": "workflows.preview",
    "probe": "workflows.probe",
    "register_agent": "agents.registry",
    "register_task": "envs.registry",
    "register_operator": "corruptions.suites",
    "register_suite": "corruptions.suites",
    "report": "workflows.report",
    "restore": "workflows.restore",
    "score": "workflows.score",
    "sweep": "workflows.sweep.run",
    "train": "workflows.train",
}

__all__ = [
    "Adapt",
    "Adapter",
    "AllweatherError",
    "Corrupt",
    "InputError",
    "Policy",
    "PolicySpec",
    "Stream",
    "__version__",
    "collect",
    "corrupt",
    "corrupt_files",
    "evaluate",
    "export",
    "fit",
    "harden",
    "imagine",
    "load_policy",
    "make",
    "preview",
    "probe",
    "register_agent",
    "register_operator",
    "register_suite",
    "register_task",
    "report",
    "restore",
    "score",
    "sweep",
    "train",
]

_registry.register_ids(*_registry.SHIPPED)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'allweather' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"allweather.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
