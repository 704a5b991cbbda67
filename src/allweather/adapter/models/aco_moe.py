"""The ACO-MoE network and its loss (Fang et al. 2026).

    π = softmax(router(x))      Δ = Σ π_j Δ_j      ℓ = Σ π_j ℓ_j
    ô = clip(x + tanh Δ)        m = softmax(ℓ)[foreground]        x̃ = ô·m − (1 − m)

Images are (B, 3, H, W) in [−1, 1]. In use, only the expert argmax π is computed.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
from annotated_types import Interval, Len
from torch import Tensor, nn
from torch.nn import functional as F

Width = Annotated[int, Interval(ge=1, le=1024)]


@dataclass(frozen=True)
class Architecture:
    """The shape of the network. The defaults are the paper's. A `Recipe` checks the bounds.

    Attributes:
        widths: Channels at each level. Each level has half the side of the one before.
        experts: Sets of decoders that the router chooses from.
        unshuffle: Folds blocks of this side into channels before the first level.
        shared_trunk: One decoder gives both Δ and ℓ, where the paper has one for each.
        decoder_convs: Convolutions at each level of a decoder.
        decoder_gain: A decoder has this many times the channels of the encoder.
    """

    widths: Annotated[tuple[Width, ...], Len(2, 8)] = (9, 18, 36, 72, 144)
    experts: Annotated[int, Interval(ge=1, le=64)] = 9
    unshuffle: Annotated[int, Interval(ge=1, le=8)] = 1
    shared_trunk: bool = False
    decoder_convs: Annotated[int, Interval(ge=1, le=8)] = 2
    decoder_gain: Annotated[float, Interval(ge=0.1, le=16)] = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", tuple(self.widths))  # JSON gives a list

    @property
    def stride(self) -> int:
        """The side, in pixels, of one cell of the bottleneck."""
        return self.unshuffle * 2 ** (len(self.widths) - 1)

    @property
    def reach(self) -> int:
        """A bound on the receptive field's radius in pixels, the router apart."""
        cells = [self.unshuffle * 2**level for level in range(len(self.widths))]
        return 2 * sum(cells) + self.decoder_convs * sum(cells[:-1]) + self.stride


class Repair(NamedTuple):
    """What the network makes of a batch.

    Attributes:
        restored: ô, the frame without its corruption.
        foreground: x̃, the restored foreground on black.
        mask_logit: (B, 1, H, W): ℓ[foreground] − ℓ[background], whose sigmoid is m.
        routing: π, (B, experts).
        confidence: (B,), from the monitor, where there is one.
    """

    restored: Tensor
    foreground: Tensor
    mask_logit: Tensor
    routing: Tensor
    confidence: Tensor | None = None


