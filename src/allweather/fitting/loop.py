"""Training an adapter on episode files."""

import dataclasses
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import torch

from allweather.adapter.runtime import FILE_NAME, Output
from allweather.adapter.sources import load_weights
from allweather.compute.devices import describe_device, keep_freed_memory, pick_device
from allweather.compute.optim import load_checkpoint, save_checkpoint
from allweather.compute.weights import Weights
from allweather.core.errors import InputError, check_choice, check_range
from allweather.core.files import StrPath, file_hash
from allweather.core.progress import progress
from allweather.core.provenance import provenance
from allweather.core.runs import RunFolder, open_run
from allweather.corruptions.backgrounds import clips_for
from allweather.corruptions.suites import suite_names
from allweather.fitting.batches import cropping
from allweather.fitting.calibration import MAX_FRAMES, train_monitor
from allweather.fitting.data import Frames, load_split, open_files, task_names
from allweather.fitting.mix import build_mix
from allweather.fitting.recipe import PRESETS
from allweather.fitting.scenery import split_stills
from allweather.fitting.start import describe_recipe, resolve_recipe
from allweather.fitting.trainer import Trainer
from allweather.fitting.validation import Validation, routing_picture
from allweather.media.clips import write_picture

log = logging.getLogger(__name__)

VALIDATIONS = 8
SECONDS_BETWEEN_CHECKPOINTS = 20
MAX_MINUTES = 100_000
# The monitor learns on this share of the frames that the adapter did.
MONITOR_SHARE = 0.06
MAX_CLIPS = 1024


