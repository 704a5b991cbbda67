"""`fit`: training an adapter on episode files or on recordings."""

import dataclasses
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from annotated_types import Ge, Interval

from allweather.adapter.backends.base import Output
from allweather.adapter.models.generic import GENERIC_MODELS
from allweather.adapter.runtime import FILE_NAME, Adapter, load_weights, output_for
from allweather.compute.devices import describe_device, keep_freed_memory, pick_device, tuned
from allweather.compute.weights import Weights
from allweather.core.bounds import Count, Minutes, Natural, checked
from allweather.core.errors import InputError
from allweather.core.files import StrPath, file_hash, read_json
from allweather.core.provenance import provenance
from allweather.core.runs import open_run
from allweather.corruptions.backgrounds import Clips, clips_for
from allweather.corruptions.suites import get_suite, suite_names
from allweather.data.datasets.base import Dataset
from allweather.data.datasets.find import find_dataset
from allweather.data.episodes import EpisodeFile
from allweather.evaluation.action_shift import ShiftProtocol
from allweather.evaluation.footage import PAGE, SCORES, FootageProtocol, write_scores
from allweather.fitting.batches import build_mix, split_stills
from allweather.fitting.data import DataSpec, load_by_size, load_split, open_files, task_names
from allweather.fitting.datasets import DatasetSplit
from allweather.fitting.generic import GenericFit
from allweather.fitting.loop import train
from allweather.fitting.mending import ExtraLoss, MenderFit
from allweather.fitting.moe import MoeFit
from allweather.fitting.policy.study import Subject
from allweather.fitting.recipe import (
    PRESETS,
    Recipe,
    build_mender,
    choose_preset,
    describe_recipe,
    log_recipe,
    resolve_recipe,
)
from allweather.fitting.recordings import FootageSplit, mask_folder
from allweather.fitting.trainer import Trainer, check_memory
from allweather.fitting.validation import Validation, headline, write_routing
from allweather.media.frames import MAX_SIDE, MIN_SIDE
from allweather.media.recordings import find_recordings
from allweather.policies.load import TIMEOUT, PolicySource, Seconds, load_policy
from allweather.reporting.footage_page import OUTPUTS, write_footage_page
from allweather.workflows.command import command
from allweather.workflows.score import check_outside
from allweather.wrappers.cameras import Names

log = logging.getLogger(__name__)

MAX_CLIPS = 1024
FEATURE_WEIGHT = 4.0
REPLAYED_EPISODES, REPLAYED_STEPS = 4, 50
CONFIGS = ("config.json", "harden.json")

Data = StrPath | DataSpec | Sequence[StrPath | DataSpec]


@dataclass(frozen=True)
class Plan:
    """`source` is None if a `DataSpec` stood for a file, and then it cannot be run."""

    recipe: Recipe
    suites: Sequence[str]
    clips: Clips | None
    minutes: float | None
    output: Output
    seed: int
    device: torch.device
    preset: str
    out: Path
    source: Sequence[EpisodeFile] | FootageSplit | None
    subject: Subject | None = None
    extra_losses: Sequence[ExtraLoss] = ()


