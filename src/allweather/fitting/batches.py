"""Training batches: clean frames, corrupted afresh on the device with a mix of the suites.

Until a `Batch` is made, images are (B, 3, H, W) floats, 0 to 255, and masks (B, 1, H, W).
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from allweather.adapter.models.aco_moe import to_unit
from allweather.core.progress import progress
from allweather.corruptions import operators
from allweather.corruptions.backgrounds import Clips
from allweather.corruptions.imaging import Draws, colour
from allweather.corruptions.schedule import Chain, Mode, even_transitions
from allweather.corruptions.suites import STOCK_PALETTE, Colours, SceneChange, Video, get_suite
from allweather.fitting.data import Frames
from allweather.fitting.recipe import Recipe
from allweather.media.frames import Size, channels_first, resize

# A video hides the true background, so restoring that is guesswork and counts for little.
HIDDEN_BACKGROUND_WEIGHT = 0.1
HIGHEST_SEVERITY = 1.6  # as a multiple of the base, for those that are drawn from zero up
STILLS_PER_CLIP = 3
VALIDATION_CLIPS = 16
MAX_STILLS_BYTES = 2**28


class MixEntry(NamedTuple):
    """One kind of input, which has a share of each batch and a validation score.

    Attributes:
        mode: The first operator, with its base severity.
        band: The bounds of its severity, where its suite sets them apart from the base.
        scene: What is done to the scene before it.
        then: Further chains. Each adds an operator that is drawn at random.
        group: Its suite's place in the list. Each suite has an equal share of a batch.
    """

    mode: Mode
    band: tuple[float, float] | None = None
    scene: SceneChange | None = None
    then: tuple[Chain, ...] = ()
    group: int = 0

    @property
    def name(self) -> str:
        """Such as "clean", "rain@0.6" or "video-hard+rain@0.3-1+2 more"."""
        severity = "-".join(f"{end:g}" for end in self.band or [self.mode.severity])
        parts = [self.scene.name] if self.scene else []
        parts += [f"{self.mode.corruption}@{severity}"] if self.mode.severity else []
        parts += [self.mode.operator.variant] if self.mode.operator.variant else []
        parts += [f"{len(self.then)} more"] if self.then else []
        return "+".join(parts) or "clean"


CLEAN = MixEntry(Mode(operators.CLEAN, 0.0))


def build_mix(suites: Sequence[str]) -> list[MixEntry]:
    """Lists the suites' entries, after `CLEAN`: an adapter must leave good frames usable."""
    mix = [CLEAN]
    for group, suite in enumerate(get_suite(name) for name in suites if name != "clean"):
        if suite.chains:
            first, then = suite.chains[0], suite.chains[1:]
            mix += [MixEntry(mode, first.band, suite.scene, then, group) for mode in first.modes]
        else:
            mix.append(CLEAN._replace(scene=suite.scene, group=group))
    return list(dict.fromkeys(mix))


def harder_mix(mix: Sequence[MixEntry]) -> list[MixEntry]:
    """Each entry as it is, and with one and two more of the mix's operators at high severities."""
    modes = tuple(dict.fromkeys(entry.mode for entry in mix if entry.mode.severity))
    if not modes:
        return list(mix)
    harsh = Chain(modes, even_transitions(len(modes), 0), band=(0.3, 1.0))
    more = [entry._replace(then=entry.then + (harsh,) * n) for n in range(3) for entry in mix]
    return list(dict.fromkeys(more))


class Batch(NamedTuple):
    """The input and its targets. Images are (B, 3, H, W) in [−1, 1].

    Attributes:
        x: The corrupted frames.
        clean: The frames that they were made from.
        foreground: Their foreground on black.
        mask: (B, 1, H, W) of 0 and 1.
        weight: (B, 1, H, W): how much each pixel of `clean` counts in the loss.
        task: (B,): the number of each frame's task.
    """

    x: Tensor
    clean: Tensor
    foreground: Tensor
    mask: Tensor
    weight: Tensor
    task: Tensor

    @classmethod
    def of(cls, stacked: Tensor, task: Tensor) -> "Batch":
        """Takes apart what `corrupt_run` returns."""
        x, clean, foreground, mask, weight = stacked.split([3, 3, 3, 1, 1], dim=1)
        return cls(to_unit(x), to_unit(clean), to_unit(foreground), mask, weight, task)


