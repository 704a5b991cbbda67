"""Other people's restorers: their sizes, their ranges and their identity."""

import threading

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import allweather as aw

FRAME = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def through(factor):
    """The identity, by a route that needs sides divisible by `factor`."""
    return nn.Sequential(nn.PixelUnshuffle(factor), nn.PixelShuffle(factor))


def crop(frame):
    return frame[: len(frame) // 16 * 16, : frame.shape[1] // 16 * 16]


def save_onnx(path, nodes, weights=(), **options):
    x, y = (onnx.helper.make_tensor_value_info(name, 1, [1, 3, "h", "w"]) for name in "xy")
    graph = onnx.helper.make_graph(nodes, "restorer", [x], [y], weights)
    opsets = [onnx.helper.make_opsetid("", 18)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), path, **options)
    return path


@pytest.mark.parametrize("restorer", [through(8), through(64), crop])
def test_frames_are_padded_to_the_sides_that_a_restorer_needs(restorer):
    adapter = aw.Adapter.load(restorer)
    assert np.array_equal([adapter(FRAME), adapter(FRAME)], [FRAME, FRAME])


def test_frames_are_padded_for_onnx(tmp_path):
    nodes = [
        onnx.helper.make_node("SpaceToDepth", ["x"], ["deep"], blocksize=8),
        onnx.helper.make_node("DepthToSpace", ["deep"], ["y"], blocksize=8),
    ]
    assert np.array_equal(aw.Adapter.load(save_onnx(tmp_path / "a.onnx", nodes))(FRAME), FRAME)


def test_a_restorer_that_takes_any_size_gets_no_padding():
    seen = []
    aw.Adapter.load(lambda frame: seen.append(frame.shape) or frame)(FRAME)
    assert seen == [FRAME.shape]


@pytest.mark.parametrize("frame", [FRAME, FRAME // 32])
@pytest.mark.parametrize(
    ("restorer", "white"),
    [
        (lambda frame: frame / 255, 255),
        (lambda frame: frame / 240 + 0.01, 255),
        (lambda frame: frame / 127.5 - 1, 255),
        (lambda frame: frame.astype(np.uint16) * 257, 255),
        (Net(lambda x: 255 * x), 1),
        (Net(lambda x: 2 * x - 1), 1),
    ],
)
def test_another_range_is_refused(restorer, white, frame):
    with pytest.raises(aw.InputError, match=f"must return 0 to {white},"):
        aw.Adapter.load(restorer)(frame)


def test_dark_and_overshooting_results_are_no_other_range():
    assert (aw.Adapter.load(lambda frame: frame * 1.0)(FRAME // 128) == FRAME // 128).all()
    assert not aw.Adapter.load(lambda frame: frame * 0.0)(FRAME).any()
    assert (aw.Adapter.load(Net(lambda x: 8 * x))(FRAME) == np.minimum(8.0 * FRAME, 255)).all()


def test_an_onnx_hash_follows_weights_kept_beside_the_file(tmp_path):
    hashes = set()
    for gain in (0.5, 0.25):
        (tmp_path / "a.data").unlink(missing_ok=True)
        path = save_onnx(
            tmp_path / "a.onnx",
            [onnx.helper.make_node("Mul", ["x", "gain"], ["y"])],
            [onnx.numpy_helper.from_array(np.full((3, 1, 1), gain, "f4"), "gain")],
            save_as_external_data=True,
            location="a.data",
            size_threshold=0,
        )
        hashes.add(aw.Adapter.load(path).hash)
    assert len(hashes) == 2


def test_a_callables_code_follows_its_weights():
    torch.manual_seed(0)
    net = nn.Conv2d(3, 3, 1)
    adapter = aw.Adapter.load(net)
    before = adapter.code
    adapter(FRAME // 4)
    assert adapter.code == before
    with torch.no_grad():
        net.bias += 1
    assert adapter.code not in (before, None)
    lock = threading.Lock()
    assert aw.Adapter.load(lambda frame: lock and frame).code is None


@pytest.mark.parametrize("source", [None, "", 3, b"dmc", ["dmc"], {}, FRAME])
def test_a_source_of_another_type_is_named(source):
    with pytest.raises(aw.InputError, match="a path or a callable; got"):
        aw.Adapter.load(source)