@checked
def resolve(
    data: Data | None = None,
    out: StrPath | None = None,
    *,
    videos: StrPath | None = None,
    masks: StrPath | None = None,
    size: Annotated[int, Interval(ge=MIN_SIDE, le=MAX_SIDE)] | None = None,
    max_frames: Annotated[int, Ge(2)] | None = None,
    cameras: Sequence[str] | None = None,
    policy: PolicySource | None = None,
    vecnormalize: StrPath | None = None,
    trust: bool = False,
    chunk: Count | None = None,
    instruction: str | None = None,
    policy_timeout: Seconds = TIMEOUT,
    minutes: Minutes | None = None,
    suites: Sequence[str] = ("vdcs",),
    backgrounds: StrPath | None = None,
    preset: str = "compact",
    output: Output | None = None,
    seed: Natural = 0,
    device: str = "auto",
    **settings: Any,
) -> Plan:
    """Trains an adapter on collected frames or on clean footage. The same call resumes it.

    Args:
        data: Episode files from `collect`, whose frames may differ in size; or one LeRobot,
            robomimic or Minari dataset, which is then taken as `videos` are.
        out: The run folder, for the adapter, `metrics.jsonl` and the picture panels. Required.
        videos: Clean footage, in place of `data`: a video, a frame folder, or a folder of either.
            Whole episodes are held out, and scored in `report.html` and `scores.jsonl`.
        masks: For `videos`: a parallel folder of mask videos or frame folders, or "motion" for a
            fixed camera. Without masks only the repair is trained.
        size: For `videos`: the short side that frames are scaled down to. By default they keep
            their own size, up to a short side of 480.
        max_frames: For `videos`: the most frames to learn from, in runs spread evenly. The default
            is 2000, or fewer where they are large.
        cameras: Those of a dataset. The default is every entry that is plainly a camera.
        policy: The policy to fit for, whose features or actions are then kept, as in `evaluate`.
            It is left as it is.
        vecnormalize: The VecNormalize file of an SB3 zip.
        trust: Lets an SB3 file or a LeRobot checkpoint run code that it names.
        chunk: How many actions of each chunk are used before the policy is asked again.
        instruction: What the policy is told to do, in place of the observation's or the info's.
        policy_timeout: The seconds that a policy server may take to answer.
        minutes: A budget in time for the training, in place of one in steps.
        suites: The corruptions to learn. Clean frames are always among them.
        backgrounds: A folder of clips for video suites, of which only the training split is
            used. The default is generated scenes.
        preset: The shape and the recipe: compact, the Mender; or moe or paper, ACO-MoE. With a
            generic restorer as `model`, paper is its published form.
        output: What the adapter gives unless told otherwise. The default is what the policy
            takes; with none, foreground for a simulator's frames with masks, or else restored.
        seed: Fixes the initial weights, the split and the batches.
        device: auto, cpu, cuda or cuda:N.
        **settings: Departures from the preset, such as `steps` or `experts`.

    Returns:
        The adapter's file.
    """
    if out is None:
        raise InputError("Name the run folder with --out.")
    if (data is None) == (videos is None):
        raise InputError("Give either --data, from `allweather collect`, or --videos.")
    if dataset := _find_dataset(data, videos, cameras):
        if masks is not None:
            raise InputError(f"--masks is for videos, and {dataset.path} is a dataset. Drop it.")
        data, videos = None, dataset.path
    if videos is None and (masks, size, max_frames) != (None, None, None):
        raise InputError("--masks, --size and --max-frames are for --videos. Drop them.")
    if videos is not None:
        settings["foreground_share"] = 0  # footage has only the full scene
    preset = choose_preset(preset, settings | stored_model(Path(out)))
    recipe = resolve_recipe(preset, settings)
    if videos is not None and recipe.model == "mender" and "augment" not in settings:
        recipe = dataclasses.replace(recipe, augment=True)
    if policy is None and (vecnormalize or trust or chunk or instruction):
        raise InputError(
            "--vecnormalize, --trust, --chunk and --instruction are for --policy. Drop them."
        )
    if policy is not None and recipe.model != "mender":
        raise InputError(
            f"{recipe.model} learns from pixels alone. Drop --policy, or use a Mender."
        )
    if minutes is not None and recipe.steps != PRESETS[preset].steps:
        raise InputError("Give the budget in steps or in minutes, not both.")
    out, suites, where = Path(out), suite_names(suites), pick_device(device)

    files, specs = ([], []) if data is None else _open_data(data)
    has_masks = specs[0].has_masks if specs else masks is not None
    is_footage = videos is not None or any("recordings" in file.header for file in files)
    subject = None
    if policy is not None:
        subject = Subject(
            load_policy(
                policy,
                _sole_task(specs),
                device,
                vecnormalize,
                trust=trust,
                chunk=chunk,
                instruction=instruction,
                timeout=policy_timeout,
            )
        )
        output = output or output_for(subject.policy.spec.scene or "full")
    if recipe.model in GENERIC_MODELS:
        if output not in (None, "restored"):
            raise InputError(f"{recipe.model} has no mask, so its only output is restored.")
        output = "restored"
    output = output or ("foreground" if has_masks and not is_footage else "restored")
    if recipe.model == "mender" and recipe.feature_weight is None and is_footage and not subject:
        recipe = dataclasses.replace(recipe, feature_weight=FEATURE_WEIGHT)
    if files and "degraded" in files[0].shapes:
        suites = []
    if not has_masks:  # before any footage is read, which may take long
        fix = "Collect the frames with masks" if specs else "Give --masks, as a folder or as motion"
        _check_without_masks(recipe, suites, output, fix)
    source: Sequence[EpisodeFile] | FootageSplit | None
    source = files if len(files) == len(specs) else None
    if videos is not None:
        if dataset:
            source = DatasetSplit(dataset, size, max_frames, seed)
        else:
            found = find_recordings(Path(videos), mask_folder(masks))
            source = FootageSplit(found, masks, size, max_frames, seed)
        check_outside(out, Path(videos))
        specs = [DataSpec(source.size, has_masks)]
    if recipe.task_heads and not all(spec.task for spec in specs):
        raise InputError("Mask heads for each task need files that name their task.")
    clips = clips_for(suites, backgrounds, "train")
    return Plan(recipe, suites, clips, minutes, output, seed, where, preset, out, source, subject)


