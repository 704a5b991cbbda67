"""One ONNX file of a Mender for every size, RGB or grey, with its state."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import allweather as aw
from allweather.adapter import graphs
from allweather.adapter.models.mender import MenderShape


@pytest.fixture(scope="module")
def exported(mender_file):
    return aw.export(mender_file, mender_file.with_suffix(".onnx"), output="foreground").path


@pytest.fixture(scope="module")
def session(exported):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(exported, options)


@pytest.fixture(scope="module")
def plain(mender_file):
    return aw.Adapter.load(mender_file, "foreground", "cpu")


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def assert_within_a_level(frames, expected):
    assert (frames.shape, frames.dtype) == (expected.shape, np.uint8)
    assert_allclose(frames.astype(int), expected, atol=1)


@pytest.mark.parametrize("shape", [(1, 8, 8, 3), (2, 16, 20, 1), (3, 37, 51, 3), (1, 90, 11, 1)])
def test_onnx_runtime_alone_runs_streams_of_any_size(session, plain, shape):
    state, streams = None, [plain.stream() for _ in range(shape[0])]
    for frames in noise(4, *shape):
        repaired, confidence, state = session.run(None, {"frames": frames, "state": state})
        for i, stream in enumerate(streams):
            expected, expected_confidence = stream.with_confidence(frames[i])
            assert_within_a_level(repaired[i], expected)
            assert confidence[i] == pytest.approx(expected_confidence, abs=1e-4)
    assert np.abs(repaired.astype(int) - plain(frames)).max() > 1


def test_no_width_shifts_what_is_scaled_by_repeating(session, plain):
    for width in range(40, 120):
        frames = noise(1, 23, width, 3)
        assert_within_a_level(session.run(["foreground"], {"frames": frames})[0], plain(frames))


def test_a_row_of_zeros_starts_its_stream_anew(session, plain):
    first, second = noise(2, 2, 20, 30, 3)
    *_, state = session.run(None, {"frames": first})
    state[0] = 0
    repaired, *_ = session.run(None, {"frames": second, "state": state})
    assert_within_a_level(repaired[0], plain(second[0]))
    assert_within_a_level(repaired[1], plain.stream()(np.stack([first[1], second[1]]))[1])


def test_a_loaded_file_streams_in_onnx_runtime(exported, plain, monkeypatch):
    onnx.checker.check_model(exported, full_check=True)
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(exported).graph.node}
    adapter = pickle.loads(pickle.dumps(aw.Adapter.load(exported, device="cpu")))
    clip = noise(3, 21, 33, 3)
    assert_array_equal(adapter.outputs(clip).mask, plain.outputs(clip).mask)
    restorers = (one.with_output("restored") for one in (adapter, plain))
    assert_array_equal(*(one.stream()(clip) for one in restorers))
    monkeypatch.setattr(adapter.restorer.inner._network, "step", None)
    for frames in (clip, clip[..., :1], clip[0, :9, :, 0]):
        assert_within_a_level(adapter.stream()(frames), plain.stream()(frames))
    assert_array_equal(adapter(clip)[2], adapter(clip[2]))


def test_the_plainest_mender_is_exported_too(save_mender, tmp_path):
    path = save_mender(tmp_path / "a.safetensors", MenderShape((8, 8), 12, 0, False), False)
    exported, clip = aw.export(path, tmp_path / "a.onnx").path, noise(2, 12, 14, 3)
    outputs = onnxruntime.InferenceSession(exported).get_outputs()
    assert [output.name for output in outputs] == ["restored", "next_state"]
    assert_within_a_level(*(aw.Adapter.load(one).stream()(clip) for one in (exported, path)))


def test_a_graph_that_loses_its_state_is_not_written(mender_file, tmp_path, monkeypatch):
    unpack = graphs.unpack
    monkeypatch.setattr(graphs, "unpack", lambda state, like: unpack(0 * state, like))
    with pytest.raises(aw.AllweatherError, match="does not match PyTorch"):
        aw.export(mender_file, tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())
