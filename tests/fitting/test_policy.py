"""Fitting for a policy: the way to its network, the weights for a black box, and the commands."""

import collections
import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import allweather as aw
from allweather.adapter.models.aco_moe import to_unit
from allweather.adapter.models.mender import MenderShape
from allweather.adapter.runtime import load_weights
from allweather.data.episodes import EpisodeFile
from allweather.data.observations import dump_observation, load_observation
from allweather.fitting.batches import CLEAN
from allweather.fitting.data import load_by_size
from allweather.fitting.mending import MenderFit
from allweather.fitting.policy.features import Reader
from allweather.fitting.policy.inputs import find_input_map, record
from allweather.fitting.policy.replay import Replay
from allweather.fitting.policy.saliency import Saliency, SaliencyLoss, search_frames
from allweather.fitting.policy.tape import Recorder, Tape
from allweather.fitting.recipe import resolve_recipe
from allweather.fitting.streams import Streams
from allweather.media.frames import to_tensor

TINY = {"widths": (8, 8), "batch_size": 4, "suites": ["haze"], "monitor": False}


class Squares(gym.Env):
    """A red and a green square, at new places in every step."""

    action_space = gym.spaces.Box(-1, 1, (2,))
    observation_space = gym.spaces.Dict(
        top=gym.spaces.Box(0, 255, (32, 48, 3), np.uint8),
        wrist=gym.spaces.Box(0, 1, (3, 24, 24)),
        joints=gym.spaces.Box(-1, 1, (2,)),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        wrist = np.float32(self.draw(24, 24).transpose(2, 0, 1) / 255)
        obs = {"top": self.draw(32, 48), "wrist": wrist, "joints": np.float32([0.5, -0.5])}
        return obs, 0.0, False, False, {}

    def draw(self, height, width):
        frame = np.full((height, width, 3), 60, np.uint8)
        for channel in (1, 0):
            y, x = self.np_random.integers([height - 6, width - 6])
            frame[y : y + 6, x : x + 6, channel] = 250
        return frame


def squares():
    return gym.wrappers.TimeLimit(Squares(), 10)


class Net(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, 4, 3, 2)
        self.cell = nn.LSTMCell(16, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x, state):
        features = F.adaptive_avg_pool2d(self.conv(x).relu_(), 2).view(x.size(0), -1)
        state = self.cell(features.detach(), state)
        return self.head(state[0]).tanh(), state


class Recurrent:
    """Stacks what `prepare` makes of each observation, and repeats each action `chunk` times."""

    def __init__(self, prepare=lambda obs: obs["wrist"], channels=3, stack=1, chunk=1, seed=0):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.net = Net(channels * stack)
        self.prepare, self.stack, self.chunk = prepare, stack, chunk

    def reset(self):
        self.state, self.frames, self.queue = None, collections.deque(maxlen=self.stack), []

    def act(self, obs):
        self.frames.extend([self.prepare(obs)] * (1 if self.frames else self.stack))
        if not self.queue:
            with torch.inference_mode():
                x = torch.tensor(np.concatenate(self.frames), dtype=torch.float32)
                action, self.state = self.net(x[None], self.state)
            self.queue = [action[0].numpy()] * self.chunk
        return self.queue.pop()


def find_red(obs):
    places = np.argwhere(obs["top"][..., 0] > 200)
    return (places.mean(0) / 48 if len(places) else np.zeros(2)) * obs["joints"]


def grey_crop(obs):
    picture = Image.fromarray(obs["top"][4:28, :7:-1]).convert("L").resize((20, 16), Image.BILINEAR)
    return (np.asarray(picture)[None] - 100.0) / 50


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("squares") / "frames.h5"
    return aw.collect(squares, "random", path, frames=130, episode_steps=10, masks="none")


def replay_of(policy, data):
    replay = Replay(aw.load_policy(policy), EpisodeFile(data))
    return replay, [camera.name for camera in replay.cameras].index


def losses_of(path):
    return load_weights(path).provenance["policy"]["losses"]


def test_an_observation_comes_back_without_its_pictures():
    obs = {
        "a": (np.float32([[1.5, 2]]), np.int64(3)),
        4: ["go", None],
        "b": np.ones((40, 40), "u1"),
    }
    back = load_observation(dump_observation(obs))
    np.testing.assert_equal(back, obs | {"b": np.zeros((40, 40))})
    assert [one.dtype for one in (*back["a"], back["b"])] == [np.float32, np.int64, np.uint8]


def test_a_replay_shows_what_the_environment_did(data):
    seen = []

    def policy(obs):
        seen.append(copy.deepcopy(obs))
        return np.zeros(2)

    again = aw.collect(squares, policy, data.with_name("again.h5"), frames=4, masks="none")
    replay, _ = replay_of(policy, again)
    obs, _ = next(replay.observations(replay.clip(2, np.random.default_rng(0))))
    original = next(one for one in seen if np.array_equal(one["top"], obs["top"]))
    np.testing.assert_equal(obs, original)


def test_the_map_of_a_stack_is_exact(data):
    replay, number = replay_of(Recurrent(stack=2, chunk=3), data)
    found = find_input_map(replay, number("wrist"), np.random.default_rng(0))
    assert found.steps == 7
    # From [−1, 1] to [0, 1], and each plane from one colour of one frame.
    torch.testing.assert_close(found.mixture.flatten(1), torch.eye(6) / 2, atol=1e-4, rtol=0)
    assert find_input_map(replay, number("top"), np.random.default_rng(0)) is None


def test_the_map_follows_a_crop_a_flip_and_grey(data):
    replay, number = replay_of(Recurrent(grey_crop, channels=1), data)
    rng = np.random.default_rng(0)
    found = find_input_map(replay, number("top"), rng)
    luma = torch.tensor([0.299, 0.587, 0.114])
    torch.testing.assert_close(found.mixture[0, 0], luma * 127.5 / 50, atol=0.02, rtol=0.05)
    clip = replay.clip(found.steps, rng)
    ours = found.of_clip(clip.frames[number("top")]) + (127.5 - 100) / 50
    assert (ours - record(replay, clip).images[0][0]).abs().max() < 0.22  # a tenth of an edge


def test_a_map_that_does_not_hold_is_not_used(data, tmp_path):
    policy = Recurrent(lambda obs: np.sin(40 * obs["wrist"]))
    assert losses_of(aw.fit(data, tmp_path, policy=policy, steps=2, **TINY)) == ["saliency"]


def test_a_tape_runs_the_network_on_other_images_and_stops_at_a_sample():
    net, images = Net(3), torch.rand(4, 1, 3, 12, 12)
    state = torch.rand(1, 8), torch.rand(1, 8)
    with torch.no_grad(), Recorder(0) as recorder:
        action, _ = net(images[0], state)
        F.linear(action + torch.randn_like(action), torch.ones(1, 2))
    tape = Tape(recorder.images[0], recorder.calls)
    *_, memory, logits = tape(images.requires_grad_())
    actions, (hidden, _) = net(images[:, 0], [part.expand(4, -1) for part in state])
    torch.testing.assert_close((memory, logits.tanh()), (hidden, actions))
    logits.sum().backward()
    assert images.grad.abs().sum() > 0
    assert all(weight.grad is None for weight in net.parameters())


def test_a_shipped_policy_is_read_through_its_foreground_stack(tmp_path):
    path = aw.collect(
        "cartpole-swingup", "reference", tmp_path / "e.h5", frames=24, episode_steps=11
    )
    policy = aw.load_policy("reference", "cartpole-swingup")
    replay, rng = Replay(policy, EpisodeFile(path)), np.random.default_rng(0)
    reader = Reader(replay, 0, find_input_map(replay, 0, rng), rng)
    np.testing.assert_allclose(reader.chances, [1 / 3] * 3, atol=1e-4)
    fitted = aw.fit(path, tmp_path / "run", policy="reference", steps=3, **TINY)
    assert losses_of(fitted) == ["features", "saliency"]
    assert aw.Adapter.load(fitted).output == "foreground"


def test_an_error_is_laid_back_where_its_square_was_cut(data):
    frames = load_by_size([EpisodeFile(data)], 0)[0][0]
    recipe = resolve_recipe("compact", {"flips": True, "foreground_share": 0})
    shape = MenderShape((8, 8), 32, 0, False)
    streams = Streams(frames, [CLEAN], recipe, shape, 8, torch.device("cpu"))
    step = streams.step([1], np.random.default_rng(0))
    inside = streams.uncut(step.members, torch.ones_like(step.batch.clean))
    whole = to_unit(to_tensor(frames.full[step.rows].numpy()))
    assert inside.mean() == pytest.approx(32 / 48)
    torch.testing.assert_close(streams.uncut(step.members, step.batch.clean), inside * whole)


def test_a_black_box_is_found_to_look_at_the_red_square(data):
    (replay, number), rng = replay_of(find_red, data), np.random.default_rng(0)
    searches = search_frames(replay, 40, math.inf, rng)
    assert len(searches) == 20  # the wrist's frames change nothing
    torch.manual_seed(0)
    saliency = Saliency()
    saliency.learn(searches, rng)
    x = to_unit(to_tensor(replay.clip(8, rng).frames[number("top")]))
    weights = SaliencyLoss(saliency, sees_foreground=False).weights(x, x)[:, 0]
    assert weights[x[:, 0] > 0].mean() > 5 * weights[(x[:, 1] > 0) & (x[:, 0] < 0)].mean()


def test_a_fit_resumes_for_the_same_policy_and_leaves_it_as_it_was(data, tmp_path, interrupt):
    options, policy = TINY | {"steps": 6}, Recurrent()
    before = copy.deepcopy(policy.net.state_dict())
    whole = aw.fit(data, tmp_path / "whole", policy=policy, **options)
    torch.testing.assert_close(policy.net.state_dict(), before, atol=0, rtol=0)
    assert policy.net.training
    assert all(one.requires_grad and one.grad is None for one in policy.net.parameters())

    interrupt(MenderFit, "update", 5)
    with pytest.raises(KeyboardInterrupt):
        aw.fit(data, tmp_path / "run", policy=Recurrent(), **options)
    with pytest.raises(aw.InputError, match="policy"):
        aw.fit(data, tmp_path / "run", policy=Recurrent(seed=1), **options)
    resumed = aw.fit(data, tmp_path / "run", policy=policy, **options)
    plain = aw.fit(data, tmp_path / "plain", **options)
    whole, resumed, plain = (load_weights(one).tensors for one in (whole, resumed, plain))
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)
    assert not all(np.array_equal(whole[name], plain[name]) for name in whole)


