"""One update of the adapter."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from allweather.adapter.models.aco_moe import AcoMoe, repair_loss
from allweather.compute.devices import autocast, channels_last
from allweather.compute.graphs import Graphed
from allweather.compute.optim import ConvOptimizer, warmup_decay
from allweather.core.errors import InputError
from allweather.core.memory import memory_limit
from allweather.core.seeds import derive_rng, derive_seed
from allweather.fitting.batches import Batch, allocate, cropping, make_batch
from allweather.fitting.data import Frames
from allweather.fitting.mix import MixEntry
from allweather.fitting.recipe import Recipe
from allweather.fitting.start import load_plain, load_specialist

STEPS_BETWEEN_SHARES = 50


class Trainer(nn.Module):
    """The network, its optimiser and the mix of corruptions. Its `state_dict` resumes a fit.

    A step's batch follows from the seed and the step's number, so no generator is stored.

    Args:
        recipe: The shape and the training.
        lessons: What batches are made of.
        seed: Fixes the initial weights and the batches.
        device: Where it trains.
        has_masks: Without them, only the repair is learnt.
        tasks: How many tasks the frames come from.
    """

    shares: Tensor
    recent: Tensor

    def __init__(
        self,
        recipe: Recipe,
        lessons: Sequence[MixEntry],
        seed: int,
        device: torch.device,
        has_masks: bool = True,
        tasks: int = 1,
    ) -> None:
        super().__init__()
        self.recipe, self.lessons, self.seed, self.device = recipe, lessons, seed, device
        self.batch_size = recipe.batch_size or (256 if device.type == "cuda" else 16)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "adapter"))
            specialist = load_specialist(recipe.specialist) if recipe.specialist else None
            if recipe.init:
                net = load_plain(recipe.init)
            else:
                net = AcoMoe(recipe.architecture, tasks if recipe.task_heads else 1, specialist)
        self.net = channels_last(net, device)
        if not has_masks:
            recipe.check_without_masks()
            if any(lesson.scene for lesson in lessons):
                raise InputError(
                    "Colour and video suites need masks, and these frames have none. Give masks, "
                    "or keep to suites of operators, such as vdcs."
                )
        ablation, masked = recipe.ablation, has_masks * recipe.foreground_weight
        self._terms = ablation != "mask-only", masked * (ablation != "rgb-only"), masked
        self.optimizer = ConvOptimizer(self.net, recipe.rate, recipe.weight_decay, recipe.muon)
        self.register_buffer("shares", torch.ones(len(lessons)))
        # Each lesson's sum of losses and number of frames, since the shares were last set.
        self.register_buffer("recent", torch.zeros(2, len(lessons), device=device))
        self._backward = Graphed(self._losses_and_gradients)

    def update(
        self, frames: Frames, step: int, progress: float, stills: Tensor | None = None
    ) -> Tensor:
        """Makes update number `step`, at `progress` in [0, 1], and returns its mean loss."""
        rng = derive_rng(self.seed, "batch", step)
        generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**63)))
        copies = cropping(frames.full.shape[1:3], self.recipe)[1]
        rows = torch.from_numpy(rng.integers(len(frames.full), size=-(-self.batch_size // copies)))
        counts = allocate(self._balanced_shares(), len(rows), rng)
        by_lesson = dict(zip(self.lessons, counts, strict=True))
        batch = make_batch(frames.take(rows), by_lesson, self.recipe, generator, stills)
        losses = self._backward(*batch)
        self.optimizer.step(warmup_decay(progress) if self.recipe.anneal else 1.0)
        if self.recipe.favour_hard:
            self._reweigh(losses, [copies * count for count in counts], step)
        return losses.mean()

    def _balanced_shares(self) -> list[float]:
        """Lessons compete only within their suite, or the hardest suite would fill the batch."""
        groups = torch.tensor([lesson.group for lesson in self.lessons])
        return (self.shares / torch.bincount(groups, self.shares)[groups]).tolist()

    def _losses_and_gradients(self, *tensors: Tensor) -> Tensor:
        x, clean, foreground, mask, weight, task = Batch(*tensors)
        self.net.zero_grad()
        with autocast(self.device):
            repair = self.net(x, task)
        losses = repair_loss(repair, clean, foreground, mask, weight, self._terms)
        losses.mean().backward()
        return losses.detach()

    def _reweigh(self, losses: Tensor, counts: list[int], step: int) -> None:
        frames = torch.stack([losses, torch.ones_like(losses)]).split(counts, dim=1)
        self.recent += torch.stack([of_lesson.sum(1) for of_lesson in frames], dim=1)
        if (step + 1) % STEPS_BETWEEN_SHARES == 0:
            total, count = self.recent.cpu()
            # One frame of average loss is added, so that a lesson that was not drawn comes back.
            shares = (total + total.sum() / count.sum()) / (count + 1)
            if shares.isfinite().all():
                self.shares.copy_(shares)
            self.recent.zero_()

    def check_memory(self, size: Sequence[int]) -> None:
        """Refuses a batch whose activations cannot fit, and names one that can."""
        saved, size = {}, cropping(size, self.recipe)[0]

        def count(tensor: Tensor) -> Tensor:
            if tensor.ndim == 4 and len(tensor) == 2:
                saved[tensor.data_ptr()] = tensor.nbytes // 2
            # Returning the tensor itself would keep this graph alive, and break a CUDA capture.
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda t: t), autocast(self.device):
            self.net.eval()(torch.zeros(2, 3, *size, device=self.device))
        self.net.train()
        frame_bytes = 1.5 * sum(saved.values())
        limit = memory_limit()
        if self.device.type == "cuda":
            limit = torch.cuda.get_device_properties(self.device).total_memory
        if self.batch_size * frame_bytes > limit:
            raise InputError(
                f"A batch of {self.batch_size} needs about "
                f"{self.batch_size * frame_bytes / 2**30:.0f} GiB, and this device has "
                f"{limit / 2**30:.0f}. Set --batch-size to {int(limit / frame_bytes / 2)} or less."
            )
