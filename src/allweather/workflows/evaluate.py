"""`evaluate`: scoring a policy under suites, and writing the results and the report."""

import hashlib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from allweather.adapter.runtime import Adapter, Output
from allweather.compute.devices import describe_device, keep_freed_memory, pick_device
from allweather.core import files
from allweather.core.errors import InputError, check_int, check_range
from allweather.core.files import StrPath
from allweather.core.progress import progress
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.corruptions.suites import suite_names
from allweather.envs.external.task import TaskSource, folder_name, resolve_task
from allweather.envs.simulator import RenderMode, Scene
from allweather.envs.speed import describe_rendering
from allweather.evaluation.planning import plan
from allweather.evaluation.protocol import BASELINE, FORMAT, Condition, Protocol
from allweather.evaluation.severity import Sweep, plan_sweeps, read_sweeps
from allweather.evaluation.statistics import Metric, Score, summarise
from allweather.evaluation.verdict import shortfalls, verdict
from allweather.media.clips import check_video_support
from allweather.policies.load import PolicySource
from allweather.reporting.evaluation_page import write_report

log = logging.getLogger(__name__)

MAX_EPISODES = 10_000
MAX_BATCH = 256
OUTPUTS = ("episodes.jsonl", "report.html")

Row = dict[str, Any]


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        rows: One for each episode, as in `episodes.jsonl`.
        scores: One for each suite without the adapter, and one with it.
        sweeps: One for each operator that was swept, without the adapter and with it.
        verdict: The findings, in sentences.
        report: The path of `report.html`.
        failures: A sentence for each suite that falls short of `fail_under`.
    """

    rows: list[Row]
    scores: list[Score]
    sweeps: list[Sweep]
    verdict: list[str]
    report: Path
    failures: list[str] = field(default_factory=list)

    def score(self, suite: str, adapted: bool = False) -> Score:
        """Returns a suite's score without the adapter, or with it."""
        for score in self.scores:
            if score.suite == suite and (score.adapter is not None) == adapted:
                return score
        side = "with" if adapted else "without"
        raise InputError(f"This evaluation did not run {suite!r} {side} an adapter.")


def evaluate(
    task: TaskSource,
    policy: PolicySource,
    adapter: StrPath | Adapter | None = None,
    *,
    suites: Sequence[str] = ("clean", "vdcs"),
    severities: Sequence[float] = (),
    episodes: int = 10,
    seed: int = 0,
    out: StrPath | None = None,
    scene: Scene | None = None,
    size: int | None = None,
    render: RenderMode = "fast",
    fixed_pixels: bool = False,
    backgrounds: StrPath | None = None,
    split: str = "test",
    batch: int = 10,
    video: bool = True,
    device: str = "auto",
    adapter_output: Output | None = None,
    metric: Metric = "return",
    fail_under: float | None = None,
    vecnormalize: StrPath | None = None,
    **env_options: Any,
) -> Evaluation:
    """Scores a policy under each suite, without and with an adapter, and writes a report.

    Finished episodes are kept as they end. The same call carries on after an interruption, and
    one with more episodes or suites runs only those that are missing.

    Args:
        task: A task such as walker-walk, a Gymnasium id, or module:factory.
        policy: reference, random, a run folder, a policy file, an SB3 zip, or module:name.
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
        batch: How many episodes run at once, up to 256.
        video: Whether the report has clips, which need PyAV, or still pictures.
        device: auto, cpu, cuda or cuda:N.
        adapter_output: What the policy is given, in place of what suits its scene. masked is the
            paper's no-repair ablation: the mask on the corrupted frame.
        metric: return, or success, from `is_success` or `success` in an environment's info.
        fail_under: Such as 0.9. Each suite whose recovery, or whose bare share where there is no
            adapter, is under this is one of the result's `failures`, and the command exits with 1.
        vecnormalize: The VecNormalize file of an SB3 zip. Both are unpickled, so trust them.
        **env_options: For your own environment, the fields of `EnvOptions`.
    """
    check_int("episodes", episodes, 1, MAX_EPISODES)
    check_int("batch", batch, 1, MAX_BATCH)
    check_int("seed", seed, 0)
    if fail_under is not None:
        check_range("fail_under", fail_under, 0, 2)
    if video:
        check_video_support("pass --no-video")
    suites = suite_names(suites)
    protocol = plan(
        resolve_task(task, env_options),
        policy,
        adapter,
        scene=scene,
        size=size,
        render=render,
        seed=seed,
        device=device,
        fixed_pixels=fixed_pixels,
        suites=suites,
        backgrounds=backgrounds,
        split=split,
        vecnormalize=vecnormalize,
        adapter_output=adapter_output,
        metric=metric,
    )
    swept = plan_sweeps(suites, severities)
    asked = protocol.conditions(suites)
    conditions = protocol.conditions([*suites, *(s for steps in swept.values() for s in steps)])
    if protocol.needs_baseline and metric == "return":
        conditions.append(BASELINE)
    setting, rendering, steps = _describe(protocol)
    config = {
        "task": protocol.task,
        "policy": protocol.policy.hash or protocol.policy.name,
        "adapter": protocol.adapter and (protocol.adapter.hash or protocol.adapter.name),
        "scenes": [condition.scene for condition in protocol.conditions([])],
        **setting,
        "render": render,
        "fixed_pixels": fixed_pixels,
        "seed": seed,
        **({"adapter_output": adapter_output} if adapter_output else {}),
    }
    facts = provenance(describe_device(pick_device(device)), **rendering)
    if out is None:
        folder = {"backgrounds": protocol.clips.hash} if protocol.clips and backgrounds else {}
        digest = hashlib.sha256(files.to_json(config | folder).encode()).hexdigest()[:8]
        out = Path("runs") / f"{folder_name(protocol.task)}-{digest}"
    keep_freed_memory()
    resumable = _unhashed(protocol) is None
    with open_run(out, "evaluate", config, facts, OUTPUTS, resumable=resumable) as run:
        results = _Results(run.path / "episodes.jsonl", protocol, conditions, config)
        results.complete(conditions, episodes, batch if protocol.policy.batched else 1, steps)
        rows = [results.row(condition, i) for condition in conditions for i in range(episodes)]
        scores = summarise(rows, metric)
        sweeps = read_sweeps(swept, scores)
        scores = scores[: len(asked)]
        report = run.path / "report.html"
        write_report(report, protocol, scores, sweeps, config | facts, video)
    failures = [] if fail_under is None else shortfalls(scores, suites or ["clean"], fail_under)
    return Evaluation(rows, scores, sweeps, verdict(scores, sweeps), report, failures)