def make_batch(
    frames: Frames,
    counts: Mapping[MixEntry, int],
    recipe: Recipe,
    generator: torch.Generator,
    stills: Tensor | None = None,
) -> Batch:
    """Corrupts consecutive runs of `frames`, `counts[entry]` for each entry.

    The counts and the choice of operators come from the host, so nothing here waits for a GPU.
    `stills`, (N, H, W, 3) uint8 on the generator's device, are the backgrounds of video suites.
    """
    frames = frames.map(lambda column: column.to(generator.device))
    stacked, task = stack_columns(frames), task_numbers(frames)
    if recipe.flips:
        flip = Draws([generator], len(stacked)).uniform(1, 1, 1) < 0.5
        stacked = torch.where(flip, stacked.flip(-1), stacked)
    rng = np.random.default_rng(generator.initial_seed())
    runs = zip(counts, stacked.split(list(counts.values())), strict=True)
    parts = [
        corrupt_run(entry, run, recipe, Draws([generator], len(run)), rng, stills)
        for entry, run in runs
        if len(run)
    ]
    stacked = torch.cat(parts)
    size, copies = cropping(stacked.shape[-2:], recipe)
    if size != stacked.shape[-2:]:
        stacked = _crop(stacked, size, copies, Draws([generator], copies * len(stacked)))
        task = task[:, None].expand(-1, copies).flatten()
    return Batch.of(stacked, task)


def stack_columns(frames: Frames) -> Tensor:
    """Joins the frames, their foreground, their masks and any degraded ones on the channel axis."""
    full, foreground, masks, degraded = frames[:4]
    masks = torch.ones_like(full[..., :1]) if masks is None else masks[..., None]
    foreground = full * masks if foreground is None else foreground
    images = [full, foreground, 255 * masks, *([] if degraded is None else [degraded])]
    return torch.cat([channels_first(image) for image in images], 1).contiguous()


def task_numbers(frames: Frames) -> Tensor:
    if frames.tasks is None:
        return torch.zeros(len(frames.full), dtype=torch.long, device=frames.full.device)
    return frames.tasks


