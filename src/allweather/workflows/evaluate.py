"""`evaluate`: scoring a policy under suites, and writing the results and the report."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from annotated_types import Interval

from allweather.adapter.backends.base import Output
from allweather.adapter.fallback import Fallback, FallbackMode
from allweather.adapter.runtime import Adapter, open_adapter
from allweather.compute.devices import describe_device, pick_device
from allweather.core import files
from allweather.core.bounds import Count, Natural, Share, checked
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.imports import require
from allweather.core.machine import keep_freed_memory
from allweather.core.provenance import provenance
from allweather.core.runs import REPORT, open_run
from allweather.corruptions.generator import GeneratedClips
from allweather.corruptions.operators import UNSEEN
from allweather.corruptions.suites import get_suite, suite_names
from allweather.envs.external.task import Preprocess
from allweather.envs.make import TaskSource, find_task
from allweather.envs.simulator import RenderMode, Scene
from allweather.envs.task import EnvConfig, frame_size, task_clips
from allweather.evaluation.outcome import Evaluation
from allweather.evaluation.protocol import BASELINE, Protocol, plan_protocol, plan_severities
from allweather.evaluation.results import FILES, Design, Runs
from allweather.evaluation.statistics import Metric
from allweather.policies.load import TIMEOUT, PolicySource, Seconds, load_policy
from allweather.reporting.evaluation_page import write_evaluation_page
from allweather.rollout.cores import WorkerCount
from allweather.workflows.command import command

log = logging.getLogger(__name__)

OUTPUTS = (*FILES, REPORT)

Episodes = Annotated[int, Interval(ge=1, le=10_000)]
BatchSize = Annotated[int, Interval(ge=1, le=256)]


@dataclass(frozen=True)
class Plan:
    """What to run, and where. A resumed run must share `config`."""

    protocol: Protocol
    design: Design
    suites: Sequence[str]
    config: dict[str, Any]
    out: Path
    device: torch.device
    workers: int | None


@checked
def resolve(
    task: TaskSource,
    policy: PolicySource,
    adapter: StrPath | Adapter | None = None,
    *,
    suites: Sequence[str] = ("clean", "vdcs"),
    severities: Sequence[float] = (),
    episodes: Episodes = 10,
    seed: Natural = 0,
    out: StrPath | None = None,
    scene: Scene | None = None,
    size: int | None = None,
    render: RenderMode = "fast",
    fixed_pixels: bool = False,
    backgrounds: StrPath | None = None,
    split: str = "test",
    batch: BatchSize = 10,
    workers: WorkerCount | None = None,
    video: bool = True,
    time_steps: bool = False,
    device: str = "auto",
    adapter_output: Output | None = None,
    metric: Metric = "return",
    fail_under: Annotated[float, Interval(ge=0, le=2)] | None = None,
    fallback: FallbackMode | None = None,
    threshold: Share | None = Fallback.threshold,
    max_hold: Count = Fallback.max_hold,
    vecnormalize: StrPath | None = None,
    preprocess: Preprocess | None = None,
    trust: bool = False,
    stochastic: bool = False,
    chunk: Count | None = None,
    instruction: str | None = None,
    policy_timeout: Seconds = TIMEOUT,
    **env_options: Any,
) -> Plan:
    """Scores a policy under each suite, without and with an adapter, and writes a report.

    Finished episodes are kept as they end. The same call carries on after an interruption, and
    one with more episodes or suites runs only those that are missing.

    Args:
        task: A task such as walker-walk, a Gymnasium id, or module:factory.
        policy: reference, random, a run folder, a policy file, an SB3 zip, a LeRobot checkpoint,
            ws://HOST:PORT or module:name.
        adapter: A shipped adapter's name (dmc, robosuite), a file, a folder from fit or harden,
            hf:owner/name, or module:callable.
        suites: Such as vdcs, rain@0.9, unseen or video-hard+vdcs. Clean is always run.
        severities: Such as 0.25 0.5 0.75 1: also runs each operator of the suites alone at each
            of these, to find the severity at which the policy loses half its return.
        episodes: How many in each condition, up to 10,000.
        seed: Episode i has the same start and the same corruption in every condition.
        out: The folder for episodes.jsonl and report.html. The default is one under runs/.
        scene: The scene that the adapter is given, by default the full one. With no adapter, the
            scene that the policy is given, by default its own.
        size: The side of a frame, for a policy that has no size of its own.
        render: fast, or exact for the simulator's own frames.
        fixed_pixels: Keeps the operators' lengths and counts as at 84 px, whatever the size.
        backgrounds: A folder of videos or of frame folders, for the video suites and RoboDesk's
            TV. The default is generated scenes.
        split: The clips to use: test, or all for a folder that nothing was trained on.
        batch: How many episodes the networks are given at once, up to 256.
        workers: Processes that step the environments, or 0 for none. The results are the same.
            The default is one for each core, where that saves time.
        video: Whether the report has clips, which need PyAV, or still pictures.
        time_steps: Also times a step of the policy, of the adapter and of both, for `report`.
        device: auto, cpu, cuda or cuda:N.
        adapter_output: What the policy is given, in place of what suits its scene. masked is the
            paper's no-repair ablation: the mask on the corrupted frame.
        metric: return; or success at an episode's end, or success_once at any step, from
            `is_success` or `success` in an environment's info.
        fail_under: Such as 0.9. Unless the interval shows that each suite keeps this share, counted
            from a random policy's score, the result has `failures` and the command exits with 1.
        fallback: hold or pass: what the policy is given where the adapter's confidence is low, as
            in `Adapt`.
        threshold: A confidence under this, from 0 to 1, is low. By default only a sudden fall is.
        max_hold: The most frames that are held in a row.
        vecnormalize: The VecNormalize file of an SB3 zip.
        preprocess: Your own wrappers, as module:function from environment to environment. They
            come after the corruption and the adapter, which then work on the camera's own frames.
        trust: Lets an SB3 file or a LeRobot checkpoint run code that it names.
        stochastic: Samples an SB3 policy's actions.
        chunk: How many actions of each chunk are used before the policy is asked again.
        instruction: What the policy is told to do, in place of the observation's or the info's.
        policy_timeout: The seconds that a policy server may take to answer.
        **env_options: For your own environment, the fields of `EnvOptions`.
    """
    if video:
        require("av", "Video", "pass --no-video")
    suites, task = suite_names(suites), find_task(task, env_options, preprocess)
    if metric != "return" and task.has_success is False:
        raise InputError(f"{task.name} has no notion of success. Leave `metric` out.")
    # The policy comes first, as its module may register a suite.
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
    adapter = open_adapter(adapter, adapter_output, device, task.name)
    clips = task_clips(task.name, suites, backgrounds, split)
    env = EnvConfig(size=frame_size(size), render=render, clips=clips, fixed_pixels=fixed_pixels)
    protocol = plan_protocol(task, policy, adapter, env, suites=suites, scene=scene, seed=seed)
    rule = Fallback(fallback, threshold, max_hold)
    rule.check_adapter(protocol.adapter)
    protocol = dataclasses.replace(protocol, fallback=rule, metric=metric, batch=batch)
    swept = plan_severities(suites, severities)
    conditions = protocol.conditions([*suites, *(s for steps in swept.values() for s in steps)])
    from_baseline = task.needs_baseline and metric == "return"
    if from_baseline or fail_under is not None:
        conditions.append(BASELINE)
    tabled = len(protocol.conditions(suites))
    design = Design(
        conditions,
        tabled,
        swept,
        episodes,
        metric,
        video,
        suites,
        fail_under,
        from_baseline,
        time_steps,
    )
    config = {
        "task": task.name,
        "policy": protocol.policy.hash or protocol.policy.name,
        "adapter": protocol.adapter and (protocol.adapter.hash or protocol.adapter.name),
        "scenes": [condition.scene for condition in protocol.conditions([])],
        "size": list(protocol.task.size),
        "action_repeat": protocol.config.action_repeat,
        **task.settings,
        "render": render,
        "fixed_pixels": fixed_pixels,
        "seed": seed,
        **({"adapter_output": adapter_output} if adapter_output else {}),
        **({"fallback": protocol.fallback_settings} if fallback else {}),
    }
    if out is None:
        identity = config | ({"backgrounds": clips.hash} if clips and backgrounds else {})
        out = f"runs/{folder_name(task.name)}-{files.short_hash(files.to_json(identity), 8)}"
    return Plan(protocol, design, suites, config, Path(out), pick_device(device), workers)


def run(plan: Plan) -> Evaluation:
    protocol, design = plan.protocol, plan.design
    rendering = protocol.try_out(plan.suites)
    facts = provenance(describe_device(plan.device), **rendering)
    about = {
        "policy": protocol.policy.name,
        "adapter": protocol.adapter and protocol.adapter.name,
        "camera": protocol.task.cameras[0].name,
        "warnings": [*protocol.warnings, *protocol.findings.warnings, *_caveats(plan)],
    }
    log.info("Running on %s.", facts["hardware"])
    keep_freed_memory()
    with open_run(
        plan.out, "evaluate", plan.config, facts, OUTPUTS, resumable=not protocol.task.unseeded
    ):
        runs = Runs(plan.out, protocol, design)
        runs.complete(about | facts, plan.workers, on_cpu=plan.device.type == "cpu")
        write_evaluation_page(plan.out)
        return Evaluation.read(plan.out)


evaluate = command(resolve, run)


def folder_name(task: str) -> str:
    """A task's name, as part of a folder's."""
    return re.sub(r"[^\w.-]+", "-", task).strip("-")


def _caveats(plan: Plan) -> Iterator[str]:
    """Yields each reason why the scores do not compare with published ones."""
    if isinstance(plan.protocol.config.clips, GeneratedClips):
        yield (
            "The backgrounds are the built-in generated ones, so these scores do not compare with "
            "published video scores."
        )
    if any(mode.operator in UNSEEN for suite in plan.suites for mode in get_suite(suite).modes):
        yield (
            "The paper gives no parameters for its unseen corruptions. These are allweather's, so "
            "their scores do not compare with the paper's."
        )
