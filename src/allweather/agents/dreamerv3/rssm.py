"""DreamerV3's recurrent state-space model: a block GRU, h, and categorical latents, z."""

import torch
from torch import Tensor, nn

from allweather.agents.dreamerv3.layers import BLOCKS, BlockLinear, Head, NormAct, layer
from allweather.agents.dreamerv3.settings import Settings

UNIMIX = 0.01


def unimix(logits: Tensor) -> Tensor:
    """Returns probabilities over the last axis, of which 1% is uniform."""
    return (1 - UNIMIX) * logits.float().softmax(-1) + UNIMIX / logits.shape[-1]


def one_hot(index: Tensor, classes: int) -> Tensor:
    return (index[..., None] == torch.arange(classes, device=index.device)).float()


def sample_index(p: Tensor) -> Tensor:
    """Samples indices over the last axis."""
    threshold = torch.rand_like(p[..., :1])
    return (p.detach().cumsum(-1)[..., :-1] < threshold).sum(-1)


def sample(p: Tensor) -> Tensor:
    """Samples (..., latents, classes) into a flat z, with a straight-through gradient."""
    return (one_hot(sample_index(p), p.shape[-1]) + (p - p.detach())).flatten(-2)


def free_kl(q: Tensor, p: Tensor, free_nats: float) -> Tensor:
    """Returns max(free_nats, KL(q ‖ p)), with the KL summed over a step's latents first."""
    return (q * (q.log() - p.log())).sum((-2, -1)).clamp(min=free_nats)


class BlockGru(nn.Module):
    """Steps h on from the last h, z and action."""

    def __init__(self, settings: Settings, action_size: int) -> None:
        super().__init__()
        deter = settings.deter
        inputs = deter, settings.latents * settings.classes, action_size
        self.inputs = nn.ModuleList(layer(size, settings.width) for size in inputs)
        self.hidden = BlockLinear(deter + BLOCKS * 3 * settings.width, deter)
        self.norm = NormAct(deter)
        self.gates = BlockLinear(deter, 3 * deter)

    def forward(self, h: Tensor, z: Tensor, action: Tensor) -> Tensor:
        action = action / action.detach().abs().clamp(min=1)
        parts = [f(x) for f, x in zip(self.inputs, (h, z, action), strict=True)]
        shared = torch.cat(parts, dim=-1)[:, None].expand(-1, BLOCKS, -1)
        h = h.unflatten(1, (BLOCKS, -1))
        x = self.norm(self.hidden(torch.cat([h.to(shared.dtype), shared], dim=-1)).flatten(1))
        reset, candidate, update = self.gates(x.unflatten(1, (BLOCKS, -1))).float().chunk(3, -1)
        candidate = (reset.sigmoid() * candidate).tanh()
        return torch.lerp(h, candidate, (update - 1).sigmoid()).flatten(1)


class Categoricals(nn.Module):
    """Gives the probabilities of z, (..., latents, classes), from its joined inputs."""

    def __init__(self, settings: Settings, inputs: int, layers: int) -> None:
        super().__init__()
        self.shape = settings.latents, settings.classes
        self.logits = Head(inputs, settings.width, layers, settings.latents * settings.classes, 1)

    def forward(self, *inputs: Tensor) -> Tensor:
        return unimix(self.logits(torch.cat(inputs, dim=-1)).unflatten(-1, self.shape))


class RSSM(nn.Module):
    """One step with a frame's embedding. Returns h, z and the posterior's probabilities."""

    def __init__(self, settings: Settings, action_size: int, embedding: int) -> None:
        super().__init__()
        self.gru = BlockGru(settings, action_size)
        self.posterior = Categoricals(settings, settings.deter + embedding, layers=1)

    def forward(
        self, h: Tensor, z: Tensor, action: Tensor, embedding: Tensor, first: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        keep = ~first[:, None]
        h = self.gru(h * keep, z * keep, action * keep)
        posterior = self.posterior(h, embedding)
        return h, sample(posterior), posterior
