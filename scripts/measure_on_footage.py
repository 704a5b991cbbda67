"""Scores an adapter on clean videos under each VDCS operator, through its stream.

    python scripts/measure_on_footage.py general FOLDER [--dino]

Prints the mean of the frames' PSNRs, capped at 60 dB, without and with the adapter. `--dino` needs
transformers, and adds the cosine distance from the clean frame of DINOv2-small's class token and of
its patches, on two frames of each video.
"""

import argparse
import itertools
from pathlib import Path

import av
import numpy as np
import torch
from torch.nn import functional as F

import allweather as aw
from allweather.corruptions.operators import VDCS


def psnr(frames: np.ndarray, clean: np.ndarray) -> np.ndarray:
    errors = [
        np.square((a.astype(np.float32) - b) / 255).mean()
        for a, b in zip(frames, clean, strict=True)
    ]
    return -10 * np.log10(np.maximum(errors, 1e-6))


class Dino:
    def __init__(self) -> None:
        from transformers import AutoModel

        self._model = AutoModel.from_pretrained("facebook/dinov2-small").eval()

    @torch.no_grad()
    def tokens(self, frames: np.ndarray) -> torch.Tensor:
        x = torch.from_numpy(frames[[len(frames) // 2, -1]]).permute(0, 3, 1, 2) / 255
        x = F.interpolate(x, [14 * round(side / 14) for side in x.shape[2:]], mode="bicubic")
        mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return self._model((x - mean) / spread).last_hidden_state

    def distances(self, frames: np.ndarray, clean: torch.Tensor) -> list[float]:
        distance = 1 - F.cosine_similarity(self.tokens(frames), clean, dim=-1)
        return [distance[:, 0].mean().item(), distance[:, 1:].mean().item()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--frames", type=int, default=32, help="from the start of each video")
    parser.add_argument("--dino", action="store_true")
    args = parser.parse_args()
    stream, dino = aw.Adapter.load(args.adapter, "restored").stream(), args.dino and Dino()
    rows: dict[str, list[list[float]]] = {}
    for seed, path in enumerate(sorted(args.folder.rglob("*.mp4"))):
        with av.open(path) as video:
            frames = itertools.islice(video.decode(video=0), args.frames)
            clean = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
        true = dino and dino.tokens(clean)
        for name in ("clean", *(operator.name for operator in VDCS)):
            corrupted = clean if name == "clean" else aw.corrupt(clean, name, seed=seed)
            stream.reset()
            both = corrupted, np.stack([stream(frame) for frame in corrupted])
            row = [psnr(side, clean).mean() for side in both]
            if dino:
                row += np.transpose([dino.distances(side, true) for side in both]).ravel().tolist()
            rows.setdefault(name, []).append(row)
    table = {name: np.mean(scores, 0) for name, scores in rows.items()}
    table["mean of seven"] = np.mean(list(table.values())[1:], 0)
    for name, row in table.items():
        print(f"{name:<16}", *(f"{a:7.3f} -> {b:6.3f}" for a, b in row.reshape(-1, 2)))


if __name__ == "__main__":
    main()
