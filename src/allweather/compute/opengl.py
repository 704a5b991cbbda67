"""Sharing a thread's OpenGL state with other libraries."""

import contextlib
import importlib
from collections.abc import Iterator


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
