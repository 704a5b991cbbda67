"""`evaluate`: scoring a policy under suites, and writing the results and the report."""

import hashlib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allweather.adapter.runtime import Adapter
from allweather.core import files
from allweather.core.devices import describe_device, keep_freed_memory, pick_device
from allweather.core.errors import InputError, check_int
from allweather.core.files import StrPath
from allweather.core.media import check_video_support
from allweather.core.progress import progress
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.corruptions.suites import suite_names
from allweather.envs.simulator import RenderMode, Scene
from allweather.envs.speed import describe_rendering
from allweather.evaluation.protocol import FORMAT, Condition, Protocol, plan
from allweather.evaluation.report import write_report
from allweather.evaluation.statistics import Score, summarise
from allweather.evaluation.sweeps import Sweep, plan_sweeps, read_sweeps
from allweather.evaluation.verdict import verdict
from allweather.policies.load import PolicySource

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
    """

    rows: list[Row]
    scores: list[Score]
    sweeps: list[Sweep]
    verdict: list[str]
    report: Path

    def score(self, suite: str, adapted: bool = False) -> Score:
        """Returns a suite's score without the adapter, or with it."""
        for score in self.scores:
            if score.suite == suite and (score.adapter is not None) == adapted:
                return score
        side = "with" if adapted else "without"
        raise InputError(f"This evaluation did not run {suite!r} {side} an adapter.")


def evaluate(
    task: str,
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
) -> Evaluation:
    """Scores a policy under each suite, without and with an adapter, and writes a report.

    Finished episodes are kept as they end. The same call carries on after an interruption, and
    one with more episodes or suites runs only those that are missing.

    Args:
        task: The task, such as walker-walk.
        policy: reference, random, a run folder, a policy file, or module:name.
        adapter: A shipped adapter's name (dmc), a file, or a folder from fit or harden.
        suites: Such as vdcs, rain@0.9, unseen or video-hard+vdcs. Clean is always run.
        severities: Such as 0.25 0.5 0.75 1: also runs each operator of the suites alone at each
            of these, to find the severity at which the policy loses half its return.
        episodes: How many in each condition, up to 10,000.
        seed: Episode i has the same start and the same corruption in every condition.
        out: The folder for episodes.jsonl and report.html. The default is one under runs/.
        scene: The scene that the adapter is given, by default the full one. With no adapter, the
            scene that the policy is given, by default its own.
        size: The side of a frame, for a policy that has no size of its own.
        render: fast, or exact for dm_control's own frames.
        fixed_pixels: Keeps the operators' lengths and counts as at 84 px, whatever the size.
        backgrounds: A folder of videos or of frame folders, for the video suites. The default is
            generated scenes.
        split: The clips to use: test, or all for a folder that nothing was trained on.
        batch: How many episodes run at once, up to 256.
        video: Whether the report has clips, which need PyAV, or still pictures.
        device: auto, cpu, cuda or cuda:N.
    """
    check_int("episodes", episodes, 1, MAX_EPISODES)
    check_int("batch", batch, 1, MAX_BATCH)
    check_int("seed", seed, 0)
    if video:
        check_video_support("pass --no-video")
    suites = suite_names(suites)
    protocol = plan(
        task,
        policy,
        adapter,
        scene,
        size,
        render,
        seed,
        device,
        fixed_pixels,
        suites,
        backgrounds,
        split,
    )
    swept = plan_sweeps(suites, severities)
    asked = protocol.conditions(suites)
    conditions = protocol.conditions([*suites, *(s for steps in swept.values() for s in steps)])
    env = protocol.make_env(conditions[0])
    config = {
        "task": protocol.task,
        "policy": protocol.policy.hash or protocol.policy.name,
        "adapter": protocol.adapter and protocol.adapter.hash,
        "scenes": [condition.scene for condition in protocol.conditions([])],
        "size": list(env.get_wrapper_attr("simulator").size),
        "action_repeat": env.get_wrapper_attr("action_repeat"),
        "render": render,
        "fixed_pixels": fixed_pixels,
        "seed": seed,
    }
    facts = provenance(describe_device(pick_device(device)), **describe_rendering(env))
    if out is None:
        folder = {"backgrounds": protocol.clips.hash} if protocol.clips and backgrounds else {}
        digest = hashlib.sha256(files.to_json(config | folder).encode()).hexdigest()[:8]
        out = Path("runs") / f"{protocol.task}-{digest}"
    keep_freed_memory()
    resumable = protocol.policy.hash is not None
    with open_run(out, "evaluate", config, facts, OUTPUTS, resumable=resumable) as run:
        results = _Results(run.path / "episodes.jsonl", protocol, conditions, config)
        steps = env.get_wrapper_attr("max_agent_steps")
        results.complete(conditions, episodes, batch if protocol.policy.batched else 1, steps)
        rows = [results.row(condition, i) for condition in conditions for i in range(episodes)]
        scores = summarise(rows)
        sweeps = read_sweeps(swept, scores)
        scores = scores[: len(asked)]
        report = run.path / "report.html"
        write_report(report, protocol, scores, sweeps, config | facts, video)
    return Evaluation(rows, scores, sweeps, verdict(scores, sweeps), report)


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
        if rows and protocol.policy.hash is None:
            names = (path.with_name(f"episodes-{number}.jsonl") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            log.info("The policy's code may have changed, so its old results moved to %s.", kept)
            rows = []
        elif rows:
            log.info("Keeping the %d finished episodes in %s.", len(rows), path)
        files.write_rows(path, rows)  # without any half-written last row
        self._rows = {
            (Condition(r["suite"], bool(r["adapter"]), r["scene"]), r["episode"]): r for r in rows
        }

    def row(self, condition: Condition, number: int) -> Row:
        """Returns a finished episode's row, under this run's names for the same weights."""
        adapter = self._protocol.adapter if condition.adapted else None
        names = {"policy": self._protocol.policy.name, "adapter": adapter and adapter.name}
        return self._rows[condition, number] | names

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
                bar.update(done, condition.suite + " with the adapter" * condition.adapted)
                for episode in self._protocol.run(condition, missing, on_step=bar.advance):
                    number = missing[episode.index]
                    row = self._protocol.row(condition, number, episode) | self._shared
                    files.append_row(self._path, row)
                    self._rows[condition, number] = row
                done += steps * len(missing)
