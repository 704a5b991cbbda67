"""`bench`: speeds beside their baselines, from one run."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from allweather.adapter.models.aco_moe import AcoMoe
from allweather.adapter.models.frozen import Frozen
from allweather.adapter.runtime import Adapter
from allweather.compute.acceleration import Acceleration, Graphed
from allweather.compute.devices import autocast, describe_device, pick_device, tuned
from allweather.core.errors import InputError, check_range
from allweather.core.machine import keep_freed_memory, peak_memory, seconds_per_call
from allweather.core.progress import progress
from allweather.corruptions.imaging import Draws
from allweather.corruptions.operators import OPERATORS, VDCS
from allweather.corruptions.stream import Stream
from allweather.envs.make import make
from allweather.envs.mujoco.gl import describe_gl
from allweather.envs.robodesk.simulator import stock_robodesk
from allweather.envs.robosuite.simulator import SIDE, stock_robosuite
from allweather.fitting.batches import build_mix
from allweather.fitting.data import Frames
from allweather.fitting.recipe import PRESETS
from allweather.fitting.trainer import Trainer
from allweather.media.frames import to_tensor
from allweather.workflows.bench.agents import AGENTS, agent_calls, memory_growth
from allweather.workflows.bench.camera import camera_calls
from allweather.workflows.bench.cores import command_timings
from allweather.workflows.bench.peers import peer_timings
from allweather.workflows.bench.timing import Timer, Timing

TASK = "walker-walk"
POSES = 16
ARM_POSES = 4
STEPS = 50
GPU_BATCH = 4096
CAMERA_SIZES = (84, 84), (480, 640)


def bench(
    seconds: float = 1.0,
    device: str = "auto",
    agents: bool = False,
    sims: bool = False,
    operators: bool = False,
    workers: bool = False,
) -> tuple[list[Timing], list[str]]:
    """Measures speed and memory on walker at 84 px, with GL and PyTorch on one thread each.

    Args:
        seconds: How long each measurement runs. Its figure is the median.
        device: Where the adapter runs and trains: auto, cpu, cuda or cuda:N.
        agents: Measures the agents instead: an update, an action, and the memory of training.
        sims: Measures the manipulation tasks instead, beside stock robosuite and RoboDesk.
        operators: Measures the operators instead, beside albumentations, which must be installed.
        workers: Measures `evaluate` and `collect` instead, on every core, beside one process. That
            takes about seven minutes.

    Returns:
        The timings, and lines that describe the machine and the memory used.
    """
    check_range("seconds", seconds, 0.001, 600)
    if agents + sims + operators + workers > 1:
        raise InputError("Measure the agents, simulators, operators and workers one at a time.")
    where = pick_device(device)
    os.environ["LP_NUM_THREADS"] = "0"
    if not workers:
        torch.set_num_threads(1)
    keep_freed_memory()

    def ms(function: Callable[[], object]) -> float:
        def finished() -> None:
            function()
            if where.type == "cuda":
                torch.cuda.synchronize(where)

        return 1e3 * seconds_per_call(finished, seconds)

    timings: list[Timing] = []
    notes = [f"Device: {describe_device(where)}"]
    if agents:
        notes += memory_growth(device)
        parts = [_agent(ms, agent, where) for agent in AGENTS]
    elif sims:
        parts = [_simulator(ms, task, build) for task, build in STOCK.items()]
        notes.append(f"Renderer: {describe_gl()}")
    elif operators:
        parts = peer_timings(ms)
    elif workers:
        # They show their own progress. Beside a bar's thread, their workers could not be forked.
        parts = [iter(list(part)) for part in command_timings(device)]
    else:
        frames = _poses()
        parts = [_rendering(ms), _stepping(ms)]
        parts += [_operators(ms, frames, where), _adapters(ms, frames, where), _cameras(ms, where)]
        notes.append(f"Renderer: {describe_gl()}")
    with progress("Measuring", len(parts)) as bar, tuned(where):
        for part in parts:
            timings += part
            bar.advance()
    if peak := peak_memory():
        notes.append(f"Peak memory: {peak / 2**20:.0f} MiB")
    return timings, notes


def _poses() -> Frames:
    env = make(TASK, masks=True)
    infos = [env.reset(seed=seed)[1] for seed in range(POSES)]
    columns = [np.stack([info[key] for info in infos]) for key in ("clean", "foreground", "mask")]
    return Frames(*map(torch.from_numpy, columns))


def _error(env: gym.Env, exact: gym.Env, draw: Callable[[], object], poses: int) -> str:
    """Says how far an environment's frames are from what `draw` shows of the same poses."""
    errors = []
    for seed in range(poses):
        exact.reset(seed=seed)
        errors.append(np.abs(env.reset(seed=seed)[0] - np.array(draw(), float)).mean())
    return f"mean error {np.mean(errors):.2f} levels"


