"""Choosing an OpenGL backend, and the one context that a process draws in."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from allweather.core.errors import AllweatherError

T = TypeVar("T")

INSTALL = (
    "On Debian or Ubuntu: sudo apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri "
    "(or libosmesa6). On Fedora: sudo dnf install mesa-libEGL mesa-libGL mesa-dri-drivers."
)
_CONTEXTS = {
    "egl": ("dm_control._render.pyopengl.egl_renderer", "EGLContext"),
    "osmesa": ("dm_control._render.pyopengl.osmesa_renderer", "OSMesaContext"),
    "glfw": ("dm_control._render.glfw_renderer", "GLFWContext"),
}


@functools.cache
def backend() -> str:
    """Returns the user's MUJOCO_GL, or sets it to a backend that works. Call before MuJoCo."""
    # Software GL gains nothing from threads on small frames, and they do not survive a fork.
    os.environ.setdefault("LP_NUM_THREADS", "0")
    # With its render thread, dm_control prints a traceback at exit under OSMesa.
    os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")
    name = os.environ.get("MUJOCO_GL") or find_backend()
    if name not in _CONTEXTS:
        raise AllweatherError(
            f"MUJOCO_GL={name} cannot render. Set it to {', '.join(_CONTEXTS)}, or unset it."
        )
    os.environ["MUJOCO_GL"] = name
    try:
        importlib.import_module(_CONTEXTS[name][0])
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

    Other code in the process (dm_control, Gymnasium's MuJoCo environments) has contexts of its
    own, and drawing or freeing in the wrong one garbles frames without an error.
    """

    def __init__(self) -> None:
        self._backend = backend()
        module, name = _CONTEXTS[self._backend]
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._survives_fork = True
        # It lives as long as the process. Freeing it at exit would race other libraries that
        # shut the display down, and print a traceback.
        base = getattr(importlib.import_module(module), name)
        lasting = type(name, (base,), {"_free_unconditionally": lambda self: None})
        try:
            with self._restoring():
                self._gl = lasting(16, 16)
            gl = importlib.import_module("OpenGL.GL")
            self.renderer: str = self.call(lambda: gl.glGetString(gl.GL_RENDERER)).decode()
        except Exception as error:  # noqa: BLE001 (each backend has error types of its own)
            raise _failed(self._backend, error) from None
        self.software = any(word in self.renderer for word in ("llvmpipe", "softpipe", "Software"))
        self._survives_fork = self.software and os.environ["LP_NUM_THREADS"] == "0"

    def call(self, function: Callable[[], T]) -> T:
        """Runs `function` with this context current."""
        if os.getpid() != self._pid and not self._survives_fork:
            raise AllweatherError(
                "This worker was forked after its parent had rendered, and this OpenGL driver "
                "would hang in it. Start workers by spawning: AsyncVectorEnv(..., context='spawn')."
            )
        with self._lock, _no_collection(), self._restoring():
            if self._backend == "egl":
                self._gl._platform_make_current()
                return function()
            # The others cannot be put back, so dm_control must know that its own was displaced.
            with self._gl.make_current() as executor:
                executor.call(self._gl._platform_make_current)
                return executor.call(function)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        """Under EGL, makes whatever was current before the block current again after it."""
        if self._backend != "egl":
            yield
            return
        module: Any = sys.modules[_CONTEXTS["egl"][0]]
        egl = module.EGL
        previous = (
            egl.eglGetCurrentDisplay() or module.EGL_DISPLAY,
            egl.eglGetCurrentSurface(egl.EGL_DRAW),
            egl.eglGetCurrentSurface(egl.EGL_READ),
            egl.eglGetCurrentContext(),
        )
        egl.eglBindAPI(egl.EGL_OPENGL_API)
        try:
            yield
        finally:
            egl.eglMakeCurrent(*previous)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Holds off the garbage collector: freeing another renderer switches contexts."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@functools.cache
def context() -> Context:
    """Returns the process's context, which is made on first use."""
    return Context()


def describe_gl() -> str:
    """Names the renderer and the backend, and says if it runs on the CPU."""
    gl = context()
    return f"{gl.renderer} through {backend()}{', in software' * gl.software}"
