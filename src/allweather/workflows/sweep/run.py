"""`sweep`: checking a file whole, and then doing the jobs that are left."""

import contextlib
import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from allweather.core.errors import InputError, check_choice, check_int
from allweather.core.files import StrPath, clear_abandoned, locked_folder
from allweather.core.provenance import COMMAND
from allweather.workflows.command import command
from allweather.workflows.sweep.checks import Checker, shows_video
from allweather.workflows.sweep.code import announce, code_of
from allweather.workflows.sweep.file import SweepFile, located, read_sweep
from allweather.workflows.sweep.grid import MAX_JOBS, expand
from allweather.workflows.sweep.jobs import UNFINISHED, Job
from allweather.workflows.sweep.local import InProcess, Processes
from allweather.workflows.sweep.reuse import Reader, set_dependants_aside
from allweather.workflows.sweep.slurm import Slurm

log = logging.getLogger(__name__)

MAX_PROCESSES = 256
SLURM_JOBS = 256

Launcher = Slurm | InProcess | Processes


@dataclass(frozen=True)
class Plan:
    """Jobs, each after those that it needs, and their launcher. A dry run has none.

    `all_jobs` adds those of the file's other stages.
    """

    jobs: list[Job]
    all_jobs: list[Job]
    launcher: Launcher | None


def resolve(
    file: StrPath,
    *,
    out: StrPath | None = None,
    reduced: bool = False,
    dry_run: bool = False,
    stages: Sequence[str] = (),
    jobs: int | None = None,
    slurm: bool = False,
    backgrounds: StrPath | None = None,
    trust: bool = False,
) -> Plan:
    """Runs a grid of jobs. The same call skips those that are done, and resumes the rest.

    A job runs again if a file or any code that it reads has changed. Its old results are set aside.

    Args:
        file: A TOML file of stages, with up to 10,000 jobs. All of it is checked first.
        out: The folder for all jobs. The default is the file's `out`, or else its name under
            runs/, with -reduced added for the reduced form.
        reduced: Runs the file's reduced form.
        dry_run: Checks the file and lists the jobs. It writes nothing, and imports none of the
            code that the file names.
        stages: Runs only these stages, with the jobs that they need.
        jobs: How many run at once: by default 1, or 256 on Slurm. 0 runs them in this process.
        slurm: Submits the jobs to Slurm, which queues them again when they are pre-empted.
        backgrounds: A folder of clips, for each job that shows clips and names no folder.
        trust: Lets the SB3 files that it names build objects outside the allowed set. That can run
            any code.

    Returns:
        The jobs, each with its `folder` and its `status`: done, failed, blocked or, in a dry
        run, pending. One that failed has an `error` and a `log`, and raises nothing.
    """
    if jobs is not None:
        check_int("jobs", jobs, *((1, MAX_JOBS) if slurm else (0, MAX_PROCESSES)))
    path = Path(file)
    content = read_sweep(path)
    if reduced and not content.reduced:
        raise InputError(f"{path} has no reduced form. Add [reduced.COMMAND.STAGE] tables to it.")
    default = Path(content.out or Path("runs") / path.stem)
    folder = Path(out or (f"{default}-reduced" if reduced else default)).expanduser()
    targets = [stages] if isinstance(stages, str) else list(stages) or content.targets
    all_jobs = _expand(content, folder, reduced)
    chosen = _needed(all_jobs, targets)
    code: list[str] = []
    for job in chosen:
        job.trust = trust
        with located(content.stages[job.stage].place):
            code += code_of(job)
    announce(path, code, dry_run)
    variables = set(os.environ)
    checker = Checker(dry_run, slurm, backgrounds)
    for job in chosen:
        with located(content.stages[job.stage].place):
            checker.check(job)
    if backgrounds is not None and not any(map(shows_video, chosen)):
        raise InputError("No job here shows clips. Leave `backgrounds` out.")
    words = ["allweather", "sweep", str(path), *(["--reduced"] if reduced else [])]
    reader = Reader()
    for job in chosen:
        job.check_options()
        is_ready = all(need.status == "done" for need in job.needs)
        if is_ready and job.is_finished() and reader.is_current(job, dry_run):
            job.status = "done"
        job.origin = f"{COMMAND.get(shlex.join(words))}  # {job.id}"
    if dry_run:
        return Plan(chosen, all_jobs, None)
    if slurm:
        # Checking a task has chosen this machine's OpenGL backend. Each node chooses for itself.
        unset = sorted(os.environ.keys() - variables)
        return Plan(chosen, all_jobs, Slurm(folder, jobs or SLURM_JOBS, content.slurm, unset))
    return Plan(chosen, all_jobs, InProcess() if jobs == 0 else Processes(jobs or 1))


