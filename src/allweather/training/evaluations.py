"""The conditions of a run's periodic evaluation, where they are not those of its training."""

import dataclasses
from collections.abc import Sequence

from allweather.adapter.runtime import Adapter, output_for
from allweather.agents.setup import Setup
from allweather.core.files import StrPath
from allweather.corruptions.suites import get_suite
from allweather.envs.task import task_clips


def evaluation_setups(
    setup: Setup, suites: Sequence[str], adapter: Adapter | None, backgrounds: StrPath | None
) -> dict[str, Setup]:
    """Returns the run's setup under each suite, with the test clips, and behind `adapter` if any.

    The scenes are those of `evaluate`.
    """
    scene = setup.config.scene
    if adapter and adapter.has_mask:
        scene = "full"
        if not adapter.output_was_chosen:
            adapter = adapter.with_output(output_for(setup.spec.scene))
    clips = task_clips(setup.task.name, suites, backgrounds, "test")
    setups = {}
    for name in suites:
        suite = get_suite(name)
        shown = "full" if suite.scene else scene
        config = dataclasses.replace(setup.config, suite=suite, scene=shown, clips=clips)
        setups[name] = dataclasses.replace(setup, config=config, adapter=adapter or setup.adapter)
    return setups
