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
from allweather.reporting.comparison.episodes import CODE, Episode, Setting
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
    random = grouped((e for e in episodes if e.baseline), _dynamics)
    floors = {key: _numbered(group) for key, group in random.items()}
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
            run = _run(_numbered(group), reference, floors.get(_dynamics(group[0])))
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


def _numbered(episodes: Sequence[Episode]) -> Numbered:
    kept: dict[tuple[int, int], Episode] = {}
    for episode in episodes:
        first = kept.setdefault(episode.number, episode)
        if abs(first.value - episode.value) > 1e-6 * max(abs(first.value), 1):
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


def _run(group: Numbered, clean: Numbered, floor: Numbered | None) -> Run:
    def returns(side: Numbered, numbers: Collection[tuple[int, int]]) -> list[float]:
        return [side[number].value for number in numbers if number in side]

    def sample(side: Numbered, numbers: Collection[tuple[int, int]]) -> Sample:
        return Sample.of_returns(*(returns(s, numbers) for s in (side, clean, floor or {})))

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
    shared = [number for number in group if number in clean and (floor is None or number in floor)]
    if shared and not reference:
        zeros = returns(floor or {}, shared)
        samples["recovery"] = RunScores(sample(group, shared), sample(clean, shared), zeros, shared)
    return Run(samples, reference, floor is not None)


def policy_key(episode: Episode) -> tuple[str, ...]:
    """One policy in one environment, whatever its suite, scene and adapter."""
    setting = episode.setting
    place = setting.size, setting.render, setting.repeat, setting.env
    return episode.task, *place, episode.policy_weights


def rename(episodes: Sequence[Episode]) -> list[Episode]:
    """Gives the same weights one name, and extends a name that unlike weights share.

    Without labels, `runs/a` and `runs/a/policy.safetensors` are one policy.
    """
    policies: dict[tuple[str, str], str] = {}
    adapters: dict[str, str] = {}
    renamed = []
    for e in episodes:
        if not e.labels.method and not e.policy_weights.startswith(CODE):
            e = e._replace(method=policies.setdefault((e.task, e.policy_weights), e.method))
        if not e.labels.adapter and not e.adapter_weights.startswith(CODE):
            e = e._replace(adapter=adapters.setdefault(e.adapter_weights, e.adapter))
        renamed.append(e)
    return _split_adapters(_split_methods(renamed))


def _split_methods(episodes: Sequence[Episode]) -> list[Episode]:
    """Policies share a name only as the training seeds of a method.

    A sweep may train a seed anew for each suite. Those policies are named by their suites, which
    keeps the rows whole across tasks and seeds.
    """
    renamed = []
    for group in grouped(episodes, lambda e: (e.method, policy_key(e)[:-1])).values():
        policies = grouped(group, lambda e: e.policy_weights)
        seeds = [_seed(members[0]) for members in policies.values()]
        tags = {}
        if len(set(seeds)) < len(seeds):
            tags = {weights: f"for {_suites(members)}" for weights, members in policies.items()}
            if len(set(zip(seeds, tags.values(), strict=True))) < len(seeds):
                tags = {weights: weights for weights in policies}
        renamed += [
            e._replace(method=f"{e.method} ({tags[e.policy_weights]})") if tags else e
            for e in group
        ]
    return renamed


def _seed(episode: Episode) -> object:
    """A label vouches for weights that do not record their seed, such as an SB3 zip."""
    vouched = episode.labels.method and not episode.policy_weights.startswith(CODE)
    if episode.training_seed is None and vouched:
        return episode.policy_weights
    return episode.training_seed


def _suites(episodes: Sequence[Episode]) -> str:
    suites = sorted({episode.suite for episode in episodes} - {"clean"}) or ["clean"]
    return ", ".join(suites) if len(suites) <= 2 else f"{len(suites)} suites"


def _split_adapters(episodes: Sequence[Episode]) -> list[Episode]:
    """A label may cover an adapter for each task or seed. A mere name covers one file."""

    def scope(e: Episode) -> tuple[str, ...]:
        return (e.adapter, e.method, e.task) if e.adapter_weights.startswith(CODE) else (e.adapter,)

    unlabelled = grouped((e for e in episodes if not e.labels.adapter), scope)
    mixed = {
        key for key, members in unlabelled.items() if len({e.adapter_weights for e in members}) > 1
    }
    return [
        e._replace(adapter=f"{e.adapter} ({e.adapter_weights})")
        if not e.labels.adapter and scope(e) in mixed
        else e
        for e in episodes
    ]
