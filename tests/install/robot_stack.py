"""Uses allweather with the real LeRobot, Minari, openpi-client and gym-pusht.

Run it with their Python, in an empty folder.
"""

import json
import os
import sys
import threading
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors
from lerobot.processor import PolicyProcessorPipeline
from lerobot.scripts.lerobot_eval import rollout
from openpi_client import msgpack_numpy
from websockets.sync.server import serve

import allweather as aw

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import pusht

IMAGE, CHECKPOINT = pusht.IMAGE, "checkpoint"


def check_lerobot_reads_the_copy(source):
    aw.corrupt_files(source, f"{source}-noisy", "gaussian_noise")
    names = source, f"{source}-noisy"
    old, new = (LeRobotDataset("local/any", name, video_backend="pyav") for name in names)
    assert len(old) == len(new)
    for index in (len(old) - 1, 0, len(old) // 2):
        before, after = old[index], new[index]
        # A white background clips half of the noise.
        assert 5 < 255 * (after.pop(IMAGE) - before.pop(IMAGE)).std() < 15
        assert before.pop("task") == after.pop("task")
        torch.testing.assert_close(before, after)
    mean = torch.stack([new[i][IMAGE] for i in range(len(new))]).mean((0, 2, 3))
    np.testing.assert_allclose(new.meta.stats[IMAGE]["mean"].ravel(), mean, atol=0.01)


def write_images(root, frames):
    features = {IMAGE: {"dtype": "image", "shape": (96, 96, 3), "names": ["h", "w", "channels"]}}
    dataset = LeRobotDataset.create("local/any", 10, features, root=root, use_videos=False)
    for episode in frames[:, :5].numpy():
        for frame in episode:
            dataset.add_frame({IMAGE: frame, "task": "look"})
        dataset.save_episode()
    dataset.finalize()


def check_minari_reads_the_copy(form, jpeg):
    env = minari.DataCollector(pusht.make(), data_format=form, jpeg_encoding=jpeg)
    for seed in range(2):
        env.reset(seed=seed)
        for _ in range(4):
            env.step(env.action_space.sample())
    name = f"pusht/{form}{int(jpeg)}"
    old = env.create_dataset(f"{name}-v0")
    aw.corrupt_files(f"minari/{name}-v0", f"minari/{name}-v1", "gaussian_noise")
    new = minari.load_dataset(f"{name}-v1")
    assert new.id in minari.list_local_datasets()
    for before, after in zip(old, new, strict=True):
        assert np.array_equal(before.actions, after.actions)
        assert np.array_equal(before.observations["agent_pos"], after.observations["agent_pos"])
        assert 5 < (after.observations["pixels"] - 1.0 * before.observations["pixels"]).std() < 15
    scores = aw.score(f"minari/{name}-v0", None, f"s/{name}", policy=CHECKPOINT, suites=["haze"])
    assert (
        scores.rows[1]["without"]["action_shift"] > scores.rows[0]["without"]["action_shift"] == 0
    )


def check_a_checkpoint_acts_as_in_lerobots_own_loop():
    adapter = aw.Adapter.load("general")
    envs = aw.Adapt(aw.Corrupt(gym.vector.SyncVectorEnv([pusht.make] * 2), "vdcs"), adapter)
    processors = make_pre_post_processors(PreTrainedConfig.from_pretrained(CHECKPOINT), CHECKPOINT)
    unchanged = PolicyProcessorPipeline(steps=[])
    theirs = ACTPolicy.from_pretrained(CHECKPOINT)
    played = rollout(envs, theirs, unchanged, unchanged, *processors, seeds=[3, 4])
    env, policy = aw.Adapt(aw.Corrupt(pusht.make(), "vdcs"), adapter), aw.load_policy(CHECKPOINT)
    obs, _ = env.reset(seed=4)
    policy.reset()
    for wanted in played["action"][1, :10]:
        action = policy.act(obs)
        np.testing.assert_allclose(action, wanted, atol=0.05)
        obs = env.step(action)[0]


def check_openpi_understands_us():
    def handle(socket):
        socket.send(msgpack_numpy.packb({}))
        for message in socket:
            obs = msgpack_numpy.unpackb(message)
            assert obs["prompt"] == pusht.TASK
            actions = np.outer([1, 2], [obs[IMAGE].mean(), obs["frame_index"]])
            socket.send(msgpack_numpy.packb({"actions": actions, "ms": np.float32(1)}))

    with serve(handle, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        scores = aw.score("dataset", out="served", policy=address, suites=["low_light"], frames=2)
    assert scores.rows[1]["without"]["action_shift"] > 0.1


def check_a_processor_file_imports_nothing():
    Path("theirs.py").write_text("open('imported', 'w')\nclass Step: ...\n")
    sys.path.append(".")
    path = Path(CHECKPOINT, "policy_preprocessor.json")
    content = json.loads(path.read_text())
    content["steps"].append({"class": "theirs.Step", "config": {}})
    path.write_text(json.dumps(content))
    with pytest.raises(aw.InputError, match="pass --trust"):
        aw.load_policy(CHECKPOINT)
    assert not Path("imported").exists()


if __name__ == "__main__":
    os.environ["MINARI_DATASETS_PATH"] = "minari"
    columns = pusht.record(Path("dataset"), episodes=3)
    pusht.train(Path("dataset"), columns, 2, Path(CHECKPOINT))
    write_images("pictures", columns[IMAGE])
    for source in ("dataset", "pictures"):
        check_lerobot_reads_the_copy(source)
    for form, jpeg in (("hdf5", True), ("hdf5", False), ("arrow", True), ("parquet", False)):
        check_minari_reads_the_copy(form, jpeg)
    check_a_checkpoint_acts_as_in_lerobots_own_loop()
    check_openpi_understands_us()
    check_a_processor_file_imports_nothing()
