"""`probe`: what an agent's latents know of the state, the distractor and the corruption."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from allweather.adapter.runtime import Adapter
from allweather.agents.controller import Controller, WorldModel
from allweather.core import files
from allweather.core.errors import check_int
from allweather.core.files import StrPath
from allweather.core.progress import progress
from allweather.core.provenance import cpu_name, provenance
from allweather.core.seeds import derive_seed
from allweather.corruptions.backgrounds import THUMBNAIL
from allweather.envs.external.task import TaskSource
from allweather.evaluation import probes
from allweather.reporting.probe_page import write_probe_report
from allweather.rollout.runner import Columns
from allweather.workflows.probe_episodes import Subject

log = logging.getLogger(__name__)

FORMAT = 1
OUTPUTS = ("probe.json", "probe-config.json", "report.html", "picture.png", "clip.webp")
MAX_FRAMES = 200_000
PIXEL_CELLS, SHOWN_STEPS = 16, 100


def probe(
    run: StrPath,
    out: StrPath = "probe",
    *,
    suite: str | None = None,
    adapter: StrPath | Adapter | None = None,
    policy: str | None = None,
    data: StrPath | None = None,
    frames: int = 10_000,
    episode_steps: int = 100,
    baselines: bool = False,
    backgrounds: StrPath | None = None,
    seed: int = 0,
    task: TaskSource | None = None,
    overwrite: bool = False,
    **env_options: Any,
) -> dict[str, dict[str, float]]:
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
    check_int("frames", frames, 1, MAX_FRAMES)
    check_int("episode_steps", episode_steps, 1)
    check_int("seed", seed, 0)
    folder = Path(out)
    for name in OUTPUTS:
        files.check_replaceable(folder / name, overwrite)
    subject = Subject(run, task, env_options, suite, adapter, policy, data, backgrounds)
    episodes = subject.episodes(frames, episode_steps, seed)
    targets, notes = _targets(episodes, subject)
    notes += subject.doubts(episodes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "probe"))
        latents = _latents(subject.net, episodes) if subject.net else {}
        views = _views(subject.net, episodes[-1])
        if not latents:
            notes.append(
                f"{subject.agent} has no latent, so its frames' pixels are probed instead."
            )
        elif baselines and subject.net:
            fresh = _latents(subject.net.fresh(), episodes)
            latents |= {f"untrained {name}": values for name, values in fresh.items()}
    if baselines or not latents:
        latents["pixels"] = [probes.thumbnails(e["frames"], None, PIXEL_CELLS) for e in episodes]
    for note in notes:
        log.warning("%s", note)
    scores = _scores(latents, targets)
    files.make_folder(folder)
    config = subject.describe() | {"frames": frames, "episode_steps": episode_steps, "seed": seed}
    record = {"format": FORMAT, "config": config, "provenance": provenance(cpu_name(), seed=seed)}
    files.write_json(folder / "probe-config.json", record)
    files.write_json(folder / "probe.json", scores)
    write_probe_report(folder, scores, views, subject.facts(episodes, seed), notes)
    log.info("Saved %s.", folder / "report.html")
    return scores


def _targets(
    episodes: Sequence[Columns], subject: Subject
) -> tuple[dict[str, probes.Episodes], list[str]]:
    """Returns the targets that these episodes have, and a note on each that they should have."""
    targets: dict[str, probes.Episodes] = {}
    known, notes = episodes[0].keys(), []
    if "states" in known:
        positions = subject.positions()
        targets["state"] = [e["states"][:, positions] for e in episodes]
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
    elif subject.shows_video and "masks" in known:
        rest = [probes.thumbnails(e["unrepaired"], e["masks"], THUMBNAIL) for e in episodes]
        targets["distractor"] = probes.components(rest)
    modes = np.unique(np.concatenate([e.get("audit_mode", []) for e in episodes]))
    if len(modes) > 1:
        targets["mode"] = [modes.searchsorted(e["audit_mode"]) for e in episodes]
    return targets, notes


def _inputs(episode: Columns, steps: int | None = None) -> list[torch.Tensor]:
    return [torch.from_numpy(episode[name][None, :steps]) for name in ("frames", "actions")]


@torch.no_grad()
def _latents(net: Controller, episodes: Sequence[Columns]) -> dict[str, list[np.ndarray]]:
    latents: dict[str, list[np.ndarray]] = {}
    with progress("Reading the latents", len(episodes)) as bar:
        for number, episode in enumerate(episodes, start=1):
            for name, values in net.beliefs(*_inputs(episode)).items():
                latents.setdefault(name, []).append(values[0].numpy())
            bar.update(number)
    return latents


def _scores(
    latents: dict[str, list[np.ndarray]], targets: dict[str, probes.Episodes]
) -> dict[str, dict[str, float]]:
    scores = {}
    with progress("Fitting the probes", len(latents)) as bar:
        for name, features in latents.items():
            scores[name] = {key: probes.score(features, truth) for key, truth in targets.items()}
            bar.update(len(scores))
    return scores | {"chance": {key: probes.chance(truth) for key, truth in targets.items()}}


@torch.no_grad()
def _views(net: Controller | None, episode: Columns) -> dict[str, np.ndarray]:
    drawn = net.redraw(*_inputs(episode, SHOWN_STEPS)) if isinstance(net, WorldModel) else {}
    views = {name: (255 * pictures[0]).round().byte().numpy() for name, pictures in drawn.items()}
    return {"observation": episode["frames"][:SHOWN_STEPS], **views}
