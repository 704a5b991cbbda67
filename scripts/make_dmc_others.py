"""Writes the pictures from which `dmc` learns which frames are not its own.

    python scripts/make_dmc_others.py general.h5 kin others.h5

Foreign are the real pictures of scripts/make_general_data.py, generated backgrounds with no agent,
and flat pictures like a game's. The episode files in `kin`, of other dm_control tasks, are not.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from allweather.corruptions.backgrounds import open_clips
from allweather.data.episodes import EpisodeFile, write_episodes

SIDE, CLIP_FRAMES = 84, 4


def real_clips(path: Path, rng: np.random.Generator) -> Iterator[np.ndarray]:
    for episode in EpisodeFile(path).read(["frames"]):
        frames = episode["frames"]
        height, width = frames.shape[1:3]
        for first in range(0, len(frames) - CLIP_FRAMES + 1, 10):
            side = min(height, width) * rng.uniform(0.6, 1)
            left, top = rng.random(2) * (width - side, height - side)
            box = left, top, left + side, top + side
            clip = map(Image.fromarray, frames[first : first + CLIP_FRAMES])
            yield np.stack(
                [one.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box) for one in clip]
            )


def generated_clips(count: int) -> Iterator[np.ndarray]:
    clips = open_clips(None, "train")
    for number in range(count):
        clip = clips.open(number, (SIDE, SIDE))
        yield np.stack([clip(step) for step in range(CLIP_FRAMES)])


def game_clip(rng: np.random.Generator) -> np.ndarray:
    """Boxes, discs and bands of a few flat colours, some of which move."""
    ground, *palette = map(tuple, rng.integers(256, size=(5, 3)).tolist())
    ground = [ground, ground, (0, 0, 0), (255, 255, 255)][rng.integers(4)]
    count, side = rng.choice([0, 2, 4, 8, 16, 40]), 2 * SIDE
    corners = side * rng.uniform(-0.1, 1, (count, 2))
    sizes = side * np.exp(rng.uniform(-4.2, -0.8, (count, 2)))
    is_band = rng.random((count, 2)) < 0.12
    corners[is_band], sizes[is_band] = -side, 3 * side
    speeds = 3 * rng.normal(size=(count, 2)) * (rng.random((count, 1)) < 0.3)
    frames = []
    for t in range(CLIP_FRAMES):
        picture = Image.new("RGB", (side, side), ground)
        pen = ImageDraw.Draw(picture)
        for number, (corner, size) in enumerate(zip(corners + t * speeds, sizes, strict=True)):
            shape = pen.rectangle if number % 3 else pen.ellipse
            shape([*corner, *(corner + size)], palette[number % len(palette)])
        frames.append(picture.reduce(2))
    return np.stack(frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("real", "kin", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    foreign = [*real_clips(args.real, rng), *generated_clips(250)]
    foreign += [game_clip(rng) for _ in range(800)]
    with write_episodes(args.out, {}) as add:
        for frames in foreign:
            add({"frames": frames, "foreign": np.ones(len(frames), bool)})
        for path in sorted(args.kin.glob("*.h5")):
            for episode in EpisodeFile(path).read(["frames"]):
                add(episode | {"foreign": np.zeros(len(episode["frames"]), bool)})


if __name__ == "__main__":
    main()
