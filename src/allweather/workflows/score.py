"""`score`: what faults do to recordings and to a policy's actions, and what an adapter mends."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from annotated_types import Interval

from allweather.adapter.runtime import Adapter, Scale
from allweather.compute.devices import describe_device, pick_device
from allweather.core.bounds import Count, Natural, checked
from allweather.core.errors import InputError
from allweather.core.files import StrPath
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.corruptions.suites import suite_names
from allweather.data.datasets.base import Dataset
from allweather.data.datasets.find import find_dataset, is_episode_file
from allweather.data.datasets.footage import Collected, Videos
from allweather.evaluation.action_shift import ShiftProtocol
from allweather.evaluation.footage import FRAMES, FootageProtocol, list_conditions, write_scores
from allweather.media.frames import MAX_SIDE, MIN_SIDE
from allweather.media.recordings import Span, find_recordings, spread
from allweather.policies.load import TIMEOUT, PolicySource, Seconds, load_policy
from allweather.reporting.footage_page import OUTPUTS, FootageScores, write_footage_page
from allweather.rollout.policy import Policy
from allweather.workflows.command import command

log = logging.getLogger(__name__)

EPISODES = 20


@dataclass(frozen=True)
class Plan:
    protocol: FootageProtocol
    shifts: ShiftProtocol | None
    device: torch.device
    out: Path


@checked
def resolve(
    videos: StrPath,
    adapter: StrPath | Adapter | None = None,
    out: StrPath | None = None,
    *,
    policy: PolicySource | None = None,
    episodes: Count = EPISODES,
    max_steps: Count | None = None,
    cameras: Sequence[str] | None = None,
    suites: Sequence[str] = ("vdcs",),
    start: Natural = 0,
    frames: Count = FRAMES,
    size: Annotated[int, Interval(ge=MIN_SIDE, le=MAX_SIDE)] | None = None,
    scale: Scale | None = None,
    seed: Natural = 0,
    device: str = "auto",
    task: str | None = None,
    vecnormalize: StrPath | None = None,
    trust: bool = False,
    chunk: Count | None = None,
    instruction: str | None = None,
    policy_timeout: Seconds = TIMEOUT,
) -> Plan:
    """Corrupts clean recordings, and scores the pictures and a policy's actions on them.

    It needs an adapter, a policy, or both. The adapter repairs frames as in `restore`.

    Args:
        videos: Clean footage: a video, a frame folder, or a folder of either; a LeRobot, robomimic
            or Minari dataset; or a file from `collect`.
        adapter: A run folder, a file, a shipped adapter's name or module:callable.
        out: The folder for `scores.jsonl` and `report.html`. Required.
        policy: As in `evaluate`. Episodes are replayed to it clean and under each operator, and
            `action_shift` is how far its actions move, in units of their spread.
        episodes: The most episodes of a dataset to use, or recordings to replay, spread evenly.
        max_steps: How much of each episode to replay. The default is all.
        cameras: Those of a dataset. The default is every entry that is plainly a camera.
        suites: The corruptions. Each of a suite's operators is scored, and clean frames too.
        start: The first frame of each recording to use, to pass over what the adapter learnt from.
        frames: How many frames to score under each operator, in short runs spread evenly.
        size: Scales the footage down to this short side first. The default is its own size.
        scale: As in `restore`.
        seed: Fixes the corruption. Adapters scored with the same options meet the same frames.
        device: auto, cpu, cuda or cuda:N.
        task: Picks the mask head of an adapter that has one for each task, and the reference
            policy. A file from `collect` names its own.
        vecnormalize: The VecNormalize file of an SB3 zip.
        trust: Lets an SB3 file or a LeRobot checkpoint run code that it names.
        chunk: How many actions of each chunk are used before the policy is asked again.
        instruction: What the policy is told to do, in place of the observation's or the info's.
        policy_timeout: The seconds that a policy server may take to answer.

    Returns:
        The rows of `scores.jsonl`, the verdict and the report's path.
    """
    if out is None:
        raise InputError("Name the folder for the scores with --out.")
    if adapter is None and policy is None:
        raise InputError("There is nothing to score. Give --adapter, --policy, or both.")
    if policy is None and (max_steps or vecnormalize or trust or chunk or instruction):
        raise InputError("That option is for replaying episodes. Give --policy, or drop it.")
    if policy is not None and (start or size):
        raise InputError("A policy is shown episodes as they are. Drop --start and --size.")
    path, suites = Path(videos), suite_names(suites)
    list_conditions(suites)
    dataset: Dataset | None = find_dataset(path, cameras)
    if is_episode_file(path):
        dataset = collected = Collected(path)
        task = task or collected.task
    if adapter is not None and not isinstance(adapter, Adapter):
        adapter = Adapter.load(adapter, "restored", device, task)
    chosen = _some(dataset, episodes) if dataset else []
    recordings = dataset.recordings(chosen) if dataset else find_recordings(path)
    check_outside(Path(out), path)
    shifts = None
    if policy is not None:
        policy = load_policy(
            policy,
            task,
            device,
            vecnormalize,
            trust=trust,
            chunk=chunk,
            instruction=instruction,
            timeout=policy_timeout,
        )
        dataset = dataset or Videos(path, recordings)
        scaled = adapter and adapter.with_scale(scale)
        bare, chosen = _own_scene(dataset, policy), chosen or _some(dataset, episodes)
        shifts = ShiftProtocol(dataset, bare, policy, scaled, chosen, seed, max_steps)
    spans = [Span(each, start, each.length) for each in recordings if each.length > start]
    if not spans:
        last = max(recording.length for recording in recordings) - 1
        raise InputError(f"--start is {start}, past the last frame of {videos}, {last}. Lower it.")
    protocol = FootageProtocol(spans, adapter, suites, seed, size, frames, scale and float(scale))
    return Plan(protocol, shifts, pick_device(device), Path(out))


def run(plan: Plan) -> FootageScores:
    facts = provenance(describe_device(plan.device), seed=plan.protocol.seed)
    config = plan.protocol.settings() | {"suites": plan.protocol.suites}
    config |= plan.shifts.settings() if plan.shifts else {"policy": None}
    with open_run(plan.out, "score", config, facts, OUTPUTS, resumable=False):
        write_scores(plan.out, plan.protocol, facts, shifts=plan.shifts)
        return write_footage_page(plan.out)


score = command(resolve, run)


def _some(dataset: Dataset, count: int) -> list[int]:
    episodes = list(dataset.lengths)
    if len(episodes) > count:
        log.info("Using %d of its %d episodes (--episodes).", count, len(episodes))
    return [episodes[place] for place in spread([len(episodes)], count)[0]]


def _own_scene(dataset: Dataset, policy: Policy) -> Dataset:
    if policy.spec.scene != "foreground":
        return dataset
    if not isinstance(dataset, Collected):
        raise InputError(
            f"The policy {policy.name} sees the foreground scene, which {dataset.path} lacks. Give "
            "a file that `allweather collect` made on its task."
        )
    return Collected(dataset.path, "foreground")


def check_outside(out: Path, videos: Path) -> None:
    """Refuses an output folder that the next search of `videos` would take for footage."""
    if out.resolve().is_relative_to(videos.resolve()):
        raise InputError(
            f"The output, {out}, is within the footage, {videos}. Choose a folder outside it."
        )
