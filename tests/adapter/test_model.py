import dataclasses
import math

import pytest
import torch

from allweather.adapter.models.aco_moe import AcoMoe, Architecture, Repair, compose, repair_loss
from allweather.adapter.models.frozen import Frozen
from allweather.compute.acceleration import Graphed
from allweather.compute.devices import autocast
from allweather.fitting.recipe import PRESETS


@pytest.fixture
def mixture():
    """Three experts, with real BatchNorm statistics and a router that is sure and uses them all."""
    torch.manual_seed(0)
    net = AcoMoe(Architecture(widths=(4, 8, 8), experts=3))
    x = torch.randn(12, 3, 21, 30) / 4 + torch.randn(12, 3, 1, 1) / 2
    for _ in range(30):
        net(x)
    with torch.no_grad():
        last = net.eval().router[-1]
        last.bias -= net.router(net.encode(x)[0][-1].mean((2, 3))).mean(0)
        last.weight *= 1e6
        last.bias *= 1e6
    return net, x


def test_the_paper_preset_has_the_papers_parameter_count():
    net = AcoMoe(PRESETS["paper"].architecture)
    assert sum(p.numel() for p in net.parameters()) == 4_890_379


def test_the_equations_on_one_pixel():
    x = torch.tensor([0.0, 0.8, -0.2]).view(1, 3, 1, 1)
    delta, logits = [math.atanh(0.5), math.atanh(0.5), 0], [1, 1 + math.log(3)]  # m = 3/4
    repair = compose(x, torch.tensor(delta + logits).view(1, 5, 1, 1), torch.ones(1, 1))
    assert repair.restored.flatten().tolist() == pytest.approx([0.5, 1, -0.2])
    assert repair.foreground.flatten().tolist() == pytest.approx([0.125, 0.5, -0.4])


def test_the_loss_on_one_pixel():
    def pixel(*values):
        return torch.tensor(values).view(1, -1, 1, 1)

    repair = Repair(pixel(0.3, 0, 0), pixel(0, 0.6, 0), pixel(math.log(3)), torch.ones(1, 1))
    zeros = pixel(0.0, 0, 0)
    assert repair_loss(repair, zeros, zeros, pixel(1.0)) == pytest.approx(0.3 - math.log(0.75))
    assert repair_loss(repair, zeros, zeros, pixel(0.0)) == pytest.approx(0.3 - math.log(0.25))


def test_soft_mixing_weighs_the_experts_before_the_tanh():
    net = AcoMoe(Architecture(widths=(2, 2), experts=2)).eval().requires_grad_(False)
    for parameter in net.parameters():
        parameter.zero_()
    net.router[-1].bias[1] = math.log(3)  # π = (¼, ¾)
    net.experts[0].decoders[0].head.bias += 2
    net.experts[1].decoders[1].head.bias[1] = 4
    repair = net(torch.zeros(1, 3, 8, 8))
    assert torch.allclose(repair.restored, torch.tensor(math.tanh(0.5)))
    assert torch.allclose(repair.mask_logit, torch.tensor(3.0))


def test_top_1_inference_runs_one_expert_only():
    frozen, ran = Frozen(AcoMoe(PRESETS["paper"].architecture)), []
    for number, expert in enumerate(frozen.net.experts):
        expert.register_forward_hook(lambda *_, number=number: ran.append(number))
    repair = frozen(torch.rand(1, 3, 84, 84))
    assert ran == [repair.routing.argmax().item()]


def test_each_frame_of_a_batch_meets_one_expert(mixture):
    net, x = mixture
    frozen, frames = Frozen(net), []
    for expert in frozen.net.experts:
        expert.register_forward_hook(lambda module, inputs, output: frames.append(len(output)))
    frozen(x)
    assert (len(frames), sum(frames)) == (3, len(x))


@pytest.mark.parametrize("gather", [False, True])
def test_frozen_equals_soft_mixing_when_the_router_is_sure(mixture, gather):
    net, x = mixture
    soft, frozen = net(x), Frozen(net, gather)(x)
    assert soft.routing.amax(-1).min() > 0.9999
    torch.testing.assert_close(frozen, soft, atol=1e-3, rtol=0)


@pytest.mark.parametrize("preset", PRESETS)
def test_frozen_equals_the_plain_network_with_one_expert(preset):
    torch.manual_seed(0)
    net, x = (
        AcoMoe(dataclasses.replace(PRESETS[preset], experts=1).architecture),
        torch.randn(2, 3, 84, 84),
    )
    net(x)
    torch.testing.assert_close(Frozen(net)(x), net.eval()(x), atol=1e-4, rtol=0)


def test_gathering_in_bfloat16_and_through_a_graph(mixture, device):
    net, x = mixture
    plain = Frozen(net)
    frozen = Frozen(net.to(device), gather=True)
    graphed = Graphed(frozen)
    for part in x.split(6):
        with autocast(device):
            errors = graphed(part.to(device)).restored.cpu() - plain(part).restored
        # Rounding may send a borderline frame to another expert.
        assert errors.abs().mean((1, 2, 3)).median() < 0.01


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("size", [(8, 8), (33, 47)])
def test_any_size_goes_through(preset, size):
    repair = Frozen(AcoMoe(PRESETS[preset].architecture))(torch.zeros(1, 3, *size))
    assert repair.foreground.shape == (1, 3, *size)