def run(plan: Plan) -> Path:
    if plan.source is None:
        raise InputError("A DataSpec only describes frames. Collect them, and give their file.")
    log_recipe(plan.preset, plan.recipe)
    if isinstance(plan.source, FootageSplit):
        return _fit_footage(plan, plan.source)
    if "degraded" in plan.source[0].shapes:
        log.info("These files hold their own corrupted frames, so no suite is applied.")
    return _fit_files(plan, plan.source)


fit = command(resolve, run)


def stored_model(folder: Path) -> dict[str, str]:
    """The network of the run in a folder, which goes on with it whatever compact now stands for."""
    stored = [read_json(path) for name in CONFIGS if (path := folder / name).exists()]
    recipes = [one["config"] for one in stored if one.get("job") in ("fit", "harden")]
    return {"model": recipes[0].get("model", "moe")} if recipes else {}


def _listed(data: Data) -> Sequence[StrPath | DataSpec]:
    return [data] if isinstance(data, str | os.PathLike | DataSpec) else data


def _find_dataset(data: Data | None, videos: StrPath | None, cameras: Names) -> Dataset | None:
    listed = _listed(videos or data or [])
    paths = [Path(item) for item in listed if not isinstance(item, DataSpec)]
    found = [dataset for path in paths if (dataset := find_dataset(path, cameras))]
    if found and len(listed) > 1:
        raise InputError(
            f"{found[0].path} is a robot dataset, which is fitted alone. Drop the rest."
        )
    return found[0] if found else None


def _open_data(data: Data) -> tuple[list[EpisodeFile], list[DataSpec]]:
    """Returns the files that exist, and a description of them and of those to come."""
    listed = _listed(data)
    if not listed:
        raise InputError("Give at least one episode file. `allweather collect` makes one.")
    files = open_files([Path(item) for item in listed if not isinstance(item, DataSpec)])
    specs = [*map(DataSpec.of, files), *(item for item in listed if isinstance(item, DataSpec))]
    if len({spec.has_masks for spec in specs}) > 1:
        raise InputError(
            "These episode files would differ in having masks. Collect them in the same way, or "
            "fit them apart."
        )
    return files, specs


def _sole_task(specs: Sequence[DataSpec]) -> str | None:
    """The task of all the data, if it has one. A file must not be able to name a module."""
    task, *others = {spec.task for spec in specs} or [None]
    return None if others or ":" in str(task) else task


