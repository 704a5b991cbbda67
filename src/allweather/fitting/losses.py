"""What a Mender is trained to lower. Each loss is (B,), of (B, 3, H, W) images in [−1, 1]."""

import torch
from torch import Tensor
from torch.nn import functional as F

# Squared errors well under this hardly count: it is that of a PSNR of 40 dB.
ERROR_FLOOR = 4e-4
# Nor do edges that are well under this.
EDGE_FLOOR = 2e-3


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


def structure_error(image: Tensor, clean: Tensor) -> Tensor:
    """How edges differ, beside the edges that are there: 0 if they agree, 1 if they are unrelated.

    A network's first layers respond to contrast, not to grey levels. So they see a faint texture
    that was wiped out, or a faint streak that was left, where the squared error hardly does.
    """
    ours, true = (images.mean(1, keepdim=True) for images in (image, clean))
    errors = []
    for _ in range(3):
        a, b = _edges(ours), _edges(true)
        error, energy = (
            F.avg_pool2d(part.sum(1, keepdim=True), 4, ceil_mode=True)
            for part in ((a - b).square(), a.square() + b.square())
        )
        errors.append((error / (energy + EDGE_FLOOR)).mean((1, 2, 3)))
        ours, true = F.avg_pool2d(ours, 2), F.avg_pool2d(true, 2)
    return torch.stack(errors).mean(0)


def _edges(grey: Tensor) -> Tensor:
    corner = grey[..., :-1, :-1]
    return torch.cat([grey[..., :-1, 1:] - corner, grey[..., 1:, :-1] - corner], 1)
