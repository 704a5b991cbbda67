"""SAC on random crops of a larger frame, as in RAD (Laskin et al. 2020). SODA and PAD use it."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from allweather.agents import sac
from allweather.agents.blocks import centre_crop, random_crop
from allweather.agents.blocks.layers import ConvStack
from allweather.core.bounds import Count
from allweather.media.frames import Size


@dataclass(frozen=True)
class Settings(sac.Settings):
    """Soft actor-critic on crops.

    Attributes:
        shift: How far a crop lies from the centre at most. Frames are rendered larger by as much
            on each side, so at 100 px for crops of 84.
    """

    shift: Count = 8

    @property
    def margin(self) -> int:
        return 2 * self.shift

    @property
    def min_side(self) -> int:
        return super().min_side + self.margin

    def frame_size(self, task_size: Size, side: int | None = None) -> Size:
        uncropped = sac.Settings(kernels=self.kernels, strides=self.strides)
        height, width = uncropped.frame_size(task_size, side)
        return height + self.margin, width + self.margin

    def crop_size(self, size: Size) -> Size:
        return size[0] - self.margin, size[1] - self.margin

    def make_encoder(self, size: Size, last_relu: bool = False) -> ConvStack:
        return super().make_encoder(self.crop_size(size), last_relu)


class Net(sac.Net):
    def view(self, frames: Tensor) -> Tensor:
        return centre_crop(frames, self.settings.margin)


class CroppingSac(sac.Sac):
    Net: ClassVar[type[sac.Net]] = Net

    def views(self, obs: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        return random_crop(obs, self.settings.margin), random_crop(next_obs, self.settings.margin)
