"""Finding how a camera's frames become the input of a policy's network.

The policy's own code may crop, scale, flip, grey, normalise and stack them, in NumPy or anywhere.
All that is linear: a place in the frame for each pixel, and a mixture of the colours of the last
few frames for each plane. Test pictures reveal both, and real frames check them.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from allweather.adapter.models.aco_moe import to_unit
from allweather.adapter.models.mender import resample
from allweather.fitting.policy.replay import Clip, Replay
from allweather.fitting.policy.tape import Recorder
from allweather.media.frames import resize_frames, to_tensor

HISTORY = 8  # the most steps that a stack may reach back
# The share of the change in the network's input that a map may leave unexplained.
MAX_RESIDUAL = 0.15


class View(NamedTuple):
    """Where the network's pixels lie in the frame.

    Attributes:
        size: (H, W) that the frame is first scaled to.
        grid: (1, h, w, 2), as for `grid_sample`, or None for all of that.
    """

    size: tuple[int, ...]
    grid: Tensor | None = None

    def __call__(self, frames: Tensor) -> Tensor:
        """Maps (B, 3, H, W) to (B, 3, h, w)."""
        frames = resample(frames, self.size)
        if self.grid is None:
            return frames
        grid = self.grid.to(frames).expand(len(frames), -1, -1, -1)
        return F.grid_sample(frames, grid, align_corners=False)


class InputMap(NamedTuple):
    """A linear map from a camera's last frames to a convolution's input, but for its offset.

    Attributes:
        steps: The length of a clip that ends with a run of the network. A policy that queues
            actions does not run it at every step.
        conv: The place of that convolution among those of that step.
        mixture: (P, T, 3): how much each of its planes takes of each colour, oldest frame first.
    """

    steps: int
    conv: int
    view: View
    mixture: Tensor

    def __call__(self, frames: Tensor) -> Tensor:
        """Maps (B, T, 3, H, W) in [−1, 1] to (B, P, h, w)."""
        seen = self.view(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        return torch.einsum("ptc,btchw->bphw", self.mixture.to(seen), seen)

    def of_clip(self, frames: np.ndarray) -> Tensor:
        """Returns (P, h, w) for the last step of (T, H, W, 3) uint8 frames."""
        return self(to_unit(to_tensor(frames[-self.mixture.shape[1] :]))[None])[0]


def find_input_map(replay: Replay, camera: int, rng: np.random.Generator) -> InputMap | None:
    """Returns None if the camera reaches no convolution, or not by such a map."""
    recorders = [Recorder() for _ in range(HISTORY)]
    replay.actions(replay.clip(HISTORY, rng), recorders)
    steps = max((step for step, one in enumerate(recorders, 1) if one.images), default=0)
    if not steps:
        return None
    clip = replay.clip(steps, rng)
    size, is_grey = clip.frames[camera].shape[1:3], replay.cameras[camera].layout.lengths[3] == 1
    tests = [_blotches(size, is_grey, rng)[:steps] for _ in range(2)]
    first, second = (record(replay, clip.showing(camera, frames)).images for frames in tests)
    pairs = enumerate(zip(first, second, strict=False))
    conv = next((i for i, (a, b) in pairs if a.shape == b.shape and not a.equal(b)), None)
    if conv is None:
        return None

    def planes(frames: np.ndarray) -> Tensor:
        return _planes(record(replay, clip.showing(camera, frames)).images[conv])

    change = _planes(first[conv]) - _planes(second[conv])
    cause = to_unit(to_tensor(tests[0])) - to_unit(to_tensor(tests[1]))
    real = [replay.clip(steps, rng).frames[camera] for _ in range(5)]
    real_planes = torch.stack([planes(frames) for frames in real])

    def views() -> Iterator[View]:
        yield View(tuple(change.shape[1:]))
        yield _view_by_ramps(torch.stack([planes(frames) for frames in _ramps(size)]), size)

    def residual(candidate: InputMap) -> float:
        error = real_planes - torch.stack([candidate.of_clip(frames) for frames in real])
        return float(error.var(0).sum() / real_planes.var(0).sum())

    maps = (InputMap(steps, conv, view, _mixture(view(cause), change)) for view in views())
    return next((one for one in maps if residual(one) < MAX_RESIDUAL), None)


def record(replay: Replay, clip: Clip, start: int | None = None) -> Recorder:
    """Plays a clip, and records its last step."""
    recorder = Recorder(start)
    replay.actions(clip, [*[contextlib.nullcontext()] * (len(clip.observations) - 1), recorder])
    return recorder


def _mixture(cause: Tensor, change: Tensor) -> Tensor:
    """Regresses (P, h, w) on (T, 3, h, w), and drops the old frames that play no part."""
    colours = cause.flatten(0, 1).flatten(1).T.double()
    solution = torch.linalg.pinv(colours, rtol=1e-4) @ change.flatten(1).T.double()
    mixture = solution.T.unflatten(1, (-1, 3)).float()
    use = mixture.sum(2).abs().amax(0)
    return mixture[:, int((use >= 0.1 * use.max()).int().argmax()) :]


def _view_by_ramps(planes: Tensor, size: tuple[int, ...]) -> View:
    """In the (4, P, h, w) inputs from `_ramps`, a pixel's value tells where it was taken from."""
    black, white, across, down = planes[:, (planes[1] - planes[0]).abs().sum((1, 2)).argmax()]
    span = white - black
    is_inside = span.abs() >= 0.9 * span.abs().max()  # not padding
    places = 2 * torch.stack([across - black, down - black], -1) / span[..., None] - 1
    rows, columns = torch.meshgrid(*map(torch.arange, span.shape), indexing="ij")
    pixels = torch.stack([columns, rows, torch.ones_like(rows)], -1).float()
    affine = torch.linalg.pinv(pixels[is_inside]) @ places[is_inside].nan_to_num(0, 0, 0)
    # Half as fine again as the network's pixels, since the sampling blurs too.
    spans = (3 / affine[:2].abs().amax(0)).flip(0).clamp(min=1).minimum(torch.tensor(size))
    return View(tuple(spans.round().int().tolist()), (pixels @ affine)[None])


def _ramps(size: tuple[int, ...]) -> list[np.ndarray]:
    """Still clips: black, white, lighter to the right, and lighter downwards."""
    down, across = ((np.arange(side) + 0.5) / side for side in size)
    pictures = [np.broadcast_to(255 * one, size) for one in (0, 1, across, down[:, None])]
    return [
        np.tile(one.round().astype(np.uint8)[..., None], (HISTORY, 1, 1, 3)) for one in pictures
    ]


def _blotches(size: tuple[int, ...], is_grey: bool, rng: np.random.Generator) -> np.ndarray:
    """A clip of smooth, unrelated pictures."""
    cells = rng.integers(256, size=(HISTORY, 12, 12, 1 if is_grey else 3), dtype=np.uint8)
    return resize_frames(cells, (size[0], size[1])).repeat(3 if is_grey else 1, -1)


def _planes(image: Tensor) -> Tensor:
    return image.flatten(0, -3).float().cpu()