def run(plan: Plan) -> list[Job]:
    if plan.launcher is None:
        return plan.jobs
    folder = plan.jobs[0].out
    for finished in (folder, *(job.folder for job in plan.jobs if job.status == "done")):
        clear_abandoned(finished)  # the kill may have come after the last of its work
    has_work = any(job.status == "pending" for job in plan.jobs)
    lock = locked_folder(folder) if has_work else contextlib.nullcontext()
    try:
        with lock, contextlib.closing(plan.launcher) as launcher:
            mark = folder / UNFINISHED
            if has_work:
                mark.touch()
            _run_jobs(plan, launcher)
            if mark.exists() and all(job.status == "done" for job in plan.jobs):
                mark.unlink()
    except KeyboardInterrupt as interrupt:
        interrupt.__notes__ = [f"Finished work is in {folder}; the same command carries on."]
        raise
    return plan.jobs


sweep = command(resolve, run)


def _expand(content: SweepFile, out: Path, reduced: bool) -> list[Job]:
    """Lists the jobs of one form. A mistake in the other is refused too."""
    full = expand(content.stages, out)
    if not content.reduced:
        return full
    try:
        small = expand(content.stages | content.reduced, out)
    except InputError as error:
        raise InputError(f"In the reduced form of {str(error).removeprefix('In ')}") from None
    return small if reduced else full


def _needed(jobs: list[Job], targets: Sequence[str]) -> list[Job]:
    known = dict.fromkeys(job.stage for job in jobs)
    for target in targets:
        check_choice("stage", target, known)
    needed = {job for job in jobs if job.stage in targets}
    for job in reversed(jobs):
        if job in needed:
            needed.update(job.needs)
    return [job for job in jobs if job in needed]


def _run_jobs(plan: Plan, launcher: Launcher) -> None:
    jobs = plan.jobs
    waiting = [job for job in jobs if job.status == "pending"]
    for job in jobs:
        if job.status == "done":
            job.write_labels()  # a method may have been renamed
    log.info("%d of %d jobs are left to do, in %s.", len(waiting), len(jobs), jobs[0].out)
    running = 0
    depth = {job.stage: number for number, job in enumerate(jobs)}
    while waiting or running:
        ready = [job for job in waiting if all(need.status == "done" for need in job.needs)]
        ready.sort(key=lambda job: -depth[job.stage])  # so that the first results come early
        for job in ready[: launcher.slots - running]:
            waiting.remove(job)
            reason = ", as what it reads may have changed" if job.is_finished() else ""
            log.info("Starting %s%s.", job.id, reason)
            job.prepare()
            launcher.start(job)
            running += 1
        for job, error in launcher.wait():
            running -= 1
            job.status = "done" if error is None else "failed"
            job.error = error
            set_dependants_aside(job, plan.all_jobs)
            if error is not None:
                log.warning("%s failed: %s", job.id, error)
            else:
                done = sum(other.status == "done" for other in jobs)
                log.info("Finished %s (%d of %d).", job.id, done, len(jobs))
        for job in waiting:
            for need in job.needs:
                if need.status in ("failed", "blocked"):
                    job.status = "blocked"
                    job.error = need.error if need.status == "blocked" else f"{need.id} failed."
        waiting = [job for job in waiting if job.status == "pending"]
