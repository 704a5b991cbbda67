"""Training an adapter on episode files."""

import dataclasses
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from allweather.adapter.runtime import FILE_NAME, Output
from allweather.adapter.sources import load_weights
from allweather.compute.devices import describe_device, keep_freed_memory
from allweather.compute.optim import load_checkpoint, save_checkpoint
from allweather.compute.weights import Weights
from allweather.core.files import file_hash
from allweather.core.progress import progress as progress_bar
from allweather.core.provenance import provenance
from allweather.core.runs import RunFolder, open_run
from allweather.corruptions.backgrounds import Clips
from allweather.data.episodes import EpisodeFile
from allweather.fitting.batches import cropping
from allweather.fitting.calibration import MAX_FRAMES, train_monitor
from allweather.fitting.data import DataSpec, Frames, load_split, task_names
from allweather.fitting.mix import build_mix
from allweather.fitting.recipe import Recipe
from allweather.fitting.scenery import split_stills
from allweather.fitting.start import describe_recipe
from allweather.fitting.trainer import Trainer
from allweather.fitting.validation import Validation, routing_picture
from allweather.media.clips import write_picture
from allweather.media.frames import Size

log = logging.getLogger(__name__)

VALIDATIONS = 8
SECONDS_BETWEEN_CHECKPOINTS = 20
MAX_MINUTES = 100_000
# The monitor learns on this share of the frames that the adapter did.
MONITOR_SHARE = 0.06
MAX_CLIPS = 1024


@dataclass(frozen=True)
class FitConfig:
    """The checked settings of a fit. `allweather.fit` describes them."""

    recipe: Recipe
    suites: Sequence[str]
    clips: Clips | None
    minutes: float | None
    output: Output
    seed: int
    device: torch.device


def fit_adapter(cfg: FitConfig, files: Sequence[EpisodeFile], out: Path) -> Path:
    """Trains an adapter in the run folder `out`, or resumes it there, and returns its file."""
    started = time.monotonic()
    recipe = cfg.recipe
    config = {
        "data": [file_hash(file.path) for file in files],
        "suites": cfg.suites,
        "backgrounds": cfg.clips and cfg.clips.hash,
        "minutes": cfg.minutes,
        "output": cfg.output,
        "seed": cfg.seed,
        **describe_recipe(recipe),
        "batch_size": recipe.batch_size_on(cfg.device),
    }
    sources = [file.header.get("provenance") for file in files]
    facts = provenance(describe_device(cfg.device), seed=cfg.seed, data=sources)
    if recipe.init:
        facts["init"] = load_weights(recipe.init).provenance
    with open_run(out, "fit", config, facts, ("metrics.jsonl", FILE_NAME)) as run:
        result = run.path / FILE_NAME
        if result.exists():
            Weights.load(result, "adapter")  # names a damaged file
            log.info("%s is finished already.", result)
            return result
        keep_freed_memory()
        spec, tasks, mix = DataSpec.of(files[0]), task_names(files), build_mix(cfg.suites)
        trainer = Trainer(recipe, mix, cfg.seed, cfg.device, spec.has_masks, len(tasks))
        frames, held_out = load_split(files, cfg.seed)
        stills, held_stills = _stills(cfg, spec.size)
        validation = Validation(held_out, mix, recipe, cfg.seed, cfg.device, held_stills)
        frames = frames.nearest(cfg.device)
        counters = _train(trainer, frames, stills, validation, run, cfg.minutes, started)
        net, last = trainer.net, run.logged()[-1]
        if recipe.monitor:
            count = int(MONITOR_SHARE * counters.updates * trainer.batch_size)
            net.monitor = train_monitor(trainer, frames, stills, count)
        if "experts_by_mode" in last:
            write_picture(run.path / "experts.png", routing_picture(last["experts_by_mode"]))
        shares = {"full": 1 - recipe.foreground_share, "foreground": recipe.foreground_share}
        described = {
            "architecture": dataclasses.asdict(net.shape),
            "size": spec.size,
            "output": cfg.output,
            "tasks": tasks,
            "task_heads": net.mask_heads > 1,
            "specialist": net.specialist and dataclasses.asdict(net.specialist.shape),
            "masks": spec.has_masks,
            "monitor": recipe.monitor,
            "scenes": [scene for scene, share in shares.items() if share],
            "suites": cfg.suites,
        }
        budget = {
            "updates": counters.updates,
            "seconds": counters.seconds,
            "batch_size": trainer.batch_size,
        }
        facts |= {"budget": budget, "validation": last}
        Weights("adapter", net.state_dict(), described, facts).save(result, half=True)
    log.info("Saved %s: %d updates, %s.", result, counters.updates, _headline(last))
    return result


