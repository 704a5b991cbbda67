"""Our networks as ONNX graphs, from uint8 frames to uint8 frames."""

import io
import warnings
from collections.abc import Sequence

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from allweather.adapter.backends.network import MoeNetwork, Network, load_net, read_off, to_levels
from allweather.adapter.backends.onnx import INPUT, NEXT_STATE, STATE, pack, unpack
from allweather.adapter.models.aco_moe import AcoMoe, to_unit
from allweather.adapter.models.frozen import Frozen
from allweather.adapter.models.generic import Generic
from allweather.adapter.models.mender import Mender
from allweather.media.frames import LUMA, Size, channels_first

OPSET = 18
Shape = Sequence[int | str]


def build_graph(network: Network, names: Sequence[str]) -> onnx.ModelProto:
    """Returns the graph whose outputs are an `Output` and, if it is named, the confidence."""
    net = load_net(network.weights)
    if isinstance(net, Mender):
        return _mender_graph(net, names)
    image = "batch", *network.size, 3
    outputs: dict[str, Shape] = {n: ["batch"] if n == "confidence" else image for n in names}
    frames = torch.zeros(2, *network.size, 3, dtype=torch.uint8)
    if isinstance(net, Generic):
        return _trace(_GenericGraph(net, network.size), (frames,), {INPUT: image}, outputs)
    assert isinstance(network, MoeNetwork)
    module = _MoeGraph(net, network.head, network.size, names)
    return _trace(module, (frames,), {INPUT: image}, outputs)


def _mender_graph(net: Mender, names: Sequence[str]) -> onnx.ModelProto:
    image, state = ("batch", "height", "width", "channels"), ("batch", "state_size")
    outputs: dict[str, Shape] = {n: ["batch"] if n == "confidence" else image for n in names}
    # A trace keeps the branches that it took, so this frame must be one that is resampled.
    frames = torch.zeros(2, net.shape.side + 9, net.shape.side + 15, 3, dtype=torch.uint8)
    inputs: dict[str, Shape] = {INPUT: image, "given_state": state}
    examples = frames, torch.zeros(1, 1)
    model = _trace(_MenderGraph(net, names), examples, inputs, outputs | {NEXT_STATE: state})
    _make_state_optional(model.graph)
    return model


def _trace(
    module: nn.Module,
    examples: tuple[Tensor, ...],
    inputs: dict[str, Shape],
    outputs: dict[str, Shape],
) -> onnx.ModelProto:
    """Exports a module. In the shapes of its inputs and outputs, a name stands for any length."""
    axes = {
        name: {axis: side for axis, side in enumerate(shape) if isinstance(side, str)}
        for name, shape in (inputs | outputs).items()
    }
    file = io.BytesIO()
    # The tracing exporter takes batches whose size depends on the data, as routing makes them.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module.eval(),
            examples,
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(file.getvalue())
    for output in model.graph.output:  # tracing leaves some of their shapes unknown
        kind = output.type.tensor_type.elem_type
        output.type.CopyFrom(helper.make_tensor_type_proto(kind, outputs[output.name]))
    return model


def _make_state_optional(graph: onnx.GraphProto) -> None:
    """Replaces the traced input with one that a stream's first call leaves out, for a zero."""
    given = graph.input.pop()
    graph.input.append(helper.make_value_info(STATE, helper.make_optional_type_proto(given.type)))

    def branch(name: str, operator: str, *inputs: str, **attributes: object) -> onnx.GraphProto:
        node = helper.make_node(operator, inputs, [name], **attributes)  # type: ignore[arg-type]
        output = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, None])
        return helper.make_graph([node], name, [], [output])

    zero = helper.make_tensor("zero", onnx.TensorProto.FLOAT, [1, 1], [0])
    choice = helper.make_node(
        "If",
        ["has_state"],
        [given.name],
        then_branch=branch("carried", "OptionalGetElement", STATE),
        else_branch=branch("blank", "Constant", value=zero),
    )
    graph.node.insert(0, helper.make_node("OptionalHasElement", [STATE], ["has_state"]))
    graph.node.insert(1, choice)


class _MenderGraph(nn.Module):
    def __init__(self, net: Mender, names: Sequence[str]) -> None:
        super().__init__()
        self.net, self._names = net, names

    def forward(self, frames: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        x = to_unit(channels_first(frames).expand(-1, 3, -1, -1))
        blank = self.net.blank(x)
        repair, memory, *_ = self.net(x, unpack(state.expand_as(pack(blank)), blank))
        image, *others = (read_off(name, x, repair) for name in self._names)
        grey = (image * torch.from_numpy(LUMA)[:, None, None]).sum(1, keepdim=True).round()
        # Of these four planes, one channel takes the last, and three take the others.
        channels = frames.shape[3]
        start = 3 * (3 - channels) // 2
        image = torch.cat([image, grey], 1).to(torch.uint8)[:, start : start + channels]
        return image.permute(0, 2, 3, 1), *others, pack(memory)


class _MoeGraph(nn.Module):
    def __init__(self, net: AcoMoe, head: int, size: Size, names: Sequence[str]) -> None:
        super().__init__()
        self._frozen = Frozen(net, portable=True)
        self.net, self._head, self._size, self._names = self._frozen.net, head, size, names

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        x = to_unit(channels_first(frames)).reshape(-1, 3, *self._size)
        repair = self._frozen(x, self._head)
        image, *others = (read_off(name, x, repair) for name in self._names)
        return image.to(torch.uint8).permute(0, 2, 3, 1), *others


class _GenericGraph(nn.Module):
    def __init__(self, net: Generic, size: Size) -> None:
        super().__init__()
        self.net, self._size = net, size

    def forward(self, frames: Tensor) -> Tensor:
        restored = self.net(to_unit(channels_first(frames)).reshape(-1, 3, *self._size))
        return to_levels(restored).to(torch.uint8).permute(0, 2, 3, 1)
