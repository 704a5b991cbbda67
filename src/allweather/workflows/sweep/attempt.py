"""Doing one job, in the process that it was given to."""

import logging

from allweather.core import files
from allweather.core.errors import AllweatherError, InputError
from allweather.core.provenance import COMMAND
from allweather.workflows.inputs import Inputs, changes, read_inputs, write_inputs
from allweather.workflows.sweep.jobs import COMMANDS, INPUTS, Job, logging_to, workflow
from allweather.workflows.sweep.reuse import CONFIRMED, Reader, is_untouched, set_job_aside

log = logging.getLogger(__name__)


def attempt(job: Job, handler: logging.Handler) -> str | None:
    """Does a job, records how it ended, and returns its error if it failed.

    A full disk is raised and not recorded, as it is no fault of the job's.
    """
    # A process that is still dying may have this job.
    with logging_to(handler), files.locked_folder(job.folder, wait=True):
        log.info("%s", job.origin)
        error = None
        token = COMMAND.set(job.origin)
        try:
            _bring_up_to_date(job)
        except (AllweatherError, OSError) as failure:
            if files.is_full_disk(failure):
                raise
            error = str(failure)
            log.error("Error: %s", error)
        except Exception as failure:  # the other jobs go on
            error = f"{type(failure).__name__}: {failure}"
            log.exception("The job failed unexpectedly.")
        finally:
            COMMAND.reset(token)
        job.write_record(error)
        return error


def _bring_up_to_date(job: Job) -> None:
    path = job.folder / INPUTS
    reader = Reader()
    inputs: Inputs = {}
    # What is stored comes first, so that stale results go even if the new code fails to load.
    for read in (reader.stored, reader.loaded):
        inputs |= read(job)
        if changed := changes(read_inputs(path) or {}, inputs):
            set_job_aside(job, f"{changed[0]} has changed")
    old = read_inputs(path)
    if old is None and job.has_result():
        if (job.is_finished() and is_untouched(job, inputs)) or _is_confirmed(job):
            write_inputs(path, inputs | {CONFIRMED: None})
            job.write_labels()
            return
        set_job_aside(job, "what it read may have changed")
    write_inputs(path, (old or {}) | inputs)  # an evaluation keeps the rows of its earlier suites
    job.write_labels()
    if not job.is_finished():
        _run_command(job)


def _is_confirmed(job: Job) -> bool:
    """Has its command check a job of the first release, which kept no hashes of its own."""
    if not COMMANDS[job.command].resumes:
        return False
    module = workflow(job.command)
    plan = module.resolve(**job.arguments)
    try:
        module.run(plan)
    except InputError as refusal:
        log.info("%s", refusal)
        return False
    return True


def _run_command(job: Job) -> None:
    module = workflow(job.command)
    module.run(module.resolve(**job.arguments))
