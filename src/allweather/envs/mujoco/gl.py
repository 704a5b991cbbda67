"""Choosing an OpenGL backend, and the one context that a process draws in."""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from allweather.compute.opengl import INSTALL, egl_device_of_cuda, find_backend, restoring_context
from allweather.core.errors import AllweatherError
from allweather.core.machine import gc_paused

T = TypeVar("T")

BACKENDS = ("egl", "osmesa", "glfw", "cgl")


@functools.cache
def backend() -> str:
    """Returns the user's MUJOCO_GL, or sets it to a backend that works."""
    _set_defaults()
    name = os.environ.get("MUJOCO_GL") or find_backend()
    if name not in BACKENDS:
        raise AllweatherError(
            f"MUJOCO_GL={name} cannot render. Set it to {', '.join(BACKENDS)}, or unset it."
        )
    os.environ["MUJOCO_GL"] = name
    has_own_gpu = name == "egl" and "CUDA_VISIBLE_DEVICES" in os.environ
    if has_own_gpu and (number := egl_device_of_cuda()) is not None:
        os.environ.setdefault("MUJOCO_EGL_DEVICE_ID", str(number))
    try:
        module = importlib.import_module(f"mujoco.{name}")
        if name == "egl" and not module.create_initialized_egl_device_display():
            raise RuntimeError("it has no device")
        if name == "glfw" and not module.glfw.init():
            raise RuntimeError("there is no display")
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        raise _failed(name, error) from None
    if name != "glfw":
        _redirect_mujoco(module.GLContext)
    return name


def prepare() -> None:
    """Chooses a backend, if one works, for a user's code that may or may not render with MuJoCo.

    Call it before that code is imported. It does not import MuJoCo.
    """
    _set_defaults()
    if "mujoco" in sys.modules:
        with contextlib.suppress(AllweatherError):
            backend()
    elif sys.platform == "linux" and not os.environ.get("MUJOCO_GL"):
        with contextlib.suppress(AllweatherError):
            os.environ["MUJOCO_GL"] = find_backend()


def _set_defaults() -> None:
    # Software GL gains nothing from threads on small frames, and they do not survive a fork.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    # With its render thread, dm_control prints a traceback at exit under OSMesa.
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")


def _redirect_mujoco(context: type) -> None:
    """MuJoCo picks a context when it is imported: without MUJOCO_GL, one that needs a display."""
    for name in ("mujoco", "mujoco.gl_context", "mujoco.rendering.classic.gl_context"):
        if module := sys.modules.get(name):
            vars(module)["GLContext"] = context


def _failed(name: str, error: Exception) -> AllweatherError:
    return AllweatherError(
        f"The OpenGL backend {name!r} does not start here ({error}). If you set MUJOCO_GL, unset "
        f"it to have one chosen. Otherwise install a headless library. {INSTALL}"
    )


class Context:
    """An OpenGL context that is current only while `call` runs.

    Other code in the process (dm_control, Gymnasium's MuJoCo environments) has other
    contexts, and drawing or freeing in the wrong one garbles frames without an error.
    """

    def __init__(self) -> None:
        self._backend = backend()
        module: Any = importlib.import_module(f"mujoco.{self._backend}")
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self.survives_fork = True
        # It lives as long as the process. Freeing it at exit would race other libraries that
        # shut the display down, and print a traceback.
        lasting = type("GLContext", (module.GLContext,), {"free": lambda self: None})
        try:
            with restoring_context(self._backend):
                self._gl = lasting(16, 16)
            gl = importlib.import_module("OpenGL.GL")
            self.renderer: str = self.call(gl.glGetString, gl.GL_RENDERER).decode()
        except Exception as error:  # noqa: BLE001 (each backend has error types of its own)
            raise _failed(self._backend, error) from None
        self.software = any(word in self.renderer for word in ("llvmpipe", "softpipe", "Software"))
        self.survives_fork = self.software and os.environ["LP_NUM_THREADS"] == "0"

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Runs `function(*args)` with this context current."""
        if os.getpid() != self._pid and not self.survives_fork:
            raise AllweatherError(
                "This worker was forked after its parent had rendered, and this OpenGL driver "
                "would hang in it. Start workers by spawning: AsyncVectorEnv(..., context='spawn')."
            )
        # The garbage collector could free another renderer, which switches contexts.
        with self._lock, gc_paused(), restoring_context(self._backend):
            self._gl.make_current()
            return function(*args)


@functools.cache
def context() -> Context:
    """Returns the process's context, which is made on first use."""
    return Context()


def draws_after_fork() -> bool:
    """Whether this process has drawn, in a context that a copy of it could go on with."""
    return bool(context.cache_info().currsize) and context().survives_fork


def describe_gl() -> str:
    """Names the renderer and the backend, and says if it runs on the CPU."""
    gl = context()
    return f"{gl.renderer} through {backend()}{', in software' if gl.software else ''}"
