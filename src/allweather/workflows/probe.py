"""`probe`: what an agent's latents know of the state, the distractor and the corruption."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval

from allweather.adapter.runtime import Adapter, output_for
from allweather.agents.controller import Controller, ControllerPolicy, WorldModel
from allweather.agents.setup import Setup
from allweather.compute.weights import Weights, weights_file
from allweather.core import files
from allweather.core.bounds import Count, Natural, checked
from allweather.core.errors import InputError
from allweather.core.files import StrPath, locked_folder
from allweather.core.machine import check_fits, cpu_name
from allweather.core.progress import progress
from allweather.core.provenance import provenance
from allweather.core.runs import REPORT
from allweather.core.seeds import derive_seed
from allweather.corruptions.backgrounds import THUMBNAIL
from allweather.corruptions.suites import get_suite, stored_suite
from allweather.data.episodes import StoredEpisodes
from allweather.envs.make import TaskSource, find_task
from allweather.envs.task import EnvConfig, task_clips
from allweather.evaluation import probes
from allweather.media.frames import resize_frames
from allweather.policies.load import load_policy, policy_warnings, trained_task
from allweather.reporting.probes import FORMAT, write_probe_page, write_views
from allweather.rollout.interface import InterfacedPolicy, bare_policy
from allweather.rollout.policy import Policy, RandomPolicy
from allweather.rollout.runner import NOISE_STRENGTHS, Columns, Info, noisy_episodes
from allweather.rollout.workers import open_envs
from allweather.workflows.command import command

log = logging.getLogger(__name__)

STEADY_EPISODES = 10
# The columns that come straight from `info`.
_TRUTH = {
    "masks": "mask",
    "distractors": "distractor",
    "backgrounds": "background",
    "audit_mode": "corruption",
    "clip": "clip",
}
OUTPUTS = ("probe.json", "probe-config.json", REPORT, "picture.png", "clip.webp")
PIXEL_CELLS, SHOWN_STEPS = 16, 100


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
        rows, held_out = sum(len(e["frames"]) for e in episodes), len(probes.split(episodes)[1])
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
        known, held_out = probes.split(episodes)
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
                if rows >= self.frames and len(episodes) >= probes.MIN_EPISODES:
                    break
        return episodes

    def _read(self, stored: StoredEpisodes) -> Iterator[Columns]:
        for episode in stored.read(self.setup.task.size):
            frames = episode["unrepaired"] = episode["frames"]
            if self.setup.adapter:
                episode["frames"] = self.setup.adapter.stream()(frames)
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
            given = info["adapter"][setup.task.cameras[0].name]["input"] if setup.adapter else obs
            return row | {"frames": obs, "unrepaired": resize_frames(given[None], obs.shape[:2])[0]}

        driver = bare_policy(self.driver or self.policy)
        if isinstance(driver, RandomPolicy):
            driver = RandomPolicy(setup.actions.space)
        make_env = setup.env_factory(state=True, masks=setup.config.swaps_background)
        count = len(NOISE_STRENGTHS) if setup.task.lightweight else 1
        options: dict[str, Any] = {"transforms": setup.transforms(trace=True), "record": record}
        options["max_steps"] = self.episode_steps
        with open_envs(make_env, count, workers=0) as envs:
            for episode in noisy_episodes(envs, driver, self.seed, "probe", **options):
                yield episode.columns()


def _numbers(state: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        if np.isfinite(numbers := np.ravel(state).astype(np.float32)).all():
            return numbers
    raise InputError(f'info["state"] must be an array of finite numbers; got {state!r:.80}.')


@checked
def resolve(
    run: StrPath,
    out: StrPath = "probe",
    *,
    suite: str | None = None,
    adapter: StrPath | Adapter | None = None,
    policy: str | None = None,
    data: StrPath | None = None,
    frames: Annotated[int, Interval(ge=1, le=200_000)] = 10_000,
    episode_steps: Count = 100,
    baselines: bool = False,
    backgrounds: StrPath | None = None,
    seed: Natural = 0,
    task: TaskSource | None = None,
    overwrite: bool = False,
    **env_options: Any,
) -> Plan:
    """Measures what a trained agent's latents know, and draws what its decoders make of them.

    Args:
        run: A run folder or a policy file.
        out: The folder for probe.json, report.html, picture.png and clip.webp.
        suite: What corrupts the frames. The default is the one that it was trained under.
        adapter: Repairs the frames before the agent sees them.
        policy: What moves, under action noise: random, or a run made for the same frames. The
            default is the agent. With random, every agent is probed on the same episodes.
        data: A file of `collect`, whose episodes are used in place of new ones.
        frames: How many to gather, up to 200,000, in at least 8 episodes.
        episode_steps: Where new episodes are cut off. Those of `data` are whole.
        baselines: Adds rows for the same networks untrained, and for the frames' pixels.
        backgrounds: A folder of clips for a video suite, of which only the test split is used.
        seed: Fixes the episodes and the latents' samples.
        task: The default is the one that it was trained on. A factory must be named again.
        overwrite: Replaces an earlier probe in `out`.
        **env_options: For your own environment, the fields of `EnvOptions`.

    Returns:
        What probe.json holds: `{latent: {target: score}}`, with the chance levels under "chance".
    """
    for name in OUTPUTS:
        files.check_replaceable(Path(out, name), overwrite)
    saved = Weights.load(weights_file(Path(run), "policy"), "policy").config
    agent = load_policy(Path(run), task)
    spec, trained = agent.spec, saved.get("trained", {})
    task = find_task(task or trained_task(agent), env_options)
    interface = agent.interface if isinstance(agent, InterfacedPolicy) else None
    if interface and task.agent_ready:
        raise InputError(f"{run} was trained on an environment of your own. Name that one.")
    if not interface and not task.agent_ready:
        raise InputError(f"{run} was trained on {spec.task}. Leave --task out.")
    stored = None if data is None else StoredEpisodes(data, task.name)
    if stored:
        if suite not in (None, stored.suite) or policy or backgrounds:
            raise InputError("`data` fixes the episodes. Leave out suite, policy, backgrounds.")
        if stored.repeat != spec.action_repeat:
            raise InputError(
                f"{stored.path} has an action repeat of {stored.repeat}, and {agent.name} one of "
                f"{spec.action_repeat}. Collect with a policy that has the agent's."
            )
        if len(stored.lengths) < probes.MIN_EPISODES:
            raise InputError(
                f"A probe needs {probes.MIN_EPISODES} episodes, and {stored.path} has "
                f"{len(stored.lengths)}. Collect more frames, or shorter episodes."
            )
        suite = suite or stored_suite(stored.suite, stored.path)
    suite = suite or stored_suite(trained.get("suite", "clean"), run)
    output = trained.get("adapter_output") or output_for(spec.scene)
    if adapter is not None and not isinstance(adapter, Adapter):
        adapter = Adapter.load(adapter, output, "cpu", task.name)
    config = EnvConfig(
        suite=get_suite(suite),
        scene="full" if adapter else trained.get("scene", spec.scene),
        clips=task_clips(task.name, [suite], backgrounds, "test"),
        fixed_pixels=trained.get("fixed_pixels", False),
    )
    assert spec.size
    setup = Setup.of(task, config, spec.size, spec.action_repeat, adapter)
    agent.check_spaces(setup.task.observation_space, setup.task.action_space)
    driver = load_policy(policy, task) if policy else None
    for key in ("size", "action_repeat", "scene"):
        if driver and (its := getattr(driver.spec, key)) not in (None, getattr(spec, key)):
            raise InputError(
                f"The policy {driver.name} has the {key} {its}, and {run} {getattr(spec, key)}. "
                "Record its episodes with `allweather collect`, and pass --data."
            )
    check_fits("The episodes", 7 * frames * math.prod(spec.size), "Lower --frames.")
    setup = dataclasses.replace(setup, interface=interface)
    settings = Path(out), frames, episode_steps, baselines, seed
    return Plan(saved["agent"], agent, trained, setup, driver, stored, *settings)


def run(plan: Plan) -> dict[str, dict[str, float]]:
    with locked_folder(plan.out):
        return _probe(plan)


def _probe(plan: Plan) -> dict[str, dict[str, float]]:
    inner, folder, seed = bare_policy(plan.policy), plan.out, plan.seed
    net = inner.net if isinstance(inner, ControllerPolicy) else None
    episodes = plan.episodes()
    targets, notes = _targets(episodes, plan.setup)
    notes += plan.warnings(episodes)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "probe"))
        latents = _latents(net, episodes) if net else {}
        views = {"observation": episodes[-1]["frames"][:SHOWN_STEPS]}
        if isinstance(net, WorldModel):
            for name, pictures in net.redraw(*_inputs(episodes[-1], SHOWN_STEPS)).items():
                views[name] = (255 * pictures[0]).round().byte().numpy()
        if not latents:
            notes.append(f"{plan.agent} has no latent, so its frames' pixels are probed instead.")
        elif plan.baselines and net:
            fresh = _latents(net.fresh(), episodes)
            latents |= {f"untrained {name}": values for name, values in fresh.items()}
    if plan.baselines or not latents:
        latents["pixels"] = [probes.thumbnails(e["frames"], None, PIXEL_CELLS) for e in episodes]
    for note in notes:
        log.warning("%s", note)
    scores = {}
    with progress("Fitting the probes", len(latents)) as bar:
        for name, features in latents.items():
            scores[name] = {key: probes.score(features, truth) for key, truth in targets.items()}
            bar.advance()
    scores["chance"] = {key: probes.chance(truth) for key, truth in targets.items()}
    facts = provenance(cpu_name(), seed=seed)
    page = {"facts": plan.facts(episodes), "notes": notes, "views": list(views)}
    record = {"format": FORMAT, "config": plan.describe(), "provenance": facts, "page": page}
    files.write_json(folder / "probe-config.json", record)
    files.write_json(folder / "probe.json", scores)
    write_views(folder, views)
    log.info("Saved %s.", write_probe_page(folder))
    return scores


probe = command(resolve, run)


def _targets(
    episodes: Sequence[Columns], setup: Setup
) -> tuple[dict[str, probes.Episodes], list[str]]:
    """Returns the targets that these episodes have, and a note on each that they should have."""
    targets: dict[str, probes.Episodes] = {}
    known, notes = episodes[0].keys(), []
    if "states" in known:
        shown = setup.task.positions if setup.task.has_state else slice(None)
        targets["state"] = [e["states"][:, shown] for e in episodes]
    else:
        notes.append(
            "This environment does not expose its state, so that is not probed. To have it "
            'probed, put its positions in info["state"].'
        )
    if "distractors" in known:
        # Objects that look alike have no order but that of their coordinates.
        targets["distractor"] = [
            np.sort(e["distractors"], axis=1).reshape(len(e["frames"]), -1) for e in episodes
        ]
    elif "backgrounds" in known:
        targets["distractor"] = probes.components([e["backgrounds"] for e in episodes])
    elif setup.config.swaps_background and "masks" in known:
        rest = [probes.thumbnails(e["unrepaired"], e["masks"], THUMBNAIL) for e in episodes]
        targets["distractor"] = probes.components(rest)
    modes = np.unique(np.concatenate([e.get("audit_mode", []) for e in episodes]))
    if len(modes) > 1:
        targets["mode"] = [modes.searchsorted(e["audit_mode"]) for e in episodes]
    return targets, notes


def _inputs(episode: Columns, steps: int | None = None) -> list[torch.Tensor]:
    return [torch.from_numpy(episode[name][None, :steps]) for name in ("frames", "actions")]


def _latents(net: Controller, episodes: Sequence[Columns]) -> dict[str, list[np.ndarray]]:
    latents: dict[str, list[np.ndarray]] = {}
    with progress("Reading the latents", len(episodes)) as bar:
        for episode in episodes:
            for name, values in net.beliefs(*_inputs(episode)).items():
                latents.setdefault(name, []).append(values[0].numpy())
            bar.advance()
    return latents
