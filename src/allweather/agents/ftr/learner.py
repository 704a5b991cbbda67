"""How FTR's selector learns: from labels at first, and then by PPO on the task's rewards."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from allweather.agents.base import Batch, Learner, Metrics
from allweather.agents.blocks import lambda_returns
from allweather.agents.ftr import plugins, selector
from allweather.agents.ftr.policy import Decision, FtrPolicy, Net, open_segmenter
from allweather.agents.ftr.segments import oracle_labels
from allweather.agents.setup import Setup
from allweather.compute.weights import Weights
from allweather.core.errors import InputError
from allweather.core.imports import wrap_user_errors
from allweather.rollout.policy import Policy
from allweather.rollout.runner import Episode, Info

MAX_KL = 0.015
MAX_NORM = 5
FIRST_VALUE_WEIGHT, LAST_VALUE_WEIGHT = 10, 0.5


class Rows(nn.Module):
    """The newest `capacity` rows of some columns, as buffers, so that a checkpoint holds them."""

    added: Tensor

    def __init__(self, capacity: int, examples: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.capacity = capacity
        self.register_buffer("added", torch.tensor(0))
        for name, example in examples.items():
            self.register_buffer(name, example.new_zeros(capacity, *example.shape))

    def __len__(self) -> int:
        return min(int(self.added), self.capacity)

    def add(self, **row: Any) -> None:
        for name, value in row.items():
            self.get_buffer(name)[int(self.added) % self.capacity] = torch.as_tensor(value)
        self.added += 1

    def shuffled(self, size: int) -> list[dict[str, Tensor]]:
        """Deals all rows out into batches."""
        columns = {name: column for name, column in self.named_buffers() if name != "added"}
        batches = torch.randperm(len(self)).split(size)
        return [{name: column[rows] for name, column in columns.items()} for rows in batches]


def decision_rewards(rewards: Sequence[float], steps: Sequence[int], interval: int) -> list[float]:
    """The sum of what followed each selection, over `interval`. rewards[t] follows step t."""
    return (np.add.reduceat(rewards, steps) / interval).tolist()


class Ftr(Learner):
    """It learns from its own memory of selections, and the loop calls `update` once for each."""

    def __init__(self, settings: Any, setup: Setup, base: Weights) -> None:
        super().__init__()
        assert setup.spec.size
        self.settings = cfg = settings
        kept = {key: base.config[key] for key in ("settings", "actions")}
        self.net = Net(cfg, setup.spec.size, kept)
        base.fill(self.net.base)
        self._origin = base.provenance
        self.spec = dataclasses.replace(setup.spec, stack=self.net.base.stack)
        seen = {
            "frames": torch.zeros(*setup.spec.size, 3, dtype=torch.uint8),
            "masks": torch.zeros(cfg.segments, *setup.spec.size, dtype=torch.bool),
        }
        labels = {"labels": torch.zeros(cfg.segments, dtype=torch.bool)}
        self.labelled = Rows(cfg.labels_kept, seen | labels)
        choices = {name: torch.zeros(cfg.segments) for name in ("p", "choice")}
        values = {name: torch.zeros(()) for name in ("old_value", "target")}
        in_a_round = cfg.envs * -(-cfg.episode_steps // cfg.interval)
        self.rollout = Rows(cfg.decisions + in_a_round, seen | choices | values)
        self.to(setup.device)
        self.optimizers = [torch.optim.Adam(self.net.selector.parameters(), cfg.rate) for _ in "lp"]
        segmenter = open_segmenter(cfg, setup.device, trusted=True)
        self._policy = FtrPolicy(self.net, cfg, self.spec, segmenter)
        self._explorer = FtrPolicy(self.net, cfg, self.spec, segmenter, explore=True)

    def explorer(self, progress: float, episodes: int) -> Policy:
        self._explorer.decisions.clear()
        self._round_start = self.counters.agent_steps
        self._round_size = episodes
        return self._explorer

    def policy(self) -> Policy:
        return self._policy

    def record(self, obs: np.ndarray, info: Info) -> dict[str, Any]:
        return {}

    def end_episode(self, episode: Episode) -> None:
        cfg = self.settings
        decisions = self._explorer.decisions[episode.index]
        rewards = [row["rewards"] for row in episode.rows[1:]]
        rewards = decision_rewards(rewards, [d.step for d in decisions], cfg.interval)
        # A time limit is bootstrapped through, with the last selection's own value.
        last = decisions[-1].value * (not episode.rows[-1]["terminated"])
        values = torch.stack([*(d.value for d in decisions), last])[None]
        targets = lambda_returns(
            values.new_tensor([[0, *rewards]]),
            torch.full_like(values, cfg.discount),
            values,
            cfg.return_lambda,
        )
        for d, target in zip(decisions, targets[0], strict=True):
            seen = {"frames": d.frame, "masks": d.masks}
            if self._round_start + self._round_size * d.step >= self._label_steps:
                self.rollout.add(**seen, p=d.p, choice=d.choice, old_value=d.value, target=target)
            else:
                self.labelled.add(**seen, labels=self._label(d))

    def update(self, batch: Batch, progress: float) -> Metrics:
        cfg = self.settings
        # From 0 where the labelling ends, to 1 as many steps later.
        steps = self.counters.updates * cfg.interval  # updates count as spread over their round
        handed_over = np.clip(steps / max(self._label_steps, 1) - 1, 0, 1)
        metrics: Metrics = {}
        if len(self.rollout) >= cfg.decisions:
            self.optimizers[1].param_groups[0]["lr"] = float(handed_over) * cfg.rate
            value_weight = np.interp(handed_over, (0, 1), (FIRST_VALUE_WEIGHT, LAST_VALUE_WEIGHT))
            metrics |= self.update_by_ppo(float(value_weight))
        if len(self.labelled) and handed_over < 1:
            self.optimizers[0].param_groups[0]["lr"] = float(1 - handed_over) * cfg.rate
            metrics |= self.update_on_labels()
        return metrics

    def update_on_labels(self) -> Metrics:
        for batch in self.labelled.shuffled(self.settings.minibatch):
            p, _ = self.net.selector(batch["frames"], batch["masks"])
            loss = selector.label_loss(p, batch["labels"])
            self.descend(self.optimizers[0], loss, MAX_NORM)
        return {"label_loss": loss.detach()}

    def update_by_ppo(self, value_weight: float) -> Metrics:
        cfg = self.settings
        self._refresh_choices()
        advantages = self.rollout.get_buffer("target") - self.rollout.get_buffer("old_value")
        std, mean = torch.std_mean(advantages[: len(self.rollout)], correction=0)
        for batch in (b for _ in range(cfg.epochs) for b in self.rollout.shuffled(cfg.minibatch)):
            p, value = self.net.selector(batch["frames"], batch["masks"])
            drawn = batch["choice"], selector.is_filled(batch["masks"]), cfg.choice_noise
            log_ratio = selector.log_prob(p, *drawn) - selector.log_prob(batch["p"], *drawn)
            advantage = (batch["target"] - batch["old_value"] - mean) / (std + 1e-8)
            policy_loss = selector.clipped_policy_loss(log_ratio, advantage)
            value_loss = selector.clipped_value_loss(value, batch["old_value"], batch["target"])
            if (log_ratio.expm1() - log_ratio).mean() > MAX_KL:
                break
            self.descend(self.optimizers[1], policy_loss + value_weight * value_loss, MAX_NORM)
        self.rollout.added.zero_()
        return {"policy_loss": policy_loss.detach(), "value_loss": value_loss.detach()}

    @torch.no_grad()
    def _refresh_choices(self) -> None:
        """Starts PPO's ratios at 1, since the labels may have moved p past its limit on the KL."""
        columns = (self.rollout.get_buffer(name) for name in ("frames", "masks", "p"))
        parts = (column[: len(self.rollout)].split(self.settings.minibatch) for column in columns)
        for frames, masks, p in zip(*parts, strict=True):
            p.copy_(self.net.selector(frames, masks)[0])

    def start_from(self, policy: Weights, checkpoint: Weights | None) -> None:
        policy.part("selector").fill(self.net.selector)
        self._policy.note = self._policy.note or policy.config["note"]

    def export(self) -> Weights:
        config = {
            "spec": dataclasses.asdict(self.spec),
            "settings": dataclasses.asdict(self.settings),
            "base": self.net.base_config,
            "note": self._policy.note,
        }
        return Weights("policy", self.net.state_dict(), config, {"base": self._origin})

    @property
    def _label_steps(self) -> int:
        return 0 if self.settings.labeller == "none" else self.settings.label_steps

    def _label(self, decision: Decision) -> Tensor:
        """Asks the labeller about the segments that are not padding."""
        name = self.settings.labeller
        labeller = oracle_labels if name == "oracle" else plugins.find("labeller", name, True)
        filled = np.asarray(decision.masks.any((1, 2)))
        labels = np.zeros(len(filled), bool)
        if filled.any():
            with wrap_user_errors(f"The labeller {name}"):
                given = np.asarray(labeller(decision.frame, decision.masks[filled], decision.info))
            if given.shape != (filled.sum(),):
                raise InputError(
                    f"The labeller {name} must return true or false for each of {filled.sum()} "
                    f"masks; got the shape {given.shape}."
                )
            labels[filled] = given
        flips = torch.rand(len(labels)) < self.settings.label_flips
        return torch.tensor(labels) ^ (flips & torch.tensor(filled))
