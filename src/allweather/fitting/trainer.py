"""One update of ACO-MoE, and the memory that an update of any network needs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from allweather.adapter.models.aco_moe import repair_loss
from allweather.compute.acceleration import Graphed
from allweather.compute.devices import autocast, channels_last
from allweather.compute.optim import ConvOptimizer, warmup_decay
from allweather.core.errors import InputError
from allweather.core.machine import memory_limit
from allweather.core.seeds import derive_rng
from allweather.fitting.batches import Batch, MixEntry, allocate, cropping, make_batch
from allweather.fitting.data import Frames
from allweather.fitting.recipe import Recipe, build_generic, build_mender, build_net

STEPS_BETWEEN_SHARES = 50


class Trainer(nn.Module):
    """The network, its optimiser and the mix of corruptions. Its `state_dict` resumes a fit.

    A step's batch follows from the seed and the step's number, so no generator is stored.
    Without masks, only the repair is learnt. `stills` are the backgrounds of video suites.
    """

    shares: Tensor
    recent: Tensor

    def __init__(
        self,
        recipe: Recipe,
        mix: Sequence[MixEntry],
        seed: int,
        device: torch.device,
        has_masks: bool = True,
        num_tasks: int = 1,
        stills: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.mix = mix
        self.seed = seed
        self.device = device
        self.stills = stills
        self.batch_size = recipe.batch_size_on(device)
        self.net = channels_last(build_net(recipe, seed, num_tasks), device)
        foreground_weight = recipe.foreground_weight if has_masks else 0.0
        self._loss_weights = (
            0.0 if recipe.ablation == "mask-only" else 1.0,
            0.0 if recipe.ablation == "rgb-only" else foreground_weight,
            foreground_weight,
        )
        self.optimizer = ConvOptimizer(self.net, recipe.rate, recipe.weight_decay, recipe.muon)
        self.register_buffer("shares", torch.ones(len(mix)))
        # Each entry's sum of losses and number of frames, since the shares were last set.
        self.register_buffer("recent", torch.zeros(2, len(mix), device=device))
        self._backward = Graphed(self._losses_and_gradients)

    def update(self, frames: Frames, step: int, progress: float) -> Tensor:
        """Makes update number `step`, at `progress` in [0, 1], and returns its mean loss."""
        rng = derive_rng(self.seed, "batch", step)
        generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**63)))
        copies = cropping(frames.full.shape[1:3], self.recipe)[1]
        rows = torch.from_numpy(rng.integers(len(frames.full), size=-(-self.batch_size // copies)))
        counts = allocate(self._balanced_shares(), len(rows), rng)
        by_entry = dict(zip(self.mix, counts, strict=True))
        batch = make_batch(frames.take(rows), by_entry, self.recipe, generator, self.stills)
        losses = self._backward(*batch)
        self.optimizer.step(warmup_decay(progress) if self.recipe.anneal else 1.0)
        if self.recipe.favour_hard:
            self._reweigh(losses, [copies * count for count in counts], step)
        return losses.mean()

    def _balanced_shares(self) -> list[float]:
        """Entries compete only within their suite, or the hardest suite would fill the batch."""
        groups = torch.tensor([entry.group for entry in self.mix])
        return (self.shares / torch.bincount(groups, self.shares)[groups]).tolist()

    def _losses_and_gradients(self, *tensors: Tensor) -> Tensor:
        x, clean, foreground, mask, weight, task = Batch(*tensors)
        self.net.zero_grad()
        with autocast(self.device):
            repair = self.net(x, task)
        losses = repair_loss(repair, clean, foreground, mask, weight, self._loss_weights)
        losses.mean().backward()
        return losses.detach()

    def _reweigh(self, losses: Tensor, counts: list[int], step: int) -> None:
        frames = torch.stack([losses, torch.ones_like(losses)]).split(counts, dim=1)
        self.recent += torch.stack([run.sum(1) for run in frames], dim=1)
        if (step + 1) % STEPS_BETWEEN_SHARES == 0:
            total, count = self.recent.cpu()
            # One frame of average loss is added, so that an entry that was not drawn comes back.
            shares = (total + total.sum() / count.sum()) / (count + 1)
            if shares.isfinite().all():
                self.shares.copy_(shares)
            self.recent.zero_()


def check_memory(
    recipe: Recipe, size: Sequence[int], device: torch.device, num_tasks: int = 1
) -> None:
    """Refuses a batch whose activations cannot fit, and names one that can."""
    net: nn.Module
    if recipe.model == "mender":  # its batch shrinks as frames grow
        net = build_mender(recipe, 0, size, masks=True)
        size = [net.shape.side] * 2
    elif recipe.model == "moe":
        net = build_net(recipe, 0, num_tasks).eval()
    else:
        net = build_generic(recipe, 0)
    net = channels_last(net, device)
    saved = {}

    def count(tensor: Tensor) -> Tensor:
        if tensor.ndim == 4 and len(tensor) == 2:
            saved[tensor.data_ptr()] = tensor.nbytes // 2
        return tensor.detach()  # the tensor itself would keep the graph alive, in a cycle

    with torch.autograd.graph.saved_tensors_hooks(count, lambda t: t), autocast(device):
        net(torch.zeros(2, 3, *cropping(size, recipe)[0], device=device))
    frame_bytes = 1.5 * sum(saved.values())
    batch_size = recipe.batch_size_on(device)
    limit = memory_limit()
    if device.type == "cuda":
        limit = torch.cuda.get_device_properties(device).total_memory
    if batch_size * frame_bytes > limit:
        raise InputError(
            f"A batch of {batch_size} needs about {batch_size * frame_bytes / 2**30:.0f} GiB, and "
            f"this device has {limit / 2**30:.0f}. Set --batch-size to "
            f"{int(limit / frame_bytes / 2)} or less."
        )
