"""The loss through a policy's own network: its last features and its actions are to stay."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.adapter.models.aco_moe import to_unit
from allweather.adapter.models.mender import Mended
from allweather.fitting.batches import stack_columns
from allweather.fitting.data import Frames
from allweather.fitting.policy.inputs import InputMap, record
from allweather.fitting.policy.replay import Replay
from allweather.fitting.policy.tape import Tape
from allweather.fitting.streams import Step, Streams

WEIGHT = 4.0
# It slows an update by a third or more, and does not repay that while the repair is still rough.
START = 0.65
TAPES = 8
# What the policy may cost an update, in multiplications for each frame of the batch. A larger
# network sees only some of the frames.
MACS_PER_FRAME = 4e7


class Reader:
    """How a policy reads one camera: the map to its network, and that network at a few steps.

    Attributes:
        macs: The multiplications that one frame costs.
        chances: (T,): how much each frame of its stack counts.
        spreads: By layer, the mean distance between its outputs at unrelated steps.
    """

    def __init__(
        self, replay: Replay, camera: int, inputs: InputMap, rng: np.random.Generator
    ) -> None:
        self._inputs = inputs
        self._tapes: list[tuple[Tape, Tensor]] = []
        for _ in range(TAPES):
            clip = replay.clip(inputs.steps, rng)
            recorder = record(replay, clip, inputs.conv)
            tape = Tape(recorder.images[inputs.conv], recorder.calls)
            planes = inputs.of_clip(clip.frames[camera]).reshape(tape.image.shape)
            self._tapes.append((tape, tape.image.float().cpu() - planes))
        self.macs = tape.macs
        self._tapes = [pair for pair in self._tapes if pair[0].macs == self.macs]  # of one path
        use = inputs.mixture.sum(2).abs().amax(0).double()
        self.chances = (use / use.sum()).numpy()
        outputs = tape(torch.stack([one.image for one, _ in self._tapes]).requires_grad_())
        if outputs:  # what cannot be differentiated fails now, and not in the fit
            torch.cat(outputs, 1).sum().backward()
        self.spreads = [
            float((one - one.roll(1, 0)).detach().norm(dim=1).mean()) for one in outputs
        ]

    def distance(self, frames: Tensor, clean: Tensor, rng: np.random.Generator) -> Tensor:
        """Returns (B,) for (B, T, 3, H, W) stacks. It is about 1 between unrelated steps."""
        tape, offset = self._tapes[rng.integers(len(self._tapes))]

        def outputs(stacks: Tensor) -> list[Tensor]:
            return tape(self._inputs(stacks).reshape(-1, *offset.shape) + offset.to(stacks))

        layers = zip(outputs(frames), outputs(clean), self.spreads, strict=True)
        distances = [(a - b).norm(dim=1) / spread for a, b, spread in layers if spread > 0]
        return torch.stack(distances).mean(0).to(frames.device)


class FeatureLoss:
    """An `ExtraLoss`. The policy sees the whole clean frames, with one repair's error laid in."""

    def __init__(self, readers: Mapping[int, Reader], sees_foreground: bool) -> None:
        self._readers = readers
        self._sees_foreground = sees_foreground

    def __call__(self, streams: Streams, step: Step, mended: Mended) -> Tensor:
        if step.progress < START:
            return step.batch.x.new_zeros(len(step.rows))
        if self._sees_foreground:
            errors = mended.repair.foreground - step.batch.foreground
        else:
            errors = mended.repair.restored - step.batch.clean
        errors = streams.uncut(step.members, errors)
        errors.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
        losses, rng = errors.new_zeros(len(errors)), np.random.default_rng(step.rows.tolist())
        assert streams.frames.cameras is not None
        cameras = streams.frames.cameras[step.rows].cpu().numpy()
        for camera, reader in self._readers.items():
            if not len(own := np.flatnonzero(cameras == camera)):
                continue
            count = max(int(len(own) * MACS_PER_FRAME / reader.macs), 1)
            chosen = torch.from_numpy(rng.permutation(own)[:count])
            length = len(reader.chances)
            place = int(rng.choice(length, p=reader.chances))
            clean = self._stacks(streams.frames, step.rows[chosen], place, length)
            clean = clean.to(errors.device)
            error = F.pad(errors[chosen, None], (0,) * 6 + (place, length - 1 - place))
            # The logarithm keeps a policy whose features hardly move from drowning the pixel loss.
            distances = reader.distance(clean + error, clean, rng).nan_to_num(0, 0).log1p()
            losses[chosen] = WEIGHT * len(own) / len(chosen) * distances
        return losses

    def _stacks(self, frames: Frames, rows: Tensor, place: int, length: int) -> Tensor:
        """Returns (B, T, 3, H, W): the frames about each row, which lies at `place`."""
        assert frames.ahead is not None
        shifts = torch.arange(length) - place
        wanted = (rows[:, None] + shifts).clamp(0, len(frames.full) - 1)
        ahead = frames.ahead.cpu()
        in_episode = ahead[wanted] == ahead[rows, None] - shifts
        columns = stack_columns(frames.take(wanted.where(in_episode, rows[:, None]).flatten()))
        images = columns[:, 3:6] if self._sees_foreground else columns[:, :3]
        return to_unit(images).unflatten(0, wanted.shape)
