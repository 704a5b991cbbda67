"""`imagine`: true frames beside those that a world model expects."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval

from allweather.adapter.runtime import Adapter
from allweather.agents.controller import ControllerPolicy, WorldModel
from allweather.core.bounds import Natural, checked
from allweather.core.errors import InputError, check_choice
from allweather.core.files import StrPath, check_replaceable, claimed
from allweather.core.seeds import derive_seed
from allweather.envs.make import TaskSource, find_task
from allweather.envs.task import EnvConfig, task_clips
from allweather.evaluation.film import compared
from allweather.evaluation.protocol import Condition, Protocol, plan_protocol
from allweather.media.panels import PICTURES, banner, grid, panel, write_picture
from allweather.policies.load import load_policy, trained_task
from allweather.rollout.interface import InterfacedPolicy, bare_policy
from allweather.rollout.policy import Policy, Rngs
from allweather.workflows.command import command

log = logging.getLogger(__name__)

SEEN_COLUMNS, IMAGINED_COLUMNS, WIDTH = 2, 7, 112

Steps = Annotated[int, Interval(ge=1, le=1000)]


@dataclass(frozen=True)
class Plan:
    """A picture of what `model`, the policy's, expects. The rest is `imagine`'s."""

    protocol: Protocol
    model: WorldModel
    suite: str
    context: int
    horizon: int
    out: Path
    overwrite: bool


@checked
def resolve(
    run: StrPath,
    out: StrPath = "imagined.png",
    *,
    suite: str = "vdcs",
    adapter: StrPath | Adapter | None = None,
    context: Steps = 5,
    horizon: Steps = 14,
    seed: Natural = 0,
    task: TaskSource | None = None,
    backgrounds: StrPath | None = None,
    overwrite: bool = False,
    **env_options: Any,
) -> Plan:
    """Draws what a world model expects beside what came: clean, corrupted, and with an adapter.

    The model watches the first frames of an episode, and is then told only the actions. Those are
    the ones that its policy takes on clean input, so all rows show the same motion.

    Args:
        run: A run folder or a policy file of an agent with a decoder, such as dreamerv3.
        out: A .png or .jpg file.
        suite: What corrupts the frames.
        adapter: Adds the rows for the corrupted frames behind this adapter.
        context: Frames that the model watches.
        horizon: Steps that it then imagines.
        seed: Fixes the episode and its corruption.
        task: The default is the one that it was trained on. A factory must be named again.
        backgrounds: A folder of clips, for a video suite or RoboDesk's TV.
        overwrite: Replaces `out` if it exists.
        **env_options: For your own environment, the fields of `EnvOptions`.
    """
    path = Path(out)
    check_choice("picture format", path.suffix.lower(), PICTURES)
    check_replaceable(path, overwrite)
    policy = load_policy(run, task)
    inner = bare_policy(policy)
    if not (isinstance(inner, ControllerPolicy) and isinstance(inner.net, WorldModel)):
        raise InputError(f"{run} has no decoder to draw with. Give a run of dreamerv3 or belief.")
    task = find_task(task or trained_task(policy), env_options)
    env = EnvConfig(clips=task_clips(task.name, [suite], backgrounds, "test"))
    protocol = plan_protocol(task, policy, adapter, env, suites=[suite], seed=seed)
    return Plan(protocol, inner.net, suite, context, horizon, path, overwrite)


def run(plan: Plan) -> Path:
    with claimed(plan.out, plan.overwrite):
        write_picture(plan.out, _draw(plan))
    log.info("Saved %s.", plan.out)
    return plan.out


def _draw(plan: Plan) -> np.ndarray:
    protocol, context, steps = plan.protocol, plan.context, plan.context + plan.horizon
    protocol.try_out([plan.suite])
    actions: list[np.ndarray] = []
    rows: list[list[np.ndarray]] = []
    for condition in compared(protocol, plan.suite).values():
        replay = _Replay(bare_policy(protocol.policy), actions, frames=[])
        policy: Policy = replay
        if isinstance(protocol.policy, InterfacedPolicy):
            policy = InterfacedPolicy(replay, protocol.policy.interface)
        list(dataclasses.replace(protocol, policy=policy).run(condition, [0], max_steps=steps))
        frames = np.stack(replay.frames)
        if len(frames) <= context:
            raise InputError(f"The episode ends after {len(frames)} steps. Lower --context.")
        if len(frames) < steps and not rows:
            log.warning("The episode ends after %d steps, and so does the picture.", len(frames))
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(derive_seed(protocol.seed, "imagine"))
            led_to = torch.from_numpy(np.stack([0 * actions[0], *actions[: len(frames) - 1]], 1))
            drawn = plan.model.open_loop(torch.from_numpy(frames[None, :context]), led_to)[0]
        rows += _rows(condition, frames, (255 * drawn).round().byte().numpy(), context)
    return grid(rows)


imagine = command(resolve, run)


@dataclass
class _Replay(Policy):
    """Repeats `actions`, and then adds those of `policy` to them. It keeps the frames it sees."""

    policy: Policy
    actions: list[np.ndarray]
    frames: list[np.ndarray]

    def step(self, obs: Any, state: Any, rng: Rngs) -> tuple[np.ndarray, Any]:
        self.frames.append(obs[0])
        if len(self.frames) > len(self.actions):
            action, state = self.policy.step(obs, state, rng)
            self.actions.append(action)
        return self.actions[len(self.frames) - 1], state


def _rows(
    condition: Condition, frames: np.ndarray, drawn: np.ndarray, context: int
) -> list[list[np.ndarray]]:
    seen = np.linspace(0, context - 1, SEEN_COLUMNS)
    imagined = np.linspace(context - 1, len(frames) - 1, IMAGINED_COLUMNS + 1)[1:]
    shown = np.unique(np.ceil([*seen, *imagined]).astype(int))
    error = np.abs(drawn[context:].astype(float) - frames[context:]).mean()
    title = condition.suite + (", with the adapter" if condition.adapted else "")
    title += f": the imagined frames are off by {error:.1f} grey levels on average"
    return [
        [banner(title, max(WIDTH * len(shown), 560))],
        [panel(frames[t], f"step {t}", WIDTH) for t in shown],
        [panel(drawn[t], "rebuilt" if t < context else "imagined", WIDTH) for t in shown],
    ]
