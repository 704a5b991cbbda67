"""Keeping Triton on its own LLVM.

Mesa puts the system's LLVM among the process's global symbols. Triton, loaded later, would call a
mix of that and its own, and crash. PyPI's PyTorch loads Triton for any optimiser, even on a CPU.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder


class _Preloader:
    """Finds nothing, but has Triton's library loaded by the time that Python looks for it."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        # Deep binding may clash with a preloaded malloc, so it is kept for when it is needed.
        clashes = name == "triton._C.libtriton" and hasattr(ctypes.CDLL(None), "LLVMContextCreate")
        if clashes and (spec := PathFinder.find_spec(name, path)):
            ctypes.CDLL(spec.origin, os.RTLD_NOW | os.RTLD_DEEPBIND)


def isolate_triton() -> None:
    """Has Triton prefer its own symbols, whoever imports it, and whoever rendered before."""
    if sys.platform == "linux":
        sys.meta_path.insert(0, _Preloader())
