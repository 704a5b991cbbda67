"""What keeps the CUDA path safe. Those without the `gpu` mark run on stand-ins for CUDA."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import allweather as aw
from allweather.agents.registry import SHIPPED, get_agent
from allweather.compute import acceleration, devices, opengl
from allweather.compute.acceleration import Acceleration, Graphed, GraphedUpdate

CUDA = torch.device("cuda")


@pytest.fixture
def cuda(monkeypatch):
    """A CUDA whose calls do nothing, and on which every tensor lies."""
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.random, "fork_rng", mock.MagicMock())
    monkeypatch.setattr(acceleration, "has_bfloat16", lambda device: True)
    return torch.cuda


def test_only_dreamerv3_and_tia_were_published_in_half_precision(cuda):
    published = {name: get_agent(name).presets["default"].precision for name in SHIPPED}
    assert {name for name in SHIPPED if published[name] == "bfloat16"} == {"dreamerv3", "tia"}
    assert Acceleration.choose(CUDA, published="bfloat16").bfloat16
    assert not Acceleration.choose(CUDA, precision="float32", published="bfloat16").bfloat16
    assert Acceleration.choose(CUDA, eager=True, published="bfloat16") == Acceleration()


def test_a_graphs_caller_gets_a_copy_and_other_threads_may_use_cuda(cuda):
    graphed = Graphed(lambda x: (x + 1,))
    (first,), (second,) = (graphed(torch.zeros(2)) for _ in range(2))
    assert first.data_ptr() != second.data_ptr()
    assert cuda.graph.call_args.kwargs["capture_error_mode"] == "thread_local"
    assert cuda.current_stream().wait_event.call_count == 1


def test_graphs_can_be_turned_off(cuda, monkeypatch):
    monkeypatch.setenv("ALLWEATHER_EAGER", "1")
    assert Graphed(torch.neg)(torch.ones(1)) == -1
    assert (cuda.graph.call_count, Acceleration.choose(CUDA)) == (0, Acceleration())


def test_after_a_failed_capture_each_call_runs_once_and_eagerly(cuda, caplog):
    cuda.graph.return_value.__enter__.side_effect = RuntimeError("operation not permitted")
    graphed, seen = Graphed(torch.neg), []
    update = GraphedUpdate(lambda batch: seen.append(int(batch["x"])))
    for number in range(6):
        assert graphed(torch.tensor(number)) == -number
        update({"x": torch.tensor(number)})
    assert seen == list(range(6))
    assert caplog.text.count("runs eagerly") == 2


def test_cells_stay_uncompiled_where_compiling_fails(caplog):
    cell = torch.nn.Linear(1, 1)
    Acceleration(compiler="none of them").compile([cell], torch.device("cpu"))
    assert cell(torch.ones(1)).shape == (1,)
    assert "run uncompiled" in caplog.text


def test_a_card_that_runs_no_kernel_is_not_taken(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_kernel_fault", lambda device: "no kernel image")
    assert devices.pick_device("auto").type == "cpu"
    assert "no kernel image" in caplog.text
    with pytest.raises(aw.InputError, match="no kernel image"):
        devices.pick_device("cuda")


def test_tf32_and_autotuning_last_only_for_the_block():
    def flags():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark

    with devices.tuned(CUDA):
        assert flags() == ("high", True)
    assert flags() == ("highest", False)


def test_egl_takes_the_gpu_that_cuda_calls_first(monkeypatch):
    def query(device, attribute, ordinal):
        if device in (12, 13):  # CUDA_VISIBLE_DEVICES hides the others
            ctypes.cast(ordinal, ctypes.POINTER(ctypes.c_ssize_t))[0] = 13 - device
        return device in (12, 13)

    monkeypatch.setattr(opengl, "_egl_devices", lambda: [10, 11, 12, 13])
    monkeypatch.setattr(opengl, "_egl_function", lambda *_: query)
    assert opengl.egl_device_of_cuda() == 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dmc", "robosuite"])
def test_threads_that_share_an_adapter_get_their_own_frames(name, monkeypatch):
    adapter = aw.Adapter.load(name, "restored", "cuda")
    frames = np.arange(0, 256, 16, dtype=np.uint8)[:, None, None, None].repeat(3, 3)
    frames = [*np.broadcast_to(frames, (16, 84, 84, 3))] * 8
    with ThreadPoolExecutor(4) as pool:
        shared = np.stack(list(pool.map(adapter, frames))).astype(int)
    monkeypatch.setenv("ALLWEATHER_EAGER", "1")
    assert np.abs(shared - [adapter(frame) for frame in frames]).max() <= 2
