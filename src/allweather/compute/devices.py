"""Choosing a device and a precision, and keeping PyTorch quick on a CPU."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from typing import TypeVar

import torch

from allweather.core.errors import InputError
from allweather.core.machine import cpu_name

Net = TypeVar("Net", bound=torch.nn.Module)

_warn_once = functools.cache(logging.getLogger(__name__).warning)


def pick_device(name: str | torch.device) -> torch.device:
    """Resolves "auto" (CUDA if a kernel runs on it), "cpu", "cuda", "cuda:N" or "mps"."""
    if name == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if fault := _kernel_fault(torch.device("cuda")):
            _warn_once("The GPU cannot run this PyTorch (%s), so the CPU is used.", fault)
            return torch.device("cpu")
        return torch.device("cuda")
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (index or "0").isdigit():
        raise InputError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"PyTorch sees no CUDA device {name!r} here. Use the device 'cpu'.")
    if kind != "cpu" and (fault := _kernel_fault(torch.device(name))):
        raise InputError(f"The device {name!r} cannot run this PyTorch ({fault}). Use 'cpu'.")
    return torch.device(name)


@functools.cache
def _kernel_fault(device: torch.device) -> str | None:
    """A card that is too old for the build, or a driver that is, fails only at the first kernel."""
    try:
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        return str(error).splitlines()[0][:200]
    return None


@contextlib.contextmanager
def tuned(device: torch.device) -> Iterator[None]:
    """Runs a block of training with TF32 and cuDNN's autotuning, on a GPU."""
    if device.type != "cuda":
        yield
        return
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.benchmark = before[1]


def describe_device(device: torch.device) -> str:
    """Names the hardware behind `device`."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return f"{cpu_name()}, through Metal (untested)"
    threads = torch.get_num_threads()
    return f"{cpu_name()}, {threads} thread{'s' if threads > 1 else ''}"


@functools.cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether `device` computes in bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def has_onednn() -> bool:
    """Whether PyTorch has oneDNN's x86 convolutions here, which round alike in any batch."""
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and torch.backends.mkldnn.is_available()


def autocast(device: torch.device) -> torch.autocast:
    """Runs a block in bfloat16 where that is faster. CUDA graphs need the cast cache off."""
    return torch.autocast(
        device.type, torch.bfloat16, enabled=has_bfloat16(device), cache_enabled=False
    )


def channels_last(net: Net, device: torch.device) -> Net:
    """Moves `net` to `device`, in the memory format in which its convolutions are quickest."""
    return net.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


@functools.cache
def make_fork_safe() -> None:
    """Gives forked workers one PyTorch thread. With more they hang on their parent's pool."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
