"""Carrying out a fit's plan, on episode files or on footage."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from allweather.adapter.backends.base import Output
from allweather.adapter.models.generic import GENERIC_MODELS
from allweather.adapter.runtime import FILE_NAME, Adapter, find_file, load_weights
from allweather.compute.devices import describe_device, tuned
from allweather.compute.weights import Weights
from allweather.core.errors import InputError
from allweather.core.files import file_hash
from allweather.core.machine import keep_freed_memory
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.corruptions.backgrounds import Clips
from allweather.corruptions.suites import get_suite
from allweather.data.episodes import EpisodeFile
from allweather.evaluation.action_shift import ShiftProtocol
from allweather.evaluation.footage import PAGE, SCORES, FootageProtocol, write_scores
from allweather.fitting.batches import build_mix, split_stills
from allweather.fitting.data import DataSpec, load_by_size, load_split, open_files, task_names
from allweather.fitting.datasets import DatasetSplit
from allweather.fitting.generic import GenericFit
from allweather.fitting.loop import train
from allweather.fitting.mending import ExtraLoss, MenderFit
from allweather.fitting.moe import MoeFit
from allweather.fitting.perceptual import RESNET
from allweather.fitting.policy.study import Subject
from allweather.fitting.recipe import (
    Recipe,
    build_mender,
    describe_recipe,
    log_recipe,
)
from allweather.fitting.recordings import FootageSplit
from allweather.fitting.trainer import Trainer, check_memory
from allweather.fitting.validation import Validation, headline, write_routing
from allweather.reporting.footage_page import OUTPUTS, write_footage_page

log = logging.getLogger(__name__)

MAX_CLIPS = 1024
REPLAYED_EPISODES, REPLAYED_STEPS = 4, 50


@dataclass(frozen=True)
class Plan:
    """`source` is None if a `DataSpec` stood for a file, and then it cannot be run."""

    recipe: Recipe
    suites: Sequence[str]
    clips: Clips | None
    minutes: float | None
    output: Output
    seed: int
    device: torch.device
    preset: str
    out: Path
    source: Sequence[EpisodeFile] | FootageSplit | None
    subject: Subject | None = None
    extra_losses: Sequence[ExtraLoss] = ()


def run(plan: Plan) -> Path:
    if plan.source is None:
        raise InputError("A DataSpec only describes frames. Collect them, and give their file.")
    log_recipe(plan.preset, plan.recipe)
    if plan.recipe.feature_weight:
        find_file(RESNET)  # fetches it, or fails before the folder is taken
    if isinstance(plan.source, FootageSplit):
        return _fit_footage(plan, plan.source)
    if "degraded" in plan.source[0].shapes:
        log.info("These files hold their own corrupted frames, so no suite is applied.")
    return _fit_files(plan, plan.source)


def _fit_files(plan: Plan, files: Sequence[EpisodeFile]) -> Path:
    """Trains an adapter in the run folder, or resumes it there."""
    recipe, seed, device = plan.recipe, plan.seed, plan.device
    spec, tasks = DataSpec.of(*files), task_names(files)
    check_memory(recipe, spec.size, device, len(tasks))
    started = time.monotonic()
    config = {
        "data": [file_hash(file.path) for file in files],
        "suites": plan.suites,
        "backgrounds": plan.clips and plan.clips.hash,
        "minutes": plan.minutes,
        "output": plan.output,
        "seed": seed,
        **describe_recipe(recipe),
        "batch_size": recipe.batch_size_on(device),
        **_describe_own_suites(plan.suites),
        **({"policy": plan.subject.identify(files)} if plan.subject else {}),
    }
    sources = [file.header.get("provenance") for file in files]
    facts = provenance(describe_device(device), seed=seed, data=sources)
    if recipe.init:
        facts["init"] = load_weights(recipe.init).provenance
    outputs = "metrics.jsonl", FILE_NAME
    with open_run(plan.out, "fit", config, facts, outputs) as folder, tuned(device):
        result = plan.out / FILE_NAME
        if result.exists():
            Weights.load(result, "adapter")  # names a damaged file
            log.info("%s is finished already.", result)
            return result
        log.info("Running on %s.", describe_device(device))
        keep_freed_memory()
        if plan.subject:
            plan, seconds, facts["policy"] = _study(plan, plan.subject, files)
            started += seconds
        fit = _open_fit(plan, files, spec)
        counters = train(fit, folder, plan.minutes, started)
        net, last = fit.trainer.net, folder.logged()[-1]
        if recipe.monitor and not isinstance(fit, GenericFit):
            net.monitor = fit.train_monitor(counters.updates)
        if "experts_by_mode" in last:
            write_routing(plan.out / "experts.png", last["experts_by_mode"])
        shares = {"full": 1 - recipe.foreground_share, "foreground": recipe.foreground_share}
        described = {
            "size": spec.size,
            "output": plan.output,
            "tasks": tasks,
            "masks": spec.has_masks,
            "monitor": recipe.monitor,
            "scenes": [scene for scene, share in shares.items() if share],
            "suites": plan.suites,
            **fit.describe(),
        }
        budget = {
            "updates": counters.updates,
            "seconds": counters.seconds,
            "batch_size": fit.trainer.batch_size,
        }
        facts |= {"budget": budget, "validation": last}
        Weights("adapter", net.state_dict(), described, facts).save(result, half=True)
    log.info("Saved %s: %d updates, %s.", result, counters.updates, headline(last))
    return result


def _study(
    plan: Plan, subject: Subject, files: Sequence[EpisodeFile]
) -> tuple[Plan, float, dict[str, Any]]:
    """Adds the policy's losses, and takes the time off the budget, or it would eat the warm-up."""
    started, minutes = time.monotonic(), plan.minutes
    found = subject.study(files, plan.seed, plan.device, plan.recipe.steps, minutes)
    seconds = time.monotonic() - started
    minutes = minutes and max(minutes - seconds / 60, minutes / 2)
    losses = [*plan.extra_losses, *found.values()]
    plan = dataclasses.replace(plan, minutes=minutes, extra_losses=losses)
    return plan, seconds, {"name": subject.policy.name, "losses": [*found], "seconds": seconds}


