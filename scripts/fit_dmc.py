"""Fits the adapter `dmc`, going on from an ACO-MoE such as 0.1.0's, or from an earlier such fit.

    python scripts/fit_dmc.py tests/release/dmc.safetensors data runs/dmc --others others.h5

`data` holds an episode file for each task with a reference policy, and scripts/make_dmc_others.py
writes the other pictures. Beside a Mender's own losses there are three: through each task's frozen
policy, on finger-turn-hard's small red parts, and on telling its own frames from foreign ones.
"""

import argparse
import logging
import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.adapter.models.aco_moe import Repair, from_unit
from allweather.adapter.models.mender import Memory, Mended, Mender, MenderShape
from allweather.adapter.runtime import FILE_NAME, load_weights
from allweather.compute.devices import autocast, describe_device
from allweather.compute.optim import warmup_decay
from allweather.compute.weights import Weights
from allweather.core.machine import keep_freed_memory
from allweather.core.provenance import COMMAND, provenance
from allweather.core.runs import open_run
from allweather.core.seeds import derive_rng
from allweather.corruptions.backgrounds import open_clips
from allweather.data.episodes import EpisodeFile
from allweather.fitting.batches import CLEAN, build_mix, split_stills
from allweather.fitting.data import Frames, load_split, open_files, task_names
from allweather.fitting.loop import train
from allweather.fitting.mending import MenderFit
from allweather.fitting.recipe import Recipe, describe_recipe, load_plain, resolve_recipe
from allweather.fitting.streams import Step, Streams
from allweather.policies.load import load_policy

CPU, SIDE = torch.device("cpu"), 84
SHAPE = MenderShape((32, 48, 64, 96), SIDE, detail=0, masks=True)
SETTINGS = {"widths": SHAPE.widths, "side": SIDE, "detail": 0, "batch_size": 16, "rate": 0.008}
SETTINGS |= {"foreground_weight": 3, "severity_spread": 0.4, "from_zero_share": 0.1}
# Each suite's share of its own frames. The rest are clean.
SHARES = {"vdcs": 0.2, "vdcs+vdcs": 0.05, "motion_blur@0.38": 0.2, "jpeg": 0.04, "color-hard": 0.04}
SHARES |= {"video-easy": 0.03, "video-hard": 0.04, "video-hard+vdcs": 0.06, "storm": 0.3}
OTHERS_PER_BATCH = 3
POLICY_WEIGHT, RED_WEIGHT, FOREIGN_WEIGHT = 12.0, 1500.0, 4.0
SIZE_CLUES = slice(11, 14)  # among a Mender's inputs


def transplant(old: Mapping[str, Tensor]) -> Mender:
    """Returns a Mender that gives the frames of an ACO-MoE of the same widths."""
    net = Mender(SHAPE)
    new, decoder = net.state_dict(), "experts.0.decoders.0."
    for name, tensor in old.items():
        name = name.replace(f"{decoder}blocks", "decoder")
        if name == "encoder.0.0.weight":
            new[name].zero_()[:, :12] = tensor
        elif name in new:
            new[name].copy_(tensor)
    for part in ("weight", "bias"):
        residual, background, foreground = old[f"{decoder}head.{part}"].float().split([12, 4, 4])
        new[f"head.{part}"][:12] = 8 * residual
        new[f"head.{part}"][-4:] = foreground - background + 2 * (part == "bias")
    new["overall.bias"][:2] = torch.tensor([2.0, -2.0])  # the gate is open, and nothing is foreign
    return net


def ignore_size_clues(net: Mender) -> None:
    """It learns at one size only, so it must not read the clues that change with the size."""
    first, code = net.get_parameter("encoder.0.0.weight"), net.get_parameter("code.0.weight")
    for weight, used in ((first, torch.ones_like(first)), (code, torch.ones_like(code))):
        if weight is first:
            used[:, 4 * SIZE_CLUES.start : 4 * SIZE_CLUES.stop] = 0
        else:
            used[:, 2 * SHAPE.widths[-1] :].unflatten(1, (3, -1))[..., SIZE_CLUES] = 0
        weight.data.mul_(used)
        weight.register_hook(used.mul)


