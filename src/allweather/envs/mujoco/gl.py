"""Choosing an OpenGL backend, and the one context that a process draws in."""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from allweather.core.errors import AllweatherError
from allweather.core.machine import gc_paused

T = TypeVar("T")

INSTALL = (
    "On Debian or Ubuntu: sudo apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri "
    "(or libosmesa6). On Fedora: sudo dnf install mesa-libEGL mesa-libGL mesa-dri-drivers."
)
BACKENDS = ("egl", "osmesa", "glfw")


@functools.cache
def backend() -> str:
    """Returns the user's MUJOCO_GL, or sets it to a backend that works. Call before MuJoCo."""
    # Software GL gains nothing from threads on small frames, and they do not survive a fork.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    # With its render thread, dm_control prints a traceback at exit under OSMesa.
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")
    name = os.environ.get("MUJOCO_GL") or find_backend()
    if name not in BACKENDS:
        raise AllweatherError(
            f"MUJOCO_GL={name} cannot render. Set it to {', '.join(BACKENDS)}, or unset it."
        )
    os.environ["MUJOCO_GL"] = name
    try:
        module = importlib.import_module(f"mujoco.{name}")
        if name == "egl" and not module.create_initialized_egl_device_display():
            raise RuntimeError("it has no device")
        if name == "glfw" and not module.glfw.init():
            raise RuntimeError("there is no display")
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        raise _failed(name, error) from None
    return name


def find_backend() -> str:
    """Picks EGL, else OSMesa, else a hidden window, without importing any of them."""
    if sys.platform != "linux":
        return "glfw"
    wanted = os.environ.get("PYOPENGL_PLATFORM")
    if wanted in ("egl", "osmesa"):
        return wanted
    if _egl_has_device():
        return "egl"
    if _library("libOSMesa.so.8") or _library("libOSMesa.so.6"):
        return "osmesa"
    if os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        return "glfw"
    raise AllweatherError(f"Rendering needs a headless OpenGL library, and none is here. {INSTALL}")


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _egl_has_device() -> bool:
    """libEGL alone is only a loader: it renders nothing without a driver behind it."""
    egl = _library("libEGL.so.1")
    if egl is None:
        return False
    egl.eglGetProcAddress.restype = ctypes.c_void_p
    address = egl.eglGetProcAddress(b"eglQueryDevicesEXT")
    if not address:
        return False
    query = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(address)
    count = ctypes.c_int()
    return bool(query(0, None, ctypes.byref(count))) and count.value > 0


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
        self._module: Any = importlib.import_module(f"mujoco.{self._backend}")
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._survives_fork = True
        # It lives as long as the process. Freeing it at exit would race other libraries that
        # shut the display down, and print a traceback.
        lasting = type("GLContext", (self._module.GLContext,), {"free": lambda self: None})
        try:
            with _restoring(self._backend, self._module):
                self._gl = lasting(16, 16)
            gl = importlib.import_module("OpenGL.GL")
            self.renderer: str = self.call(gl.glGetString, gl.GL_RENDERER).decode()
        except Exception as error:  # noqa: BLE001 (each backend has error types of its own)
            raise _failed(self._backend, error) from None
        self.software = any(word in self.renderer for word in ("llvmpipe", "softpipe", "Software"))
        self._survives_fork = self.software and os.environ["LP_NUM_THREADS"] == "0"

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Runs `function(*args)` with this context current."""
        if os.getpid() != self._pid and not self._survives_fork:
            raise AllweatherError(
                "This worker was forked after its parent had rendered, and this OpenGL driver "
                "would hang in it. Start workers by spawning: AsyncVectorEnv(..., context='spawn')."
            )
        # The garbage collector could free another renderer, which switches contexts.
        with self._lock, gc_paused(), _restoring(self._backend, self._module):
            self._gl.make_current()
            return function(*args)


@contextlib.contextmanager
def _restoring(name: str, module: Any) -> Iterator[None]:
    """Makes the context that was current before the block, or else none, current again after it."""
    with contextlib.ExitStack() as after:
        if name == "glfw":
            after.callback(module.glfw.make_context_current, module.glfw.get_current_context())
        elif name == "osmesa":
            mesa = module.osmesa
            current = mesa.OSMesaGetCurrentContext()
            *size, _, buffer = mesa.OSMesaGetColorBuffer(current) if current else (0, 0, 0, None)
            dtype = mesa.OSMesaGetIntegerv(mesa.OSMESA_TYPE) if current else module.GL.GL_FLOAT
            after.callback(mesa.OSMesaMakeCurrent, current, buffer, dtype, *size)
        else:
            egl = module.EGL
            display, current = egl.eglGetCurrentDisplay(), egl.eglGetCurrentContext()
            surfaces = [egl.eglGetCurrentSurface(kind) for kind in (egl.EGL_DRAW, egl.EGL_READ)]
            # MuJoCo has no display until the first context has been made.
            after.callback(
                lambda: egl.eglMakeCurrent(display or module.EGL_DISPLAY, *surfaces, current)
            )
            egl.eglBindAPI(egl.EGL_OPENGL_API)
        yield


@functools.cache
def context() -> Context:
    """Returns the process's context, which is made on first use."""
    return Context()


def describe_gl() -> str:
    """Names the renderer and the backend, and says if it runs on the CPU."""
    gl = context()
    return f"{gl.renderer} through {backend()}{', in software' if gl.software else ''}"
