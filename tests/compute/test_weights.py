import hashlib
import json
import pickle

import pytest
import safetensors.torch
import torch

from allweather import AllweatherError, InputError
from allweather.compute.optim import (
    ConvOptimizer,
    restore_checkpoint,
    save_checkpoint,
    warmup_decay,
)
from allweather.compute.weights import SHIPPED, Weights


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "w.safetensors"
    tensors = {"w": torch.tensor([1.5, -2.0]), "n": torch.tensor(70_001), "big": torch.tensor(1e6)}
    Weights("adapter", tensors, {"a": 1}, {"seed": 3}).save(path, half=True)
    return path


def test_round_trip_halves_only_floats_that_fit(path):
    weights = Weights.load(path, "adapter")
    assert weights.tensors["w"].dtype == torch.float16
    assert weights.tensors["w"].tolist() == [1.5, -2.0]
    assert weights.tensors["n"].item() == 70_001
    assert weights.tensors["big"].item() == 1e6
    assert (weights.config, weights.provenance) == ({"a": 1}, {"seed": 3})


@pytest.mark.parametrize("keep", [0, 5, 40, -1])
def test_truncated_file(path, keep):
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match="is truncated"):
        Weights.load(path, "adapter")


@pytest.mark.parametrize(
    "content",
    [
        b"some notes on a policy",
        b"PK\x03\x04 and the rest of a zip",
        pickle.dumps({"weights": [1.0, 2.0]}),
        safetensors.torch.save({"w": torch.zeros(1)}),
    ],
    ids=["text", "zip", "pickle", "safetensors"],
)
def test_foreign_file(path, content):
    path.write_bytes(content)
    with pytest.raises(InputError, match="is a foreign"):
        Weights.load(path, "adapter")


def test_changed_tensors(path):
    path.write_bytes(path.read_bytes()[:-2] + bytes(2))
    with pytest.raises(InputError, match="fail their checksum"):
        Weights.load(path, "adapter")


def test_newer_file(path):
    header = {"allweather": json.dumps({"format": 99})}
    path.write_bytes(safetensors.torch.save({"w": torch.zeros(1)}, header))
    with pytest.raises(InputError, match=r"newer allweather \(format 99"):
        Weights.load(path, "adapter")


def test_wrong_kind(path):
    with pytest.raises(InputError, match="of kind 'adapter'; give one of kind 'policy'"):
        Weights.load(path, "policy")


def test_hash_follows_the_tensors_not_the_header():
    one, two = {"w": torch.ones(2)}, {"w": torch.zeros(2)}
    assert Weights("a", one, {}).hash == Weights("a", one, {}, {"seed": 1}).hash
    assert Weights("a", one, {}).hash != Weights("a", two, {}).hash


def test_shipped_weights_are_small_and_say_how_they_were_made():
    paths = list(SHIPPED.glob("*/*.safetensors"))
    assert len(paths) >= 3
    assert sum(path.stat().st_size for path in paths) < 20 * 2**20
    for path in paths:
        kind = {"adapters": "adapter", "policies": "policy"}[path.parent.name]
        provenance = Weights.load(path, kind).provenance
        assert provenance["command"].startswith(("allweather ", "python scripts/fit_"))
        assert {"seed", "budget", "hardware"} <= set(provenance)


def test_diverged_weights_leave_the_last_checkpoint(tmp_path):
    net, path = torch.nn.Linear(2, 2), tmp_path / "checkpoint.safetensors"
    save_checkpoint(path, net, [], updates=1)
    net.bias.data[0] = torch.nan
    with pytest.raises(AllweatherError, match="diverged"):
        save_checkpoint(path, net, [], updates=2)
    saved = Weights.load(path, "checkpoint")
    restore_checkpoint(saved, net, [])
    assert saved.config == {"updates": 1}
    assert net.bias.isfinite().all()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="PyTorch has Muon from 2.9")
@pytest.mark.parametrize(("bfloat16", "tolerance"), [(True, 0), (False, 2e-3)])
def test_muon_on_a_kernel_equals_muon_on_its_matrix(monkeypatch, bfloat16, tolerance):
    monkeypatch.setattr("allweather.compute.optim.has_bfloat16", lambda device: bfloat16)
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(4, 16, 3).to(memory_format=torch.channels_last)
    conv(torch.randn(2, 4, 8, 8)).square().sum().backward()
    matrix = conv.weight.detach().permute(0, 2, 3, 1).flatten(1).clone()
    matrix.grad = conv.weight.grad.permute(0, 2, 3, 1).flatten(1).clone()
    torch.optim.Muon([matrix], 0.05, 0.01, adjust_lr_fn="match_rms_adamw").step()
    ConvOptimizer(conv, 0.1, 0.01, muon=True).step(0.5)
    error = (conv.weight.permute(0, 2, 3, 1).flatten(1) - matrix).abs().max()
    assert error <= tolerance  # a step moves each weight by about 0.01
    assert (error == 0) == bfloat16


def test_warmup_decay():
    factors = [warmup_decay(progress, warmup=0.1) for progress in (0.049, 0.1, 0.55, 1)]
    assert factors == pytest.approx([0.5, 1, 0.5, 0])


def test_the_file_and_the_hash_are_the_librarys_whatever_the_layout(tmp_path, monkeypatch):
    monkeypatch.setattr("allweather.compute.tensor_file._BLOCK_ELEMENTS", 7)
    values = torch.arange(120).reshape(2, 3, 4, 5)
    kinds = ("int64", "float64", "complex64", "float32", "int32", "float16", "int16", "int8")
    tensors = {name: values.to(getattr(torch, name)) for name in (*kinds, "uint8", "bool")}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3), "é": values[:1, 1, 1, 1]}
    tensors["last"] = values.float().to(memory_format=torch.channels_last)
    path = tmp_path / "w.safetensors"
    Weights("policy", tensors, {"note": 'a "b"\né'}).save(path)
    plain = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    with safetensors.safe_open(path, "pt") as file:
        assert path.read_bytes() == safetensors.torch.save(plain, file.metadata())
    joined = b"".join(name.encode() + plain[name].numpy().tobytes() for name in sorted(plain))
    assert Weights.load(path, "policy").hash == hashlib.sha256(joined).hexdigest()[:12]


def test_a_checkpoint_takes_tied_weights_and_pieces(tmp_path):
    def build():
        net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        net[1].weight = net[0].weight
        return net

    net, again, ring = build(), build(), torch.arange(5)
    save_checkpoint(tmp_path / "c", net, [], {"h": (ring[3:], ring[:2])})
    saved = Weights.load(tmp_path / "c", "checkpoint")
    restore_checkpoint(saved, again, [])
    assert again[1].weight is again[0].weight
    assert torch.equal(again[1].weight, net[0].weight)
    assert saved.tensors["extra.h"].tolist() == [3, 4, 0, 1]


@pytest.mark.slow
def test_a_checkpoint_is_saved_without_a_copy(python):
    result = python(
        "import pathlib, torch\n"
        "from allweather.compute.optim import save_checkpoint\n"
        "from allweather.core.machine import peak_memory\n"
        "net = torch.nn.Linear(8192, 8192)\n"
        "before = peak_memory()\n"
        "save_checkpoint(pathlib.Path('c'), net, [])\n"
        "print((peak_memory() - before) / net.weight.nbytes)\n"
    )
    assert float(result.stdout) < 0.2
