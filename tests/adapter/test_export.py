"""ONNX export, other people's restorers, and the Hub."""

import json
import pickle
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from huggingface_hub import constants

import allweather as aw
from allweather.adapter import graphs
from allweather.adapter.models.aco_moe import AcoMoe, Architecture
from allweather.adapter.runtime import find_file, load_weights
from allweather.cli import main
from allweather.compute.weights import Weights

FRAMES = np.random.default_rng(0).integers(256, size=(5, 20, 30, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def exported(tmp_path_factory, moe_file):
    path = tmp_path_factory.mktemp("onnx") / "dmc.onnx"
    assert main(["export", str(moe_file), str(path)]) == 0
    return path


def test_the_file_takes_any_batch_and_matches_pytorch(exported, moe_file, walker_frames):
    onnx.checker.check_model(exported)
    session, wet = onnxruntime.InferenceSession(exported), aw.Stream("vdcs", 0)(walker_frames)
    assert [(o.shape, o.type) for o in (session.get_inputs()[0], session.get_outputs()[0])] == [
        (["batch", 84, 84, 3], "tensor(uint8)")
    ] * 2
    expected = aw.Adapter.load(moe_file, device="cpu").outputs(wet)
    for count in (1, 7):
        frames, confidence = session.run(None, {"frames": wet[:count]})
        assert np.abs(frames.astype(int) - expected.foreground[:count]).max() <= 1
        assert confidence == pytest.approx(expected.confidence[:count], abs=1e-3)


def test_an_exported_file_runs_in_onnx_runtime(exported, moe_file, walker_frames, monkeypatch):
    adapter, plain = (aw.Adapter.load(source, device="cpu") for source in (exported, moe_file))
    with monkeypatch.context() as patch:
        patch.setattr(adapter.restorer.inner._network, "step", None)
        assert adapter.with_confidence(walker_frames)[1].shape == (8,)
        patch.setitem(sys.modules, "onnxruntime", None)
        with pytest.raises(aw.AllweatherError, match=r"pip install 'allweather\[onnx\]'"):
            aw.Adapter.load(exported)
    assert adapter.tasks == plain.tasks
    assert adapter.hash != plain.hash == load_weights(moe_file).hash
    assert np.abs(adapter(walker_frames).astype(int) - plain(walker_frames)).max() <= 1
    assert np.array_equal(adapter.outputs(FRAMES).restored, plain.outputs(FRAMES).restored)


def test_only_the_routed_expert_is_computed(tmp_path):
    torch.manual_seed(0)
    shape = Architecture(widths=(4, 8), experts=3, shared_trunk=True)
    net = AcoMoe(shape).eval().requires_grad_(False)
    frames = FRAMES // 4 + np.arange(0, 200, 40, dtype=np.uint8)[:, None, None, None]
    x = torch.from_numpy(frames).permute(0, 3, 1, 2) / 127.5 - 1
    net.router[-1].bias -= net.router(net.encode(x)[0][-1].mean((2, 3))).mean(0)
    net.router[-1].weight *= 100
    net.router[-1].bias *= 100
    routed = net(x).routing.argmax(1).bincount(minlength=3).tolist()
    assert 0 < max(routed) < 5
    config = {"architecture": vars(shape), "size": (20, 30), "output": "restored"}
    Weights("adapter", net.state_dict(), config | {"tasks": [], "scenes": []}).save(tmp_path / "w")
    aw.export(tmp_path / "w", tmp_path / "moe.onnx")

    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(tmp_path / "moe.onnx", options)
    (result,) = session.run(None, {"frames": frames})
    assert np.abs(result.astype(int) - aw.Adapter.load(tmp_path / "w")(frames)).max() <= 1
    events = json.loads((tmp_path / session.end_profiling()).read_text())
    convs = [e["args"] for e in events if e["args"].get("op_name") == "Conv"]
    shapes = [conv["output_type_shape"][0]["float"] for conv in convs]
    assert sorted(batch for batch, channels, *_ in shapes if channels == 5) == sorted(routed)
    assert session.run(None, {"frames": frames[:1]})[0].shape == (1, 20, 30, 3)


def test_a_file_that_fails_the_parity_check_is_not_written(moe_file, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "to_unit", lambda x: x / 120 - 1)
    with pytest.raises(aw.AllweatherError, match="does not match PyTorch"):
        aw.export(moe_file, tmp_path / "a.onnx", output="restored")
    assert not list(tmp_path.iterdir())


def test_bad_files(exported, tmp_path):
    with pytest.raises(aw.InputError, match="--overwrite"):
        aw.export("dmc", exported)
    (tmp_path / "cut.onnx").write_bytes(exported.read_bytes()[:5000])
    with pytest.raises(aw.InputError, match="truncated"):
        aw.Adapter.load(tmp_path / "cut.onnx")


def negative(path, kind, shape):
    """Writes someone else's restorer, which inverts its input."""
    helper, white = onnx.helper, np.array(255 if kind == "uint8" else 1, kind)
    element = helper.np_dtype_to_tensor_dtype(white.dtype)
    x, y = (helper.make_tensor_value_info(name, element, shape) for name in "xy")
    node, constant = helper.make_node("Sub", ["white", "x"], ["y"]), onnx.numpy_helper.from_array
    graph = helper.make_graph([node], "negative", [x], [y], [constant(white, "white")])
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path
    )
    return path


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("float32", ["b", 3, "h", "w"]), ("uint8", ["b", "h", "w", 3]), ("float32", [2, 3, 20, 30])],
)
def test_someone_elses_onnx_restorer(tmp_path, kind, shape):
    adapter = pickle.loads(
        pickle.dumps(aw.Adapter.load(negative(tmp_path / "n.onnx", kind, shape)))
    )
    assert np.array_equal(adapter(FRAMES), 255 - FRAMES)
    assert (adapter(np.zeros((40, 50, 3), np.uint8)) == 255).all()
    assert (adapter.output, adapter.has_mask, len(adapter.hash)) == ("restored", False, 12)
    with pytest.raises(aw.InputError, match="is not a restorer"):
        aw.Adapter.load(negative(tmp_path / "v.onnx", kind, ["b", 10]))