def _describe_own_suites(names: Sequence[str]) -> dict[str, str]:
    """Hashes the suites whose file or code may change while their name stays."""
    suites = {name: get_suite(name) for name in names}
    return {
        f"the content of {name}": suite.hash() + suite.code
        for name, suite in suites.items()
        if suite.code or ".toml" in name.lower()
    }


def _open_fit(
    plan: Plan, files: Sequence[EpisodeFile], spec: DataSpec
) -> MenderFit | MoeFit | GenericFit:
    """Loads the frames and the backgrounds, and builds the network."""
    recipe, seed, device, mix = plan.recipe, plan.seed, plan.device, build_mix(plan.suites)
    stills = held_stills = None
    if plan.clips:
        # About a twentieth of a short budget goes to generating backgrounds.
        count = int(100 * plan.minutes if plan.minutes else recipe.steps / 2) + 1
        parts = split_stills(plan.clips, min(count, MAX_CLIPS), spec.size)
        stills, held_stills = (part.to(device) for part in parts)
    if recipe.model == "mender":
        net = build_mender(recipe, seed, spec.size, spec.has_masks)
        by_size = load_by_size(files, seed)
        return MenderFit(
            net,
            recipe,
            mix,
            *by_size,
            seed,
            device,
            plan.output,
            (stills, held_stills),
            plan.extra_losses,
        )
    frames, held_out = load_split(files, seed)
    if recipe.model in GENERIC_MODELS:
        frames = frames.nearest(device)
        return GenericFit(recipe, mix, frames, held_out, seed, device, (stills, held_stills))
    trainer = Trainer(recipe, mix, seed, device, spec.has_masks, len(task_names(files)), stills)
    return MoeFit(trainer, frames.nearest(device), Validation(held_out, trainer, held_stills))


def _fit_footage(plan: Plan, footage: FootageSplit) -> Path:
    """Samples the footage into `frames.h5`, fits on that, and scores the held-out part."""
    check_memory(plan.recipe, footage.size, plan.device)
    log.info("%s", footage.description)
    facts = provenance(describe_device(plan.device), seed=plan.seed)
    out = plan.out
    frames = out / "frames.h5"
    outputs = (frames.name, "config.json", FILE_NAME, *OUTPUTS)
    with open_run(out, "footage", footage.config, facts, outputs, "footage.json"):
        if not frames.exists():
            try:
                footage.write(frames, provenance=facts)
            except InputError:
                if not (out / "config.json").exists():  # the fix may reuse this folder
                    (out / "footage.json").unlink()
                raise
        if not (out / SCORES).exists():
            footage.check_unseen(frames)
        path = _fit_files(plan, open_files([frames]))
        if not all((out / name).exists() for name in (SCORES, PAGE)):
            adapter = Adapter.load(out, "restored", plan.device)
            suites = [name for name in plan.suites if not get_suite(name).scene] or ["vdcs"]
            side, fixed_pixels = footage.side, plan.recipe.fixed_pixels
            protocol = FootageProtocol(
                footage.held_out, adapter, suites, plan.seed, side, fixed_pixels=fixed_pixels
            )
            shifts = _shift_protocol(plan, footage, adapter)
            write_scores(out, protocol.brief(), facts, footage.training, shifts)
        write_footage_page(out)
    return path


def _shift_protocol(plan: Plan, footage: FootageSplit, adapter: Adapter) -> ShiftProtocol | None:
    """A short replay of held-out episodes, if there is a dataset and a policy."""
    if not (plan.subject and isinstance(footage, DatasetSplit) and footage.unseen_episodes):
        return None
    dataset, episodes = footage.dataset, footage.unseen_episodes[:REPLAYED_EPISODES]
    policy, fixed_pixels = plan.subject.policy, plan.recipe.fixed_pixels
    return ShiftProtocol(
        dataset, dataset, policy, adapter, episodes, plan.seed, REPLAYED_STEPS, fixed_pixels
    )
