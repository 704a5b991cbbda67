"""Telling apart the policies, adapters and environments that share a name."""

import logging
from collections.abc import Sequence

from allweather.envs.registry import SHIPPED, base_name
from allweather.reporting.comparison.episodes import CODE, Episode, one_line
from allweather.reporting.tables import grouped

log = logging.getLogger(__name__)


def differ(first: float, second: float) -> bool:
    """Whether two returns are further apart than rounding explains."""
    return abs(first - second) > 1e-6 * max(abs(first), 1)


def split_environments(episodes: Sequence[Episode]) -> list[Episode]:
    """Marks a user's environment as another where the same episode has come out otherwise."""
    marked = []
    for (task, _), group in grouped(episodes, lambda e: (e.task, e.setting.env)).items():
        if base_name(task) in SHIPPED:
            marked += group
            continue
        versions: list[tuple[dict[object, float], list[Episode]]] = []
        for in_file in grouped(group, lambda e: e.path).values():
            returns: dict[object, float] = {
                (e.suite, e.setting, e.policy_weights, e.adapter_weights, e.number): e.value
                for e in in_file
                if not e.baseline
            }
            for known, members in versions:
                if not any(differ(known.get(key, new), new) for key, new in returns.items()):
                    known.update(returns)
                    members += in_file
                    break
            else:
                versions.append((returns, in_file))
        if len(versions) == 1:
            marked += group
            continue
        log.warning("The same episodes of %s have unlike returns, so their files stay apart.", task)
        for _, members in versions:
            env = f"{members[0].setting.env} as in {one_line(members[0].path)}".strip()
            marked += [e._replace(setting=e.setting._replace(env=env)) for e in members]
    return marked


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
