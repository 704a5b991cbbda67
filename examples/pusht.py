"""Makes a LeRobot dataset of gym-pusht and a small ACT checkpoint, for docs/lerobot.md.

    python examples/pusht.py runs/pusht

A script gives the demonstrations: it gets behind the T and shoves it towards the goal, whatever its
angle. It needs `pip install "lerobot[dataset]" gym-pusht "pymunk<7"`, on Python 3.12.
"""

import argparse
from pathlib import Path

import gym_pusht
import gymnasium as gym
import numpy as np
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors

STEPS, CHUNK, BATCH, FPS = 60, 4, 32, 10
IMAGE, STATE, ACTION = "observation.image", "observation.state", "action"
TASK = "Push the T onto the goal."


def make() -> gym.Env:
    gym.register_envs(gym_pusht)
    return gym.make("gym_pusht/PushT-v0", obs_type="pixels_agent_pos", max_episode_steps=STEPS)


def script(env: gym.Env) -> np.ndarray:
    """Returns where the pusher should go next."""
    world = env.unwrapped
    pusher = np.array(world.agent.position)
    centre = np.array(world.block.local_to_world(world.block.center_of_gravity))
    to_goal = np.array([224, 288]) - centre
    distance, offset = np.linalg.norm(to_goal), pusher - centre
    # The angle about the T from the pusher to the place behind it.
    turn = np.angle(complex(*-to_goal) / complex(*offset))
    if distance < 15:
        target = pusher
    elif abs(turn) < 0.5:
        target = centre - to_goal / distance * 5
    else:
        angle = np.angle(complex(*offset)) + np.clip(turn, -0.6, 0.6)
        target = centre + 110 * np.array([np.cos(angle), np.sin(angle)])
    step = target - pusher
    return np.float32(pusher + step * min(1, 40 / (np.linalg.norm(step) + 1e-6))).clip(5, 507)


def record(root: Path, episodes: int) -> dict[str, torch.Tensor]:
    """Writes the dataset, and returns its columns, (episodes, STEPS, ...)."""
    pair = {"dtype": "float32", "shape": (2,), "names": ["x", "y"]}
    video = {"dtype": "video", "shape": (96, 96, 3), "names": ["height", "width", "channels"]}
    features = {IMAGE: video, STATE: pair, ACTION: pair}
    dataset = LeRobotDataset.create("local/pusht", FPS, features, root=root, video_backend="pyav")
    env, rng, rows = make(), np.random.default_rng(0), []
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        for _ in range(STEPS):
            row = {IMAGE: obs["pixels"], STATE: np.float32(obs["agent_pos"]), ACTION: script(env)}
            rows.append(row)
            dataset.add_frame(row | {"task": TASK})
            obs = env.step(np.float32(row[ACTION] + rng.normal(0, 10, 2)).clip(0, 512))[0]
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    columns = {key: torch.tensor(np.array([row[key] for row in rows])) for key in features}
    return {key: column.unflatten(0, (episodes, STEPS)) for key, column in columns.items()}


def train(root: Path, columns: dict[str, torch.Tensor], updates: int, out: Path) -> None:
    config = ACTConfig(
        input_features={
            IMAGE: PolicyFeature(FeatureType.VISUAL, (3, 96, 96)),
            STATE: PolicyFeature(FeatureType.STATE, (2,)),
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (2,))},
        chunk_size=CHUNK,
        n_action_steps=CHUNK,
        dim_model=64,
        dim_feedforward=256,
        n_heads=4,
        n_encoder_layers=1,
        dropout=0.0,
        use_vae=False,
        pretrained_backbone_weights=None,
        device="cpu",
    )
    torch.manual_seed(0)
    statistics = LeRobotDataset("local/pusht", root, video_backend="pyav").meta.stats
    policy, (before, after) = (
        ACTPolicy(config),
        make_pre_post_processors(config, dataset_stats=statistics),
    )
    optimizer = torch.optim.AdamW(policy.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-4, updates + 1, pct_start=0.1)
    for update in range(updates):
        episodes = torch.randint(len(columns[ACTION]), (BATCH,))
        steps = torch.randint(STEPS - CHUNK, (BATCH,))
        batch = {key: columns[key][episodes, steps] for key in (IMAGE, STATE)}
        batch[IMAGE] = batch[IMAGE].permute(0, 3, 1, 2) / 255
        batch[ACTION] = columns[ACTION][episodes[:, None], steps[:, None] + torch.arange(CHUNK)]
        batch["action_is_pad"] = torch.zeros(BATCH, CHUNK, dtype=torch.bool)
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            loss = policy(before(batch))[0]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if update % 100 == 0:
            print(f"Update {update} of {updates}: loss {loss.item():.3f}", flush=True)
    for part in (policy, before, after):
        part.save_pretrained(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--updates", type=int, default=1000)
    args = parser.parse_args()
    columns = record(args.out / "dataset", args.episodes)
    train(args.out / "dataset", columns, args.updates, args.out / "checkpoint")


if __name__ == "__main__":
    main()
