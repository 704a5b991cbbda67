"""The one weight format: a safetensors file with a JSON header."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
from pydantic import ValidationError
from torch import Tensor, nn

from allweather.compute.tensor_file import Pieces, stored_bytes, write_tensors
from allweather.core.errors import InputError
from allweather.core.files import check_format, replacing, to_json
from allweather.core.formats import (
    FORMAT,
    implied_settings,
    original_tensor_name,
    upgrade_settings,
    upgrade_tensor_name,
)

SHIPPED = Path(__file__).parent.parent / "weights"


@dataclass(frozen=True)
class Weights:
    """The content of a weight file.

    Attributes:
        kind: "adapter", "policy", "teacher" or "checkpoint".
        config: All that is needed to rebuild what the tensors belong to.
        provenance: How they were made: command, seed, budget, hardware, versions.
    """

    kind: str
    tensors: Mapping[str, Tensor]
    config: dict[str, Any]
    provenance: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path, *, half: bool = False) -> None:
        """Replaces `path` atomically. `half` stores floats as float16, where that has the range."""
        tensors = {n: t.half() if half and _fits_half(t) else t for n, t in self.tensors.items()}
        save_weights(path, self.kind, tensors, self.config, self.provenance)

    @classmethod
    def load(cls, path: Path, kind: str, agent: str | None = None) -> "Weights":
        """Reads a file of the given kind onto the CPU, in today's keys. Nothing in it is executed.

        `agent` says whose a checkpoint is, which its header does not.
        """
        if not path.is_file():
            raise InputError(f"There is no {kind} file at {path}. Check the path.")
        try:
            with safetensors.safe_open(path, framework="pt") as file:
                text = (file.metadata() or {}).get("allweather")
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except safetensors.SafetensorError:
            raise _unreadable(path) from None
        if text is None:
            raise InputError(
                f"{path} is a foreign safetensors file: allweather did not write it. "
                f"Give an allweather {kind} file."
            )
        try:
            header = json.loads(text)
            check_format(path, header["format"], FORMAT)
            weights = cls(header["kind"], tensors, header["config"], header["provenance"])
            if header["format"] == 1:
                weights = weights._upgraded(agent or weights.config.get("agent"))
        except (json.JSONDecodeError, AttributeError, KeyError, TypeError):
            raise InputError(f"The header of {path} is damaged. Copy the file again.") from None
        # The first format 1 files have no checksum.
        if header.get("hash", weights.hash) != weights.hash:
            raise InputError(f"{path} is damaged: its tensors fail their checksum. Copy it again.")
        if weights.kind != kind:
            raise InputError(f"{path} is of kind {weights.kind!r}; give one of kind {kind!r}.")
        return weights

    def _upgraded(self, agent: str | None) -> "Weights":
        """Renames the keys of format 1. The hash stays the file's, since results hold it."""
        tensors = {upgrade_tensor_name(name, agent): t for name, t in self.tensors.items()}
        config = dict(self.config)
        if "settings" in config:
            settings = upgrade_settings(config["settings"], agent)
            config["settings"] = implied_settings(settings, agent) | settings
        upgraded = dataclasses.replace(self, tensors=tensors, config=config)
        object.__setattr__(upgraded, "hash", self.hash)
        return upgraded

    @functools.cached_property
    def hash(self) -> str:
        """12 hex digits of the SHA-256 of the tensors and their names, not of the header."""
        return _hash(self.tensors, self.config.get("agent"))

    @contextlib.contextmanager
    def trusting_config(self) -> Iterator[None]:
        """Turns a failure to build from `config` into an error that blames the file."""
        try:
            yield
        except (KeyError, IndexError, TypeError, ValidationError) as error:
            raise InputError(
                f"The header of this {self.kind} file is damaged, or comes from a newer allweather "
                f"({error!r}). Copy the file again, or upgrade."
            ) from None

    def part(self, owner: str) -> "Weights":
        """Returns the tensors whose names start with `owner` and a dot, without that start."""
        start = f"{owner}."
        named = {n.removeprefix(start): t for n, t in self.tensors.items() if n.startswith(start)}
        return dataclasses.replace(self, tensors=named)

    def fill(self, module: nn.Module) -> None:
        """Copies the tensors into `module`, which must have exactly these."""
        try:
            module.load_state_dict(self.tensors)
        except RuntimeError:
            raise InputError(
                f"This {self.kind} file is damaged: its tensors do not match the network that "
                "its header describes. Copy the file again."
            ) from None


def save_weights(
    path: Path,
    kind: str,
    tensors: Mapping[str, Pieces],
    config: Mapping[str, Any],
    provenance: Mapping[str, Any],
) -> None:
    """Replaces `path` atomically, without a copy of the tensors. They may share memory."""
    header = {"format": FORMAT, "kind": kind, "config": config, "provenance": provenance}
    header["hash"] = _hash(tensors, config.get("agent"))
    with replacing(path) as scratch:
        write_tensors(scratch, tensors, {"allweather": to_json(header)})


def _hash(tensors: Mapping[str, Pieces], agent: str | None) -> str:
    """A policy's names count as format 1 had them, so that results pair up across the formats."""
    digest = hashlib.sha256()
    named = {original_tensor_name(name, agent): tensor for name, tensor in tensors.items()}
    for name, tensor in sorted(named.items()):
        digest.update(name.encode())
        for block in stored_bytes(tensor):
            digest.update(block.data)
    return digest.hexdigest()[:12]


def _fits_half(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool(tensor.half().isfinite().all())


def _unreadable(path: Path) -> InputError:
    """Tells a cut-off safetensors file from something else, by its first bytes."""
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) < 9 or start[8:] == b"{":
        return InputError(f"{path} is truncated or damaged. Copy the file again.")
    if start.startswith((b"PK", b"\x80")):
        return InputError(
            f"{path} is a foreign file (a zip or a pickle), which could run code when loaded. "
            "Give a .safetensors file that allweather wrote."
        )
    return InputError(f"{path} is a foreign file. Give a .safetensors file that allweather wrote.")


def shipped_files(folder: str) -> dict[str, Path]:
    """The weight files that ship under "adapters" or "policies", by name."""
    return {path.stem: path for path in sorted((SHIPPED / folder).glob("*.safetensors"))}


def weights_file(path: Path, kind: str) -> Path:
    """Returns a run folder's policy or adapter. Any other path is taken to be one."""
    file = path / f"{kind}.safetensors" if path.is_dir() else path
    if path.is_dir() and not file.exists():
        raise InputError(f"{path} holds no {file.name}. If it was stopped, repeat the command.")
    return file
