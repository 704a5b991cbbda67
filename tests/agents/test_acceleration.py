"""The accelerated path against the eager one."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from allweather.agents.registry import SHIPPED
from allweather.compute.acceleration import Acceleration, GraphedUpdate
from allweather.rollout.interface import Actions

AGENTS = [name for name in SHIPPED if name not in ("distill", "ftr")]
WITH_CELLS = {"dreamerv3", "drqv2", "svea", "tdmpc2", "belief", "denoised-mdp", "tia", "ifactor"}
each_agent = pytest.mark.parametrize("agent", AGENTS)


class RefuseHostTraffic(TorchDispatchMode):
    """Fails on what a CUDA graph cannot hold: reading a tensor, or making one from host data."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}
        if function is torch.ops.aten.index.Tensor:
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not reads, function
        assert function is not torch.ops.aten.lift_fresh.default
        return function(*args, **kwargs or {})


def outcome(learner, windows, updates=2):
    """The metrics of a few updates, and then an action."""
    metrics = {}
    for number in range(updates):
        torch.manual_seed(number)
        learner.counters.updates = number
        for name, value in learner.update(windows(learner, seed=number, count=16), 0).items():
            metrics[number, name] = value.item()
    torch.manual_seed(0)
    frames = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    return metrics, learner.policy().step(frames, None, [])[0]


def test_the_guard_notices_host_traffic():
    x = torch.ones(3)
    for fault in (lambda: bool(x[0]), lambda: x[x > 0], lambda: torch.tensor([1.0])):
        with pytest.raises(AssertionError), RefuseHostTraffic():
            fault()


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        *((agent, {}) for agent in AGENTS),
        ("dreamerv3", {"actions": Actions(3, discrete=True)}),
        ("svea", {"augmentation": "overlay"}),
        ("tdmpc2", {"termination": True}),
        ("belief", {"termination": True, "composition": "mask", "exact_noise_prior": True}),
    ],
)
def test_updating_and_acting_never_wait_for_the_host(agent, options, build, windows):
    learner = build(agent, **options)
    batch = windows(learner)
    frame = batch["frames"][:, 0]
    learner.update(batch, 0)
    with RefuseHostTraffic():
        learner.update(batch, 0)
        with torch.no_grad():
            learner.net.act(frame, learner.net.initial_state(frame), explore=True)


@each_agent
def test_bfloat16_stays_near_float32(agent, build, windows):
    plain, tuned = (build(agent, acceleration=Acceleration(bfloat16=on)) for on in (False, True))
    expected, metrics = outcome(plain, windows)[0], outcome(tuned, windows)[0]
    assert metrics != expected
    assert metrics == pytest.approx(expected, rel=0.05, abs=0.02)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@each_agent
def test_compiled_cells_give_the_same_numbers(agent, compiler, build, windows):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    expected, action = outcome(build(agent), windows)
    with torch._inductor.config.patch(fallback_random=True):
        metrics, compiled = outcome(
            build(agent, acceleration=Acceleration(compiler=compiler)), windows
        )
    if agent in WITH_CELLS:  # a new agent need not name any
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 2
    assert metrics == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert compiled == pytest.approx(action, abs=1e-3)


def test_a_capture_meets_the_tensors_that_its_warm_up_did(monkeypatch):
    monkeypatch.setattr(torch, "cuda", mock.MagicMock())
    seen = []
    update = GraphedUpdate(lambda batch: seen.append((batch["x"].data_ptr(), batch["x"].tolist())))
    for number in range(6):
        update({"x": torch.full((2, 2), number)[:, 0]})
    assert [values for _, values in seen] == [[0, 0], [1, 1], [2, 2], [3, 3]]
    assert len({place for place, _ in seen}) == 1
    assert torch.cuda.CUDAGraph().replay.call_count == 3


@pytest.mark.gpu
@each_agent
def test_a_graph_makes_each_update_once(agent, build, windows):
    plain, graphed = (
        build(agent, device="cuda", acceleration=Acceleration(graphs=on)) for on in (False, True)
    )
    expected, metrics = (outcome(learner, windows, updates=12)[0] for learner in (plain, graphed))
    assert metrics == pytest.approx(expected, rel=0.01, abs=1e-3)


@pytest.mark.gpu
@each_agent
def test_the_whole_tuned_path_stays_near_eager(agent, build, windows):
    accelerations = Acceleration(), Acceleration.choose(torch.device("cuda"), False, "bfloat16")
    with torch._inductor.config.patch(fallback_random=True):
        learners = [
            build(agent, device="cuda", acceleration=acceleration) for acceleration in accelerations
        ]
        expected, metrics = (outcome(learner, windows, updates=10)[0] for learner in learners)
    assert metrics == pytest.approx(expected, rel=0.15, abs=0.05)