def _check_without_masks(recipe: Recipe, suites: Sequence[str], output: Output, fix: str) -> None:
    """Refuses what means nothing for frames with no masks."""
    if recipe.ablation.endswith("only") or recipe.foreground_weight != 1:
        problem, other = "Ablations of the loss, and foreground_weight, need", "drop the setting"
    elif scenic := [name for name in suites if get_suite(name).scene]:
        problem, other = f"The suite {scenic[0]} needs", "keep to operators, such as vdcs"
    elif output != "restored":
        problem, other = f"The {output} output needs", "choose the output restored"
    else:
        return
    raise InputError(f"{problem} masks, and these frames have none. {fix}, or {other}.")


def _fit_files(plan: Plan, files: Sequence[EpisodeFile]) -> Path:
    """Trains an adapter in the run folder, or resumes it there."""
    recipe, seed, device = plan.recipe, plan.seed, plan.device
    spec, tasks = DataSpec.of(*files), task_names(files)
    check_memory(recipe, spec.size, device, len(tasks))
    started = time.monotonic()
    config = {
        "data": [file_hash(file.path) for file in files],
        "suites": plan.suites,
        "backgrounds": plan.clips and plan.clips.hash,
        "minutes": plan.minutes,
        "output": plan.output,
        "seed": seed,
        **describe_recipe(recipe),
        "batch_size": recipe.batch_size_on(device),
        **_describe_own_suites(plan.suites),
        **({"policy": plan.subject.identify(files)} if plan.subject else {}),
    }
    sources = [file.header.get("provenance") for file in files]
    facts = provenance(describe_device(device), seed=seed, data=sources)
    if recipe.init:
        facts["init"] = load_weights(recipe.init).provenance
    outputs = "metrics.jsonl", FILE_NAME
    with open_run(plan.out, "fit", config, facts, outputs) as folder, tuned(device):
        result = plan.out / FILE_NAME
        if result.exists():
            Weights.load(result, "adapter")  # names a damaged file
            log.info("%s is finished already.", result)
            return result
        log.info("Running on %s.", describe_device(device))
        keep_freed_memory()
        if plan.subject:
            plan, seconds, facts["policy"] = _study(plan, plan.subject, files)
            started += seconds
        fit = _open_fit(plan, files, spec)
        counters = train(fit, folder, plan.minutes, started)
        net, last = fit.trainer.net, folder.logged()[-1]
        if recipe.monitor and not isinstance(fit, GenericFit):
            net.monitor = fit.train_monitor(counters.updates)
        if "experts_by_mode" in last:
            write_routing(plan.out / "experts.png", last["experts_by_mode"])
        shares = {"full": 1 - recipe.foreground_share, "foreground": recipe.foreground_share}
        described = {
            "size": spec.size,
            "output": plan.output,
            "tasks": tasks,
            "masks": spec.has_masks,
            "monitor": recipe.monitor,
            "scenes": [scene for scene, share in shares.items() if share],
            "suites": plan.suites,
            **fit.describe(),
        }
        budget = {
            "updates": counters.updates,
            "seconds": counters.seconds,
            "batch_size": fit.trainer.batch_size,
        }
        facts |= {"budget": budget, "validation": last}
        Weights("adapter", net.state_dict(), described, facts).save(result, half=True)
    log.info("Saved %s: %d updates, %s.", result, counters.updates, headline(last))
    return result


def _study(
    plan: Plan, subject: Subject, files: Sequence[EpisodeFile]
) -> tuple[Plan, float, dict[str, Any]]:
    """Adds the policy's losses, and takes the time off the budget, or it would eat the warm-up."""
    started, minutes = time.monotonic(), plan.minutes
    found = subject.study(files, plan.seed, plan.device, plan.recipe.steps, minutes)
    seconds = time.monotonic() - started
    minutes = minutes and max(minutes - seconds / 60, minutes / 2)
    losses = [*plan.extra_losses, *found.values()]
    plan = dataclasses.replace(plan, minutes=minutes, extra_losses=losses)
    return plan, seconds, {"name": subject.policy.name, "losses": [*found], "seconds": seconds}