def block(inputs: int, outputs: int, convs: int = 2) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in [inputs] + [outputs] * (convs - 1):
        layers += [nn.Conv2d(width, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.SiLU()]
    return nn.Sequential(*layers)


class Decoder(nn.Module):
    """Climbs from the bottleneck through the skips to `outputs` channels at full size."""

    def __init__(self, shape: Architecture, outputs: int) -> None:
        super().__init__()
        width, *skips = shape.widths[::-1]
        self.blocks = nn.ModuleList()
        for skip in skips:
            below, width = width, max(round(shape.decoder_gain * skip), 1)
            self.blocks.append(block(below + skip, width, shape.decoder_convs))
        self.head = nn.Conv2d(width, outputs * shape.unshuffle**2, 1)
        self.shuffle = nn.PixelShuffle(shape.unshuffle)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        h, *skips = levels[::-1]
        for stage, skip in zip(self.blocks, skips, strict=True):
            h = stage(torch.cat([F.interpolate(h, skip.shape[-2:]), skip], dim=1))
        return self.shuffle(self.head(h))


class Expert(nn.Module):
    """Gives Δ and each mask head's ℓ together, as (B, 3 + 2·heads, H, W)."""

    def __init__(self, shape: Architecture, heads: int) -> None:
        super().__init__()
        outputs = [3 + 2 * heads] if shape.shared_trunk else [3, 2 * heads]
        self.decoders = nn.ModuleList(Decoder(shape, count) for count in outputs)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        return torch.cat([decoder(levels) for decoder in self.decoders], dim=1)


class AcoMoe(nn.Module):
    """A shared encoder, a router and the experts. Calling it mixes the experts softly.

    Args:
        mask_heads: How many tasks have a last layer of their own for ℓ.
        specialist: A trained network of one expert. It stays frozen, and gives expert 0's Δ.
    """

    def __init__(
        self, shape: Architecture, mask_heads: int = 1, specialist: "AcoMoe | None" = None
    ) -> None:
        super().__init__()
        self.shape, self.mask_heads = shape, mask_heads
        self.specialist = specialist.eval().requires_grad_(False) if specialist else None
        self.monitor: nn.Module | None = None
        widths = (3 * shape.unshuffle**2, *shape.widths)
        self.encoder = nn.ModuleList(block(a, b) for a, b in itertools.pairwise(widths))
        self.experts = nn.ModuleList(Expert(shape, mask_heads) for _ in range(shape.experts))
        self.router = (
            nn.Sequential(nn.Linear(widths[-1], 256), nn.SiLU(), nn.Linear(256, shape.experts))
            if shape.experts > 1
            else None
        )

    def train(self, mode: bool = True) -> "AcoMoe":
        super().train(mode)
        if self.specialist:
            self.specialist.eval()
        return self

    def encode(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        """Returns the features of each level, and π."""
        side = self.shape.unshuffle
        if x.shape[-1] % side or x.shape[-2] % side:
            x = F.pad(x, (0, -x.shape[-1] % side, 0, -x.shape[-2] % side), mode="replicate")
        h = F.pixel_unshuffle(x, side).contiguous(memory_format=torch.channels_last)
        levels: list[Tensor] = []
        for stage in self.encoder:
            h = stage(F.max_pool2d(h, 2, ceil_mode=True) if levels else h)
            levels.append(h)
        if self.router is None:
            return levels, x.new_ones(len(x), 1)
        return levels, self.router(h.mean((2, 3))).float().softmax(-1)

    def decode(self, j: int, levels: Sequence[Tensor], x: Tensor) -> Tensor:
        """Returns expert j's Δ and ℓ, at the size of `x`."""
        decoded = self.experts[j](levels)[..., : x.shape[-2], : x.shape[-1]]
        if j == 0 and self.specialist:
            delta = self.specialist.decode(0, self.specialist.encode(x)[0], x)[:, :3]
            return torch.cat([delta, decoded[:, 3:]], dim=1)
        return decoded

    def forward(self, x: Tensor, task: Tensor | int = 0) -> Repair:
        levels, pi = self.encode(x)
        terms = [
            pi[:, j, None, None, None] * self.decode(j, levels, x) for j in range(len(self.experts))
        ]
        return compose(x, sum(terms[1:], terms[0]), pi, task)


def compose(x: Tensor, decoded: Tensor, pi: Tensor, task: Tensor | int = 0) -> Repair:
    """Applies the experts' output to the input, with the mask head of each frame's task."""
    decoded = decoded.float().contiguous()
    restored = (x + decoded[:, :3].tanh()).clamp(-1, 1)
    mask_logit = decoded[:, 4::2] - decoded[:, 3::2]
    if isinstance(task, int):
        mask_logit = mask_logit[:, task : task + 1]
    elif mask_logit.shape[1] > 1:
        mask_logit = mask_logit.gather(1, task.view(-1, 1, 1, 1).expand_as(x[:, :1]))
    return Repair(restored, on_black(restored, mask_logit), mask_logit, pi)


def on_black(image: Tensor, mask_logit: Tensor) -> Tensor:
    """Returns image·m − (1 − m)."""
    m = mask_logit.sigmoid()
    return image * m - (1 - m)


def repair_loss(
    repair: Repair,
    clean: Tensor,
    foreground: Tensor,
    mask: Tensor,
    weight: Tensor | float = 1.0,
    terms: Sequence[float] = (1.0, 1.0, 1.0),
) -> Tensor:
    """Returns weight·L1(ô, clean) + CE(ℓ, mask) + L1(x̃, foreground) for each frame, (B,).

    `terms` says how much each of the three counts.
    """
    errors = (
        weight * (repair.restored - clean).abs(),
        F.binary_cross_entropy_with_logits(repair.mask_logit, mask, reduction="none"),
        (repair.foreground - foreground).abs(),
    )
    counted = [k * error.mean((1, 2, 3)) for k, error in zip(terms, errors, strict=True) if k]
    return torch.stack(counted).sum(0)


def to_unit(x: Tensor) -> Tensor:
    """Maps 0..255 to [−1, 1]."""
    return x / 127.5 - 1


def from_unit(x: Tensor) -> Tensor:
    """Maps [−1, 1] to 0..255."""
    return (x + 1) * 127.5
