"""Times `corrupt` on a LeRobot v3.0 dataset beside a plain loop, and measures its peak memory.

    python scripts/measure_datasets.py VIDEO FOLDER

The datasets, of 10 and of 100 episodes, are made in FOLDER from the first 30 frames of VIDEO. Each
run is a fresh process, and is timed from after its imports.
"""

import concurrent.futures
import itertools
import json
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
from pyarrow import parquet

import allweather as aw
from allweather.core.machine import peak_memory
from allweather.media.encoding import VIDEO_OUTPUTS
from allweather.media.video import read_frames

LENGTH, FPS, CAMERA = 30, 30, "observation.image"
CODEC = VIDEO_OUTPUTS[".mp4"]
corrupt_files = aw.corrupt_files


def encode(path: Path, frames: Iterable[np.ndarray], layout: str, options: dict[str, str]) -> None:
    with av.open(path, "w") as output:
        stream = output.add_stream(CODEC.name, FPS, CODEC.options | options | {"g": "2"})
        for number, frame in enumerate(frames):
            if not number:
                stream.height, stream.width, stream.pix_fmt = *frame.shape[:2], layout
            output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        output.mux(stream.encode())


def write_dataset(root: Path, frames: list[np.ndarray], count: int) -> None:
    (root / "meta/episodes/0").mkdir(parents=True)
    info = {"codebase_version": "v3.0", "fps": FPS, "total_episodes": count, "chunks_size": 1000}
    info |= {"data_path": "rows.parquet", "video_path": "video.mp4"}
    info["features"] = {CAMERA: {"dtype": "video", "shape": frames[0].shape}}
    (root / "meta/info.json").write_text(json.dumps(info))
    numbers = np.arange(count)
    episodes = {"episode_index": numbers, "length": [LENGTH] * count}
    episodes[f"videos/{CAMERA}/from_timestamp"] = numbers * LENGTH / FPS
    parquet.write_table(pa.table(episodes), root / "meta/episodes/0/0.parquet")
    parquet.write_table(pa.table({"episode_index": numbers.repeat(LENGTH)}), root / "rows.parquet")
    encode(root / "video.mp4", frames * count, "yuv420p", CODEC.compact)


def plain_loop(root: Path) -> None:
    stream = aw.Stream("vdcs", seed=0)
    with av.open(root / "video.mp4") as source:
        frames = (stream(frame.to_ndarray(format="rgb24")) for frame in source.decode(video=0))
        encode(root.with_suffix(".mp4"), frames, "yuv444p", CODEC.faithful)


def ours(root: Path) -> None:
    corrupt_files(root, root.with_suffix(".copy"), "vdcs", stay_seconds=5 / FPS)


def measure(work: Callable[[Path], None], root: Path) -> str:
    wall, cpu = time.perf_counter(), time.process_time()
    work(root)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return f"{wall:.1f} s, {cpu:.1f} CPU s, {peak_memory() / 2**20:.0f} MiB"


def main() -> None:
    video, folder = map(Path, sys.argv[1:])
    frames = list(itertools.islice(read_frames(video), LENGTH))
    for count in (10, 100):
        write_dataset(root := folder / f"episodes-{count}", frames, count)
        for work in (plain_loop, ours):
            spawn = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
                print(count, work.__name__, pool.submit(measure, work, root).result(), flush=True)


if __name__ == "__main__":
    main()