def test_a_policy_that_reads_nothing_or_fails_on_odd_frames_still_gets_its_fit(data, tmp_path):
    def fussy(obs):
        assert set(np.unique(obs["top"])) <= {60, 250}
        return np.zeros(2)

    for number, policy in enumerate([fussy, lambda obs: obs["joints"]]):
        path = aw.fit(data, tmp_path / str(number), policy=policy, steps=2, **TINY)
        assert losses_of(path) == []


def test_what_cannot_be_fitted_for_is_refused(data, tmp_path):
    with pytest.raises(aw.InputError, match=r"KeyError.*own environment"):
        aw.fit(data, tmp_path, policy=lambda obs: obs["side"], steps=2, **TINY)
    with pytest.raises(aw.InputError, match="moe learns from pixels alone"):
        aw.fit(data, tmp_path, policy=find_red, preset="moe")
    with pytest.raises(aw.InputError, match="are for --policy"):
        aw.fit(data, tmp_path, trust=True)
    assert not any(tmp_path.iterdir())


def stacked_crops(env):
    space = gym.spaces.Box(0, 255, (3, 24, 36), np.uint8)
    env = gym.wrappers.TransformObservation(
        env, lambda obs: obs["top"][8:, :36].transpose(2, 0, 1), space
    )
    return gym.wrappers.FrameStackObservation(env, 2)


