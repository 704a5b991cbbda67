"""From a user's arguments to a `Protocol`, with all that does not match refused or flagged."""

import dataclasses
import logging
from collections.abc import Sequence

from allweather.adapter.runtime import Adapter, open_adapter, output_for
from allweather.core.files import StrPath
from allweather.corruptions.suites import get_suite
from allweather.envs.simulator import Scene
from allweather.envs.task import EnvConfig, Task
from allweather.evaluation.protocol import Protocol
from allweather.media.frames import check_size
from allweather.policies.load import PolicySource, load_policy, policy_warnings, suit_policy

log = logging.getLogger(__name__)


def plan_protocol(
    task: Task,
    policy: PolicySource,
    adapter: StrPath | Adapter | None,
    config: EnvConfig | None = None,
    *,
    suites: Sequence[str] = (),
    scene: Scene | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> Protocol:
    """Picks the scenes for a policy and an adapter, and refuses or flags what does not match."""
    policy = load_policy(policy, task, device)
    config = dataclasses.replace(config or EnvConfig(), scene=scene or "full")
    sides = {get_suite(suite).size for suite in suites if suite != "clean"}
    task, config = suit_policy(policy, task, config, sides.pop() if len(sides) == 1 else None)
    adapter = open_adapter(adapter, None, device, task.name)
    trained_on = policy.spec.scene or config.scene
    seen = bare_scene = scene or (trained_on if trained_on in task.scenes else "full")
    warnings = []
    if adapter:
        if not adapter.output_was_chosen:
            adapter = adapter.with_output(output_for(trained_on))
        seen = config.scene if adapter.output == "restored" else "foreground"
        if not policy.spec.scene and seen == "foreground" and seen in task.scenes:
            log.info("The policy names no scene, so it is taken to be made for the foreground one.")
            trained_on = seen
        bare_scene = trained_on if trained_on in task.scenes else "full"
        warnings += adapter.warnings(task.name, config.scene)
    warnings += policy_warnings(policy, task.name)
    if seen != trained_on:
        warnings.append(
            f"The policy was trained on the {trained_on} scene and will see the {seen} one. "
            "To score it on its own, set neither the scene nor the adapter's output."
        )
    warnings += task.warnings
    for suite in map(get_suite, suites):
        if suite.size and task.size != check_size(suite.size):
            warnings.append(
                f"{suite.name} is defined for frames of {suite.size} px, and these are of another "
                "size, which changes how strong it is."
            )
    if config.clips and config.clips.split == "train":
        warnings.append("These are the training clips, so the scores say nothing of unseen ones.")
    bare = dataclasses.replace(config, scene=bare_scene)
    return Protocol(task, bare, policy, adapter, config.scene, seed, tuple(warnings))
