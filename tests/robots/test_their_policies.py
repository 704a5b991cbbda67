"""Chunks of actions, instructions, policy servers, and carrying on with a slow policy."""

import contextlib
import threading
import time

import gymnasium as gym
import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

import allweather as aw
from allweather.core import files
from allweather.core.files import read_rows

STEPS = 5
CHUNK = np.float32([[1, 0], [2, 0], [3, 0]])


class Desk(gym.Env):
    """Pays the first part of each action."""

    action_space = gym.spaces.Box(-99, 99, (2,))
    observation_space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (16, 16, 3), np.uint8))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.level = 0, self.np_random.integers(200)
        return self.step([0])[::4]

    def step(self, action):
        obs = {"image": np.full((16, 16, 3), self.level, np.uint8)}
        self.t += 1
        return obs, float(action[0]), self.t > STEPS, False, {"task": "tidy up"}


@pytest.fixture
def returns(tmp_path, no_page):
    def run(policy, episodes=2, **options):
        options |= {"suites": [], "episodes": episodes, "video": False, "out": tmp_path / "run"}
        rows = aw.evaluate(Desk, policy, **options).rows
        return [row["return"] for row in rows if not row.get("baseline")]

    return run


class Infers:
    def reset(self):
        pass

    def infer(self, obs):
        return {"actions": CHUNK * len(obs["prompt"])}


class Selects:
    def select_action(self, obs):
        return CHUNK[None] * len(dict(obs)["task"])


def reads(obs):
    assert list(obs) in (["image"], ["image", "task"])
    return CHUNK * len(obs["task"])


@pytest.mark.parametrize("policy", [Infers(), Selects(), reads])
@pytest.mark.parametrize(
    ("options", "each"),
    [({}, 7 * (1 + 2 + 3 + 1 + 2)), ({"chunk": 2, "instruction": "go"}, 2 * (1 + 2 + 1 + 2 + 1))],
)
def test_chunks_are_queued_and_the_instruction_arrives(returns, policy, options, each):
    assert returns(policy, **options) == [each, each]


def test_options_that_would_do_nothing_are_refused(returns):
    with pytest.raises(aw.InputError, match="one action at a time"):
        returns(lambda obs: [0, 0], chunk=2)
    with pytest.raises(aw.InputError, match="takes no instruction"):
        aw.load_policy("reference", "walker-walk", instruction="walk")


@contextlib.contextmanager
def server(answer):
    """Speaks openpi's protocol. `answer` gets the frame's level, and may return an error's text."""

    def handle(socket):
        socket.send(msgpack.packb({"model": "small"}))
        with contextlib.suppress(ConnectionClosed):
            for message in socket:
                obs = msgpack.unpackb(message)
                assert (obs["prompt"], obs["image"][b"shape"]) == ("tidy up", [16, 16, 3])
                if (reply := answer(obs["image"][b"data"][0])) is None:
                    return
                if not isinstance(reply, str):
                    fields = {b"data": reply.tobytes(), b"dtype": "<f4", b"shape": reply.shape}
                    reply = msgpack.packb({"actions": {b"__ndarray__": True, **fields}})
                socket.send(reply)

    with serve(handle, "127.0.0.1", 0) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{running.socket.getsockname()[1]}"


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda: "Traceback:\n  ...\nKeyError: 'state'\n", "an error: KeyError: 'state'"),
        (lambda: None, "closed the connection"),
        (lambda: time.sleep(1.5), "no answer in 1 s"),
    ],
)
def test_a_server_that_fails_costs_no_finished_episode(returns, tmp_path, fault, said):
    file, has_failed = tmp_path / "run/episodes.jsonl", []

    def answer(level):
        if not has_failed and len(read_rows(file)) >= 4:
            has_failed.append(True)
            return fault()
        return CHUNK * level / 100

    with server(answer) as address:
        with pytest.raises(aw.AllweatherError, match=said) as caught:
            returns(address, 4, policy_timeout=1)
        assert "\n" not in str(caught.value)
        kept = read_rows(file)
        resumed = returns(address, 4, policy_timeout=1)
    assert read_rows(file)[:4] == kept
    assert not file.with_name("episodes-1.jsonl").exists()
    assert resumed == pytest.approx(returns_of_levels(file))


def returns_of_levels(file):
    seeds = [row["env_seed"] for row in read_rows(file) if not row.get("baseline")]
    return [9 * Desk().reset(seed=seed)[0]["image"].max().item() / 100 for seed in seeds]


def test_a_server_that_is_gone_is_named():
    with server(None) as address:
        pass
    with pytest.raises(aw.InputError, match=f"No policy server answers at {address}"):
        aw.load_policy(address)


def test_a_stopped_run_of_changed_code_starts_again(returns, tmp_path, interrupt):
    gain = [1]

    def policy(obs):
        return [gain[0], 0]

    interrupt(files, "append_row", nth=3)
    with pytest.raises(KeyboardInterrupt):
        returns(policy)
    gain[0] = 2
    assert returns(policy) == [2 * STEPS] * 2


def test_a_checkpoint_without_its_processors_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"type": "act", "input_features": {}}')
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(aw.InputError, match=r"lacks policy_preprocessor\.json"):
        aw.load_policy(tmp_path)
