"""Convolutions that a CPU does in one call with their activation."""

import functools

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from allweather.compute.devices import has_onednn

_MAX_LAYOUTS = 32


def fold_batch_norms(net: nn.Module) -> None:
    """Merges each BatchNorm of a network in eval mode into the convolution before it."""
    for layers in [module for module in net.modules() if isinstance(module, nn.Sequential)]:
        for index in reversed(range(1, len(layers))):
            conv, norm = layers[index - 1], layers[index]
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                layers[index - 1] = fuse_conv_bn_eval(conv, norm)
                del layers[index]


def fuse_convs(net: nn.Module) -> None:
    """Fuses each run of convolutions and SiLUs in a frozen network, if this processor can."""
    names = "_reorder_convolution_weight", "_convolution_pointwise"
    if not (has_onednn() and all(hasattr(torch.ops.mkldnn, name) for name in names)):
        return
    for module in list(net.modules()):
        if isinstance(module, nn.Sequential) and isinstance(module[0], nn.Conv2d):
            activation = "swish" if isinstance(module[-1], nn.SiLU) else "none"
            fused = [_FusedConv(one, activation) for one in module if isinstance(one, nn.Conv2d)]
            del module[:]
            module.extend(fused)


class _FusedConv(nn.Module):
    """A convolution and its activation as one oneDNN call, on weights that are laid out once.

    On one frame that is a third quicker than PyTorch's usual route, and its result does not depend
    on the size of the batch.
    """

    def __init__(self, conv: nn.Conv2d, activation: str) -> None:
        super().__init__()
        self._geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        self._bias, self._activation = conv.bias, activation
        lay_out = torch.ops.mkldnn._reorder_convolution_weight
        # The best layout depends on the shape of the input.
        self._weight_for = functools.lru_cache(_MAX_LAYOUTS)(
            functools.partial(lay_out, conv.weight, *self._geometry)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise.default(
            x, self._weight_for(x.shape), self._bias, *self._geometry, self._activation, [], ""
        )
