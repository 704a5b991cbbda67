"""Showing a wrapper's frames to `AtariPreprocessing`, which reads the emulator for its own."""

from typing import Any

import gymnasium as gym
import numpy as np

from allweather.media.frames import to_grey


class Emulator:
    """Stands in for an environment's `ale`, and fills a caller's buffer from `screen`.

    Attributes:
        screen: (H, W, 3) uint8, or None for the emulator's own. It lasts until the game moves.
    """

    def __init__(self, ale: Any) -> None:
        self._ale = ale
        self.screen: np.ndarray | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_ale"), name)

    def act(self, *args: Any) -> Any:
        """Plays a frame."""
        self.screen = None
        return self._ale.act(*args)

    def reset_game(self) -> None:
        """Starts a game."""
        self.screen = None
        self._ale.reset_game()

    def getScreenRGB(self, *out: np.ndarray) -> Any:
        """With no buffer to fill, as the environment calls it, returns the true screen."""
        if not out or self.screen is None:
            return self._ale.getScreenRGB(*out)
        out[0][:] = self.screen
        return None

    def getScreenGrayscale(self, *out: np.ndarray) -> Any:
        """As `getScreenRGB`. An unchanged pixel keeps the grey of the emulator's palette."""
        result = self._ale.getScreenGrayscale(*out)
        if out and self.screen is not None:
            changed = (self.screen != self._ale.getScreenRGB()).any(-1)
            np.copyto(out[0], to_grey(self.screen)[..., 0], where=changed)
        return result


def show_screen(env: gym.Env, frame: np.ndarray) -> None:
    """Makes `frame` the screen of the environment's Atari emulator, if it has one of that size."""
    base: Any = env.unwrapped
    ale: Any = vars(base).get("ale")
    if not hasattr(ale, "getScreenDims") or frame.shape[:2] != tuple(ale.getScreenDims()):
        return
    if not isinstance(ale, Emulator):
        base.ale = Emulator(ale)
    base.ale.screen = frame
