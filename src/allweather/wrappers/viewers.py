"""Keeping the MuJoCo renderers of users' environments from spoiling one another's frames.

Each has an OpenGL context of its own. But Gymnasium's viewer draws in whichever is current, and
both it and `mujoco.Renderer` (before MuJoCo 4) free their buffers there, which blacks out a
neighbour. The garbage collector frees them too, so the classes are mended, and not the instances.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from allweather.compute.opengl import find_backend, has_display, restoring_context


def isolate_viewers() -> None:
    """Makes the renderers draw and free in their own contexts. Call once an environment exists."""
    if rendering := sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering"):
        _isolate_viewer(rendering.OffScreenViewer)
    if renderer := getattr(sys.modules.get("mujoco"), "Renderer", None):
        _isolate_renderer(renderer)


@contextlib.contextmanager
def temporary_viewer(env: gym.Env) -> Iterator[None]:
    """Closes a Gymnasium viewer that the block opens, since it stays aimed at its first scene."""
    renderer: Any = getattr(env.unwrapped, "mujoco_renderer", None)
    is_unopened = getattr(renderer, "_viewers", None) == {}
    yield
    if is_unopened:
        renderer.close()
        renderer.viewer, renderer._viewers = None, {}


@functools.cache
def _isolate_viewer(viewer: Any) -> None:
    start, draw = viewer.__init__, viewer.render
    is_exiting = sys.is_finalizing  # by then the display and this module's names are gone

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        # Left to itself, it tries to open a window.
        if not os.environ.get("MUJOCO_GL") and not has_display():
            os.environ["MUJOCO_GL"] = find_backend()
        start(self, *args, **kwargs)

    def render(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _current(self.opengl_context):
            return draw(self, *args, **kwargs)

    def free(self: Any) -> None:
        if hasattr(self, "con") and not is_exiting():
            _free_buffers(self.con, self.opengl_context)
        if hasattr(self, "opengl_context"):
            self.opengl_context.free()

    # Its own `close` also shuts GLFW down, and with that every other context.
    viewer.free = viewer.close = free
    viewer.__init__, viewer.render = init, render


@functools.cache
def _isolate_renderer(renderer: Any) -> None:
    release = renderer.close
    is_exiting = sys.is_finalizing

    def close(self: Any) -> None:
        if getattr(self, "_mjr_context", None) and not is_exiting():
            _free_buffers(self._mjr_context, self._gl_context)
        release(self)

    renderer.close = close


def _free_buffers(buffers: Any, context: Any) -> None:
    if getattr(context, "_context", None):  # it is still open
        with _current(context):
            buffers.free()


@contextlib.contextmanager
def _current(context: Any) -> Iterator[None]:
    backend = context.make_current.__module__.removeprefix("mujoco.")
    with restoring_context(backend):
        context.make_current()
        yield
