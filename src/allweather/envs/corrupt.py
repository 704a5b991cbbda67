"""The `Corrupt` wrapper."""

from typing import Any

import gymnasium as gym
import numpy as np

from allweather.corruptions.stream import Stream
from allweather.envs.frame_wrapper import FrameWrapper


class Corrupt(FrameWrapper, gym.utils.RecordConstructorArgs):
    """Corrupts an environment's frames, and adds `corruption` and `severity` to `info`.

    The seed of `reset` fixes the corruption, on a random stream apart from the environment's.

    Args:
        env: Any Gymnasium environment whose observations are (H, W, 3) uint8.
        suite: "clean", "vdcs", or an operator such as "rain" or "rain@0.9".
        fixed_pixels: Keeps lengths and counts as at 84 px instead of scaling them to the frame.
    """

    def __init__(self, env: gym.Env, suite: str = "vdcs", *, fixed_pixels: bool = False) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, suite=suite, fixed_pixels=fixed_pixels)
        super().__init__(env)
        self.stream = Stream(suite, fixed_pixels=fixed_pixels)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self.stream.reset(seed)
        return super().reset(seed=seed, options=options)

    def transform(self, frame: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        frame = self.stream(frame)
        return frame, {"corruption": self.stream.corruption, "severity": self.stream.severity}
