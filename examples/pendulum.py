"""Hardens a Stable-Baselines3 policy that swings up Gymnasium's Pendulum-v1 from rendered frames.

    python examples/pendulum.py

First it makes such a policy, in about three minutes, by cloning a scripted controller. Then it runs

    allweather harden --task Pendulum-v1 --policy runs/pendulum/policy.zip --minutes 10
        --suites vdcs examples/vdcs-strong.toml

The second suite has higher severities, because vdcs costs this policy only about a fifth.
It needs `pip install "allweather[sb3]" pygame-ce`.
"""

import argparse
import logging
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import allweather as aw

SIZE, STACK, ENVS, EPISODE_STEPS = 64, 3, 8, 60
STRONG = os.path.relpath(Path(__file__).with_name("vdcs-strong.toml"))


def pixels() -> gym.Env:
    """Pendulum-v1 as `allweather` observes it: the rendered frame, scaled down."""
    env = gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=EPISODE_STEPS)
    return aw.Corrupt(env, "clean", size=SIZE)


def expert(angle: float, speed: float) -> float:
    """Pumps energy until there is enough to reach the top, and balances there."""
    if np.cos(angle) > 0.85:
        return np.clip(-10 * np.sin(angle) - 2 * speed, -2, 2)
    missing = 15 * (1 - np.cos(angle)) - speed**2 / 2
    return np.clip(0.5 * missing * speed, -2, 2)


def clone(path: Path, rounds: int = 8, steps: int = 180, updates: int = 200) -> None:
    """Saves a CnnPolicy that copies the expert, by DAgger: it acts, and the expert labels."""
    envs = VecFrameStack(DummyVecEnv([pixels] * ENVS), STACK)
    model = PPO("CnnPolicy", envs, n_steps=8, seed=0, device="cpu")
    policy, rng = model.policy, np.random.default_rng(0)
    # On white, little of the input varies. Adam learns far sooner if white is zero, which is
    # folded into the first layer's bias at the end.
    first = policy.features_extractor.cnn[0]
    centring = first.register_forward_pre_hook(lambda layer, inputs: inputs[0] - 1)
    optimizer = torch.optim.Adam(policy.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, rounds * updates)
    frames = torch.empty(rounds * steps * ENVS, 3 * STACK, SIZE, SIZE, dtype=torch.uint8)
    labels = torch.empty(len(frames), 1)
    obs, seen = model.env.reset(), 0
    for number in range(rounds):
        for _ in range(steps):
            states = [env.unwrapped.state for env in envs.unwrapped.envs]
            wanted = np.array([[expert(*state)] for state in states])
            frames[seen : seen + ENVS] = torch.as_tensor(obs)
            labels[seen : seen + ENVS] = torch.as_tensor(wanted)
            seen += ENVS
            actions = wanted if number < 2 else model.predict(obs, deterministic=True)[0]
            # The frame shows the last torque. Noise keeps the policy from merely repeating it.
            obs = model.env.step((actions + rng.normal(0, 0.6, actions.shape)).clip(-2, 2))[0]
        for _ in range(updates):
            rows = rng.integers(seen, size=64)
            x, y = frames[rows], labels[rows]
            x[:32], y[:32] = x[:32].flip(-1), -y[:32]  # the task is its own mirror image
            loss = torch.nn.functional.smooth_l1_loss(policy.get_distribution(x).mode(), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"Cloning, round {number + 1} of {rounds}: loss {loss.item():.3f}", flush=True)
    centring.remove()
    first.bias.data -= first.weight.data.sum((1, 2, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    model.save(path)
    envs.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/pendulum"))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--quick", action="store_true", help="check the pipeline in seconds")
    args = parser.parse_args()
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame needs no window here
    logging.basicConfig(format="%(message)s")
    logging.getLogger("allweather").setLevel(logging.INFO)

    policy = args.out / "policy.zip"
    if not policy.exists():
        clone(policy, *((3, 4, 4) if args.quick else ()))
    options = {"minutes": args.minutes, "suites": ["vdcs", STRONG]}
    if args.quick:
        options = {"minutes": 0.03, "suites": [STRONG], "episodes": 2, "max_steps": 10}
    result = aw.harden("Pendulum-v1", policy, out=args.out / "hardened", **options)
    print(*result.verdict, f"Report: {result.report}", sep="\n")


if __name__ == "__main__":
    main()
