"""`harden`: collect, fit and evaluate in one call."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from allweather.adapter.runtime import FILE_NAME
from allweather.compute.devices import describe_device, pick_device
from allweather.core.errors import InputError, check_int, check_range
from allweather.core.files import StrPath, copy_file
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.corruptions.scenes import Video
from allweather.corruptions.suites import get_suite, suite_names
from allweather.envs.external.options import ENV_OPTIONS
from allweather.envs.external.task import TaskSource, folder_name, resolve_task
from allweather.envs.simulator import RenderMode
from allweather.envs.tasks import plays_clips, task_clips
from allweather.evaluation.planning import output_for, plan
from allweather.evaluation.statistics import Metric
from allweather.fitting.loop import MAX_MINUTES
from allweather.fitting.mix import build_mix
from allweather.fitting.recipe import PRESETS
from allweather.fitting.start import describe_recipe, resolve_recipe
from allweather.fitting.trainer import Trainer
from allweather.media.clips import check_video_support
from allweather.policies.load import PolicySource
from allweather.workflows.collect import collect
from allweather.workflows.evaluate import MAX_BATCH, MAX_EPISODES, OUTPUTS, Evaluation, evaluate
from allweather.workflows.fit import fit

log = logging.getLogger(__name__)

FRAMES_PER_MINUTE = 1000
MAX_FRAMES = 30_000
MAX_OWN_PIXELS = MAX_FRAMES * 84 * 84  # frames are held in memory, and a user's may be large
MAX_COLLECTING_SHARE = 0.2


def harden(
    task: TaskSource,
    policy: PolicySource,
    *,
    minutes: float = 5.0,
    out: StrPath | None = None,
    suites: Sequence[str] = ("clean", "vdcs"),
    backgrounds: StrPath | None = None,
    episodes: int = 20,
    seed: int = 0,
    size: int | None = None,
    render: RenderMode = "fast",
    preset: str = "compact",
    video: bool = True,
    device: str = "auto",
    batch: int = 10,
    metric: Metric = "return",
    vecnormalize: StrPath | None = None,
    **settings: Any,
) -> Evaluation:
    """Collects frames, fits an adapter, and evaluates it.

    The same call carries on after an interruption. The output folder serves as the adapter.

    Args:
        task: A task such as walker-walk, a Gymnasium id, or module:factory.
        policy: reference, random, a run folder, a policy file, an SB3 zip, or module:name.
        minutes: The budget for collecting and fitting. The evaluation comes on top.
        out: The folder for the adapter and the report. The default is runs/harden-TASK.
        suites: The corruptions to learn and to be scored under.
        backgrounds: A folder of clips for video suites, which is split between fitting and
            scoring. The default is generated scenes.
        episodes: How many to evaluate in each condition.
        seed: Fixes all three steps. Those that are collected are never those that are scored.
        size: The side of a frame, for a policy that has no size of its own.
        render: fast or exact.
        preset: The adapter's shape and recipe: compact or paper.
        video: Whether the report has clips, which need PyAV, or still pictures.
        device: auto, cpu, cuda or cuda:N.
        batch: How many episodes of the evaluation run at once, up to 256.
        metric: return, or success, from `is_success` or `success` in an environment's info.
        vecnormalize: The VecNormalize file of an SB3 zip. Both are unpickled, so trust them.
        **settings: Departures from the preset, as for `fit`, and for your own environment the
            fields of `EnvOptions`.
    """
    started = time.monotonic()
    # Whatever a later step would refuse is refused now, before minutes are spent.
    check_range("minutes", minutes, 0.01, MAX_MINUTES)
    check_int("episodes", episodes, 1, MAX_EPISODES)
    check_int("batch", batch, 1, MAX_BATCH)
    if video:
        check_video_support("pass --no-video")
    suites = suite_names(suites)
    task = resolve_task(task, {key: settings.pop(key) for key in ENV_OPTIONS if key in settings})
    protocol = plan(
        task,
        policy,
        None,
        size=size,
        render=render,
        seed=seed,
        device=device,
        suites=suites,
        backgrounds=backgrounds,
        vecnormalize=vecnormalize,
        metric=metric,
    )
    frames = min(round(FRAMES_PER_MINUTE * minutes), MAX_FRAMES)
    if own := protocol.own:
        task, frame_size, collect_size = own, own.frame_size, None
        frames = min(frames, MAX_OWN_PIXELS // math.prod(frame_size) + 1)
        settings["foreground_share"] = 0  # the policy never meets a foreground scene
        described = own.describe() | {"masks": own.masker is not None}
    else:
        simulator = protocol.make_env(protocol.condition("clean")).get_wrapper_attr("simulator")
        frame_size, described = simulator.size, {}
        collect_size = size or (None if protocol.policy.spec.size else frame_size[0])
    clips = task_clips(protocol.task, suites, backgrounds, "train")
    behind = any(isinstance(get_suite(suite).scene, Video) for suite in suites)
    recipe, where = resolve_recipe(preset, settings, quiet=True), pick_device(device)
    if recipe.steps != PRESETS[preset].steps:
        raise InputError("`harden` takes its budget in minutes. For one in steps, use `fit`.")
    has_masks = own is None or own.masker is not None
    Trainer(recipe, build_mix(suites), seed, where, has_masks).check_memory(frame_size)

    config = {
        "task": protocol.task,
        "policy": protocol.policy.hash or protocol.policy.name,
        "minutes": minutes,
        "suites": suites,
        "backgrounds": clips and clips.hash,
        "seed": seed,
        "size": frame_size,
        "render": render,
        **described,
        **describe_recipe(recipe),
    }
    facts = provenance(describe_device(where))
    out = out or f"runs/harden-{folder_name(protocol.task)}"
    outputs = ("config.json", "metrics.jsonl", "frames.h5", FILE_NAME, *OUTPUTS)
    with open_run(out, "harden", config, facts, outputs, "harden.json") as run:
        data = run.path / "frames.h5"
        adapter = run.path / FILE_NAME
        if not run.logged():
            collect(
                task,
                protocol.policy,
                data,
                frames=frames,
                size=collect_size,
                render=render,
                seed=seed,
                max_minutes=MAX_COLLECTING_SHARE * minutes,
                overwrite=True,
                backgrounds=backgrounds if plays_clips(protocol.task) else None,
            )
            run.log({"step": "collect", "seconds": time.monotonic() - started})
        if not adapter.exists():
            left = max(minutes - run.logged()[0]["seconds"] / 60, 0.001)
            fitted = fit(
                data,
                run.path / "fit",
                minutes=left,
                suites=suites,
                backgrounds=backgrounds if behind else None,
                preset=preset,
                output=output_for(protocol.bare_scene),
                seed=seed,
                device=device,
                **settings,
            )
            copy_file(fitted, adapter)
        return evaluate(
            task,
            protocol.policy,
            run.path,
            suites=suites,
            episodes=episodes,
            seed=seed,
            out=run.path,
            size=size,
            render=render,
            fixed_pixels=recipe.fixed_pixels,
            backgrounds=backgrounds,
            batch=batch,
            metric=metric,
            video=video,
            device=device,
        )
