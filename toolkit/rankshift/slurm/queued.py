"""What the tasks of a submitted job run. Only the version that queued a job may run it."""

import os
import shlex
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import submitit

import rankshift
from rankshift import printing, signals
from rankshift.config.loading import load_config
from rankshift.config.private import keep_secrets
from rankshift.errors import InputError
from rankshift.launch import node
from rankshift.launch.task import errors_as_exit_status, run_task
from rankshift.processes import launched_rank
from rankshift.slurm import requeue
from rankshift.storage import files
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder

_QUEUED_BY = "RANKSHIFT_QUEUED_BY"


def version_line() -> str:
    """Return the line with which a batch script records this version."""
    return f"export {_QUEUED_BY}={shlex.quote(rankshift.__version__)}"


def check_version() -> None:
    """Refuse to run a job that another version of rankshift has queued."""
    queued_by = os.environ.get(_QUEUED_BY, "an earlier version")
    if queued_by != rankshift.__version__:
        raise InputError(
            f"this job was queued under another rankshift ({queued_by}), and its Python has "
            f"{rankshift.__version__}. The run's folder is whole. Submit it again, with that "
            "version."
        )


@printing.forgiving()
def train(values: dict[str, Any], code: Code, hashes: dict[str, str]) -> None:
    """Be one rank of the run with this config. `hashes` are those that the submitter knew."""
    # submitit ignores scancel's SIGTERM, and on SIGUSR2 ends rank 0 behind the others' backs.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, lambda *_: signals.received.add(signal.SIGUSR2))
    _keep_the_log_private()
    printing.print_log()
    files.known_hashes.update(hashes)
    with errors_as_exit_status():
        try:
            check_version()
            config = load_config(values)
            keep_secrets(config)
            run_task(config, code, partial(requeue.after_stop, values["output"]))
        except InputError as error:
            folder = RunFolder(values["output"])
            if launched_rank() == 0 or not folder.failure.exists():
                record_refusal(folder, error)
            raise


def call(function: Callable[..., None], *arguments: Any) -> None:
    """Call one function as a whole job, such as an export."""
    _keep_the_log_private()
    printing.print_log()
    with errors_as_exit_status():
        check_version()
        node.prepare()
        function(*arguments)


def record_refusal(folder: RunFolder, error: InputError) -> None:
    """Leave the cause where `status` looks for it, unless the folder is another job's."""
    if not folder.lock.is_held_by_another_job():
        with suppress(OSError):
            folder.failure.write_text(printing.fit_to_show(f"{error}\n"))


def _keep_the_log_private() -> None:
    """Hide the job's log from other users, since whatever a task prints may hold a secret."""
    with suppress(OSError):
        submitit.JobEnvironment().paths.stdout.chmod(0o600)