def _describe(protocol: Protocol) -> tuple[dict[str, Any], dict[str, Any], int]:
    """Returns the environment's settings, the facts of its renderer, and its most steps."""
    if own := protocol.own:
        setting = {"size": list(own.frame_size), "action_repeat": None, **own.describe()}
        return setting, {}, own.max_steps
    env = protocol.make_env(protocol.condition("clean"))
    setting = {
        "size": list(env.get_wrapper_attr("simulator").size),
        "action_repeat": env.get_wrapper_attr("action_repeat"),
    }
    return setting, describe_rendering(env), env.get_wrapper_attr("max_agent_steps")


def _unhashed(protocol: Protocol) -> str | None:
    """Names a part that is the user's code, and so may differ from one run to the next."""
    if protocol.policy.hash is None:
        return "policy"
    if protocol.adapter and protocol.adapter.hash is None:
        return "adapter"
    return "environment" if protocol.own and protocol.own.factory else None


def _condition(row: Row) -> Condition:
    return Condition(row["suite"], bool(row["adapter"]), row["scene"], bool(row.get("baseline")))


class _Results:
    """The rows of `episodes.jsonl`, by condition and episode."""

    def __init__(
        self, path: Path, protocol: Protocol, conditions: list[Condition], config: dict[str, Any]
    ) -> None:
        hashes = {c.suite: protocol.suite_hash(c.suite) for c in conditions}
        self._path, self._protocol = path, protocol
        self._shared = {key: config[key] for key in ("size", "action_repeat")}
        rows = files.read_rows(path)
        for line, row in enumerate(rows, start=1):
            files.check_format(path, row.get("format", FORMAT), FORMAT)
            if not {"suite", "suite_hash", "adapter", "scene", "episode", "return"} <= row.keys():
                raise InputError(f"Line {line} of {path} is not an episode's row. Remove it.")
            if row["suite_hash"] != hashes.get(row["suite"], row["suite_hash"]):
                raise InputError(
                    f"{path} holds results under another definition of {row['suite']!r}, or on "
                    "other backgrounds, which do not compare with new ones. Choose another output "
                    "folder."
                )
            output = protocol.adapter and protocol.adapter.output
            if row["adapter"] and row.get("adapter_output", output) != output:
                raise InputError(
                    f"{path} holds results with the adapter's {row['adapter_output']} output, not "
                    f"its {output} one. Choose another output folder."
                )
        if rows and (code := _unhashed(protocol)):
            names = (path.with_name(f"episodes-{number}.jsonl") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            log.info("The %s's code may have changed, so its old results moved to %s.", code, kept)
            rows = []
        elif rows:
            log.info("Keeping the %d finished episodes in %s.", len(rows), path)
        files.write_rows(path, rows)  # without any half-written last row
        self._rows = {(_condition(row), row["episode"]): row for row in rows}

    def row(self, condition: Condition, number: int) -> Row:
        """Returns a finished episode's row, under this run's names for the same weights."""
        adapter = self._protocol.adapter if condition.adapted else None
        names = {"policy": self._protocol.policy.name, "adapter": adapter and adapter.name}
        return self._rows[condition, number] | ({} if condition.baseline else names)

    def complete(self, conditions: list[Condition], episodes: int, batch: int, steps: int) -> None:
        """Runs the missing episodes. Conditions take turns, so that a stopped run has pairs."""
        jobs = []
        for first, condition in itertools.product(range(0, episodes, batch), conditions):
            numbers = range(first, min(first + batch, episodes))
            if missing := [i for i in numbers if (condition, i) not in self._rows]:
                jobs.append((condition, missing))
        done = 0
        with progress("Evaluating", steps * sum(len(missing) for _, missing in jobs)) as bar:
            for condition, missing in jobs:
                label = condition.suite + " with the adapter" * condition.adapted
                bar.update(done, "a random policy" if condition.baseline else label)
                for episode in self._protocol.run(condition, missing, on_step=bar.advance):
                    number = missing[episode.index]
                    row = self._protocol.row(condition, number, episode) | self._shared
                    files.append_row(self._path, row)
                    self._rows[condition, number] = row
                done += steps * len(missing)