def _rendering(ms: Timer) -> Iterator[Timing]:
    exact, fast = make(TASK, render="exact"), make(TASK)
    foreground = make(TASK, scene="foreground")
    foreground.reset(seed=0)
    draw = functools.partial(exact.get_wrapper_attr("physics").render, 84, 84, camera_id=0)
    exact_note, fast_note = (_error(env, exact, draw, POSES) for env in (exact, fast))
    exact_ms = ms(exact.unwrapped.render)
    yield Timing("render, exact", exact_ms, "dm_control", ms(draw), exact_note)
    yield Timing("render, fast", ms(fast.unwrapped.render), "exact", exact_ms, fast_note)
    yield Timing("render, foreground", ms(foreground.unwrapped.render), "exact", exact_ms)


def _stepping(ms: Timer) -> Iterator[Timing]:
    """Times an agent step, which is two env steps and one frame, under random actions."""
    envs = {name: make(TASK, name) for name in ("clean", "video-hard+vdcs")}
    from dm_control import suite

    theirs, rng = suite.load(*TASK.split("-"), task_kwargs={"random": 0}), np.random.default_rng(0)

    def step_theirs() -> None:
        action = rng.uniform(-1, 1, 6)
        theirs.step(action), theirs.step(action)
        theirs.physics.render(84, 84, camera_id=0)

    def steps(env: gym.Env) -> None:
        for _ in range(STEPS):  # in runs, so that the median is of a mix of operators
            env.step(rng.uniform(-1, 1, 6))

    their_ms = ms(step_theirs)
    for name, env in envs.items():
        env.reset(seed=0)
        step_ms = ms(functools.partial(steps, env)) / STEPS
        yield Timing(f"step, {name}", step_ms, "dm_control", their_ms)


