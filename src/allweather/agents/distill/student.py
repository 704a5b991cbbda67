"""The student: a small pixel policy that copies the teacher by DAgger (Ross et al. 2011)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from allweather.agents.base import Batch, Learner, Metrics, stored_spec
from allweather.agents.blocks.layers import frozen_copy
from allweather.agents.controller import check_frame_size
from allweather.agents.distill.settings import Settings
from allweather.agents.distill.teacher import Actor, TeacherPolicy
from allweather.agents.setup import Setup
from allweather.compute.devices import autocast, channels_last, has_onednn
from allweather.compute.optim import ConvOptimizer, warmup_decay
from allweather.compute.weights import Weights
from allweather.envs.simulator import Script
from allweather.media.frames import channels_first
from allweather.rollout.policy import NoisyPolicy, Policy, PolicySpec, Rngs, ScriptPolicy
from allweather.rollout.runner import Info

_ONEDNN_ROW = 20_480  # PyTorch convolves a lone row with oneDNN, as a batch, if it has more values


class StudentNet(nn.Module):
    """Three convolutions and a head. It also predicts the state, which speeds up learning."""

    def __init__(self, spec: PolicySpec, action_size: int, state_size: int) -> None:
        super().__init__()
        assert spec.size
        self.shape = {"action_size": action_size, "state_size": state_size}
        layers: list[nn.Module] = []
        for conv in (
            nn.Conv2d(3 * spec.stack, 48, 4, stride=4, bias=False),
            nn.Conv2d(48, 64, 3, stride=2, padding=1, bias=False),
            nn.Conv2d(64, 64, 3, stride=2, padding=1, bias=False),
        ):
            layers += [conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU()]
        self.encoder = nn.Sequential(*layers)
        cells = -(-(spec.size[0] // 4) // 4) * -(-(spec.size[1] // 4) // 4)
        self.trunk = nn.Sequential(
            nn.Linear(64 * cells, 160),
            nn.LayerNorm(160),
            nn.SiLU(),
            nn.Linear(160, 256),
            nn.SiLU(),
            nn.Linear(256, 192),
            nn.SiLU(),
        )
        self.action = nn.Linear(192, action_size)
        self.state = nn.Linear(192, state_size)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Maps (B, T, H, W, 3), 0 to 255 and oldest first, to (B, A) actions and (B, D) states."""
        # The input is the largest tensor here, so it goes straight to the precision in use.
        dtype = torch.bfloat16 if torch.is_autocast_enabled(frames.device.type) else torch.float32
        x = channels_first(torch.cat(frames.unbind(1), dim=-1), dtype).div_(255)
        features = self.trunk(self.encoder(x).flatten(1))
        return self.action(features).float().tanh(), self.state(features).float()

    def act_singly(self, frames: Sequence[np.ndarray]) -> Tensor:
        """Maps T of (B, H, W, 3) frames to the actions that `forward` gives each row on its own.

        The rows go through one layer at a time, while its weights are in the cache.
        """
        planes = [frame[..., colour] for frame in frames for colour in range(3)]
        x = channels_first(torch.from_numpy(np.stack(planes, axis=-1))).div_(255)
        for layer in (*self.encoder, nn.Flatten(), *self.trunk, self.action, torch.tanh):
            is_exact = _rounds_as_alone(layer, x[0])
            x = layer(x) if is_exact else torch.cat([layer(row) for row in x.split(1)])
        return x


def _rounds_as_alone(layer: object, row: Tensor) -> bool:
    """Whether a layer gives a row in a batch the very values that it gives that row alone."""
    if isinstance(layer, nn.Conv2d):
        return has_onednn() and bool(torch.backends.mkldnn.enabled) and row.numel() > _ONEDNN_ROW
    return isinstance(layer, nn.BatchNorm2d | nn.LayerNorm | nn.ReLU | nn.Flatten)


def jitter(frames: Tensor, strength: float) -> Tensor:
    """Softens, tints, speckles and trims each of (B, T, H, W, 3) uint8 frames a little.

    A student that has seen only exact renders relies on single pixels, such as the last sliver of
    an object that leaves the frame, and fails on any frame that is slightly off. Black stays
    black. Returns floats, 0 to 255.
    """
    # A row's colours lie side by side, since broadcasting over an axis of three is slow.
    x = frames.float().flatten(3)
    width = frames.shape[3]
    device = frames.device
    each = (*x.shape[:2], 1, 1)
    amount = strength * torch.rand(each, device=device)
    for axis, pixel in ((2, 1), (3, 3)):  # a shift by a fraction of a pixel
        way = 1 if torch.rand(()) < 0.5 else -1
        x.lerp_(x.roll(way * pixel, axis), amount * torch.rand(each, device=device))
    columns = torch.arange(3 * width, device=device) // 3
    margin = 8 * strength * torch.rand(len(x), 1, 1, 1, device=device)
    x.mul_((torch.minimum(columns, columns.flip(0)) + 1 > margin).float())
    tint = torch.randn(*each[:-1], 3, device=device) + torch.randn(each, device=device)
    grain = torch.randn(x.shape[1:], device=device)
    gain = torch.addcmul((1 + 0.25 * amount * tint).repeat(1, 1, 1, width), 0.4 * amount, grain)
    return x.mul_(gain).clamp_(0, 255).view(frames.shape)


