"""The network as it runs in use: BatchNorm folded away, and one expert for each frame."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state
from torch.nn.utils.fusion import fuse_conv_bn_eval

from allweather.adapter.model import AcoMoe, Repair, compose
from allweather.core.devices import channels_last


class Frozen:
    """A top-1 copy of a network, on the same device.

    Args:
        net: The trained network, which is left as it is.
        gather: Picks each frame's expert by indexing stacked weights, where the default is to
            branch. That reads no tensor on the host, so it fits in a CUDA graph.
    """

    def __init__(self, net: AcoMoe, gather: bool = False) -> None:
        device = next(net.parameters()).device
        self.net = copy.deepcopy(net).eval()
        for module in list(self.net.modules()):
            if isinstance(module, nn.Sequential):
                _fold_batch_norm(module)
        channels_last(self.net, device).requires_grad_(False).zero_grad()
        if not gather and device.type == "cpu" and _has_fused_kernels():
            for module in list(self.net.modules()):
                if isinstance(module, nn.Sequential) and isinstance(module[0], nn.Conv2d):
                    _fuse_activations(module)
        self._stacked = stack_module_state(list(self.net.experts))[0] if gather else None

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Repair:
        levels, pi = self.net.encode(x)
        if len(self.net.experts) == 1:
            return compose(x, self.net.experts[0](levels), pi)
        decode = self._branch if self._stacked is None else self._gather
        return compose(x, decode(levels, pi.argmax(-1)), pi)

    def _branch(self, levels: Sequence[Tensor], choice: Tensor) -> Tensor:
        groups = {j: (choice == j).nonzero()[:, 0] for j in choice.unique().tolist()}
        decoded = [self.net.experts[j]([h[rows] for h in levels]) for j, rows in groups.items()]
        return torch.cat(decoded)[torch.cat(list(groups.values())).argsort()]

    def _gather(self, levels: Sequence[Tensor], choice: Tensor) -> Tensor:
        def decode_one(weights: dict[str, Tensor], features: list[Tensor]) -> Tensor:
            return functional_call(self.net.experts[0], weights, ([h[None] for h in features],))[0]

        assert self._stacked is not None
        # Autocast does not reach under vmap, so the weights are cast here.
        chosen = {name: w[choice].to(levels[0].dtype) for name, w in self._stacked.items()}
        return torch.vmap(decode_one)(chosen, [h.contiguous() for h in levels])


def _fold_batch_norm(layers: nn.Sequential) -> None:
    for index in reversed(range(1, len(layers))):
        conv, norm = layers[index - 1], layers[index]
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            layers[index - 1] = fuse_conv_bn_eval(conv, norm)
            del layers[index]


class _FusedConv(nn.Module):
    """A 3×3 convolution and SiLU as one oneDNN call, on weights that are laid out once.

    On one frame that is a third quicker than PyTorch's own route, and its result does not depend
    on the size of the batch.
    """

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self._geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        self._conv = conv
        self._laid_out: dict[torch.Size, Tensor] = {}  # the best layout depends on the input

    def forward(self, x: Tensor) -> Tensor:
        if x.shape not in self._laid_out:
            self._laid_out[x.shape] = torch.ops.mkldnn._reorder_convolution_weight(
                self._conv.weight, *self._geometry, x.shape
            )
        return torch.ops.mkldnn._convolution_pointwise(
            x, self._laid_out[x.shape], self._conv.bias, *self._geometry, "swish", [], ""
        )


def _has_fused_kernels() -> bool:
    names = "_reorder_convolution_weight", "_convolution_pointwise"
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and all(hasattr(torch.ops.mkldnn, name) for name in names)


def _fuse_activations(layers: nn.Sequential) -> None:
    fused = [_FusedConv(layer) for layer in layers if isinstance(layer, nn.Conv2d)]
    del layers[:]
    layers.extend(fused)
