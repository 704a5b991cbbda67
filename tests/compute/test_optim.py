import copy

import pytest
import torch
from torch import nn

from allweather.compute import optim
from allweather.compute.optim import ConvOptimizer, Muon, orthogonalize
from allweather.compute.weights import Weights

SHAPES = [(32, 16, 3, 3), (64, 16, 1, 1), (24, 24), (40, 17)]


def as_matrix(kernel):
    return kernel.movedim(1, -1).flatten(1).clone()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="PyTorch has Muon from 2.9")
@pytest.mark.parametrize("shape", SHAPES)
def test_muon_follows_pytorchs(shape, device, monkeypatch):
    monkeypatch.setattr(optim, "has_bfloat16", lambda device: True)  # as PyTorch's assumes
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn((5, *shape), generator=generator).to(device)
    kernel, matrix = start.clone(), as_matrix(start)
    ours = Muon([kernel], lr=0.01, weight_decay=0.1)
    theirs = torch.optim.Muon([matrix], 0.01, 0.1, adjust_lr_fn="match_rms_adamw")
    for grad in grads:
        kernel.grad, matrix.grad = grad, as_matrix(grad)
        ours.step()
        theirs.step()
    assert (kernel - start).abs().mean() > 1e-3
    torch.testing.assert_close(as_matrix(kernel), matrix, rtol=0, atol=1e-6)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalizing_keeps_the_directions_and_evens_their_sizes(shape, bfloat16, monkeypatch):
    monkeypatch.setattr(optim, "has_bfloat16", lambda device: bfloat16)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, v = torch.linalg.svd(noise, full_matrices=False)
    result = orthogonalize(u * torch.logspace(0, 2, 16) @ v)
    assert result.dtype == (torch.bfloat16 if bfloat16 else torch.float32)
    sizes = u.T @ result.float() @ v.T
    assert ((sizes.diag() > 0.6) & (sizes.diag() < 1.3)).all()
    assert (sizes - sizes.diag().diag()).abs().max() < (0.15 if bfloat16 else 1e-3)
    assert not orthogonalize(torch.zeros(shape)).any()


def test_a_checkpoint_resumes_both_optimizers(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 1, 1))
    net.unused = nn.Parameter(torch.ones(16, 16))
    resumed, x = copy.deepcopy(net), torch.randn(2, 3, 8, 8)

    def train(net, optimizer):
        for _ in range(2):
            net.zero_grad()
            net(x).square().mean().backward()
            optimizer.step(0.5)

    first, second = (ConvOptimizer(one, 0.01, 0.05, muon=True) for one in (net, resumed))
    assert [len(part.param_groups[0]["params"]) for part in first.parts] == [4, 3]
    train(net, first)
    optim.save_checkpoint(tmp_path / "a.safetensors", net, first.parts, updates=2)
    saved = Weights.load(tmp_path / "a.safetensors", "checkpoint")
    optim.restore_checkpoint(saved, resumed, second.parts)
    assert saved.config == {"updates": 2}
    train(net, first)
    train(resumed, second)
    torch.testing.assert_close(resumed.state_dict(), net.state_dict(), rtol=0, atol=0)
    assert (net.unused == 1).all()
