"""Hardens someone else's policy: one of Sam Greydanus's A3C agents for Atari.

    python examples/atari.py Pong pong.safetensors

The weights are those of https://github.com/greydanus/baby-a3c (Apache-2.0), saved as safetensors.
The corruption falls on the 80 px grey frame that the agent takes, and episodes end after 400 steps.
It needs `pip install ale-py`.
"""

import argparse
import logging
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import allweather as aw

SIDE, STEPS = 80, 400


def frame(screen: np.ndarray) -> np.ndarray:
    """The playing field in grey, stretched to the whole range and scaled down."""
    grey = screen[35:195].mean(2)
    grey = 255 * (grey - grey.min()) / max(np.ptp(grey), 1)
    picture = Image.fromarray(grey.round().astype(np.uint8))
    return np.array(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR))[..., None]


def make_game(game: str) -> gym.Env:
    gym.register_envs(ale_py)
    env = gym.make(f"{game}-v4", max_episode_steps=STEPS)
    space = gym.spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8)
    return gym.wrappers.TransformObservation(env, frame, space)


class Agent(nn.Module):
    """Four convolutions and a GRU. It takes the likeliest action."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        weights = load_file(path)
        self.conv1 = nn.Conv2d(1, 32, 3, 2, 1)
        self.conv2, self.conv3, self.conv4 = (nn.Conv2d(32, 32, 3, 2, 1) for _ in range(3))
        self.gru = nn.GRUCell(32 * 5 * 5, 256)
        self.actor_linear = nn.Linear(256, len(weights["actor_linear.bias"]))
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
        self.reset()

    def reset(self) -> None:
        self.memory = torch.zeros(1, 256)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> int:
        h = torch.tensor(obs).view(1, 1, SIDE, SIDE) / 255
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            h = F.elu(conv(h))
        self.memory = self.gru(h.flatten(1), self.memory)
        return int(self.actor_linear(self.memory).argmax())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("game", help="such as Pong or Breakout")
    parser.add_argument("weights", type=Path)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--seed", type=int, default=2026)
    parser.add_argument("--pixels-alone", action="store_true", help="do not fit for the policy")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("allweather").setLevel(logging.INFO)

    def game() -> gym.Env:
        return make_game(args.game)

    game.__name__ = args.game
    result = aw.harden(
        game,
        Agent(args.weights),
        out=args.out,
        minutes=args.minutes,
        episodes=args.episodes,
        seed=args.seed,
        policy_loss=not args.pixels_alone,
    )
    print(*result.verdict, f"Report: {result.report}", sep="\n")


if __name__ == "__main__":
    main()