def cropping(size: Sequence[int], recipe: Recipe) -> tuple[Size, int]:
    """Returns the size of what is trained on, and how many of those a frame of `size` gives."""
    if not recipe.crop or size[0] * size[1] <= 2 * recipe.crop**2:
        return (size[0], size[1]), 1
    # Corrupting a very large frame costs more than learning from one crop of it.
    copies = min(max(size[0] * size[1] // (8 * recipe.crop**2), 1), 4)
    return (min(size[0], recipe.crop), min(size[1], recipe.crop)), copies


def _crop(stacked: Tensor, size: Size, copies: int, draw: Draws) -> Tensor:
    """Cuts `copies` windows from each result of `corrupt_run`. Half hold a pixel of the mask."""
    height, width = stacked.shape[-2:]
    frame = torch.arange(len(stacked) * copies, device=stacked.device) // copies
    on_mask = (draw.uniform(1, 1) < 0.5) * stacked[frame, -2]
    pixel = (draw.uniform(height, width) + on_mask).flatten(1).argmax(1)
    spans = []
    for centre, side, whole in ((pixel // width, size[0], height), (pixel % width, size[1], width)):
        first = (centre - (side * draw.uniform()).long()).clamp(0, whole - side)
        spans.append(first[:, None] + torch.arange(side, device=stacked.device))
    windows = stacked[frame[:, None, None], :, spans[0][:, :, None], spans[1][:, None]]
    return windows.permute(0, 3, 1, 2)


def corrupt_run(
    entry: MixEntry,
    stacked: Tensor,
    recipe: Recipe,
    draw: Draws,
    rng: np.random.Generator,
    stills: Tensor | None,
    held: tuple[Draws, Draws] | None = None,
) -> Tensor:
    """Turns stacked columns of `Frames` into the stacked images of a `Batch`, still 0 to 255.

    `held` are the draws of the scene and of the weather, where those last from frame to frame. The
    whole run gets the same further operators.
    """
    scene, weather = held or (draw, draw)
    clean, foreground, mask, degraded = stacked.tensor_split([3, 6, 7], dim=1)
    if degraded.shape[1]:
        x = degraded
    elif isinstance(entry.scene, Video):
        assert stills is not None
        # Behind a stream the still must move, or whatever moves would be taken for the agent.
        shift = rng.integers(-2, 3, 2).tolist() if held else (0, 0)
        x = swap_background(clean, mask / 255, entry.scene, stills, scene, shift)
    elif isinstance(entry.scene, Colours):
        x = recolour(clean, mask / 255, entry.scene, scene)
    else:
        x = clean = torch.where(scene.uniform(1, 1, 1) < recipe.foreground_share, foreground, clean)

    extra = []
    for chain in entry.then:
        count = len(chain.modes)
        pick = int(count * weather.uniform()[0]) % count if held else rng.integers(count)
        extra.append((chain.modes[pick], chain.band))
    for (operator, base), band in [(entry.mode, entry.band), *extra]:
        low, high = band or (base * (1 + side * recipe.severity_spread) for side in (-1, 1))
        severity = low + (high - low) * weather.uniform()
        if recipe.from_zero_share:
            from_zero = weather.uniform() * (high if band else HIGHEST_SEVERITY * base)
            severity = torch.where(weather.uniform() < recipe.from_zero_share, from_zero, severity)
        severity = severity.clamp(max=1)
        if operator.moves:
            together = torch.cat([x, clean, foreground, mask], 1)
            moved = operator(together, severity, draw, recipe.fixed_pixels)
            x, clean, foreground, mask = moved.split(3, dim=1)
        elif base:
            x = operator(x, severity, draw, recipe.fixed_pixels)
    mask = (mask > 127).float()
    least = HIDDEN_BACKGROUND_WEIGHT if isinstance(entry.scene, Video) else 1
    return torch.cat([x, clean, foreground, mask, mask.clamp(min=least)], 1)


def allocate(shares: Sequence[float], total: int, rng: np.random.Generator) -> list[int]:
    """Splits `total` in proportion to `shares`. Rounding at random keeps each unbiased."""
    edges = np.floor(total * np.cumsum(shares) / np.sum(shares) + rng.random()).astype(int)
    edges[-1] = total
    return np.diff(edges.clip(max=total), prepend=0).tolist()


def split_stills(clips: Clips, count: int, size: Size) -> tuple[Tensor, Tensor]:
    """Returns stills of up to `count` clips to train on, and of other clips to validate on."""
    numbers = range(count + VALIDATION_CLIPS)
    distinct = len({clips.name(number) for number in numbers})  # a folder's clips repeat
    held = VALIDATION_CLIPS if distinct == len(numbers) else min(distinct // 4, VALIDATION_CLIPS)
    train = _stills(clips, numbers[: distinct - held], size)
    return train, _stills(clips, numbers[distinct - held : distinct], size) if held else train


def _stills(clips: Clips, numbers: range, size: Size) -> Tensor:
    """Returns a few frames of each numbered clip, (N, H, W, 3) uint8, in at most 256 MiB."""
    numbers = numbers[: max(MAX_STILLS_BYTES // (STILLS_PER_CLIP * 3 * size[0] * size[1]), 1)]
    rng, stills = np.random.default_rng(numbers[0]), []
    with progress("Preparing backgrounds", len(numbers)) as bar:
        for number in numbers:
            clip = clips.open(number, size)
            stills += [clip(step) for step in rng.integers(1000, size=STILLS_PER_CLIP).tolist()]
            bar.advance()
    return torch.from_numpy(np.stack(stills))


def swap_background(
    o: Tensor,
    mask: Tensor,
    video: Video,
    stills: Tensor,
    draw: Draws,
    shift: Sequence[int] = (0, 0),
) -> Tensor:
    """Puts a random still, mirrored and tinted at random, behind the foreground."""
    picture = channels_first(
        stills[(len(stills) * draw.uniform()).long().clamp(max=len(stills) - 1)]
    )
    if picture.shape[-2:] != o.shape[-2:]:
        picture = resize(picture, (o.shape[-2], o.shape[-1]))
    for axis in (-2, -1):
        picture = torch.where(draw.uniform(1, 1, 1) < 0.5, picture.flip(axis), picture)
    picture = picture.roll(tuple(shift), (-2, -1))
    picture = picture * torch.exp(0.2 * draw.normal(1, 1, 1) + 0.1 * draw.normal(3, 1, 1))
    if video.grey:
        picture = picture.mean(1, keepdim=True)
    if video.floor != "never":
        mask = torch.maximum(mask, _floor(o, draw))
    return torch.where(mask > 0, o, picture.round().clamp(max=255))


def recolour(o: Tensor, mask: Tensor, colours: Colours, draw: Draws) -> Tensor:
    """Rescales the agent's and the sky's colours and shifts the floor's, as repainting does."""
    stock = [colour(o, *rgb) for rgb in STOCK_PALETTE]
    agent, floor, sky = ((c + colours.spread * draw.normal(3, 1, 1)).clamp(0, 1) for c in stock)
    lighting = 255 * (0.6 + draw.uniform(1, 1, 1))
    behind = torch.lerp(o * sky / stock[2], o + lighting * (floor - stock[1]), _floor(o, draw))
    # The agent is tan. Its blue apparatus keeps its colour.
    front = torch.where(o[:, :1] > o[:, 2:], o * agent / stock[0], o)
    return torch.lerp(behind, front, mask).round().clamp(0, 255)


def _floor(o: Tensor, draw: Draws) -> Tensor:
    """Returns (B, 1, H, 1): 1 below a random horizon, which may lie under the frame.

    Stored frames cannot be rendered again, and do not tell the floor from the sky. An adapter that
    copes with any horizon copes with the true one.
    """
    rows = torch.arange(o.shape[-2], device=o.device)[:, None] / o.shape[-2]
    return (rows > 0.3 + 0.8 * draw.uniform(1, 1, 1)).float()
