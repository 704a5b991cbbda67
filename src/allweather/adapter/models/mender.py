"""The Mender: a network for frames of any size, which starts as the identity and remembers.

Weather grows with the frame and changes it smoothly, so a U-Net reads it off a small copy. It gives
fields, which are scaled up and applied to the frame x itself:

    y = x + gain·(x + 1) + offset       lifts a veil or darkness, and keeps the detail
    y ← y + keep·(ô_prev − y)           takes from the last repair what has not moved
    ô = clip(y + detail(y, ô_prev))     removes noise and JPEG blocks, which are a pixel wide

A gate tells whether that improves on x, and otherwise lets x pass. The losses do not see it, or it
would shut on whatever is not learnt yet. Images are (B, 3, H, W) in [−1, 1].
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.adapter.models.aco_moe import Repair, block
from allweather.adapter.models.monitor import evidence

# The small frame, the last one, its repair and its mask, whether there was one, and four clues.
_INPUTS = 3 + 3 + 3 + 1 + 1 + 4
_FIELDS = (3, 1, 1, 1, 1)  # offset, gain, sharpness, keep, and the mask's logit
_CODE = 64
# To pass one of its own frames through costs a policy more than to repair a foreign one.
FOREIGN_LOGIT = 2.0

Layer = TypeVar("Layer", bound=nn.Module)


@dataclass(frozen=True)
class MenderShape:
    """The shape of a Mender.

    Attributes:
        widths: Channels at each level of the U-Net. The first has half the small frame's side.
        side: The short side of the small frame.
        detail: Channels of the network that works at the frame's own size, or 0 for none.
        masks: Whether it tells the foreground.
    """

    widths: tuple[int, ...]
    side: int
    detail: int
    masks: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", tuple(self.widths))  # JSON gives a list

    def small_size(self, height: int, width: int) -> tuple[int, int]:
        """(H, W) of the small copy of a frame. Both are even.

        >>> MenderShape((8, 8), 96, 0, False).small_size(480, 640)
        (96, 128)
        """
        short = _least(height, width)
        height, width = (2 * ((n * self.side + short) // (2 * short)) for n in (height, width))
        return height, width


class Memory(NamedTuple):
    """What is kept of the last frame. All zeros stand for the start of a stream.

    Attributes:
        restored: Its repair, at the frame's size.
        small: (B, 8, h, w): the small frame, its repair, its mask, and ones.
    """

    restored: Tensor
    small: Tensor


class Mended(NamedTuple):
    """What a Mender makes of a batch.

    Attributes:
        repair: Of each frame.
        memory: For the next frame.
        evidence: (B, D), for a monitor.
        gate_logit: (B,): the log-odds that the repair improves on the frame.
        foreign_logit: (B,): those that it is none of the pictures which the network is for. Such a
            frame passes unchanged, as all foreground. Only a fit with foreign pictures sets this.
    """

    repair: Repair
    memory: Memory
    evidence: Tensor
    gate_logit: Tensor
    foreign_logit: Tensor


class Mender(nn.Module):
    """Repairs the next frame of each of a batch of streams."""

    def __init__(self, shape: MenderShape) -> None:
        super().__init__()
        self.shape = shape
        self.monitor: nn.Module | None = None
        # A frozen copy has quicker ones.
        self.resample: Callable[..., Tensor] = resample
        self.unshuffle: Callable[..., Tensor] = unshuffle
        widths = shape.widths
        pairs = itertools.pairwise((4 * _INPUTS, *widths))
        self.encoder = nn.ModuleList(block(a, b) for a, b in pairs)
        self.code = nn.Sequential(nn.Linear(2 * widths[-1] + 3 * _INPUTS, _CODE), nn.SiLU())
        self.steer = nn.ModuleList(_zeroed(nn.Linear(_CODE, 2 * width)) for width in widths)
        climb = itertools.pairwise(widths[::-1])
        self.decoder = nn.ModuleList(block(below + skip, skip, 1) for below, skip in climb)
        self.head = _zeroed(nn.Conv2d(widths[0], 4 * sum(_FIELDS), 1))
        # The two logits, and a gain and an offset for the whole frame.
        self.overall = _zeroed(nn.Linear(_CODE, 4))
        self.detail = Detail(shape.detail, widths[0]) if shape.detail else None

    def blank(self, x: Tensor) -> Memory:
        """The memory of streams that start with `x`."""
        size = self.shape.small_size(*x.shape[-2:])
        return Memory(torch.zeros_like(x), x.new_zeros(x.shape[0], 8, *size))

    def forward(self, x: Tensor, memory: Memory | None = None, gated: bool = True) -> Mended:
        """Without `gated`, the repair is as if the gate were open. The memory never is."""
        last, last_small = memory or self.blank(x)
        size, small_size = x.shape[-2:], last_small.shape[-2:]
        small = self.resample(x, small_size)
        last_input, last_restored, last_mask, known = last_small.split([3, 3, 1, 1], 1)
        compared = [known * (last_input - small), known * (last_restored - small), last_mask]
        inputs = torch.cat([small, *compared, known, *self._clues(x, small_size)], 1)
        features, code, bottleneck = self._unet(inputs)

        fields = F.pixel_shuffle(self.head(features) / 8, 2).float().contiguous()
        offset, gain, sharpness, keep, mask_logit = fields.split(_FIELDS, 1)
        mask_logit = 8 * mask_logit - 2
        overall = self.overall(code).float()[..., None, None]
        gate_logit, foreign_logit, all_gain, all_offset = overall.split(1, 1)
        all_offset, gain = all_offset / 32, (gain + all_gain / 16).clamp(max=3)
        level = (offset + all_offset).tanh() + (gain.exp() - 1) * (small + 1)
        # What the small frame lacks gets a gain of its own, which is lower where it is noise.
        contrast = (gain + 4 * sharpness).clamp(max=3).exp() - 1
        fields = torch.cat([contrast, level - contrast * small, known * (2 * keep).tanh()], 1)
        contrast, offset, keep = self.resample(fields, size).split([1, 3, 1], 1)
        y = torch.lerp(torch.addcmul(offset, 1 + contrast, x), last, keep)
        if self.detail:
            change = known[..., :1, :1] * (last - y.detach())
            y = y.add(self.detail(y.detach(), change, features), alpha=1 / 32)
        y = y.clamp(-1, 1)

        is_foreign = foreign_logit > FOREIGN_LOGIT
        gate = opening(gate_logit.detach()) * ~is_foreign
        passed = torch.lerp(x, y.detach(), gate)
        small_repair = _repair(self.resample(passed, small_size), mask_logit.detach())
        kept = [small, small_repair.restored, _sigmoid(small_repair.mask_logit)]
        memory = Memory(passed, torch.cat([*kept, torch.ones_like(known)], 1))
        if gated:
            y, mask_logit = passed, mask_logit.masked_fill(is_foreign, 30)
        repair = small_repair._replace(restored=y, foreground=y)
        if self.shape.masks:
            repair = _repair(y, self.resample(mask_logit, size))
        clues = evidence(small, small_repair, bottleneck.detach())
        if self.monitor:
            confidence = self.monitor(clues).sigmoid() * ~is_foreign.flatten()
            repair = repair._replace(confidence=confidence)
        return Mended(repair, memory, clues, gate_logit.flatten(), foreign_logit.flatten())

    @torch.no_grad()
    def lower_gate(self, logits: float) -> None:
        """Makes the gate open less readily."""
        self.overall.bias[0] -= logits

    @torch.no_grad()
    def forget_foreign(self) -> None:
        """Makes it take every picture as its own again."""
        self.overall.weight[1], self.overall.bias[1] = 0, 0

    def _clues(self, x: Tensor, size: tuple[int, ...]) -> list[Tensor]:
        """What the small frame hides: the roughness of light and colour, JPEG's grid, the row."""
        green = x[:, 1:2]
        planes = torch.cat([green, x[:, :1] - x[:, 2:]], 1)
        across = planes[..., 1:] - planes[..., :-1]
        # A difference along both axes leaves little of a picture but its noise.
        rough = F.pad((across[..., 1:, :] - across[..., :-1, :]).abs(), (0, 1, 0, 1))
        rough = (self.resample(rough, size) + 0.01).log() / 2 + 1
        steps = across[:, 0].abs().clamp(max=0.05).mean(1) + 1e-4
        on_grid = (torch.arange(steps.shape[1], device=x.device) % 8 == 7).float()
        grid = (steps @ on_grid + steps.mean(1)) / (on_grid.sum() + 1) / steps.mean(1)
        rows = (2 * torch.arange(size[0], device=x.device) + 1) / size[0] - 1
        clues = 4 * grid.log().view(-1, 1, 1, 1), rows[:, None]
        return [rough, *(clue.expand_as(rough[:, :1]) for clue in clues)]

    def _unet(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the first level's features, a code of the whole frame, and the bottleneck."""
        h = self.unshuffle(inputs)
        levels: list[Tensor] = []
        for stage in self.encoder:
            h = stage(F.max_pool2d(h, 2, ceil_mode=True) if levels else h)
            levels.append(h)
        bottleneck, flat = h, inputs.flatten(2)
        # Darkness, haze and noise are facts of the whole frame.
        summary = [h.mean((2, 3)), h.amax((2, 3)), flat.mean(2), flat.amax(2), flat.amin(2)]
        code = self.code(torch.cat([part.float() for part in summary], 1))
        h = self._steered(-1, h, code)
        for number, stage in enumerate(self.decoder):
            skip = levels[-2 - number]
            h = stage(torch.cat([nearest(h, skip.shape[-2:]), skip], 1))
            h = self._steered(-2 - number, h, code)
        return h, code, bottleneck

    def _steered(self, level: int, h: Tensor, code: Tensor) -> Tensor:
        scale, shift = (self.steer[level](code) / 8)[..., None, None].chunk(2, 1)
        return torch.addcmul(shift, h, 1 + scale)


class Detail(nn.Module):
    """Three convolutions on blocks of 2×2 pixels, which the U-Net's features steer."""

    def __init__(self, width: int, features: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(6, width, 4, stride=2, padding=2)
        self.steer = nn.Conv2d(features, width, 1)
        self.second = block(width, width, 1)
        self.last = _zeroed(nn.Conv2d(width, 12, 3, padding=1))
        with torch.no_grad():  # it starts by looking at edges and noise, not at brightness
            self.first.weight.sub_(self.first.weight.mean((2, 3), keepdim=True)).mul_(8)

    def forward(self, y: Tensor, change: Tensor, features: Tensor) -> Tensor:
        h = self.first(torch.cat([y, change], 1).contiguous(memory_format=torch.channels_last))
        h = self.second(F.silu(h) * nearest(1 + self.steer(features), h.shape[-2:]))
        height, width = y.shape[-2:]
        return F.pixel_shuffle(self.last(h).contiguous(), 2)[..., 1 : 1 + height, 1 : 1 + width]


def opening(gate_logit: Tensor) -> Tensor:
    """The share of the correction that the gate lets through. It shuts fully."""
    return (gate_logit / 2 + 0.5).clamp(0, 1)


def _repair(restored: Tensor, mask_logit: Tensor) -> Repair:
    one_expert = torch.ones_like(restored[:, :1, 0, 0])
    return Repair(restored, (restored + 1) * _sigmoid(mask_logit) - 1, mask_logit, one_expert)


def _sigmoid(x: Tensor) -> Tensor:
    """PyTorch's own rounds a tensor's last values otherwise, so they would depend on the batch."""
    return (x / 2).tanh() / 2 + 0.5


def unshuffle(x: Tensor) -> Tensor:
    """Turns blocks of 2×2 pixels into channels, which lie last in memory."""
    return F.pixel_unshuffle(x, 2).contiguous(memory_format=torch.channels_last)


def resample(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """Scales bilinearly, with anti-aliasing, as two matrix products: those are quick both ways."""
    if x.shape[-2:] == size:
        return x
    with torch.autocast(x.device.type, enabled=False):
        return resampling_matrix(x, x.shape[-2], size[0]) @ (
            x @ resampling_matrix(x, x.shape[-1], size[1]).T
        )


def resampling_matrix(like: Tensor, old: int, new: int) -> Tensor:
    """Returns (new, old): a triangle about each new pixel, as wide as the larger of the pixels."""
    before, after = ((torch.arange(n, device=like.device) + 0.5) / n for n in (old, new))
    triangles = (1 - (after[:, None] - before).abs() * _least(old, new)).clamp(min=0)
    return triangles / triangles.sum(1, keepdim=True)


def nearest(x: Tensor, size: tuple[int, ...]) -> Tensor:
    """Scales by repeating pixels."""
    if not torch.jit.is_tracing():
        return F.interpolate(x, size)
    # ONNX's own operator rounds otherwise, and at some sizes picks the neighbouring pixel.
    for axis, new in zip((3, 2), size[::-1], strict=True):
        x = x.index_select(axis, (torch.arange(new) * (x.shape[axis] / new)).long())
    return x


def _least(a: int, b: int) -> int:
    """`min` without a branch, so that an exported graph holds for every size."""
    return (a + b - abs(a - b)) // 2


def _zeroed(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
