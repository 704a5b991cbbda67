"""Finding an OpenGL backend, and sharing a thread's context with other libraries."""

import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from allweather.core.errors import AllweatherError

_MAX_DEVICES = 64
_EGL_CUDA_DEVICE = 0x323A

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
    if _egl_devices():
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


def _egl_function(name: str, *arguments: Any) -> Any:
    """Returns one of EGL's extensions, or None. libEGL alone is only a loader, with no driver."""
    if (egl := _library("libEGL.so.1")) is None:
        return None
    egl.eglGetProcAddress.restype = ctypes.c_void_p
    address = egl.eglGetProcAddress(name.encode())
    return ctypes.CFUNCTYPE(ctypes.c_uint, *arguments)(address) if address else None


def _egl_devices() -> Sequence[int | None]:
    query = _egl_function("eglQueryDevicesEXT", ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    devices, count = (ctypes.c_void_p * _MAX_DEVICES)(), ctypes.c_int()
    is_answered = query and query(_MAX_DEVICES, devices, ctypes.byref(count))
    return devices[: count.value] if is_answered else []


def egl_device_of_cuda() -> int | None:
    """EGL's number for the first GPU that CUDA may use, if the driver tells.

    EGL has its own order, and lists the GPUs that CUDA_VISIBLE_DEVICES hides too.
    """
    pointer = ctypes.c_void_p
    query = _egl_function("eglQueryDeviceAttribEXT", pointer, ctypes.c_int, pointer)
    for number, device in enumerate(_egl_devices() if query else []):
        ordinal = ctypes.c_ssize_t(-1)
        if query(device, _EGL_CUDA_DEVICE, ctypes.byref(ordinal)) and ordinal.value == 0:
            return number
    return None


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
