"""Names for the rows of a table, such that unlike weights never share one by accident."""

from collections.abc import Sequence

from allweather.reporting.comparison.episodes import CODE, Episode
from allweather.reporting.tables import grouped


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
