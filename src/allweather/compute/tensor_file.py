"""Writing a safetensors file block by block.

The library's writers want every tensor whole on the CPU, and refuse those that share memory.
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

Pieces = Tensor | tuple[Tensor, ...]
"""A tensor, or the pieces that make one when joined along their first axis."""

_BLOCK_ELEMENTS = 2**20
# In the order in which the library stores them, which keeps each aligned.
_DTYPES = {
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def blocks(tensor: Pieces) -> Iterator[Tensor]:
    """Yields views of a few rows at a time, so that a copy of one is small."""
    for piece in _pieces(tensor):
        rows = _BLOCK_ELEMENTS // max(math.prod(piece.shape[1:]), 1)
        yield from torch.atleast_1d(piece.detach()).split(max(rows, 1))


def stored_bytes(tensor: Pieces) -> Iterator[np.ndarray]:
    """Yields a tensor's bytes in the order of its indices."""
    for block in blocks(tensor):
        if block.numel():
            # An axis of length 1 may have any stride, and so is copied to be viewed.
            flat = block.cpu().clone(memory_format=torch.contiguous_format).reshape(-1)
            yield flat.view(torch.uint8).numpy()


def write_tensors(path: Path, tensors: Mapping[str, Pieces], metadata: Mapping[str, str]) -> None:
    """Writes the bytes that `safetensors.torch.save` gives."""
    order = list(_DTYPES)
    names = sorted(tensors, key=lambda name: (order.index(_pieces(tensors[name])[0].dtype), name))
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        first, *_ = pieces = _pieces(tensors[name])
        shape = [sum(map(len, pieces)), *first.shape[1:]] if first.ndim else []
        offsets = [end, end := end + math.prod(shape) * first.element_size()]
        header[name] = {"dtype": _DTYPES[first.dtype], "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for block in stored_bytes(tensors[name]):
                file.write(block.data)


def _pieces(tensor: Pieces) -> tuple[Tensor, ...]:
    return tensor if isinstance(tensor, tuple) else (tensor,)
