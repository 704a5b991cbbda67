"""`harden`: collect, fit and evaluate in one call."""

import dataclasses
import functools
import json
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Interval

from allweather.adapter.models.generic import GENERIC_MODELS
from allweather.adapter.runtime import FILE_NAME, output_for
from allweather.compute.devices import describe_device
from allweather.core.bounds import Count, Natural, checked
from allweather.core.errors import InputError
from allweather.core.files import StrPath, replacing
from allweather.core.fingerprint import partial_hash
from allweather.core.provenance import provenance
from allweather.core.runs import open_run, set_aside
from allweather.corruptions.suites import get_suite
from allweather.envs.external.task import Preprocess, pop_env_options
from allweather.envs.make import TaskSource, find_task
from allweather.envs.simulator import RenderMode
from allweather.evaluation.outcome import Evaluation
from allweather.evaluation.protocol import Protocol
from allweather.evaluation.statistics import Metric
from allweather.fitting.policy.study import Subject
from allweather.fitting.recipe import choose_preset, describe_recipe
from allweather.fitting.trainer import check_memory
from allweather.policies.load import TIMEOUT, PolicySource, Seconds, load_policy
from allweather.rollout.check import fingerprint, open_episode
from allweather.rollout.cores import WorkerCount
from allweather.workflows import collect, evaluate, fit
from allweather.workflows.command import command

log = logging.getLogger(__name__)

FRAMES_PER_MINUTE = 1000
MAX_FRAMES = 30_000
MAX_PIXELS = 2**29  # of all the frames, which are held in memory: 1.5 GiB
MAX_COLLECTING_SHARE = 0.2


@dataclass(frozen=True)
class Plan:
    """The three steps. The later two are resolved again once their input exists.

    Attributes:
        bare: The evaluation, as yet without an adapter.
        resolve_fit: Takes `data` and `minutes`.
        resolve_evaluation: Takes the adapter.
        config: The settings that a resumed run must share.
    """

    bare: evaluate.Plan
    collection: collect.Plan
    resolve_fit: Callable[..., fit.Plan]
    resolve_evaluation: Callable[..., evaluate.Plan]
    config: dict[str, Any]


