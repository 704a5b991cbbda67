"""What a Mender is trained to lower. Each loss is (B,), of (B, 3, H, W) images in [−1, 1]."""

from torch import Tensor
from torch.nn import functional as F

# Squared errors well under this hardly count: it is that of a PSNR of 40 dB.
ERROR_FLOOR = 4e-4


def pixel_error(image: Tensor, clean: Tensor, weight: Tensor) -> Tensor:
    """The fourth root of the squared error, so that a mild fault counts beside a ruinous one.

    PSNR's logarithm would hold the network so near the identity that it learns little.
    """
    return 1.5 * (1 + (weight * (image - clean).square()).mean((1, 2, 3)) / ERROR_FLOOR) ** 0.25


def gate_error(logit: Tensor, image: Tensor, x: Tensor, clean: Tensor, weight: Tensor) -> Tensor:
    """The cross-entropy of the gate, which should open where `image` is nearer than `x`.

    A frame counts by what is at stake in it, and a clean one most of all.
    """
    after, before = ((weight * (one.detach() - clean) ** 2).mean((1, 2, 3)) for one in (image, x))
    stake = ((before + 1e-9) / (after + 1e-9)).log()
    target, share = (stake > 0).float(), stake.abs().clamp(0.1, 2)
    return F.binary_cross_entropy_with_logits(logit, target, share, reduction="none")
