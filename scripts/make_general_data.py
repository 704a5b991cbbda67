"""Writes the episode file that the adapter `general` is fitted on.

    python scripts/make_general_data.py DROID_FOLDER PHOTO_FOLDER general.h5

The robot's videos go in as they are, and half their size. Each photograph becomes short clips of
several sizes, from a camera that stands or pans while a patch of another photograph moves.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image

from allweather.core.progress import progress
from allweather.data.episodes import write_episodes
from allweather.media.frames import resize_frames

# (H, W), and how many clips of that size each photograph gives.
SIZES = {(96, 128): 2, (144, 192): 2, (192, 320): 3, (360, 384): 1}
CLIP_FRAMES = 8


def robot_clips(folder: Path) -> Iterator[np.ndarray]:
    for path in sorted(folder.glob("*.mp4")):
        with av.open(path) as video:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
        yield frames
        yield resize_frames(frames[::3], (96, 160))


def photo_clip(
    photo: Image.Image, other: Image.Image, size: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    height, width = size
    whole = min(photo.height / height, photo.width / width)
    view = np.array([width, height]) * whole * rng.uniform(min(max(0.45, 1 / whole), 0.9), 0.95)
    room = np.array(photo.size) - view
    corner = room * rng.random(2)
    pan = view * rng.normal(size=2) * rng.choice([0, 0, 0.002, 0.01, 0.04])
    patch = other.resize(tuple(rng.integers(height // 8, height // 2, 2).tolist()))
    shape = Image.new("L", patch.size, 255).rotate(rng.uniform(0, 90), Image.Resampling.BILINEAR)
    place, speed = rng.random(2) * (width, height), rng.normal(size=2) * 0.04 * height
    exposure = rng.choice([1, 1, 1.3])  # cameras indoors often clip their highlights
    noise = rng.choice([0, 0, 0.7, 1.5])  # that of a good sensor, which is no fault
    frames = []
    for t in range(CLIP_FRAMES):
        at = (corner + t * pan).clip(0, room - 0.01)
        frame = photo.resize((width, height), Image.Resampling.LANCZOS, (*at, *(at + view)))
        frame.paste(patch, tuple((place + t * speed).astype(int).tolist()), shape)
        frames.append(exposure * np.asarray(frame) + noise * rng.normal(size=(*size, 1)))
    return np.rint(frames).clip(0, 255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("droid", "photos", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    episodes = sorted(path for path in args.droid.iterdir() if path.is_dir())
    paths = sorted(path for path in args.photos.rglob("*") if path.suffix in (".jpg", ".png"))
    photos = [Image.open(path).convert("RGB") for path in paths]
    # What comes from one episode or one photograph is held out together.
    groups: list[int] = []
    header = {"groups": groups, "recordings": [path.name for path in (*episodes, *paths)]}
    with write_episodes(args.out, header) as add, progress("Writing", len(photos)) as bar:
        for number, folder in enumerate(episodes):
            for frames in robot_clips(folder):
                add({"frames": frames})
                groups.append(number)
        for number, photo in enumerate(photos, start=len(episodes)):
            for size in (size for size, count in SIZES.items() for _ in range(count)):
                add({"frames": photo_clip(photo, photos[rng.integers(len(photos))], size, rng)})
                groups.append(number)
            bar.advance()
        # The shortest episode, and every twentieth photograph.
        held = {len(episodes) - 1, *range(len(episodes), max(groups), 20)}
        header["held_out"] = [index for index, group in enumerate(groups) if group in held]


if __name__ == "__main__":
    main()
