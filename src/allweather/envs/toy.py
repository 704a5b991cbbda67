"""`toy-dot`: steer a dot to a goal. It is drawn with NumPy, and agents learn it on a CPU."""

import numpy as np

from allweather.core.seeds import derive_rng
from allweather.corruptions.backgrounds import Backdrop, Clips
from allweather.corruptions.generator import GeneratedClips
from allweather.corruptions.suites import STOCK_PALETTE, Palette, Video
from allweather.envs.simulator import RenderMode, Simulator
from allweather.media.frames import Size

# Radii are in the units of the square [−1, 1]², in which a pixel of the 32 px frame is 1/16.
DOT_RADIUS, DISC_RADIUS = 3 / 16, 6 / 16
DOT, GOAL, GROUND = np.array([[1.0, 0.4, 0.15], [0.15, 0.9, 1.0], [0.1, 0.1, 0.15]])
DISCS = 3
# Means of 400 episodes, which a test measures again.
RANDOM_RETURN, CONTROLLER_RETURN = 8.293161509512002, 47.05152351038123


class ToyDot(Simulator):
    """A `Simulator` whose state is the dot's position, its velocity and the goal's position."""

    name = "toy-dot"
    action_size = 2
    action_repeat = 1
    max_env_steps = 50
    step_seconds = 0.05
    treads_floor = False
    uses_gl = False
    has_success = False

    def __init__(self, size: Size | None = None, render: RenderMode = "fast") -> None:
        self.size = size or (32, 32)
        self._centres = [(np.arange(side) + 0.5) * 2 / side - 1 for side in self.size]
        self._painted = DOT, GROUND
        self.reset(0)

    def reset(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self.position, self.goal = self._rng.uniform(-0.8, 0.8, (2, 2))
        self.velocity = np.zeros(2)

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        velocity = 0.8 * self.velocity + 0.05 * action + self._rng.normal(0, 0.005, 2)
        free = self.position + velocity
        self.position = free.clip(-1, 1)
        self.velocity = np.where(free == self.position, velocity, 0.0)
        return float(np.exp(-np.square(self.position - self.goal).sum() / 0.25)), False

    def state(self) -> np.ndarray:
        return np.concatenate([self.position, self.velocity, self.goal], dtype=np.float32)

    def positions(self) -> np.ndarray:
        return np.repeat([True, False, True], 2)

    def repaint(self, palette: Palette) -> None:
        dot = DOT + palette.agent - STOCK_PALETTE.agent
        self._painted = dot.clip(0, 1), (GROUND + palette.floor - STOCK_PALETTE.floor).clip(0, 1)

    def draw_full(self, painted: bool = False) -> np.ndarray:
        dot, ground = self._painted if painted else (DOT, GROUND)
        return self.draw_over(ground, dot)

    def draw_foreground(self, painted: bool = False) -> tuple[np.ndarray, np.ndarray]:
        covers = [self.cover(centre, DOT_RADIUS)[..., 0] for centre in (self.goal, self.position)]
        frame = self.draw_over(np.zeros(3), self._painted[0] if painted else DOT)
        return frame, np.maximum(*covers) > 0

    def draw_cutout(self, floor: bool) -> tuple[np.ndarray, np.ndarray]:
        return self.draw_full(), self.draw_foreground()[1]

    def backdrop(self, usual: Backdrop) -> Backdrop:
        """Under video-diverse, discs take the place of the generated clips."""
        if usual.video.name == "video-diverse" and isinstance(usual.clips, GeneratedClips):
            return Discs(usual.video, usual.clips, self)
        return usual

    def cover(self, centre: np.ndarray, radius: float) -> np.ndarray:
        """Returns how much of each pixel a disc covers, (H, W, 1). x runs right, and y down."""
        y, x = self._centres
        distance = np.hypot(x - centre[0], y[:, None] - centre[1])
        return ((radius - distance) * min(self.size) / 2 + 0.5).clip(0, 1)[..., None]

    def draw_over(self, picture: np.ndarray, dot: np.ndarray = DOT) -> np.ndarray:
        """Draws the goal and the dot over a colour or a picture in [0, 1]. Returns uint8."""
        for centre, colour in ((self.goal, GOAL), (self.position, dot)):
            picture = picture + self.cover(centre, DOT_RADIUS) * (colour - picture)
        return (255 * picture + 0.5).astype(np.uint8)


class Discs(Backdrop):
    """Grey discs that drift and bounce behind the dot, whatever it does."""

    def __init__(self, video: Video, clips: Clips, toy: ToyDot) -> None:
        self._toy = toy
        super().__init__(video, clips)

    def reset(self, episode: int, rng: np.random.Generator) -> None:
        rng = derive_rng(episode, "discs", self.clips.split)
        self.clip = f"discs-{self.clips.split}-{episode}"
        self._positions = rng.uniform(-1, 1, (DISCS, 2))
        angles, speeds = rng.uniform(0, 2 * np.pi, DISCS), rng.uniform(0.03, 0.1, DISCS)
        self._velocities = (speeds * [np.cos(angles), np.sin(angles)]).T
        self._greys = rng.uniform(0.4, 0.8, DISCS)

    def advance(self) -> None:
        free = self._positions + self._velocities
        self._positions = 2 * free.clip(-1, 1) - free
        self._velocities = np.where(np.abs(free) > 1, -self._velocities, self._velocities)

    def facts(self) -> dict[str, np.ndarray]:
        return {"distractor": self._positions.astype(np.float32)}

    def __call__(self, frame: np.ndarray, keep: np.ndarray) -> np.ndarray:
        picture = GROUND
        for centre, grey in zip(self._positions, self._greys, strict=True):
            picture = picture + self._toy.cover(centre, DISC_RADIUS) * (grey - picture)
        return self._toy.draw_over(picture)


def normalise(total_reward: float) -> float:
    """Puts a return on the scale on which random actions score 0, and a tuned controller 1."""
    return (total_reward - RANDOM_RETURN) / (CONTROLLER_RETURN - RANDOM_RETURN)