class PolicyLoss:
    """How a policy's action and last features change when one frame of its stack is the repair.

    Each is an L1 distance over the spread that it has on true frames.
    """

    def __init__(self, frames: Frames, tasks: list[str]) -> None:
        self._frames = frames
        self._nets = [load_policy("reference", task).net.requires_grad_(False) for task in tasks]
        self._spreads = []
        for task in range(len(tasks)):
            rows = (frames.tasks == task).nonzero()[::8, 0]
            read = self._read(task, frames.foreground[self._stacked(rows)].float())
            self._spreads.append([part.std(0).mean() for part in read])

    def __call__(self, step: Step, foreground: Tensor) -> Tensor:
        # In turn it is the newest frame of the stack and an older one.
        age = torch.tensor([0, 1, 0, 2])[(step.rows + step.members) % 4]
        age = age.minimum(self._frames.ahead[step.rows])
        rows = self._stacked(step.rows + age)
        true = self._frames.foreground[rows].float()
        repair = from_unit(foreground).permute(0, 2, 3, 1)[:, None]
        ours = torch.where((rows == step.rows[:, None])[..., None, None, None], repair, true)
        losses = torch.zeros(len(rows))
        for task in step.batch.task.unique().tolist():
            chosen = step.batch.task == task
            with torch.no_grad():
                targets = self._read(task, true[chosen])
            parts = zip(self._read(task, ours[chosen]), targets, self._spreads[task], strict=True)
            losses[chosen] = sum((a - b).abs().mean(1) / spread for a, b, spread in parts)
        return losses

    def _stacked(self, rows: Tensor) -> Tensor:
        """(B, 3): the stacks that end at these rows. An episode's first frame is repeated."""
        stack = [rows]
        for _ in range(2):
            stack.insert(0, stack[0] - (self._frames.ahead[stack[0] - 1] > 0).long())
        return torch.stack(stack, 1)

    def _read(self, task: int, stacks: Tensor) -> tuple[Tensor, Tensor]:
        net = self._nets[task]
        x = torch.cat(stacks.unbind(1), -1).permute(0, 3, 1, 2) / 255
        features = net.trunk(net.encoder(x).flatten(1))
        return net.action(features).tanh(), features


def red_error(repair: Repair, true: Tensor) -> Tensor:
    """The error of how red each pixel is beyond the agents' tan, and of the mask where it is."""
    ours, red = (x[:, 0] - 2 * x[:, 1] + x[:, 2] - 0.1 for x in (repair.foreground, true))
    error = torch.where(red > 0, ours - red, ours.relu())
    missed = red.relu() * F.softplus(-repair.mask_logit[:, 0])
    return (error.square() + missed / 4).mean((1, 2))