@checked
def resolve(
    task: TaskSource,
    policy: PolicySource,
    *,
    minutes: Annotated[float, Interval(ge=0.01, le=100_000)] = 5.0,
    out: StrPath | None = None,
    suites: Sequence[str] = ("clean", "vdcs"),
    backgrounds: StrPath | None = None,
    episodes: evaluate.Episodes = 20,
    seed: Natural = 0,
    size: int | None = None,
    render: RenderMode = "fast",
    preset: str = "compact",
    policy_loss: bool = True,
    video: bool = True,
    device: str = "auto",
    batch: evaluate.BatchSize = 10,
    workers: WorkerCount | None = None,
    metric: Metric = "return",
    vecnormalize: StrPath | None = None,
    preprocess: Preprocess | None = None,
    trust: bool = False,
    stochastic: bool = False,
    chunk: Count | None = None,
    instruction: str | None = None,
    policy_timeout: Seconds = TIMEOUT,
    **settings: Any,
) -> Plan:
    """Collects frames, fits an adapter, and evaluates it.

    The same call carries on after an interruption. The output folder serves as the adapter.

    Args:
        task: A task such as walker-walk, a Gymnasium id, or module:factory.
        policy: reference, random, a run folder, a policy file, an SB3 zip, a LeRobot checkpoint,
            ws://HOST:PORT or module:name.
        minutes: The budget for collecting and fitting. The evaluation comes on top.
        out: The folder for the adapter and the report. The default is runs/harden-TASK.
        suites: The corruptions to learn and to be scored under.
        backgrounds: A folder of clips for video suites, which is split between fitting and
            scoring. The default is generated scenes.
        episodes: How many to evaluate in each condition.
        seed: Fixes all three steps. Those that are collected are never those that are scored.
        size: The side of a frame, for a policy that has no size of its own.
        render: fast or exact.
        preset: The adapter's shape and recipe: compact, the Mender; or moe or paper, ACO-MoE.
        policy_loss: Whether a Mender is fitted for the policy, and not on pixels alone.
        video: Whether the report has clips, which need PyAV, or still pictures.
        device: auto, cpu, cuda or cuda:N.
        batch: How many episodes of the evaluation the networks are given at once, up to 256.
        workers: Processes that step the environments, or 0 for none. The results are the same.
            The default is one for each core, where that saves time.
        metric: return; or success at an episode's end, or success_once at any step, from
            `is_success` or `success` in an environment's info.
        vecnormalize: The VecNormalize file of an SB3 zip.
        preprocess: Your own wrappers, as module:function from environment to environment. They
            come after the corruption and the adapter, which then work on the camera's own frames.
        trust: Lets an SB3 file or a LeRobot checkpoint run code that it names.
        stochastic: Samples an SB3 policy's actions.
        chunk: How many actions of each chunk are used before the policy is asked again.
        instruction: What the policy is told to do, in place of the observation's or the info's.
        policy_timeout: The seconds that a policy server may take to answer.
        **settings: Departures from the preset, as for `fit`, and for your own environment the
            fields of `EnvOptions`.
    """
    if "steps" in settings:
        raise InputError("`harden` takes its budget in minutes. For one in steps, use `fit`.")
    task = find_task(task, pop_env_options(settings), preprocess)
    policy = load_policy(
        policy,
        task,
        device,
        vecnormalize,
        trust=trust,
        stochastic=stochastic,
        chunk=chunk,
        instruction=instruction,
        timeout=policy_timeout,
    )
    out = Path(out or f"runs/harden-{evaluate.folder_name(task.name)}")
    resolve_evaluation = functools.partial(
        evaluate.resolve,
        task,
        policy,
        suites=suites,
        episodes=episodes,
        seed=seed,
        out=out,
        size=size,
        render=render,
        backgrounds=backgrounds,
        batch=batch,
        workers=workers,
        metric=metric,
        video=video,
        device=device,
    )
    bare = resolve_evaluation(None)
    # What the last step would fail on shows now, before minutes are spent.
    bare.protocol.try_out(bare.suites)
    task = bare.protocol.task
    step_pixels = sum(math.prod(camera.layout.size) for camera in task.cameras)
    most_frames = min(MAX_FRAMES, MAX_PIXELS * len(task.cameras) // step_pixels + 1)
    collection = collect.resolve(
        task,
        policy,
        out / "frames.h5",
        frames=min(round(FRAMES_PER_MINUTE * minutes), most_frames),
        render=render,
        seed=seed,
        max_minutes=MAX_COLLECTING_SHARE * minutes,
        overwrite=True,
        workers=workers,
        backgrounds=backgrounds if task.plays_clips else None,
    )
    if "foreground" not in task.scenes:
        settings["foreground_share"] = 0
    shows_video = any(bare.protocol.env_config(c).swaps_background for c in bare.design.conditions)
    preset = choose_preset(preset, settings | fit.stored_model(out))
    is_generic = preset.removesuffix("-paper") in GENERIC_MODELS
    resolve_fit = functools.partial(
        fit.resolve,
        out=out / "fit",
        suites=suites,
        backgrounds=backgrounds if shows_video else None,
        preset=preset,
        output=None if is_generic else output_for(bare.protocol.config.scene),
        seed=seed,
        device=device,
        **settings,
    )
    fitting = resolve_fit(data=collection.data, minutes=minutes)
    check_memory(fitting.recipe, task.size, fitting.device)
    clips = fitting.clips or collection.config.clips
    config = {
        "task": task.name,
        "policy": policy.hash or policy.name,
        "minutes": minutes,
        "suites": bare.suites,
        "backgrounds": clips and clips.hash,
        "seed": seed,
        "size": task.size,
        "render": render,
        **task.settings,
        **({} if task.has_state else {"masks": collection.data.has_masks}),
        **describe_recipe(fitting.recipe),
    }
    if fitting.recipe.model == "mender":
        config["policy_loss"] = policy_loss
    scoring = functools.partial(resolve_evaluation, fixed_pixels=fitting.recipe.fixed_pixels)
    return Plan(bare, collection, resolve_fit, scoring, config)


def run(plan: Plan) -> Evaluation:
    started, bare = time.monotonic(), plan.bare
    facts = provenance(describe_device(bare.device))
    outputs = ("config.json", "metrics.jsonl", "frames.h5", FILE_NAME, *evaluate.OUTPUTS)
    sources = _sources(bare.protocol, bare.suites)
    with open_run(bare.out, "harden", plan.config, facts, outputs, "harden.json") as folder:
        if any(row.get("sources", sources) != sources for row in folder.logged()):
            # The log goes last, so that a stop in between is seen again.
            made = sorted({*outputs, "fit"}, key="metrics.jsonl".__eq__)
            kept = set_aside(folder.path, made)
            log.info("The task, the policy or a suite has changed. Old work moved to %s.", kept)
        if not folder.logged():
            collect.run(plan.collection)
            folder.log(
                {"step": "collect", "seconds": time.monotonic() - started, "sources": sources}
            )
        if not (adapter := folder.path / FILE_NAME).exists():
            left = max(plan.config["minutes"] - folder.logged()[0]["seconds"] / 60, 0.001)
            fitting = plan.resolve_fit(data=plan.collection.out, minutes=left)
            fitted = fit.run(dataclasses.replace(fitting, subject=_subject(plan, sources)))
            with replacing(adapter) as scratch:
                scratch.write_bytes(fitted.read_bytes())
        return evaluate.run(plan.resolve_evaluation(folder.path))


harden = command(resolve, run)


def _subject(plan: Plan, key: str) -> Subject | None:
    if "policy_loss" not in plan.config:
        log.info("Only a Mender learns through the policy. This network learns from pixels alone.")
    if not plan.config.get("policy_loss"):
        return None
    task, policy = plan.collection.task, plan.collection.policy
    if task.policy_cameras is None:
        return Subject(policy, key=key)
    config = dataclasses.replace(plan.collection.config, masks=False, state=False)
    return Subject(policy, functools.partial(open_episode, task, config, 0), key)


def _sources(protocol: Protocol, suites: Sequence[str]) -> str:
    """Hashes what the adapter is made from, beyond the names in the config."""
    task, policy = protocol.task, protocol.policy
    definitions = [(suite.hash(), suite.code) for suite in map(get_suite, suites)]
    settings = json.dumps([task.settings, vars(policy.spec)], sort_keys=True)
    return partial_hash(fingerprint(task, protocol.config, policy), settings, definitions)
