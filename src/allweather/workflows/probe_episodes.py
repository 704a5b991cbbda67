"""The agent that is probed, and the episodes that it is shown."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from allweather.adapter.transform import RestoreTransform
from allweather.agents.setup import Setup
from allweather.core.errors import InputError
from allweather.core.progress import progress
from allweather.data.stored import StoredEpisodes
from allweather.evaluation.probes import MIN_EPISODES, split
from allweather.media.frames import resize_frames
from allweather.policies.load import policy_warnings
from allweather.rollout.exploration import NOISE_STRENGTHS, noisy_episodes
from allweather.rollout.interface import bare_policy
from allweather.rollout.policy import Policy, RandomPolicy
from allweather.rollout.runner import Columns, Info
from allweather.rollout.workers import open_envs

STEADY_EPISODES = 10
# The columns that come straight from `info`.
_TRUTH = {
    "masks": "mask",
    "distractors": "distractor",
    "backgrounds": "background",
    "audit_mode": "corruption",
    "clip": "clip",
}


@dataclass(frozen=True)
class Plan:
    """A trained agent, and where it is probed. The last fields are `probe`'s.

    Attributes:
        agent: Its algorithm's name.
        trained: The conditions that it learnt under.
        driver: What moves in new episodes, if not the agent.
        stored: The episodes to use in place of new ones.
    """

    agent: str
    policy: Policy
    trained: Mapping[str, Any]
    setup: Setup
    driver: Policy | None
    stored: StoredEpisodes | None
    out: Path
    frames: int
    episode_steps: int
    baselines: bool
    seed: int

    def describe(self) -> dict[str, Any]:
        """What tells one probe from another."""
        config, adapter = self.setup.config, self.setup.adapter
        return {
            "agent": self.agent,
            "weights": self.policy.hash,
            "task": self.setup.task.name,
            "suite": config.suite.name,
            "clips": config.clips and config.clips.hash,
            "adapter": adapter and (adapter.hash or adapter.name),
            "policy": self.driver and self.driver.name,
            "data": self.stored and self.stored.hash,
            "frames": self.frames,
            "episode_steps": self.episode_steps,
            "seed": self.seed,
        }

    def facts(self, episodes: Sequence[Columns]) -> dict[str, str]:
        """What tells it to a reader."""
        driver = self.driver.name if self.driver else "the agent"
        source = f"{driver} under action noise, seed {self.seed}"
        rows, held_out = sum(len(e["frames"]) for e in episodes), len(split(episodes)[1])
        return {
            "Agent": f"{self.agent}, from {self.policy.name}",
            "Task": f"{self.setup.task.name} under {self.setup.config.suite.name}",
            "Adapter": self.setup.adapter.name if self.setup.adapter else "None",
            "Episodes": f"{len(episodes)} with {rows:,} frames, of which {held_out} are held out",
            "From": self.stored.path.name if self.stored else source,
        }

    def warnings(self, episodes: Sequence[Columns]) -> list[str]:
        """Returns what makes the scores on these episodes less than they seem."""
        stored, trained, adapter = self.stored, self.trained, self.setup.adapter
        warnings = policy_warnings(self.policy, self.setup.task.name)
        known, held_out = split(episodes)
        if trained.get("adapter") and not adapter:
            warnings.append(
                "It was trained behind an adapter. To keep that, name it with --adapter."
            )
        if stored and stored.hash == trained.get("data"):
            warnings.append("It was trained on these episodes. Collect others with another --seed.")
        elif stored and stored.split not in (None, "test"):
            warnings.append("The file shows training backgrounds. Collect with --split test.")
        if stored and trained.get("scene") == "foreground" and not adapter:
            warnings.append(
                "It was trained on the foreground scene, and the file has the full one."
            )
        clips = [{e["clip"][0] for e in part if "clip" in e} for part in (known, held_out)]
        if clips[0] & clips[1]:
            warnings.append("Held-out episodes repeat clips, so a probe may know them by heart.")
        if len(held_out) < STEADY_EPISODES:
            warnings.append(
                f"Only {len(held_out)} episodes are held out, so the scores are rough. Use more "
                "frames, or shorter episodes."
            )
        return warnings

    def episodes(self) -> list[Columns]:
        """Returns episodes whose `frames` are what the agent sees, beside the `unrepaired` ones."""
        episodes, rows = [], 0
        with progress("Gathering episodes", self.frames) as bar:
            for episode in self._read(self.stored) if self.stored else self._play():
                episodes.append(episode)
                bar.update(rows := rows + len(episode["frames"]))
                if rows >= self.frames and len(episodes) >= MIN_EPISODES:
                    break
        return episodes

    def _read(self, stored: StoredEpisodes) -> Iterator[Columns]:
        for episode in stored.read(self.setup.task.size):
            frames = episode["unrepaired"] = episode["frames"]
            if self.setup.adapter:
                transform = RestoreTransform(self.setup.adapter)
                episode["frames"] = np.stack([transform.restore(frame)[0] for frame in frames])
            yield episode

    def _play(self) -> Iterator[Columns]:
        setup, state_sizes = self.setup, set()

        def record(obs: np.ndarray, info: Info) -> dict[str, Any]:
            row = {column: info[key] for column, key in _TRUTH.items() if key in info}
            if "state" in info:
                row["states"] = _numbers(info["state"])
            state_sizes.add(len(row.get("states", [])))
            if len(state_sizes) > 1:
                raise InputError(
                    'info["state"] must be there, at one size, on reset and on every step.'
                )
            given = info["adapter"]["input"] if setup.adapter else obs
            return row | {"frames": obs, "unrepaired": resize_frames(given[None], obs.shape[:2])[0]}

        driver = bare_policy(self.driver or self.policy)
        if isinstance(driver, RandomPolicy):
            driver = RandomPolicy(setup.actions.space)
        make_env = setup.env_factory(state=True, masks=setup.config.swaps_background)
        count = len(NOISE_STRENGTHS) if setup.task.lightweight else 1
        options = {"transforms": setup.transforms(trace=True), "record": record}
        options["max_steps"] = self.episode_steps
        with open_envs(make_env, count, workers=0) as envs:
            for episode in noisy_episodes(envs, driver, self.seed, "probe", **options):
                yield episode.columns()


def _numbers(state: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        if np.isfinite(numbers := np.ravel(state).astype(np.float32)).all():
            return numbers
    raise InputError(f'info["state"] must be an array of finite numbers; got {state!r:.80}.')
