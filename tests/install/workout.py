"""Uses an installed allweather as its users do. `test_installs.py` runs it in an empty folder."""

import importlib.util
import sys

import av
import gymnasium as gym
import numpy as np

import allweather as aw
from allweather.cli import main

ORANGE = (200, 90, 40)
# By FFmpeg's numbers for the matrix and the range: BT.709 and BT.601, each limited and full.
ORANGE_AS_YUV = {
    (1, 1): (110, 95, 178),
    (1, 2): (110, 90, 185),
    (6, 1): (117, 90, 180),
    (6, 2): (117, 84, 187),
}
BALL = """
<mujoco><worldbody>
  <light pos="0 0 3"/><camera pos="0 -2 1" xyaxes="1 0 0 0 0.4 1"/>
  <geom type="plane" size="9 9 1" rgba="0 0 0.6 1"/>
  <body pos="0 0 0.4"><joint type="slide" axis="1 0 0"/><geom size="0.4" rgba="1 0 0 1"/></body>
</worldbody></mujoco>
"""


class Ball(gym.Env):
    """A user's MuJoCo environment, which draws in a context of its own."""

    observation_space = gym.spaces.Box(0, 255, (48, 48, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self):
        import mujoco

        self.model = mujoco.MjModel.from_xml_string(BALL)
        self.data = mujoco.MjData(self.model)
        self._forward = mujoco.mj_forward
        self._renderer = mujoco.Renderer(self.model, 48, 48)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(self.np_random.uniform(-1, 1, 1))[0], {}

    def step(self, action):
        self.data.qpos[0] = action[0] / 2
        self._forward(self.model, self.data)
        self._renderer.update_scene(self.data, 0)
        return self._renderer.render(), float(action[0]), False, False, {}

    def close(self):
        self._renderer.close()


def write_video(name, frames, matrix=6, color_range=1):
    with av.open(name, "w") as file:
        stream = file.add_stream("libx264", 10, {"qp": "0"})
        encoder = stream.codec_context
        encoder.width, encoder.height = frames[0].width, frames[0].height
        encoder.colorspace, encoder.color_range = matrix, color_range
        for frame in [*frames, None]:
            file.mux(stream.encode(frame))


def first_frame(name):
    with av.open(name) as file:
        return next(file.decode(video=0))


def check_wrappers():
    def wrapped():
        return aw.Adapt(aw.Corrupt(aw.make("toy-dot", size=84), "haze@1"), adapter)

    adapter = aw.Adapter.load("general")
    clean = aw.make("toy-dot", size=84).reset(seed=0)[0].astype(int)
    hazy = wrapped().env.reset(seed=0)[0]
    restored, info = wrapped().reset(seed=0)
    assert info["corruption"] == "haze"
    assert np.abs(restored - clean).mean() < 0.6 * np.abs(hazy - clean).mean()
    assert (gym.vector.SyncVectorEnv([wrapped] * 2).reset(seed=0)[0][0] == restored).all()


def check_colours():
    unchanged = aw.Adapter.load(lambda frames: frames)
    for tags, yuv in ORANGE_AS_YUV.items():
        planes = np.repeat(np.uint8(yuv), (1536, 384, 384)).reshape(48, 48)
        write_video("in.mp4", [av.VideoFrame.from_ndarray(planes, format="yuv420p")], *tags)
        aw.corrupt_files("in.mp4", "rgb.mkv", "clean", overwrite=True)
        pixels = first_frame("rgb.mkv").to_ndarray(format="rgb24")
        assert np.abs(pixels - np.array(ORANGE)).max() <= 3, (tags, pixels[0, 0])
        aw.restore("in.mp4", "yuv.mp4", unchanged, overwrite=True)
        copy = first_frame("yuv.mp4")
        assert (copy.colorspace, copy.color_range) == tags
        assert np.abs(copy.to_ndarray().mean((1, 2)) - yuv).max() <= 1, tags


def check_file_commands():
    env = aw.make("toy-dot")
    frames = [env.reset(seed=seed)[0] for seed in range(12)]
    write_video("clip.mp4", [av.VideoFrame.from_ndarray(frame) for frame in frames])
    assert aw.corrupt_files("clip.mp4", "wet.mkv", "vdcs").frames == 12
    assert aw.restore("wet.mkv", "dry.mp4", "dmc").frames == 12
    scores = aw.score("clip.mp4", "dmc", "scores", suites=["gaussian_noise"], frames=4)
    assert [row["suite"] for row in scores.rows] == ["clean", "gaussian_noise"]


def check_fit_and_evaluate():
    data = aw.collect("toy-dot", "random", "frames.h5", frames=200, episode_steps=10, size=32)
    aw.fit(data, "fit", steps=10, widths=(16, 16), experts=2, batch_size=4)
    aw.train("drqv2", "toy-dot", "agent", preset="debug")
    result = aw.evaluate("toy-dot", "agent", "fit", episodes=2, out="evaluation")
    assert len(result.rows) == 8
    assert "<video" in result.report.read_text(encoding="utf-8")
    if importlib.util.find_spec("onnx"):
        aw.export("fit", "fit.onnx")
        frame = aw.make("toy-dot", "rain", size=32).reset(seed=0)[0]
        exported, fitted = (aw.Adapter.load(name)(frame) for name in ("fit.onnx", "fit"))
        assert np.abs(exported.astype(int) - fitted).max() <= 1


def check_mujoco_masks():
    import h5py

    options = {"masks": "mujoco", "max_steps": 4, "frames": 8}
    with h5py.File(aw.collect(Ball, "random", "ball.h5", **options)) as file:
        frames, masks = (file[f"episodes/000000/{name}"][:] for name in ("frames", "masks"))
    red = frames[..., 0] > frames[..., 2]
    assert (masks & red).sum() / (masks | red).sum() > 0.8


if __name__ == "__main__":
    assert aw.__file__.startswith(sys.prefix), "this must be an installed copy"
    check_wrappers()
    check_colours()
    check_file_commands()
    check_fit_and_evaluate()
    check_mujoco_masks()
    assert main(["doctor"]) == 0