def fit_adapter(
    data: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    minutes: float | None,
    suites: Sequence[str],
    backgrounds: StrPath | None,
    preset: str,
    output: Output,
    seed: int,
    device: str,
    **settings: Any,
) -> Path:
    """Does the work of `allweather.fit`, which describes the arguments, on episode files."""
    started = time.monotonic()
    recipe = resolve_recipe(preset, settings)
    if minutes is not None:
        check_range("minutes", minutes, 0.001, MAX_MINUTES)
        if recipe.steps != PRESETS[preset].steps:
            raise InputError("Give the budget in steps or in minutes, not both.")
    suites = suite_names(suites)
    paths = [data] if isinstance(data, str | os.PathLike) else data
    files = open_files([Path(path) for path in paths])
    where, size, tasks = pick_device(device), files[0].shapes["frames"][:2], task_names(files)
    has_masks = "masks" in files[0].shapes
    check_choice("output", output, get_args(Output) if has_masks else ["restored"])
    if "degraded" in files[0].shapes:
        log.info("These files hold their own corrupted frames, so no suite is applied.")
        suites = []
    if recipe.task_heads and not all(file.header.get("task") for file in files):
        raise InputError("Mask heads for each task need files that name their task.")
    trainer = Trainer(recipe, build_mix(suites), seed, where, has_masks, len(tasks))
    trainer.check_memory(size)
    clips = clips_for(suites, backgrounds, "train")

    config = {
        "data": [file_hash(file.path) for file in files],
        "suites": suites,
        "backgrounds": clips and clips.hash,
        "minutes": minutes,
        "output": output,
        "seed": seed,
        **describe_recipe(recipe),
        "batch_size": trainer.batch_size,
    }
    sources = [file.header.get("provenance") for file in files]
    facts = provenance(describe_device(where), seed=seed, data=sources)
    if recipe.init:
        facts["init"] = load_weights(recipe.init).provenance
    with open_run(out, "fit", config, facts, ("metrics.jsonl", FILE_NAME)) as run:
        result = run.path / FILE_NAME
        if result.exists():
            Weights.load(result, "adapter")  # names a damaged file
            log.info("%s is finished already.", result)
            return result
        keep_freed_memory()
        frames, held_out = load_split(files, seed)
        stills = held_stills = None
        if clips:
            # About a twentieth of a short budget goes to generating backgrounds.
            count = min(int(100 * minutes if minutes else recipe.steps / 2) + 1, MAX_CLIPS)
            stills, held_stills = (s.to(where) for s in split_stills(clips, count, size))
        validation = Validation(held_out, trainer.lessons, recipe, seed, where, held_stills)
        frames = frames.nearest(where)
        done = _train(trainer, frames, stills, validation, run, minutes, started)
        net, last = trainer.net, run.logged()[-1]
        if recipe.monitor:
            count = int(MONITOR_SHARE * done.updates * trainer.batch_size)
            net.monitor = train_monitor(trainer, frames, stills, count)
        if "experts_by_mode" in last:
            write_picture(run.path / "experts.png", routing_picture(last["experts_by_mode"]))
        described = {
            "architecture": dataclasses.asdict(net.shape),
            "size": size,
            "output": output,
            "tasks": tasks,
            "task_heads": net.mask_heads > 1,
            "specialist": net.specialist and dataclasses.asdict(net.specialist.shape),
            "masks": has_masks,
            "monitor": recipe.monitor,
            "scenes": ["full"] * (recipe.foreground_share < 1)
            + ["foreground"] * (recipe.foreground_share > 0),
            "suites": suites,
        }
        budget = {
            "updates": done.updates,
            "seconds": done.seconds,
            "batch_size": trainer.batch_size,
        }
        facts |= {"budget": budget, "validation": last}
        Weights("adapter", net.state_dict(), described, facts).save(result, half=True)
    log.info("Saved %s: %d updates, %s.", result, done.updates, _headline(last))
    return result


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
    """Updates until the budget is spent. Validates at the start, the end and evenly between."""
    checkpoint = run.path / "checkpoint.safetensors"
    done = _Counters(**load_checkpoint(checkpoint, trainer, trainer.optimizer.parts))
    run.rewind(done.validations)
    started -= done.seconds
    last_checkpoint = time.monotonic()
    losses: list[torch.Tensor] = []
    # What a frame costs the monitor, beside its cost in training, where it may be a crop.
    size = frames.full.shape[1:3]
    cost = 0.6 if cropping(size, trainer.recipe)[0] == size else 2.0

    def share_spent() -> float:
        done.seconds = time.monotonic() - started
        if minutes is None:
            return done.updates / trainer.recipe.steps
        # The last validation, the monitor and the saving are inside the budget too.
        watched = min(MONITOR_SHARE, MAX_FRAMES / (done.updates * trainer.batch_size + 1))
        reserve = (
            2 * done.validation_seconds + cost * watched * done.seconds * trainer.recipe.monitor
        )
        usable = 60 * minutes - min(reserve, 12 * minutes)
        return min(done.seconds / usable, 1.0) if done.updates else 0.0

    with progress("Fitting the adapter", 1.0, share_spent()) as bar:
        while not done.finished:
            spent = share_spent()
            done.finished = spent >= 1
            due = spent >= min(done.validations / VALIDATIONS, 1.0)
            if due:
                metrics = _validate(trainer, validation, run, done, losses)
                bar.update(spent, _headline(metrics))
            if due or time.monotonic() - last_checkpoint > SECONDS_BETWEEN_CHECKPOINTS:
                save_checkpoint(checkpoint, trainer, trainer.optimizer.parts, **vars(done))
                last_checkpoint = time.monotonic()
            if not done.finished:
                losses.append(trainer.update(frames, done.updates, spent, stills))
                done.updates += 1
                bar.update(spent)
    done.seconds = time.monotonic() - started
    return done


def _validate(
    trainer: Trainer,
    validation: Validation,
    run: RunFolder,
    done: _Counters,
    losses: list[torch.Tensor],
) -> dict[str, Any]:
    """Logs a row and writes a panel, and empties `losses`."""
    started = time.monotonic()
    metrics, picture = validation(trainer.net)
    write_picture(run.path / "panels" / f"{done.validations:02d}.png", picture)
    loss = torch.stack(losses).mean().item() if losses else None
    losses.clear()
    run.log({"updates": done.updates, "seconds": done.seconds, "loss": loss, **metrics})
    done.validations += 1
    done.validation_seconds = time.monotonic() - started
    return metrics


def _headline(metrics: dict[str, Any]) -> str:
    if "mask_iou" in metrics:
        return f"mask IoU {metrics['mask_iou']:.3f}"
    return f"PSNR {metrics['restored_psnr']:.1f} dB"
