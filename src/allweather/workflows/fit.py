"""`fit`: training an adapter on episode files or on recordings."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from annotated_types import Ge, Interval

from allweather.adapter.backends.base import Output
from allweather.adapter.models.generic import GENERIC_MODELS
from allweather.adapter.runtime import output_for
from allweather.compute.devices import pick_device
from allweather.core.bounds import Count, Minutes, Natural, checked
from allweather.core.errors import InputError
from allweather.core.files import StrPath, read_json
from allweather.corruptions.backgrounds import clips_for
from allweather.corruptions.suites import get_suite, suite_names
from allweather.data.datasets.base import Dataset
from allweather.data.datasets.find import find_dataset
from allweather.data.episodes import EpisodeFile
from allweather.fitting.data import DataSpec, open_files
from allweather.fitting.datasets import DatasetSplit
from allweather.fitting.policy.study import Subject
from allweather.fitting.recipe import (
    PRESETS,
    Recipe,
    choose_preset,
    resolve_recipe,
)
from allweather.fitting.recordings import FootageSplit, mask_folder
from allweather.media.frames import MAX_SIDE, MIN_SIDE
from allweather.media.recordings import find_recordings
from allweather.policies.load import TIMEOUT, PolicySource, Seconds, load_policy
from allweather.workflows.command import command
from allweather.workflows.fit_run import Plan, run
from allweather.workflows.score import check_outside
from allweather.wrappers.cameras import Names

CONFIGS = ("config.json", "harden.json")

Data = StrPath | DataSpec | Sequence[StrPath | DataSpec]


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
