"""`Adapter.stream`, and `Adapt`, `evaluate` and `restore` against a plain loop over one."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from stable_baselines3.common.monitor import Monitor

import allweather as aw
from allweather.media import images
from allweather.media.frames import to_grey

CLIP = np.random.default_rng(0).integers(1, 256, (6, 18, 25, 3), np.uint8)


@pytest.fixture(scope="module")
def adapter(mender_file):
    return aw.Adapter.load(mender_file, device="cpu")


def looped(adapter, *clips):
    """The frames of a new stream for each clip, end to end."""
    return np.array([frame for clip in clips for frame in map(adapter.stream(), clip)])


class Slides(gym.Env):
    """Shows a clip, or a dict of them, as an episode."""

    action_space = gym.spaces.Discrete(1)

    def __init__(self, clip):
        self.is_dict = isinstance(clip, dict)
        self.clips = clip if self.is_dict else {"": clip}
        boxes = {key: gym.spaces.Box(0, 255, c.shape[1:], "u1") for key, c in self.clips.items()}
        self.observation_space = gym.spaces.Dict(boxes) if self.is_dict else boxes[""]

    def reset(self, *, seed=None, options=None):
        self.t = -1
        return self.step(0)[0], {}

    def step(self, action):
        self.t += 1
        obs = {key: clip[self.t] for key, clip in self.clips.items()}
        is_last = any(self.t == len(clip) - 1 for clip in self.clips.values())
        return obs if self.is_dict else obs[""], 1.0, is_last, False, {}


def play(env, steps, action=0):
    return [env.reset()[0], *(env.step(action)[0] for _ in range(steps))]


def test_a_stream_remembers_and_a_call_does_not(adapter):
    stream, alone = adapter.stream(), adapter(CLIP)
    frames = np.array([stream(frame) for frame in CLIP])
    assert_array_equal(frames[0], alone[0])
    assert (frames[1:] != alone[1:]).mean() > 0.3
    assert_array_equal(adapter(CLIP[::-1]), alone[::-1])
    stream.reset()
    assert_array_equal(stream(CLIP[3]), alone[3])


def test_leading_axes_are_time_and_later_frames_change_nothing(adapter):
    frames, confidence = adapter.stream().with_confidence(CLIP.reshape(2, 3, 18, 25, 3))
    assert_array_equal(frames.reshape(CLIP.shape), looped(adapter, CLIP))
    assert_array_equal(frames[0], adapter.stream()(CLIP[:3]))
    assert confidence.shape == (2, 3)
    assert confidence[0, 0] == adapter.with_confidence(CLIP[0])[1]
    assert adapter.stream()(CLIP[:0]).shape == CLIP[:0].shape


def test_streams_share_nothing_with_each_other_or_with_the_callers_arrays(adapter):
    one, other, buffer = adapter.stream(), adapter.stream(), CLIP[0].copy()
    for frame, expected in zip(CLIP, looped(adapter, CLIP), strict=True):
        buffer[:] = frame
        assert_array_equal(result := one(buffer), expected)
        result[:] = 0
        other(255 - frame)


def test_another_size_starts_anew_and_a_refused_frame_does_not(adapter):
    stream, turned = adapter.stream(), CLIP[1].swapaxes(0, 1)
    stream(CLIP[0])
    assert_array_equal(stream(turned), adapter(turned))
    assert_array_equal(stream(CLIP[0]), adapter(CLIP[0]))
    for bad in (CLIP[1] / 255, CLIP[..., 0], CLIP[1, :4, :, 0], None):
        with pytest.raises(aw.InputError, match=r"[Ff]rame"):
            stream(bad)
    assert_array_equal(stream(CLIP[1]), looped(adapter, CLIP)[1])


def test_an_adapter_without_memory_has_a_stream_too(tiny_adapter):
    assert_array_equal(looped(tiny_adapter, CLIP[:2]), [tiny_adapter(one) for one in CLIP[:2]])
    frame, confidence = aw.Adapter.load(np.invert).stream().with_confidence(CLIP[0])
    assert_array_equal(frame, 255 - CLIP[0])
    assert confidence is None


def test_grey_frames_keep_their_shape(adapter):
    grey, rgb = CLIP[..., :1], CLIP[..., :1].repeat(3, -1)
    assert_array_equal(adapter(grey), to_grey(adapter(rgb)), strict=True)
    assert_array_equal(adapter(grey[0, ..., 0]), adapter(grey)[0, ..., 0], strict=True)
    expected = to_grey(looped(adapter, rgb))
    assert_array_equal(looped(adapter, grey), expected, strict=True)
    assert_array_equal(looped(adapter, grey[..., 0]), expected[..., 0], strict=True)
    assert_array_equal(play(aw.Adapt(Slides(grey), adapter), 5), expected)
    outputs = adapter.outputs(grey[0, ..., 0])
    assert [one.shape for one in vars(outputs).values()] == [(18, 25)] * 3 + [()]


def test_each_camera_is_a_stream_that_starts_with_each_episode(adapter):
    clips = {"front": CLIP, "wrist": CLIP[::-1], "top": CLIP[:, :16, :16]}
    env = aw.Adapt(Slides(clips), adapter)
    seen = play(env, 2) + play(env, 5)
    for key, clip in clips.items():
        assert_array_equal([obs[key] for obs in seen], looped(adapter, clip[:3], clip))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_member_starts_anew_when_a_vector_env_resets_it(adapter, mode):
    members = [lambda: Slides(CLIP[:3]), lambda: Slides(CLIP[::-1])]
    envs = aw.Adapt(gym.vector.SyncVectorEnv(members, autoreset_mode=mode), adapter)
    seen = np.array(play(envs, 4, [0, 0]))
    episode = CLIP[:3] if mode == "NextStep" else CLIP[:2]
    assert_array_equal(seen[:, 0], looped(adapter, episode, episode, episode)[:5])
    assert_array_equal(seen[:, 1], looped(adapter, CLIP[::-1])[:5])


@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_a_stack_below_the_adapter_is_a_stack_of_the_streams_frames(adapter, padding):
    clip = CLIP[[0, 0, 1, 1, 1, 1, 2, 1]]  # a scene that rests, and that comes back
    stacks = [
        gym.wrappers.FrameStackObservation(Slides(frames), 3, padding_type=padding)
        for frames in (clip, looped(adapter, clip))
    ]
    assert_array_equal(play(aw.Adapt(stacks[0], adapter), 7), play(stacks[1], 7))


class Lives(gym.Wrapper):
    """Ends an episode, but not the game, at the third frame."""

    is_lost = False

    def reset(self, **options):
        return self.step(0)[::4] if self.is_lost else self.env.reset(**options)

    def step(self, action):
        obs, reward, is_over, truncated, info = self.env.step(action)
        self.is_lost = self.unwrapped.t == 2
        return obs, reward, is_over or self.is_lost, truncated, info


def test_a_lost_life_starts_a_scored_stream_anew_as_it_does_a_deployed_one(
    adapter, monkeypatch, tmp_path
):
    def factory():
        return Lives(Monitor(Slides(CLIP)))

    env = aw.Adapt(factory(), adapter)
    deployed = play(env, 2)[:-1] + play(env, 2)[:-1]
    assert_array_equal(deployed, looped(adapter, CLIP[:2], CLIP[3:5]))
    seen = []
    options = {"suites": [], "episodes": 1, "video": False, "out": tmp_path / "out"}
    aw.evaluate(factory, lambda obs: seen.append(obs) or 0, adapter, **options)
    assert np.array(deployed).tobytes() in np.array(seen).tobytes()


def restored(folder, adapter, **options):
    aw.restore(folder / "wet", folder / "dry", adapter, **options)
    return [images.read_image(path) for path in sorted((folder / "dry").rglob("*.png"))]


def write_stills(folder, frames):
    folder.mkdir(parents=True)
    for t, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{t}.png")


def test_stills_that_are_no_sequence_are_restored_each_by_itself(adapter, tmp_path):
    write_stills(tmp_path / "wet", CLIP[:3])
    assert_array_equal(restored(tmp_path, adapter), adapter(CLIP[:3]))


def test_each_sequence_is_a_stream_even_if_restore_is_resumed(adapter, tmp_path, interrupt):
    write_stills(tmp_path / "wet" / "a", CLIP[:4])
    write_stills(tmp_path / "wet" / "b", CLIP[4:])
    interrupt(images, "write_image", 3)
    with pytest.raises(KeyboardInterrupt):
        restored(tmp_path, adapter, fps=10)
    assert_array_equal(restored(tmp_path, adapter, fps=10), looped(adapter, CLIP[:4], CLIP[4:]))
