"""Parquet and Arrow files, read and rewritten a few rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from allweather.core.imports import require
from allweather.data.datasets.base import reading

if TYPE_CHECKING:
    import pyarrow as pa

ROWS_PER_BATCH = 32

Keys = Sequence[str]  # a column, and the fields within it


@functools.cache
def _pyarrow() -> Any:
    """Only a table imports it: from 26 on it refuses NumPy 1, which pip cannot tell."""
    pa = require("pyarrow", "A dataset with Parquet or Arrow tables")
    import pyarrow.parquet  # noqa: F401

    return pa


def read_schema(path: Path) -> pa.Schema:
    pa = _pyarrow()
    with reading(path):
        if path.suffix == ".parquet":
            return pa.parquet.read_schema(path)
        return pa.ipc.open_file(pa.memory_map(str(path))).schema


def read_batches(
    path: Path, columns: Sequence[str] | None = None, rows: range | None = None
) -> Iterator[pa.RecordBatch]:
    """Yields the named columns, or all. Of Parquet, only the groups that hold `rows` are read."""
    pa = _pyarrow()
    rows = range(2**62) if rows is None else rows
    with reading(path):
        if path.suffix == ".parquet":
            file = pa.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
            sizes = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
            first = int(np.searchsorted(np.cumsum(sizes), rows.start, "right"))
            groups, place = range(first, len(sizes)), sum(sizes[:first])
            batches = file.iter_batches(ROWS_PER_BATCH, groups, columns, use_threads=False)
        else:
            table, place = pa.ipc.open_file(pa.memory_map(str(path))).read_all(), 0
            batches = table.select(columns or table.column_names).to_batches(ROWS_PER_BATCH)
        for batch in batches:
            if part := batch[max(rows.start - place, 0) : rows.stop - place]:
                yield part
            if (place := place + len(batch)) >= rows.stop:
                return


def read_records(path: Path, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    for batch in read_batches(path, columns):
        yield from batch.to_pylist()


def leaf(batch: pa.RecordBatch, keys: Keys) -> pa.Array:
    array = batch.column(keys[0])
    for key in keys[1:]:
        array = array.field(key)
    return array


def to_numpy(value: pa.Scalar) -> Any:
    """A cell as an array of its own type, where it holds numbers."""
    pa = _pyarrow()
    if isinstance(value, pa.ExtensionScalar):
        value = value.value
    kind = value.type
    while pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        kind = kind.value_type
    if not value.is_valid or not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return value.as_py()
    is_flat = kind != value.type and kind == value.type.value_type
    return np.array(value.values if is_flat else value.as_py(), _dtype(kind))[()]


@functools.cache
def _dtype(kind: pa.DataType) -> np.dtype:
    return _pyarrow().array([], kind).to_numpy().dtype


def rewrite(
    source: Path, target: Path, changes: Callable[[pa.RecordBatch, int], Mapping[Keys, Any]]
) -> None:
    """Copies a table. Given a batch and its first row's number, `changes` returns new values."""
    pa, schema, start = _pyarrow(), read_schema(source), 0
    new_file = pa.parquet.ParquetWriter if source.suffix == ".parquet" else pa.ipc.new_file
    with target.open("wb") as file, new_file(file, schema) as writer:
        for batch in read_batches(source):
            arrays = dict(zip(schema.names, batch.columns, strict=True))
            for (column, *fields), values in changes(batch, start).items():
                arrays[column] = _with_leaf(arrays[column], fields, values)
            writer.write_batch(pa.record_batch(list(arrays.values()), schema=schema))
            start += len(batch)


def _with_leaf(array: pa.Array, keys: Keys, values: Any) -> pa.Array:
    pa = _pyarrow()
    if not keys:
        return pa.array(values, array.type)
    parts = {field.name: array.field(field.name) for field in array.type}
    parts[keys[0]] = _with_leaf(parts[keys[0]], keys[1:], values)
    return pa.StructArray.from_arrays(list(parts.values()), fields=list(array.type))