@pytest.mark.parametrize("name", ["invert", "Invert"])
def test_a_callable_restorer(tmp_path, monkeypatch, name):
    (tmp_path / "theirs.py").write_text(
        "import torch\ndef invert(frame): return 255 - frame\n"
        "class Invert(torch.nn.Module):\n    def forward(self, x): return 1 - x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert np.array_equal(aw.Adapter.load(f"theirs:{name}")(FRAMES), 255 - FRAMES)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda f: f[:4], "shape that it is given"), (lambda f: 1 / 0, "raised ZeroDivisionError")],
)
def test_a_faulty_restorer_is_named(function, message):
    with pytest.raises(aw.InputError, match=f"The restorer <lambda> .*{message}"):
        aw.Adapter.load(function)(FRAMES)


def test_weights_come_from_the_hubs_cache(tmp_path, monkeypatch):
    repo, commit = tmp_path / "models--someone--rain", "a" * 40
    (repo / "snapshots" / commit).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    shutil.copy(find_file("dmc"), repo / "snapshots" / commit / "adapter.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for source in ("hf:someone/rain", f"hf:someone/rain/adapter.safetensors@{commit}"):
        assert aw.Adapter.load(source).hash == aw.Adapter.load("dmc").hash
    with pytest.raises(aw.InputError, match="could not be fetched from someone/snow"):
        aw.Adapter.load("hf:someone/snow")
    with pytest.raises(aw.InputError, match="hf:owner/name"):
        aw.Adapter.load("hf:rain")


def test_loading_opens_one_session(exported, tmp_path, monkeypatch):
    opened, original = [], onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda path, *a: opened.append(path) or original(path, *a)
    )
    paths = [str(exported), str(negative(tmp_path / "n.onnx", "uint8", ["b", "h", "w", 3]))]
    for path in paths:
        aw.Adapter.load(path, device="cpu")
    assert opened == paths


def test_only_our_own_exports_can_be_built_on(exported, moe_file, tmp_path):
    assert load_weights(exported).hash == load_weights(moe_file).hash
    with pytest.raises(aw.InputError, match="someone else's restorer"):
        load_weights(negative(tmp_path / "n.onnx", "uint8", ["b", "h", "w", 3]))