def test_harden_fits_through_preprocess_unless_told_not_to(tmp_path):
    policy = Recurrent(lambda obs: np.concatenate(obs) / 255, channels=6)
    options = TINY | {"minutes": 0.01, "episodes": 1, "video": False, "masks": "none"}
    options |= {"preprocess": stacked_crops, "cameras": ["top"], "max_steps": 12}
    aw.harden(squares, policy, out=tmp_path / "on", **options)
    assert "features" in losses_of(tmp_path / "on")
    aw.harden(squares, policy, out=tmp_path / "off", policy_loss=False, **options)
    assert "policy" not in load_weights(tmp_path / "off").provenance
    with pytest.raises(aw.InputError, match="Use `allweather harden`"):
        aw.fit(tmp_path / "on" / "frames.h5", tmp_path / "fit", policy=policy)


def test_an_sb3_policy_of_two_cameras_is_fitted_through(data, tmp_path):
    sb3 = pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 6)
            self.top, self.wrist = nn.Conv2d(3, 2, 5), nn.Conv2d(3, 2, 5)

        def forward(self, obs):
            seen = [getattr(self, name)(obs[name]).amax((2, 3)) for name in ("top", "wrist")]
            return torch.cat([*seen, obs["joints"]], 1)

    kwargs = {"features_extractor_class": Encoder}
    model = sb3.PPO("MultiInputPolicy", squares(), policy_kwargs=kwargs, seed=0, device="cpu")
    replay, number = replay_of(model, data)
    rng = np.random.default_rng(0)
    assert [find_input_map(replay, number(name), rng).conv for name in ("top", "wrist")] == [0, 1]
    assert "features" in losses_of(aw.fit(data, tmp_path, policy=model, steps=4, **TINY))
