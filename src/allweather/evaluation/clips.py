"""Side-by-side clips of one episode, in each condition."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from allweather.core.pictures import banner, grid, panel
from allweather.corruptions.suites import get_suite
from allweather.evaluation.protocol import Condition, Protocol
from allweather.rollout.runner import Columns, Info


class Footage(NamedTuple):
    """The start of an episode: its `frames`, `captions` and `rewards`, and their rate."""

    columns: Columns
    fps: float
    episode: int


def film(protocol: Protocol, condition: Condition, steps: int, number: int = 0) -> Footage:
    """Runs the first `steps` of an episode, keeping the frames that the camera gave."""

    def record(obs: np.ndarray, info: Info) -> dict[str, Any]:
        severity = f" {info['severity']:.2f}" if info["severity"] else ""
        names = info["corruption"].split("+")
        if len(names) > 1 and get_suite(condition.suite).scene:
            del names[0]  # the change of scene is plain to see, and captions are short
        return {"frames": obs, "captions": "+".join(names) + severity}

    (episode,) = protocol.run(condition, [number], record=record, max_steps=steps)
    return Footage(episode.columns(), protocol.make_env(condition).metadata["render_fps"], number)


def comparison(protocol: Protocol, suite: str, clean: Footage, steps: int) -> Iterator[np.ndarray]:
    """Yields pictures: above, the policy in each condition; below, the adapter at work."""
    runs = {"Clean": clean.columns}
    if suite != "clean":
        runs[f"Under {suite}"] = film(
            protocol, protocol.condition(suite), steps, clean.episode
        ).columns
    if adapter := protocol.adapter:
        behind = film(protocol, protocol.condition(suite, True), steps, clean.episode).columns
        runs[f"Under {suite}, with the adapter"] = behind
        outputs = adapter.outputs(behind["frames"])
    # Four small panels and their gaps span the three large ones.
    large, small = 226, 168
    for t in range(min(len(run["frames"]) for run in runs.values())):
        earned = [
            f"{run['captions'][t]}, return {run['rewards'][: t + 1].sum():.0f}"
            for run in runs.values()
        ]
        rows = [
            [banner(title, large) for title in runs],
            [
                panel(run["frames"][t], text, large)
                for run, text in zip(runs.values(), earned, strict=True)
            ],
        ]
        if adapter:
            rows.append(
                [
                    panel(behind["frames"][t], f"Input: {behind['captions'][t]}", small),
                    panel(outputs.restored[t], "Repaired", small),
                    panel(outputs.mask[t], "Mask", small),
                    panel(getattr(outputs, adapter.output)[t], "What the policy sees", small),
                ]
            )
        yield grid(rows)
