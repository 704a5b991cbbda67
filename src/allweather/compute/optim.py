"""The optimiser of every convolutional network here, and checkpoints of training."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from allweather.compute.devices import has_bfloat16
from allweather.compute.tensor_file import Pieces, blocks
from allweather.compute.weights import Weights, save_weights
from allweather.core.errors import AllweatherError


def warmup_decay(progress: float, warmup: float = 0.03) -> float:
    """The factor on the learning rate at `progress` in [0, 1]: a linear rise, then a fall to 0."""
    return max(min((progress + 1e-3) / warmup, (1 - progress) / (1 - warmup)), 0.0)


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised (Jordan et al. 2024). A kernel is an (out, k·k·in) matrix.

    An update is scaled to the size of AdamW's (Liu et al. 2025), so they share a learning rate.
    """

    def __init__(self, params: Sequence[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Updates the parameters that have a gradient."""
        (group,) = self.param_groups
        lr, momentum = group["lr"], group["momentum"]
        for param in group["params"]:
            if param.grad is None:
                continue
            grad = param.grad.movedim(1, -1).flatten(1)
            if not self.state[param]:
                self.state[param]["momentum_buffer"] = torch.zeros_like(grad)
            average = self.state[param]["momentum_buffer"].lerp_(grad, 1 - momentum)
            update = orthogonalize(grad.lerp(average, momentum))
            weight = param.movedim(1, -1)
            weight.mul_(1 - lr * group["weight_decay"])
            weight.add_(update.reshape_as(weight), alpha=-lr * (0.2 * math.sqrt(max(grad.shape))))


def orthogonalize(matrix: Tensor) -> Tensor:
    """Moves the singular values near 1, by five Newton-Schulz steps X ← aX + (bA + cA²)X."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T  # so that A = XXᵀ is the smaller square
    x = matrix.bfloat16() if has_bfloat16(matrix.device) else matrix
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class ConvOptimizer:
    """AdamW, with the option of Muon for the hidden weights."""

    def __init__(self, net: nn.Module, lr: float, decay: float, muon: bool) -> None:
        params = [param for param in net.parameters() if param.requires_grad]
        # Biases, gains and narrow output layers are left to AdamW.
        hidden = [p for p in params if muon and p.ndim > 1 and min(len(p), p[0].numel()) >= 16]
        others = [param for param in params if all(param is not p for p in hidden)]
        fused = all(param.is_contiguous() for param in others)
        self.parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(others, lr, weight_decay=decay, fused=fused)
        ]
        if hidden:
            self.parts.append(Muon(hidden, lr, decay))

    def step(self, factor: float = 1.0) -> None:
        """Applies the current gradients at `factor` times the learning rate."""
        for part in self.parts:
            part.param_groups[0]["lr"] = part.defaults["lr"] * factor
            part.step()


def save_checkpoint(
    path: Path,
    net: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    extra: Mapping[str, Pieces] | None = None,
    **counters: Any,
) -> None:
    """Stores all that training needs to carry on, unless the weights are no longer finite."""
    tensors: dict[str, Pieces] = {f"net.{name}": t for name, t in net.state_dict().items()}
    if not all(block.isfinite().all() for t in tensors.values() for block in blocks(t)):
        raise AllweatherError(
            f"Training diverged: the weights are no longer finite. {path} keeps the last good "
            "ones, if any. Start again with a lower learning rate."
        )
    for number, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{number}.{index}.{key}": t for key, t in state.items()}
    tensors |= {f"extra.{name}": tensor for name, tensor in (extra or {}).items()}
    save_weights(path, "checkpoint", tensors, counters, {})


def restore_checkpoint(
    checkpoint: Weights, net: nn.Module, optimizers: Sequence[torch.optim.Optimizer]
) -> None:
    """Undoes `save_checkpoint`, but for its counters and its extra tensors."""
    checkpoint.part("net").fill(net)
    for number, optimizer in enumerate(optimizers):
        state: dict[int, dict[str, Tensor]] = {}
        for name, tensor in checkpoint.part(f"optimizer.{number}").tensors.items():
            index, key = name.split(".")
            state.setdefault(int(index), {})[key] = tensor
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
