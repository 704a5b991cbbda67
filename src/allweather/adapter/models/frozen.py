"""ACO-MoE as it runs in use: BatchNorm folded away, and one expert for each frame."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.func import functional_call, stack_module_state

from allweather.adapter.models.aco_moe import AcoMoe, Repair, compose
from allweather.adapter.models.fused import fold_batch_norms, fuse_convs
from allweather.adapter.models.monitor import evidence
from allweather.compute.devices import channels_last


class Frozen:
    """A top-1 copy of a network, on the same device.

    Args:
        net: The trained network, which is left as it is.
        gather: Picks each frame's expert by indexing stacked weights, where the default is to
            branch. That reads no tensor on the host, so it fits in a CUDA graph.
        portable: Keeps to PyTorch's plain operations, which can be exported.
    """

    def __init__(self, net: AcoMoe, gather: bool = False, portable: bool = False) -> None:
        device = next(net.parameters()).device
        self.net = copy.deepcopy(net).eval()
        fold_batch_norms(self.net)
        channels_last(self.net, device).requires_grad_(False).zero_grad()
        if not (gather or portable) and device.type == "cpu":
            fuse_convs(self.net)
        self._portable = portable
        self._stacked = stack_module_state(list(self.net.experts))[0] if gather else None

    @torch.no_grad()
    def __call__(self, x: Tensor, task: Tensor | int = 0, judge: bool = True) -> Repair:
        """Repairs `x`. With `judge`, a monitor, where there is one, adds its confidence."""
        repair, bottleneck = self.explain(x, task)
        if self.net.monitor is None or not judge:
            return repair
        logit = self.net.monitor(evidence(x, repair, bottleneck))
        return repair._replace(confidence=logit.sigmoid())

    @torch.no_grad()
    def explain(self, x: Tensor, task: Tensor | int = 0) -> tuple[Repair, Tensor]:
        """Returns the repair and the bottleneck, which make a monitor's `evidence`."""
        levels, pi = self.net.encode(x)
        if len(self.net.experts) == 1:
            decoded = self.net.decode(0, levels, x)
        else:
            decode = self._branch if self._stacked is None else self._gather
            decoded = decode(levels, x, pi.argmax(-1))
        return compose(x, decoded, pi, task), levels[-1]

    def _branch(self, levels: Sequence[Tensor], x: Tensor, choice: Tensor) -> Tensor:
        # An exported graph holds every expert, and gives most of them an empty batch.
        used = range(len(self.net.experts)) if self._portable else choice.unique().tolist()
        groups = {j: (choice == j).nonzero()[:, 0] for j in used}
        decoded = [
            self.net.decode(j, [h[rows] for h in levels], x[rows]) for j, rows in groups.items()
        ]
        return torch.cat(decoded)[torch.cat(list(groups.values())).argsort()]

    def _gather(self, levels: Sequence[Tensor], x: Tensor, choice: Tensor) -> Tensor:
        def decode_one(weights: dict[str, Tensor], features: list[Tensor]) -> Tensor:
            return functional_call(self.net.experts[0], weights, ([h[None] for h in features],))[0]

        assert self._stacked is not None
        # Autocast does not reach under vmap, so the weights are cast here.
        chosen = {name: w[choice].to(levels[0].dtype) for name, w in self._stacked.items()}
        decoded = torch.vmap(decode_one)(chosen, [h.contiguous() for h in levels])
        decoded = decoded[..., : x.shape[-2], : x.shape[-1]]
        if self.net.specialist:
            first = self.net.decode(0, levels, x)
            decoded = torch.where(choice.view(-1, 1, 1, 1) == 0, first, decoded)
        return decoded