def _describe_own_suites(names: Sequence[str]) -> dict[str, str]:
    """Hashes the suites whose file or code may change while their name stays."""
    suites = {name: get_suite(name) for name in names}
    return {
        f"the content of {name}": suite.hash() + suite.code
        for name, suite in suites.items()
        if suite.code or ".toml" in name.lower()
    }


def _open_fit(
    plan: Plan, files: Sequence[EpisodeFile], spec: DataSpec
) -> MenderFit | MoeFit | GenericFit:
    """Loads the frames and the backgrounds, and builds the network."""
    recipe, seed, device, mix = plan.recipe, plan.seed, plan.device, build_mix(plan.suites)
    stills = held_stills = None
    if plan.clips:
        # About a twentieth of a short budget goes to generating backgrounds.
        count = int(100 * plan.minutes if plan.minutes else recipe.steps / 2) + 1
        parts = split_stills(plan.clips, min(count, MAX_CLIPS), spec.size)
        stills, held_stills = (part.to(device) for part in parts)
    if recipe.model == "mender":
        net = build_mender(recipe, seed, spec.size, spec.has_masks)
        by_size = load_by_size(files, seed)
        return MenderFit(
            net,
            recipe,
            mix,
            *by_size,
            seed,
            device,
            plan.output,
            (stills, held_stills),
            plan.extra_losses,
        )
    frames, held_out = load_split(files, seed)
    if recipe.model in GENERIC_MODELS:
        frames = frames.nearest(device)
        return GenericFit(recipe, mix, frames, held_out, seed, device, (stills, held_stills))
    trainer = Trainer(recipe, mix, seed, device, spec.has_masks, len(task_names(files)), stills)
    return MoeFit(trainer, frames.nearest(device), Validation(held_out, trainer, held_stills))


def _fit_footage(plan: Plan, footage: FootageSplit) -> Path:
    """Samples the footage into `frames.h5`, fits on that, and scores the held-out part."""
    check_memory(plan.recipe, footage.size, plan.device)
    log.info("%s", footage.description)
    facts = provenance(describe_device(plan.device), seed=plan.seed)
    out = plan.out
    frames = out / "frames.h5"
    outputs = (frames.name, "config.json", FILE_NAME, *OUTPUTS)
    with open_run(out, "footage", footage.config, facts, outputs, "footage.json"):
        if not frames.exists():
            try:
                footage.write(frames, provenance=facts)
            except InputError:
                if not (out / "config.json").exists():  # the fix may reuse this folder
                    (out / "footage.json").unlink()
                raise
        if not (out / SCORES).exists():
            footage.check_unseen(frames)
        path = _fit_files(plan, open_files([frames]))
        if not all((out / name).exists() for name in (SCORES, PAGE)):
            adapter = Adapter.load(out, "restored", plan.device)
            suites = [name for name in plan.suites if not get_suite(name).scene] or ["vdcs"]
            side, fixed_pixels = footage.side, plan.recipe.fixed_pixels
            protocol = FootageProtocol(
                footage.held_out, adapter, suites, plan.seed, side, fixed_pixels=fixed_pixels
            )
            shifts = _shift_protocol(plan, footage, adapter)
            write_scores(out, protocol.brief(), facts, footage.training, shifts)
        write_footage_page(out)
    return path


def _shift_protocol(plan: Plan, footage: FootageSplit, adapter: Adapter) -> ShiftProtocol | None:
    """A short replay of held-out episodes, if there is a dataset and a policy."""
    if not (plan.subject and isinstance(footage, DatasetSplit) and footage.unseen_episodes):
        return None
    dataset, episodes = footage.dataset, footage.unseen_episodes[:REPLAYED_EPISODES]
    policy, fixed_pixels = plan.subject.policy, plan.recipe.fixed_pixels
    return ShiftProtocol(
        dataset, dataset, policy, adapter, episodes, plan.seed, REPLAYED_STEPS, fixed_pixels
    )