class DmcFit(MenderFit):
    """Other pictures go through the network in the same batch, so that its norms suit both.

    The `tasks` of `others` are 1 where they are foreign.
    """

    checks = (0.3, 1.0)

    def __init__(
        self, net: Mender, recipe: Recipe, seed: int, files: list[EpisodeFile], others: Frames
    ) -> None:
        frames, held_out = load_split(files, seed)
        stills = load_backgrounds(others)
        mix = build_mix(list(SHARES))
        super().__init__(
            net, recipe, mix, [frames], [held_out], seed, CPU, "foreground", (stills, stills)
        )
        ignore_size_clues(self.net)
        shares = list(SHARES.values())
        self._shares = [
            1 - sum(shares) if entry == CLEAN else share * shares[entry.group]
            for entry, share in zip(self._mix, self._shares, strict=True)
        ]
        self._policy_loss = PolicyLoss(frames, task_names(files))
        settings = {"augment": True, "foreground_share": 0, "severity_spread": 0.4}
        self._other_mix = build_mix(["vdcs"])
        varied = resolve_recipe("compact", settings)
        self.others = Streams(others, self._other_mix, varied, SHAPE, OTHERS_PER_BATCH, CPU)

    def update(self, step: int, progress: float) -> Tensor:
        rng, (streams,) = derive_rng(self.seed, "batch", step), self._streams
        own = streams.step(self._shares, rng, self._stills)
        other = self.others.step([4 if one == CLEAN else 1 for one in self._other_mix], rng)
        memory = Memory(*map(torch.cat, zip(own.memory, other.memory, strict=True)))
        with autocast(CPU):
            both = self.net.train()(torch.cat([own.batch.x, other.batch.x]), memory, gated=False)
        count = len(own.rows)
        mended = _part(both, slice(count))
        foreground = mended.repair.foreground
        losses = self._losses(own, mended) + POLICY_WEIGHT * self._policy_loss(own, foreground)
        losses = losses + RED_WEIGHT * red_error(mended.repair, own.batch.foreground)
        is_foreign = torch.cat([torch.zeros(count), other.batch.task.float()])
        mistaken = F.binary_cross_entropy_with_logits(both.foreign_logit, is_foreign)
        # The root keeps hopeless frames from outweighing those that need only a finer repair.
        loss = 4 * losses.sqrt().mean() + FOREIGN_WEIGHT * mistaken
        self.net.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        self.optimizer.step(warmup_decay(progress))
        streams.remember(own.members, mended.memory)
        self.others.remember(other.members, _part(both, slice(count, None)).memory)
        return loss.detach()


def _part(mended: Mended, rows: slice) -> Mended:
    repair = Repair(*(part[rows] for part in mended.repair[:4]))
    memory = Memory(*(part[rows] for part in mended.memory))
    return Mended(repair, memory, *(part[rows] for part in mended[2:]))


def load_others(path: Path) -> Frames:
    episodes = list(EpisodeFile(path).read(["frames", "foreign"]))
    frames, foreign = (
        torch.cat([torch.from_numpy(one[name]) for one in episodes])
        for name in ("frames", "foreign")
    )
    ahead = torch.cat([torch.arange(len(one["frames"])).flip(0) for one in episodes])
    return Frames(frames, tasks=foreign.long(), ahead=ahead)


def load_backgrounds(others: Frames) -> Tensor:
    """Generated scenes, and half as many of the foreign pictures."""
    generated, _ = split_stills(open_clips(None, "train"), 600, (SIDE, SIDE))
    foreign = others.full[others.tasks == 1]
    return torch.cat([generated, foreign[:: 2 * len(foreign) // len(generated)]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--others", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    COMMAND.set(shlex.join(["python", *sys.argv]))
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    started, files = time.monotonic(), open_files(sorted(args.data.glob("*.h5")))
    facts = provenance(
        describe_device(CPU), seed=args.seed, data=[f.header["provenance"] for f in files]
    )
    facts["init"] = load_weights(args.old).provenance
    recipe = resolve_recipe("compact", SETTINGS | {"steps": args.steps})
    torch.manual_seed(args.seed)
    keep_freed_memory()
    others = load_others(args.others)
    old = load_plain(args.old)
    net = old if isinstance(old, Mender) else transplant(old.state_dict())
    fit = DmcFit(net, recipe, args.seed, files, others)
    with open_run(args.out, "fit", describe_recipe(recipe), facts, (FILE_NAME,)) as folder:
        counters = train(fit, folder, None, started)
        fit.net.monitor = fit.train_monitor(counters.updates)
        config = fit.describe() | {"size": (SIDE, SIDE), "output": "foreground", "masks": True}
        config |= {"tasks": task_names(files), "scenes": ["full", "foreground"]}
        config |= {"suites": list(SHARES), "monitor": True}
        budget = {"updates": counters.updates, "seconds": counters.seconds}
        facts["budget"] = budget | {"batch_size": fit.batch_size}
        facts["validation"] = folder.logged()[-1]
        weights = Weights("adapter", fit.net.state_dict(), config, facts)
        weights.save(args.out / FILE_NAME, half=True)


if __name__ == "__main__":
    main()
