"""The monitor: how likely it is that the adapter has repaired a frame well.

It learns from the adapter's own errors on frames whose truth is known, and sees no label of the
corruption. A frame is good if its mask's IoU is at least 0.7; for an adapter with no mask, if its
PSNR is at least 25 dB.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.adapter.models.aco_moe import Repair

GOOD_IOU = 0.7
GOOD_PSNR = 25.0
_STATISTICS = 5


def evidence(x: Tensor, repair: Repair, bottleneck: Tensor) -> Tensor:
    """Returns (B, D): how sure the mask is, how large the repair is, and what the encoder saw."""
    m = repair.mask_logit.sigmoid()
    chosen, change = (m > 0.5).float(), (repair.restored - x).abs().mean(1, keepdim=True)
    area, overlap, union, variance, size, size_inside = (
        image.mean((1, 2, 3)) + 1e-5
        for image in (m, m * chosen, torch.maximum(m, chosen), m * (1 - m), change, m * change)
    )
    # If m is calibrated, overlap / union is about the IoU to expect.
    ratios = [1.001 - overlap / union, variance / area, area, size, size_inside / area]
    return torch.cat([torch.stack(ratios, 1).log(), bottleneck.float().mean((2, 3))], 1)


def goodness(iou: Tensor | None, psnr: Tensor) -> Tensor:
    """Returns the monitor's target, (B,): near 1 for a good frame, with a soft threshold."""
    return torch.sigmoid((psnr - GOOD_PSNR) / 1.5 if iou is None else (iou - GOOD_IOU) / 0.05)


class Monitor(nn.Module):
    """A small network from `evidence` to the logit of the confidence."""

    centre: Tensor
    spread: Tensor

    def __init__(self, bottleneck: int) -> None:
        super().__init__()
        features = _STATISTICS + bottleneck
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        self.direct = nn.Linear(_STATISTICS, 1)
        self.hidden = nn.Sequential(nn.Linear(features, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, features: Tensor) -> Tensor:
        z = (features - self.centre) / self.spread
        # The clamp keeps an unfamiliar frame from swamping the direct path.
        return (self.direct(z[:, :_STATISTICS]) + self.hidden(z.clamp(-3, 3)))[:, 0].float()

    def learn(self, features: Tensor, targets: Tensor, steps: int = 300) -> None:
        """Fits it to (N, D) evidence and (N,) goodness."""
        self.centre.copy_(features.mean(0))
        self.spread.copy_(features.std(0) + 1e-2)
        groups = [
            {"params": self.direct.parameters(), "lr": 5e-2},
            {"params": self.hidden.parameters(), "lr": 5e-3, "weight_decay": 2e-3},
        ]
        optimizer = torch.optim.Adam(groups)
        for _ in range(steps):
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(self(features), targets).backward()
            optimizer.step()
