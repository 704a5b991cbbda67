"""Where background clips come from, and how one is played behind the agent."""

import copy
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from allweather.core.errors import InputError, check_choice
from allweather.core.files import StrPath
from allweather.corruptions.clip_folder import MAX_FRAMES, ClipFolder
from allweather.corruptions.generator import GeneratedClips
from allweather.corruptions.suites import Suite, Video, get_suite
from allweather.media.frames import Size, to_grey

SPLITS = ("train", "test", "all")
THUMBNAIL = 8

Clips = ClipFolder | GeneratedClips
"""One split of a source of backgrounds. Results record its `source`, `split` and `hash`.

Any number is a clip. `name(number)` is what results call it, and `open(number, size)` returns it
as a function from any step to an (H, W, 3) uint8 frame. `lone` is the number of the one that a run
trains on, under a suite that has only one.
"""


def open_clips(backgrounds: StrPath | Clips | None, split: str) -> Clips:
    """Returns a split of a folder's clips, or of the generated ones. Opened clips pass through."""
    if isinstance(backgrounds, Clips):
        return backgrounds
    if backgrounds is None:
        return GeneratedClips(split)
    if not isinstance(backgrounds, str | os.PathLike):
        raise InputError(f"`backgrounds` is the path of a folder; got {backgrounds!r}.")
    return ClipFolder(Path(backgrounds).expanduser(), split)


def for_seed(clips: Clips | None, seed: int) -> Clips | None:
    """Returns the same clips, whose `lone` one is that of a run's seed."""
    if clips := copy.copy(clips):
        clips.lone = seed
    return clips


def thumbnail(picture: np.ndarray) -> np.ndarray:
    """Shrinks an (H, W, 3) uint8 picture to what `info["background"]` holds."""
    return np.asarray(Image.fromarray(picture).resize((THUMBNAIL,) * 2, Image.Resampling.BOX))


class Backdrop:
    """Plays a clip behind the foreground, one frame a step. Episodes take the clips in turn.

    Attributes:
        clip: The name of this episode's clip.
    """

    def __init__(self, video: Video, clips: Clips) -> None:
        self.video = video
        self.clips = clips
        self.reset(0, np.random.default_rng(0))

    def reset(self, episode: int, rng: np.random.Generator) -> None:
        """Starts the clip of the numbered episode."""
        self._number = self._clip_of(episode)
        self._step = int(rng.integers(MAX_FRAMES)) if self.video.random_start else 0
        self._playing: tuple[Size, Callable[[int], np.ndarray]] | None = None
        self.clip = self.clips.name(self._number)

    def _clip_of(self, episode: int) -> int:
        if self.video.clips == 1:
            return self.clips.lone if self.clips.split == "train" else episode
        return episode % self.video.clips if self.video.clips else episode

    def advance(self) -> None:
        """Moves on to the clip's next frame."""
        self._step += 1

    def facts(self) -> dict[str, np.ndarray]:
        """What is known of the background that was last drawn, for `info`."""
        return {"background": thumbnail(self._picture)}

    def __call__(self, frame: np.ndarray, keep: np.ndarray) -> np.ndarray:
        """Returns (H, W, 3) uint8: `frame` where `keep` is true, and the clip elsewhere."""
        size = frame.shape[0], frame.shape[1]
        if self._playing is None or self._playing[0] != size:
            self._playing = size, self.clips.open(self._number, size)
        picture = self._playing[1](self._step)
        if self.video.grey:
            picture = to_grey(picture)
        self._picture = np.broadcast_to(picture, frame.shape)
        return np.where(keep[..., None], frame, picture)


def clips_for(
    suites: Sequence[str | Suite], backgrounds: StrPath | Clips | None, split: str
) -> Clips | None:
    """Opens the backgrounds if one of the suites shows them. If none does, a folder is refused."""
    check_choice("split", split, SPLITS)
    resolved = [get_suite(suite) for suite in suites]
    if any(isinstance(suite.scene, Video) for suite in resolved):
        return open_clips(backgrounds, split)
    if backgrounds is not None:
        names = " or ".join(suite.name for suite in resolved)
        raise InputError(
            f"The suite {names} replaces no background. Leave `backgrounds` out, or use one that "
            "does, such as video-hard."
        )
    return None