def _operators(ms: Timer, frames: Frames, device: torch.device) -> Iterator[Timing]:
    frame = frames.full[0].numpy()
    times = {name: ms(functools.partial(Stream(name, seed=0), frame)) for name in OPERATORS}
    yield from (Timing(f"corrupt, {name}", time) for name, time in times.items())
    yield Timing("corrupt, mean of VDCS", float(np.mean([times[o.name] for o in VDCS])))

    count = GPU_BATCH if device.type == "cuda" else POSES
    o = to_tensor(frames.full.numpy(), device).repeat(count // POSES, 1, 1, 1)
    s, draw = o.new_full((count,), 0.6), Draws([torch.Generator(device)], count)
    frame_ms = ms(lambda: [operator(o, s, draw) for operator in VDCS]) / count / len(VDCS)
    yield Timing(
        f"corrupt, VDCS in batches of {count}", frame_ms, note=f"{1e3 / frame_ms:.0f} frames/s"
    )


def _adapters(ms: Timer, frames: Frames, device: torch.device) -> Iterator[Timing]:
    x = torch.zeros(1, 3, 84, 84, device=device)

    def network_ms(net: Callable[[torch.Tensor], object]) -> float:
        with torch.no_grad(), autocast(device) if x.is_cuda else torch.inference_mode():
            return ms(functools.partial(Graphed(net), x))

    for preset in ("moe", "paper"):
        net = AcoMoe(PRESETS[preset].architecture).to(device).eval()
        note = f"{sum(p.numel() for p in net.parameters()):,} parameters"
        frozen_ms = network_ms(Frozen(net, gather=x.is_cuda))
        yield Timing(f"network, {preset}", frozen_ms, "as in training", network_ms(net), note)

    shipped, array = Adapter.load("dmc", device=device), frames.full.numpy()
    single_ms = ms(functools.partial(shipped, array[0]))
    yield Timing("adapter dmc, uint8 to uint8", single_ms)
    batched_ms = ms(functools.partial(shipped, array)) / POSES
    yield Timing(f"adapter dmc, batch of {POSES}", batched_ms, "one by one", single_ms)

    trainer = Trainer(PRESETS["moe"], build_mix(["vdcs"]), 0, device)
    stored, steps = frames.nearest(device), itertools.count()
    frame_ms = ms(lambda: trainer.update(stored, next(steps), 0.5)) / trainer.batch_size
    yield Timing("fit, moe", frame_ms, note=f"{1e3 / frame_ms:.0f} frames/s with corruption")


def _cameras(ms: Timer, device: torch.device) -> Iterator[Timing]:
    for size in CAMERA_SIZES:
        mender_ms, moe_ms = map(ms, camera_calls(device, size))
        note = f"{1e3 / mender_ms:.0f} frames/s"
        yield Timing("stream, {}×{}".format(*size), mender_ms, "ACO-MoE", moe_ms, note)


class Stock(NamedTuple):
    """A simulator as its package ships it, and whether its own steps `draw` a frame."""

    package: str
    env: Any
    draw: Callable[[], object]
    steps_draw: bool


def _robosuite(name: str) -> Stock:
    env = stock_robosuite(name)
    draw = functools.partial(env.sim.render, SIDE, SIDE, camera_name="agentview")
    return Stock("robosuite", env, draw, steps_draw=True)


def _robodesk() -> Stock:
    env = stock_robodesk()
    return Stock("robodesk", env, functools.partial(env.render, resize=False), steps_draw=False)


STOCK: dict[str, Callable[[], Stock]] = {
    "robosuite-door": functools.partial(_robosuite, "Door"),
    "robosuite-lift": functools.partial(_robosuite, "Lift"),
    "robodesk-tv": _robodesk,
}


def _simulator(ms: Timer, task: str, build: Callable[[], Stock]) -> Iterator[Timing]:
    """Times a frame and an agent step, beside the simulator as it ships."""
    fast, exact, rng = make(task), make(task, render="exact"), np.random.default_rng(0)
    note = _error(fast, exact, exact.unwrapped.render, ARM_POSES)
    stock = build()
    stock.env.reset()

    def step_ours() -> None:
        if fast.step(rng.uniform(-1, 1, fast.action_space.shape))[3]:
            fast.reset()

    def step_theirs() -> None:
        action = rng.uniform(-1, 1, fast.action_space.shape)
        stock.env.step(action), stock.env.step(action)
        if not stock.steps_draw:
            stock.draw()

    yield Timing(f"render, {task}", ms(fast.unwrapped.render), stock.package, ms(stock.draw), note)
    yield Timing(f"step, {task}", ms(step_ours), stock.package, ms(step_theirs))


def _agent(ms: Timer, agent: str, device: torch.device) -> Iterator[Timing]:
    eager = {name: ms(call) for name, call in agent_calls(agent, device, Acceleration())}
    if (acceleration := Acceleration.choose(device)) == Acceleration():
        yield from itertools.starmap(Timing, eager.items())
    else:
        for name, call in agent_calls(agent, device, acceleration):
            yield Timing(name, ms(call), "eager", eager[name])
