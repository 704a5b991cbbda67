"""From episodes to the lines of a table: what is pooled, and what recovery is measured against."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from allweather.corruptions.operators import OPERATORS
from allweather.corruptions.suites import SUITES
from allweather.envs.registry import NORMALISED_FAMILIES, task_family
from allweather.evaluation.intervals import Estimate, Sample
from allweather.evaluation.pooling import RunScores, interquartile_mean, mean
from allweather.reporting.comparison.episodes import Episode, Setting
from allweather.reporting.comparison.names import differ, policy_key, rename, split_environments
from allweather.reporting.tables import grouped

log = logging.getLogger(__name__)

Measure = Literal["return", "recovery", "success", "success_once"]
Statistic = Literal["mean", "iqm"]
MEASURES: tuple[Measure, ...] = ("return", "success", "success_once", "recovery")
Numbered = Mapping[tuple[int, int], Episode]


@dataclass(frozen=True)
class Run:
    """One policy, behind one adapter or none, on one task under one suite.

    Attributes:
        samples: The measures that it has. The clean run that recovery counts from has no recovery.
        reference: Whether it is that run.
        floored: Whether a random policy's return was subtracted for its recovery.
    """

    samples: Mapping[Measure, RunScores]
    reference: bool
    floored: bool


@dataclass(frozen=True)
class Line:
    """A method and an adapter under one suite and setting, with its runs on each task."""

    family: str
    suite: str
    method: str
    adapter: str
    setting: Setting
    runs: Mapping[str, Sequence[Run]]
    _known: dict[object, Estimate | None] = field(default_factory=dict, repr=False, compare=False)

    def estimate(
        self, measure: Measure, tasks: Collection[str], statistic: Statistic = "mean"
    ) -> Estimate | None:
        """Pools the tasks. If any of them lacks the measure there is no estimate."""
        key = measure, tuple(sorted(tasks)), statistic
        if key not in self._known:
            strata = [self.runs.get(task, ()) for task in key[1]]
            pool = mean if statistic == "mean" else interquartile_mean
            whole = all(runs and all(measure in run.samples for run in runs) for runs in strata)
            samples = [[run.samples[measure] for run in runs] for runs in strata] if whole else []
            self._known[key] = pool(samples) if samples else None
        return self._known[key]

    def among(self, tasks: Collection[str]) -> list[str]:
        return [task for task in tasks if task in self.runs]

    def seeds(self, tasks: Collection[str]) -> list[int]:
        """Counts the runs on each of the tasks that it has."""
        return [len(self.runs[task]) for task in self.among(tasks)]

    def episodes(self, tasks: Collection[str], measure: Measure = "return") -> list[int]:
        """Counts the episodes behind a measure, in each run on the tasks."""
        runs = [run for task in self.among(tasks) for run in self.runs[task]]
        return [len(run.samples[measure].episodes) for run in runs if measure in run.samples]

    @property
    def name(self) -> str:
        return f"{self.method} + {self.adapter}" if self.adapter else self.method

    @property
    def reference(self) -> bool:
        """Whether this is the clean score that recovery counts from."""
        return all(run.reference for runs in self.runs.values() for run in runs)


def suite_order(suite: str) -> tuple[int, str]:
    """Sorts `clean` and `vdcs` first, then operators, other known suites and the rest."""
    known = ["clean", "vdcs", *OPERATORS, *SUITES]
    return known.index(suite) if suite in known else len(known), suite


def gather(episodes: Sequence[Episode]) -> list[Line]:
    """Sorts episodes into lines. One that is found twice counts once."""
    episodes = split_environments(episodes)
    random = grouped((e for e in episodes if e.baseline), _dynamics)
    scored = rename([e for e in episodes if not e.baseline])
    clean = grouped((e for e in scored if e.suite == "clean" and not e.adapter), policy_key)
    references = {policy: _on_native_scene(group) for policy, group in clean.items()}
    # Action repeats differ between tasks, so they tell lines apart only if a task has two.
    on_task = grouped(scored, lambda e: e.task)
    repeats = {
        task_family(t) for t, group in on_task.items() if len({e.setting.repeat for e in group}) > 1
    }

    def line_key(e: Episode) -> tuple[str, str, str, str, Setting]:
        setting = e.setting if task_family(e.task) in repeats else e.setting._replace(repeat="")
        return task_family(e.task), e.suite, e.method, e.adapter, setting

    lines = []
    for key, members in grouped(scored, line_key).items():
        runs: dict[str, list[Run]] = {}
        by_weights = grouped(members, lambda e: (e.task, e.policy_weights, e.adapter_weights))
        for (task, *_), group in sorted(by_weights.items()):
            reference = _pick(references.get(policy_key(group[0]), []), group)
            run = _run(
                _numbered(group), reference, _floor(random.get(_dynamics(group[0]), []), group)
            )
            runs.setdefault(task, []).append(run)
        if len({weights[:2] for weights in by_weights}) < len(by_weights):
            log.warning(
                "Several adapters labelled %s stand in front of one policy of %s. They are pooled "
                "as seeds.",
                members[0].adapter,
                members[0].method,
            )
        lines.append(Line(*key, runs))
    return sorted(lines, key=_order)


def _order(line: Line) -> tuple[object, ...]:
    place = line.family not in NORMALISED_FAMILIES, line.family, suite_order(line.suite)
    return *place, line.method, line.adapter, not line.reference, line.setting


def _dynamics(episode: Episode) -> tuple[str, ...]:
    """A random policy sees nothing, so only the dynamics matter to its return."""
    return episode.task, episode.setting.repeat, episode.setting.env


def _floor(random: Sequence[Episode], group: Sequence[Episode]) -> Numbered:
    """Picks the random policy's episodes for a run, from its own files where they have any."""
    paths = {e.path for e in group}
    own = [e for e in random if e.path in paths]
    return {e.number: e for e in reversed([*own, *random])}


