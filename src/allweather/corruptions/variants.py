"""Kin of the VDCS operators that real cameras show. Adapters learn them; no suite has them."""

from torch import Tensor
from torch.nn import functional as F

from allweather.corruptions.imaging import Draws
from allweather.corruptions.operators import Operator


def dim(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Darkness with little noise or none, as from a camera that denoises."""
    return (1 - 0.8 * s) * o + 6 * s * draw.uniform(1, 1, 1) ** 3 * draw.normal(*o.shape[1:])


def grain(o: Tensor, s: Tensor, draw: Draws, scale: float | None) -> Tensor:
    """Noise that neighbouring pixels and channels share, as demosaicing leaves it."""
    height, width = o.shape[-2:]
    noise = draw.normal(3, height + 1, width + 1)
    noise = noise.lerp(noise[:, 1:2], draw.uniform(1, 1, 1))
    return o + 20 * s * noise[..., 1:, 1:].lerp(
        2 * F.avg_pool2d(noise, 2, 1), draw.uniform(1, 1, 1)
    )


# By the name of the operator that each is learnt beside.
VARIANTS = {"low_light": Operator("dim", dim, 0.7), "gaussian_noise": Operator("grain", grain, 0.5)}
