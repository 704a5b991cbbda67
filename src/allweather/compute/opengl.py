"""Finding an OpenGL backend, and sharing a thread's context with other libraries."""

import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Iterator

from allweather.core.errors import AllweatherError

INSTALL = (
    "On Debian or Ubuntu: sudo apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri "
    "(or libosmesa6). On Fedora: sudo dnf install mesa-libEGL mesa-libGL mesa-dri-drivers."
)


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
    if has_display():
        return "glfw"
    raise AllweatherError(f"Rendering needs a headless OpenGL library, and none is here. {INSTALL}")


def has_display() -> bool:
    """Whether a window can be opened."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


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


@contextlib.contextmanager
def restoring_context(backend: str) -> Iterator[None]:
    """Makes the context that was current before the block, or else none, current again after it.

    Args:
        backend: One of MuJoCo's. Only "egl", "osmesa" and "glfw" can be restored.
    """
    module = importlib.import_module(f"mujoco.{backend}")
    with contextlib.ExitStack() as after:
        if backend == "glfw":
            after.callback(module.glfw.make_context_current, module.glfw.get_current_context())
        elif backend == "osmesa":
            mesa = module.osmesa
            current = mesa.OSMesaGetCurrentContext()
            *size, _, buffer = mesa.OSMesaGetColorBuffer(current) if current else (0, 0, 0, None)
            dtype = mesa.OSMesaGetIntegerv(mesa.OSMESA_TYPE) if current else module.GL.GL_FLOAT
            after.callback(mesa.OSMesaMakeCurrent, current, buffer, dtype, *size)
        elif backend == "egl":
            egl = module.EGL
            display, current = egl.eglGetCurrentDisplay(), egl.eglGetCurrentContext()
            surfaces = [egl.eglGetCurrentSurface(kind) for kind in (egl.EGL_DRAW, egl.EGL_READ)]
            # MuJoCo has no display until the first context has been made.
            after.callback(
                lambda: egl.eglMakeCurrent(display or module.EGL_DISPLAY, *surfaces, current)
            )
            egl.eglBindAPI(egl.EGL_OPENGL_API)
        yield