def _numbered(episodes: Sequence[Episode]) -> Numbered:
    kept: dict[tuple[int, int], Episode] = {}
    for episode in episodes:
        first = kept.setdefault(episode.number, episode)
        if differ(first.value, episode.value):
            log.warning(
                "%s repeats episodes of %s with other returns. The earlier ones count.",
                episode.path,
                first.path,
            )
    return dict(sorted(kept.items()))


def _on_native_scene(clean: Sequence[Episode]) -> list[Numbered]:
    """Returns a policy's clean episodes on its native scene, which rows do not name, by setting.

    An evaluation with two clean scenes has added the full one. Where evaluations disagree, the
    better score is taken, which flatters no recovery.
    """
    by_file = grouped(clean, lambda e: e.path).values()
    scenes = {min(e.setting.scene for e in group) for group in by_file}  # foreground before full
    best = max(sorted(scenes), key=lambda s: fmean(e.value for e in clean if e.setting.scene == s))
    alike = grouped((e for e in clean if e.setting.scene == best), lambda e: e.setting)
    return list(map(_numbered, alike.values()))


def _pick(references: Sequence[Numbered], group: Sequence[Episode]) -> Numbered:
    """Picks the clean episodes for a run. A task may play clips even then, which must match."""

    def fit(clean: Numbered) -> tuple[bool, bool, int, bool]:
        setting = next(iter(clean.values())).setting
        return (
            setting.backgrounds in ("", group[0].setting.backgrounds),
            setting == group[0].setting,
            sum(e.number in clean for e in group),
            any(e.path == group[0].path for e in clean.values()),
        )

    return max((clean for clean in references if fit(clean)[0]), key=fit, default={})


def _run(group: Numbered, clean: Numbered, floor: Numbered) -> Run:
    def returns(side: Numbered, numbers: Collection[tuple[int, int]]) -> list[float]:
        return [side[number].value for number in numbers if number in side]

    def sample(side: Numbered, numbers: Collection[tuple[int, int]]) -> Sample:
        return Sample.of_returns(*(returns(s, numbers) for s in (side, clean, floor)))

    numbers, episodes = list(group), list(group.values())
    samples: dict[Measure, RunScores] = {
        "return": RunScores(sample(group, numbers), episodes=numbers)
    }
    if any(e.success is not None for e in episodes):
        at_end = Sample.of_successes([e.success or 0 for e in episodes])
        samples["success"] = RunScores(at_end, episodes=numbers)
        if all(e.success_once is not None or e.success is None for e in episodes):
            once = Sample.of_successes([e.success_once or 0 for e in episodes])
            samples["success_once"] = RunScores(once, episodes=numbers)
    first = episodes[0]
    is_bare = first.suite == "clean" and not first.adapter
    reference = is_bare and any(e.setting == first.setting for e in clean.values())
    shared = [number for number in group if number in clean and (not floor or number in floor)]
    if shared and not reference:
        zeros = returns(floor, shared)
        samples["recovery"] = RunScores(sample(group, shared), sample(clean, shared), zeros, shared)
    return Run(samples, reference, bool(floor))
