"""FTR as it acts: segment, select, track, and show the frozen DrQ-v2 what was chosen."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from allweather.agents import drqv2
from allweather.agents.base import stored_spec
from allweather.agents.blocks import to_channels
from allweather.agents.controller import check_frame_size
from allweather.agents.ftr import plugins
from allweather.agents.ftr.sam2 import Sam2
from allweather.agents.ftr.segments import Tracker, candidates, colour_segments, track_colours
from allweather.agents.ftr.selector import Selector, is_filled
from allweather.agents.ftr.settings import Settings
from allweather.agents.pixel import stored_settings
from allweather.compute.weights import Weights
from allweather.core.imports import wrap_user_errors
from allweather.media.frames import Size
from allweather.rollout.interface import Actions
from allweather.rollout.policy import Policy, PolicySpec, Rngs
from allweather.rollout.runner import Info


class Net(nn.Module):
    """The frozen policy and the selector. `base` is the config of the former's file."""

    def __init__(self, settings: Any, size: Size, base: dict[str, Any]) -> None:
        super().__init__()
        self.base_config = base
        base_settings = stored_settings(drqv2.Settings(), base["settings"])
        self.base = drqv2.Net(base_settings, size, Actions(**base["actions"])).requires_grad_(False)
        self.selector = Selector(size, settings.channels, settings.width)


class Decision(NamedTuple):
    """One selection, at the episode's agent step `step`. `choice` is p with its noise."""

    step: int
    frame: np.ndarray
    info: Info
    masks: np.ndarray
    p: Tensor
    choice: Tensor
    value: Tensor


@dataclass
class Following:
    """An episode's state. The lists are stacks, whose oldest entry is first.

    Attributes:
        shown: The frames as the frozen policy sees them.
        left: Steps until the next selection.
    """

    frames: list[np.ndarray]
    infos: list[Info]
    shown: list[np.ndarray] = field(default_factory=list)
    tracker: Tracker | None = None
    step: int = 0
    left: int = 0


def open_segmenter(settings: Any, device: torch.device, trusted: bool) -> Callable[..., Any]:
    if settings.segmenter == "sam2":
        return Sam2(points=settings.points, device=device)
    if settings.segmenter == "colour":
        return colour_segments
    return plugins.find("segmenter", settings.segmenter, trusted)


class FtrPolicy(Policy):
    """With `explore`, it chooses and acts with noise, and keeps each episode's `decisions`."""

    def __init__(
        self,
        net: Net,
        settings: Any,
        spec: PolicySpec,
        segmenter: Callable[..., Any],
        explore: bool = False,
    ) -> None:
        self.net = net
        self.settings = settings
        self.spec = spec
        self.note = "oracle labels" if settings.labeller == "oracle" else None
        self.decisions: dict[int, list[Decision]] = {}
        self._segmenter = segmenter
        self._explore = explore
        self._infos: Sequence[Info] = ()

    @classmethod
    def load(cls, weights: Weights, device: torch.device) -> "FtrPolicy":
        """Rebuilds the policy from what the learner exported."""
        spec = stored_spec(weights)
        assert spec.size
        settings = stored_settings(Settings(areas=(1, 1)), weights.config["settings"])
        with torch.random.fork_rng(devices=[]):
            net = Net(settings, spec.size, weights.config["base"])
            segmenter = open_segmenter(settings, device, trusted=False)
        weights.fill(net)
        policy = cls(net.to(device).eval(), settings, spec, segmenter)
        policy.note = weights.config["note"]
        return policy

    def read(self, obs: Any, infos: Sequence[Info]) -> Any:
        self._infos = infos if self._explore else ()  # only a labeller may see them
        return obs

    @torch.no_grad()
    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        check_frame_size(obs, self.spec)
        infos = self._infos or [{}] * len(obs)
        stack = self.spec.stack
        state = state or [
            Following([o] * stack, [i] * stack) for o, i in zip(obs, infos, strict=True)
        ]
        state = [
            self._see(member, before, obs[member], infos[member], rng[member])
            for member, before in enumerate(state)
        ]
        actions = np.stack([self._act(episode.shown) for episode in state])
        if self._explore:
            noise = np.stack([stream.standard_normal(actions.shape[1]) for stream in rng])
            actions = (actions + self.settings.action_noise * noise).clip(-1, 1)
        return actions.astype(np.float32), state

    def _see(
        self,
        member: int,
        before: Following,
        frame: np.ndarray,
        info: Info,
        rng: np.random.Generator,
    ) -> Following:
        frame = frame.copy()
        now = dataclasses.replace(
            before, frames=[*before.frames[1:], frame], infos=[*before.infos[1:], info]
        )
        with wrap_user_errors(f"The segmenter {self.settings.segmenter}"):
            if now.left and now.tracker:
                now.shown = [*now.shown[1:], frame * now.tracker(frame)[..., None]]
            else:
                self._select(member, now, rng)
        now.step += 1
        now.left -= 1
        return now

    def _select(self, member: int, now: Following, rng: np.random.Generator) -> None:
        """Chooses on the stack's oldest frame, and follows through the rest with a new tracker."""
        cfg, (oldest, *newer) = self.settings, now.frames
        masks = candidates(self._segmenter(oldest), oldest.shape[:2], cfg.areas, cfg.segments)
        inputs = [self._to_tensor(array[None]) for array in (oldest, masks)]
        (p,), (value,) = self.net.selector(*inputs)
        choice = p
        if self._explore:
            choice = p + cfg.choice_noise * p.new_tensor(rng.standard_normal(len(p)))
            decision = Decision(now.step, oldest, now.infos[0], masks, p, choice, value)
            self.decisions.setdefault(member, []).append(decision)
        chosen = masks[((choice >= 0.5) & is_filled(inputs[1])[0]).cpu().numpy()]
        if not len(chosen):
            now.shown, now.tracker, now.left = now.frames, None, 1
            return
        follow = getattr(self._segmenter, "track", track_colours)(oldest, chosen)
        now.tracker = lambda frame: np.asarray(follow(frame), bool).reshape(frame.shape[:2])
        unions = [chosen.any(0), *map(now.tracker, newer)]
        now.shown = [f * union[..., None] for f, union in zip(now.frames, unions, strict=True)]
        now.left = cfg.interval

    def _act(self, shown: Sequence[np.ndarray]) -> np.ndarray:
        base = self.net.base
        features = base.encode(to_channels(self._to_tensor(np.stack(shown)[None])))
        return base.actor(features)[0].cpu().numpy()

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.net.base.agent_steps.device)
