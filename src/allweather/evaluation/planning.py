"""From a user's arguments to a `Protocol`, with all that does not match refused or flagged."""

import logging
from collections.abc import Sequence
from typing import get_args

from allweather.adapter.runtime import Adapter, Output
from allweather.core.errors import InputError, check_choice
from allweather.core.files import StrPath
from allweather.corruptions.suites import get_suite
from allweather.envs.external.task import OwnTask, TaskSource, name_of, resolve_task
from allweather.envs.simulator import RenderMode, Scene
from allweather.envs.tasks import task_clips
from allweather.evaluation.protocol import Protocol
from allweather.evaluation.statistics import Metric
from allweather.media.frames import check_size
from allweather.policies.load import PolicySource, load_policy, policy_warnings

log = logging.getLogger(__name__)


def output_for(scene: Scene) -> Output:
    """The adapter's output that suits a policy trained on `scene`."""
    return "foreground" if scene == "foreground" else "restored"


def plan(
    task: TaskSource,
    policy: PolicySource,
    adapter: StrPath | Adapter | None,
    *,
    scene: Scene | None = None,
    size: int | None = None,
    render: RenderMode = "fast",
    seed: int = 0,
    device: str = "auto",
    fixed_pixels: bool = False,
    suites: Sequence[str] = (),
    backgrounds: StrPath | None = None,
    split: str = "test",
    vecnormalize: StrPath | None = None,
    adapter_output: Output | None = None,
    metric: Metric = "return",
) -> Protocol:
    """Loads a policy and an adapter, picks the scenes, and refuses or flags what does not match."""
    check_choice("metric", metric, get_args(Metric))
    task = resolve_task(task)
    name, own = name_of(task), task if isinstance(task, OwnTask) else None
    # The policy comes first, as its module may register a suite.
    loaded = load_policy(policy, task, device, vecnormalize)
    clips = task_clips(name, suites, backgrounds, split)
    spec = loaded.spec
    if size is not None and spec.size and check_size(size) != check_size(spec.size):
        raise InputError(f"The policy takes frames of size {spec.size}. Leave `size` out.")
    if own and scene not in (None, "full"):
        raise InputError(f"{name} has only the scene that it draws. Leave `scene` out.")
    if not own and metric == "success" and not name.startswith("robosuite-"):
        raise InputError(f"{name} has no notion of success. Leave `metric` out.")
    if adapter_output and adapter is None:
        raise InputError("`adapter_output` needs an adapter. Name one, or leave it out.")
    chosen = adapter.output if isinstance(adapter, Adapter) and adapter.output_was_chosen else None
    chosen = adapter_output or chosen
    own_scene = spec.scene or ("foreground" if _cuts_out(chosen) and not own else scene or "full")
    if adapter is not None and not spec.scene and own_scene == "foreground":
        log.info("The policy names no scene, so it is taken to be made for the foreground one.")
    adapted_scene, doubts = scene or "full", []
    if adapter is None:
        bare_scene = seen = "full" if own else scene or own_scene
    else:
        if not isinstance(adapter, Adapter):
            adapter = Adapter.load(adapter, device=device, task=name)
        adapter = adapter.with_output(chosen or output_for(own_scene))
        bare_scene = "full" if own else own_scene
        seen = "foreground" if _cuts_out(adapter.output) else adapted_scene
        doubts += adapter.warnings(name, adapted_scene)
    doubts += policy_warnings(loaded, name)
    if seen != own_scene:
        doubts.append(
            f"The policy was trained on the {own_scene} scene and will see the {seen} one. "
            "To score it on its own, set neither the scene nor the adapter's output."
        )
    own_sizes = {get_suite(suite).size for suite in suites if suite != "clean"}
    side = own_sizes.pop() if size is None and len(own_sizes) == 1 else size
    frame_size = spec.size or (None if side is None else check_size(side))
    if own:
        own = own.sized(size, frame_size)
        frame_size = own.frame_size
        if own.survey.limit is None:
            doubts.append(
                f"{name} declares no time limit, so episodes are cut off after {own.max_steps} "
                "steps. Choose another limit with --max-steps."
            )
    for suite in map(get_suite, suites):
        if suite.size and frame_size != check_size(suite.size):
            doubts.append(
                f"{suite.name} is defined for frames of {suite.size} px, and these are of another "
                "size, which changes how strong it is."
            )
    if clips and split == "train":
        doubts.append("These are the training clips, so the scores say nothing of unseen ones.")
    protocol = Protocol(
        name,
        loaded,
        adapter,
        bare_scene,
        adapted_scene,
        frame_size,
        render,
        fixed_pixels,
        clips,
        seed,
        tuple(doubts),
        own,
    )
    _try_out(protocol, suites, metric)
    for doubt in doubts:
        log.warning("%s", doubt)
    return protocol


def _cuts_out(output: Output | None) -> bool:
    return output in ("foreground", "masked")


def _try_out(protocol: Protocol, suites: Sequence[str], metric: Metric) -> None:
    """One step shows a bad scene, size, clip or operator, or a policy that does not fit."""
    clean = protocol.condition("clean")
    with protocol.make_env(clean) as env:
        protocol.policy.check_spaces(env.observation_space, env.action_space)
    for condition in dict.fromkeys([*protocol.conditions([]), *map(protocol.condition, suites)]):
        list(protocol.run(condition, [0], max_steps=1))
    # Success may be told only at the end.
    if metric == "success" and [e.success for e in protocol.run(clean, [0])] == [None]:
        raise InputError(
            f"{protocol.task} puts neither `is_success` nor `success` in its info. Add one, or "
            "leave `metric` out."
        )