@dataclasses.dataclass(eq=False)
class StudentPolicy(Policy):
    """Acts from the last few frames. An episode starts with its first frame repeated.

    Matrix products round differently at each batch size, and control magnifies that. With
    `singly`, episodes pass through the network one by one, so that no return depends on its batch.
    """

    net: StudentNet
    spec: PolicySpec
    singly: bool = False

    @torch.no_grad()
    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        check_frame_size(obs, self.spec)
        frame = torch.from_numpy(obs.copy()).to(self.net.action.weight.device)
        stack = [*state[1:], frame] if state else [frame] * self.spec.stack
        if self.singly:
            return self.net.act_singly([frame.numpy() for frame in stack]).numpy(), stack
        return self.net(torch.stack(stack, dim=1))[0].cpu().numpy(), stack

    @classmethod
    def load(cls, weights: Weights, device: torch.device) -> "StudentPolicy":
        """Rebuilds the policy from what `Student.export` returned."""
        spec = stored_spec(weights)
        with torch.random.fork_rng(devices=[]):
            net = StudentNet(spec, **weights.config["net"])
        weights.fill(net)
        return cls(channels_last(net, device).eval(), spec, singly=device.type == "cpu")


class Student(Learner):
    """Copies a script, or a trained teacher, which is given as its weights.

    Given a trained student's, it rehearses: it copies its earlier self, which sees no jitter.
    """

    def __init__(self, settings: Settings, setup: Setup, source: Weights | Script) -> None:
        super().__init__()
        self.settings = settings
        self.setup = setup
        self.origin = source.provenance if isinstance(source, Weights) else "script"
        self.spec = dataclasses.replace(setup.spec, stack=settings.stack)
        self.teacher: Any = source
        if isinstance(source, Script):
            net = StudentNet(self.spec, source.action_size, source.feature_size)
        elif source.kind == "teacher":
            self.teacher = Actor(**source.config["actor"]).to(setup.device).requires_grad_(False)
            source.fill(self.teacher)
            shape = self.teacher.shape
            net = StudentNet(self.spec, shape["action_size"], shape["state_size"])
        else:
            self.spec = stored_spec(source)
            net = StudentPolicy.load(source, setup.device).net
            self.teacher = frozen_copy(net)
        self.net = channels_last(net, setup.device)
        self.window = (self.spec.stack - 1, 0)
        self.optimizer = ConvOptimizer(self.net, settings.student_rate, decay=0.05, muon=True)
        self.optimizers = self.optimizer.parts

    def _targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns the actions to copy, and the features of the state to predict."""
        state = batch["states"][:, -1]
        if not isinstance(self.teacher, StudentNet):
            return self.teacher.mode(state), self.teacher.features(state)
        action, predicted = self.teacher(batch["frames"])
        # A script's student predicts the script's features, which only it now knows.
        return action, Actor.features(state) if state.shape == predicted.shape else predicted

    def explorer(self, progress: float, episodes: int) -> Policy:
        """The teacher drives at first, then the student. Noise shows both how to recover."""
        driver = self.policy()
        self._teacher_drives = progress < 0.1 and not isinstance(self.teacher, StudentNet)
        if self._teacher_drives:
            is_script = isinstance(self.teacher, Script)
            driver = ScriptPolicy(self.teacher) if is_script else TeacherPolicy(self.teacher)
        strengths = 0.5 * np.linspace(0, 1, episodes) ** 2
        return NoisyPolicy(driver, strengths.tolist(), 0.5, self.setup.actions.space)

    def policy(self) -> Policy:
        return StudentPolicy(self.net.eval(), self.spec)

    def preprocess(self, obs: np.ndarray, infos: Sequence[Info]) -> Any:
        return np.stack([info["state"] for info in infos]) if self._teacher_drives else obs

    def record(self, obs: np.ndarray, info: Info) -> dict[str, Any]:
        return {"frames": obs, "states": info["state"]}

    def update(self, batch: Batch, progress: float) -> Metrics:
        label, features = self._targets(batch)
        strength = self.settings.jitter
        frames = jitter(batch["frames"], strength) if strength else batch["frames"]
        with autocast(self.setup.device):
            action, state = self.net.train()(frames)
        action_loss = F.smooth_l1_loss(action, label, beta=0.2)
        state_loss = F.smooth_l1_loss(state, features, beta=0.2)
        self.net.zero_grad()
        (action_loss + 0.3 * state_loss).backward()
        self.optimizer.step(warmup_decay(progress))
        return {"action_loss": action_loss.detach(), "state_loss": state_loss.detach()}

    def export(self) -> Weights:
        config = {"spec": dataclasses.asdict(self.spec), "net": self.net.shape}
        return Weights("policy", self.net.state_dict(), config, {"teacher": self.origin})
