"""Speaking to Slurm: what a job asks for, submitting it through submitit, and reading the queue."""

import contextlib
import getpass
import io
import os
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from annotated_types import Ge

from allweather.core.bounds import Count, Natural, check_value
from allweather.core.errors import AllweatherError, InputError, check_choice
from allweather.core.files import make_folder, replacing, short_hash
from allweather.workflows.sweep.jobs import Job
from allweather.workflows.sweep.node import Submission

MINUTES = 24 * 60
MAX_TIMEOUTS = 20

_TEXTS = ("partition", "account", "qos", "constraint")
_HINTS = {
    "minutes": Annotated[int, Ge(3)],
    "cpus": Count,
    "gpus": Natural,
    "memory_gb": Count,
    **dict.fromkeys(_TEXTS, str),
    "setup": Sequence[str],
    "sbatch": dict,
}
_RESERVED = ("job-name", "output", "error", "array", "signal", "time", "no-requeue", "chdir")
# A shell inside an allocation describes that one, and squeue's variables would hide our jobs.
_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_")
_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_BUSY = re.compile(
    r"(Max|Grp)Submit|(?i:timed out|time-?out|temporar|try again|unable to contact|connection re"
    r"|zero bytes|transport endpoint|communication|standby mode)"
)
# Slurm says this of a full queue and of too large a job alike. Most releases add which limit it is.
_POLICY = "job submit limit"
_NAMED_LIMIT = re.compile(r"(QOS|Assoc)(Max|Min|Grp)")


class NotNowError(AllweatherError):
    """A submit limit is reached, or Slurm did not answer. It may have taken the job even so."""


def check_resources(table: dict[str, Any]) -> dict[str, Any]:
    """Returns a `slurm` table if each of its values can be a line of a job script."""
    for key, value in table.items():
        check_choice("key in slurm", key, _HINTS)
        check_value(f"slurm.{key}", value, _HINTS[key])
        if key in _TEXTS:
            _check_line(f"slurm.{key}", value)
    for key, value in table.get("sbatch", {}).items():
        option = key.replace("_", "-")
        if not option.replace("-", "").isalnum() or option in _RESERVED:
            raise InputError(
                f"slurm.sbatch takes sbatch's long options, without their dashes, except "
                f"{', '.join(_RESERVED)}; got {key!r}."
            )
        if not isinstance(value, int):
            _check_line(f"slurm.sbatch.{key}", value)
    return table


def _check_line(name: str, value: object) -> None:
    if not isinstance(value, str) or not value or not value.isprintable():
        raise InputError(f"{name} must be one line of text; got {value!r}.")


def submit(job: Job, shared: dict[str, Any], unset: Sequence[str]) -> str:
    """Submits a job, and returns its number. It does not inherit the variables in `unset`."""
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    resources = shared | job.slurm
    minutes = resources.get("minutes", MINUTES)
    extra = {"requeue": True} | shared.get("sbatch", {}) | job.slurm.get("sbatch", {})
    setup = [f"unset {shlex.quote(name)}" for name in unset]
    setup += [_leave_pickle(job, minutes), "trap : TERM"]  # the shell must outlast the saving
    executor = submitit.SlurmExecutor(job.folder / "slurm", max_num_timeout=MAX_TIMEOUTS)
    executor.update_parameters(
        job_name=queue_name(job),
        time=minutes,
        cpus_per_task=resources.get("cpus"),
        gpus_per_node=resources.get("gpus") or None,
        mem=f"{resources['memory_gb']}G" if "memory_gb" in resources else None,
        setup=[*setup, *resources.get("setup", [])],
        stderr_to_stdout=True,
        # Some releases of srun do not take this from the job.
        srun_args=[f"--cpus-per-task={resources['cpus']}"] if "cpus" in resources else None,
        wckey=None,  # a cluster may refuse submitit's own
        additional_parameters={key: value for key, value in extra.items() if value is not False},
        **{key: resources.get(key) for key in _TEXTS},
    )
    try:
        with _own_variables_hidden(), contextlib.redirect_stderr(io.StringIO()):
            return executor.submit(Submission(job, bool(resources.get("gpus")))).job_id
    except (FailedJobError, FailedSubmissionError) as error:
        for name in ("*.pkl", ".submission_file_*.sh"):  # submitit's, which each try would add to
            for path in executor.folder.glob(name.replace("*", "[0-9a-f]" * 32)):
                path.unlink()
        said = " ".join(str(error).split())
        if _BUSY.search(said) or (_POLICY in said and not _NAMED_LIMIT.search(said)):
            raise NotNowError(said) from None
        raise AllweatherError(f"sbatch refused it: {said}") from None


def _leave_pickle(job: Job, minutes: int) -> str:
    """Returns a line that gives a job its pickle, as submitit does only if sbatch answers."""
    from submitit.helpers import DelayedSubmission

    path = job.folder.absolute() / "slurm" / "job.pkl"
    make_folder(path.parent)
    submission = DelayedSubmission(Submission(job))
    submission.set_timeout(minutes, MAX_TIMEOUTS)
    with replacing(path) as scratch:
        submission.dump(scratch)
    target = f'{shlex.quote(str(path.parent))}/"$SLURM_JOB_ID"_submitted.pkl'
    return f"[ -e {target} ] || cp {shlex.quote(str(path))} {target}"


def queue_name(job: Job) -> str:
    """The job's name in the queue, by which any sweep into the same folder knows it."""
    return f"{job.stage}-{short_hash(str(job.folder.resolve()), 8)}{short_hash(job.id, 8)}"


def read_queue() -> dict[str, str]:
    """Maps the names of the user's jobs to their numbers. It needs no accounting database."""
    command = ["squeue", "--all", "--noheader", f"--user={getpass.getuser()}", "--format=%i %j"]
    with _own_variables_hidden():
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise AllweatherError(f"Slurm does not answer ({' '.join(result.stderr.split())}).")
    rows = (line.strip().partition(" ") for line in result.stdout.splitlines())
    return {name: number for number, _, name in rows}


@contextlib.contextmanager
def _own_variables_hidden() -> Iterator[None]:
    names = [n for n in os.environ if n.startswith(_PREFIXES) and n not in _TO_REACH_SLURM]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)
