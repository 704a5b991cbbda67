"""The optimiser of every convolutional network here, and checkpoints of training."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from allweather.compute.devices import has_bfloat16
from allweather.compute.weights import Weights
from allweather.core.errors import AllweatherError


def warmup_decay(progress: float, warmup: float = 0.03) -> float:
    """The factor on the rate at `progress` in [0, 1]: a linear rise, then a linear fall to 0."""
    return max(min((progress + 1e-3) / warmup, (1 - progress) / (1 - warmup)), 0.0)


class ConvOptimizer:
    """AdamW, with the option of Muon (Jordan et al. 2024) for the hidden weights.

    PyTorch's Muon takes matrices only, so it is given each kernel as an (out, k·k·in) view of
    the same memory. That needs a network in the channels-last format.
    """

    def __init__(self, net: nn.Module, rate: float, decay: float, muon: bool) -> None:
        # Biases, gains and narrow output layers keep AdamW.
        learnt = [p for p in net.parameters() if p.requires_grad]
        hidden = [p for p in learnt if p.ndim > 1 and min(len(p), p[0].numel()) >= 16]
        self._views = {p: _as_matrix(p.detach()) for p in hidden if muon}
        others = [p for p in learnt if p not in self._views]
        self._rate = rate
        self._widen = bool(self._views) and not has_bfloat16(others[0].device)
        self.parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(others, rate, weight_decay=decay, fused=_all_dense(others))
        ]
        if self._views:
            matrices = list(self._views.values())
            self.parts.append(
                torch.optim.Muon(matrices, rate, decay, adjust_lr_fn="match_rms_adamw")
            )

    def step(self, factor: float = 1.0) -> None:
        """Applies the current gradients at `factor` times the rate."""
        for kernel, view in self._views.items():
            view.grad = None if kernel.grad is None else _as_matrix(kernel.grad)
        for part in self.parts:
            part.param_groups[0]["lr"] = self._rate * factor
            with _KeepFloat32() if self._widen else contextlib.nullcontext():
                part.step()


class _KeepFloat32(torch.overrides.TorchFunctionMode):
    """Skips Muon's cast to bfloat16, whose emulation can cost more than the rest of an update."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0].clone() if function is Tensor.bfloat16 else function(*args, **kwargs or {})


def _as_matrix(kernel: Tensor) -> Tensor:
    return kernel.movedim(1, -1).view(len(kernel), -1)


def _all_dense(parameters: Sequence[Tensor]) -> bool:
    return all(p.is_contiguous() for p in parameters)


def save_checkpoint(
    path: Path,
    net: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    extra: Mapping[str, Tensor] | None = None,
    **counters: Any,
) -> None:
    """Stores all that training needs to carry on, unless the weights are no longer finite."""
    tensors = {f"net.{name}": tensor for name, tensor in net.state_dict().items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise AllweatherError(
            f"Training diverged: the weights are no longer finite. {path} keeps the last good "
            "ones, if any. Start again with a lower learning rate."
        )
    for number, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{number}.{index}.{key}": t for key, t in state.items()}
    tensors |= {f"extra.{name}": tensor for name, tensor in (extra or {}).items()}
    Weights("checkpoint", tensors, counters).save(path)


def load_checkpoint(
    path: Path, net: nn.Module, optimizers: Sequence[torch.optim.Optimizer]
) -> dict[str, Any]:
    """Restores `net` and `optimizers` and returns the counters, or {} if there is no file."""
    if not path.exists():
        return {}
    checkpoint = Weights.load(path, "checkpoint")
    restore_checkpoint(checkpoint, net, optimizers)
    return checkpoint.config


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
