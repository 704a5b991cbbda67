"""Side-by-side clips of one episode, in each condition."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from allweather.corruptions.suites import get_suite
from allweather.evaluation.protocol import Condition, Protocol
from allweather.media.panels import banner, grid, panel
from allweather.rollout.runner import Columns, Info


class Footage(NamedTuple):
    """The start of an episode: `frames`, `captions`, `corruptions`, `rewards`, and their rate."""

    columns: Columns
    fps: float
    episode: int


def film(protocol: Protocol, condition: Condition, steps: int, number: int = 0) -> Footage:
    """Runs the first `steps` of an episode, keeping the frames that the first camera gave."""
    camera = protocol.camera

    def record(obs: Any, info: Info) -> dict[str, Any]:
        corruption, severity = info["corruption"], info["severity"]
        if camera and isinstance(corruption, dict):
            corruption, severity = corruption[camera.name], severity[camera.name]
        names = corruption.split("+")
        if len(names) > 1 and get_suite(condition.suite).scene:
            del names[0]  # the change of scene is plain to see, and captions are short
        return {
            "frames": camera.read(obs)[-1] if camera else obs,
            "captions": "+".join(names) + (f" {severity:.2f}" if severity else ""),
            "corruptions": corruption,
        }

    (episode,) = protocol.run(condition, [number], record=record, max_steps=steps)
    own = protocol.own
    fps = own.survey.fps if own else protocol.make_env(condition).metadata["render_fps"]
    return Footage(episode.columns(), fps, number)


class Comparison:
    """One episode in each condition. Iterating gives its pictures.

    Attributes:
        runs: The footage of each condition, by title.
        behind: That of the condition with the adapter, or else of the last.
        outputs: What the adapter, if there is one, made of those frames.
    """

    def __init__(self, protocol: Protocol, suite: str, clean: Footage, steps: int) -> None:
        conditions = {} if suite == "clean" else {f"Under {suite}": protocol.condition(suite)}
        if protocol.adapter:
            conditions[f"Under {suite}, with the adapter"] = protocol.condition(suite, True)
        self.runs = {"Clean": clean.columns} | {
            title: film(protocol, condition, steps, clean.episode).columns
            for title, condition in conditions.items()
        }
        *_, self.behind = self.runs.values()
        self.outputs = protocol.adapter.outputs(self.behind["frames"]) if protocol.adapter else None

    def __len__(self) -> int:
        return max(len(run["frames"]) for run in self.runs.values())

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.picture, range(len(self)))

    def picture(self, step: int) -> np.ndarray:
        """Above, the policy in each condition; below, the adapter. An ended run stands still."""
        large, panels = 226, []
        for run in self.runs.values():
            t = min(step, len(run["frames"]) - 1)
            state = run["captions"][t] if t == step else "ended"
            text = f"{state}, return {run['rewards'][: t + 1].sum():.0f}"
            panels.append(panel(run["frames"][t], text, large))
        rows = [[banner(title, large) for title in self.runs], panels]
        return grid(rows + self._adapter_row(min(step, len(self.behind["frames"]) - 1)))

    def _adapter_row(self, t: int) -> list[list[np.ndarray]]:
        if (outputs := self.outputs) is None:
            return []
        shown = {f"Input: {self.behind['captions'][t]}": self.behind["frames"][t]}
        if outputs.mask is not None:
            shown |= {"Repaired": outputs.restored[t], "Mask": outputs.mask[t]}
        shown["What the policy sees"] = outputs.seen[t]
        # Four small panels and their gaps span the three large ones.
        width = 168 if len(shown) == 4 else 226
        return [[panel(image, text, width) for text, image in shown.items()]]
