"""Optional packages."""

import importlib
from typing import Any

from allweather.core.errors import AllweatherError

# What `pip install` is given for each module.
_SOURCES = {
    "av": "av",
    "huggingface_hub": "'allweather[hub]'",
    "onnx": "'allweather[onnx]'",
    "onnxruntime": "'allweather[onnx]'",
    "stable_baselines3": "'allweather[sb3]'",
    "submitit": "'allweather[slurm]'",
    "tensorboard": "'allweather[tensorboard]'",
}


def require(module: str, purpose: str, otherwise: str = "") -> Any:
    """Imports an optional module, or says what needs it, how to get it and how to do without."""
    try:
        return importlib.import_module(module)
    except ImportError:
        fix = f"Run `pip install {_SOURCES[module]}`{f', or {otherwise}' if otherwise else ''}"
        raise AllweatherError(f"{purpose} needs {module}. {fix}.") from None
