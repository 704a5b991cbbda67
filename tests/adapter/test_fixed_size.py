"""An ONNX restorer that takes frames of one size only."""

import numpy as np
import onnx
from onnx import helper

import allweather as aw


def load(path, operator, size):
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, 3, *size]) for n in "xy")
    graph = helper.make_graph([helper.make_node(operator, ["x"], ["y"])], operator, [x], [y])
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return aw.Adapter.load(path)


def noise(size):
    return np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)


def test_a_wide_frame_of_its_size_is_given_to_it_whole(tmp_path):
    frame = noise((16, 1280))
    restored = load(tmp_path / "a.onnx", "Sqrt", (16, 1280))(frame)
    assert np.abs(restored - 255 * np.sqrt(frame / 255)).max() < 0.51


def test_a_frame_of_another_shape_keeps_its_detail(tmp_path):
    frame = noise((16, 48))
    np.testing.assert_array_equal(load(tmp_path / "a.onnx", "Identity", (16, 16))(frame), frame)