def _stills(cfg: FitConfig, size: Size) -> Sequence[torch.Tensor | None]:
    """Returns the backgrounds to train on and to validate on, if a suite shows any."""
    if not cfg.clips:
        return None, None
    # About a twentieth of a short budget goes to generating backgrounds.
    count = min(int(100 * cfg.minutes if cfg.minutes else cfg.recipe.steps / 2) + 1, MAX_CLIPS)
    return [stills.to(cfg.device) for stills in split_stills(cfg.clips, count, size)]


@dataclass
class _Counters:
    updates: int = 0
    seconds: float = 0.0
    validations: int = 0
    validation_seconds: float = 0.0
    finished: bool = False


def _train(
    trainer: Trainer,
    frames: Frames,
    stills: torch.Tensor | None,
    validation: Validation,
    run: RunFolder,
    minutes: float | None,
    started: float,
) -> _Counters:
    """Updates until the budget is used. Validates at the start, the end and evenly between."""
    checkpoint = run.path / "checkpoint.safetensors"
    counters = _Counters(**load_checkpoint(checkpoint, trainer, trainer.optimizer.parts))
    run.rewind(counters.validations)
    started -= counters.seconds
    last_checkpoint = time.monotonic()
    losses: list[torch.Tensor] = []
    # What a frame costs the monitor, beside its cost in training, where it may be a crop.
    size = frames.full.shape[1:3]
    cost = 0.6 if cropping(size, trainer.recipe)[0] == size else 2.0

    def budget_used() -> float:
        counters.seconds = time.monotonic() - started
        if minutes is None:
            return counters.updates / trainer.recipe.steps
        # The last validation, the monitor and the saving are inside the budget too.
        reserve = 2 * counters.validation_seconds
        if trainer.recipe.monitor:
            share = min(MONITOR_SHARE, MAX_FRAMES / (counters.updates * trainer.batch_size + 1))
            reserve += cost * share * counters.seconds
        usable = 60 * minutes - min(reserve, 12 * minutes)
        return min(counters.seconds / usable, 1.0) if counters.updates else 0.0

    with progress_bar("Fitting the adapter", 1.0, budget_used()) as bar:
        while not counters.finished:
            progress = budget_used()
            counters.finished = progress >= 1
            due = progress >= min(counters.validations / VALIDATIONS, 1.0)
            if due:
                metrics = _validate(trainer, validation, run, counters, losses)
                bar.update(progress, _headline(metrics))
            if due or time.monotonic() - last_checkpoint > SECONDS_BETWEEN_CHECKPOINTS:
                save_checkpoint(checkpoint, trainer, trainer.optimizer.parts, **vars(counters))
                last_checkpoint = time.monotonic()
            if not counters.finished:
                losses.append(trainer.update(frames, counters.updates, progress, stills))
                counters.updates += 1
                bar.update(progress)
    counters.seconds = time.monotonic() - started
    return counters


def _validate(
    trainer: Trainer,
    validation: Validation,
    run: RunFolder,
    counters: _Counters,
    losses: list[torch.Tensor],
) -> dict[str, Any]:
    """Logs a row and writes a panel, and empties `losses`."""
    started = time.monotonic()
    metrics, picture = validation(trainer.net)
    write_picture(run.path / "panels" / f"{counters.validations:02d}.png", picture)
    loss = torch.stack(losses).mean().item() if losses else None
    losses.clear()
    run.log({"updates": counters.updates, "seconds": counters.seconds, "loss": loss, **metrics})
    counters.validations += 1
    counters.validation_seconds = time.monotonic() - started
    return metrics


def _headline(metrics: dict[str, Any]) -> str:
    if "mask_iou" in metrics:
        return f"mask IoU {metrics['mask_iou']:.3f}"
    return f"PSNR {metrics['restored_psnr']:.1f} dB"
