"""DreamerV3's optimiser."""

from collections.abc import Iterable

import torch
from torch import Tensor

CLIP = 0.3
MIN_NORM = 1e-3
BETA1 = 0.9
BETA2 = 0.999
EPSILON = 1e-20


class LaProp(torch.optim.Optimizer):
    """Adaptive gradient clipping, then LaProp, which normalises a gradient before its momentum.

    `lr` is reached linearly from 0 over `warmup` steps. Nothing in a step is read on the host.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, warmup: int) -> None:
        # `capturable` has a loaded step count go to its parameter's device.
        super().__init__(parameters, {"lr": lr, "warmup": warmup, "capturable": True})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights = group["params"]
        if not self.state:
            for weight in weights:
                self.state[weight] = {"m": torch.zeros_like(weight), "v": torch.zeros_like(weight)}
            self.state[weights[0]]["step"] = weights[0].new_zeros(())
        g = [weight.grad for weight in weights]
        m, v = ([self.state[weight][key] for weight in weights] for key in "mv")
        step = self.state[weights[0]]["step"].add_(1)

        max_norm = CLIP * torch.stack(torch._foreach_norm(weights)).clamp(min=MIN_NORM)
        torch._foreach_div_(
            g, (torch.stack(torch._foreach_norm(g)) / max_norm).clamp(min=1).unbind()
        )
        torch._foreach_mul_(v, BETA2)
        torch._foreach_addcmul_(v, g, g, 1 - BETA2)
        rms = torch._foreach_div(v, 1 - BETA2**step)
        torch._foreach_sqrt_(rms)
        torch._foreach_add_(rms, EPSILON)
        torch._foreach_lerp_(m, torch._foreach_div(g, rms), 1 - BETA1)
        warmup = ((step - 1) / group["warmup"]).clamp(max=1) if group["warmup"] else 1
        torch._foreach_sub_(
            weights, torch._foreach_mul(m, group["lr"] * warmup / (1 - BETA1**step))
        )
