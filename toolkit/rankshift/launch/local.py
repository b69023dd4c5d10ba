"""Starts a job's ranks on this host, and passes on what they print."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from rankshift import signals
from rankshift.config import Config
from rankshift.config.loading import dump_config
from rankshift.errors import InputError, JobError, StoppedError
from rankshift.launch.handoff import OWN_LAUNCH, Handoff
from rankshift.launch.mpi_library import local_launcher
from rankshift.preflight.check import CheckedRun
from rankshift.processes import (
    BATCH_JOB,
    allowed_cores,
    batch_job_id,
    clean_environment,
    die_with_parent,
)
from rankshift.storage import attempts
from rankshift.storage.run_folder import RunFolder

_END = "\0the launcher has ended\n"
ONE_HOST = {
    # Left alone, MPI's transports listen on the host's network interfaces.
    "UCX_TLS": "self,sm",
    "OMPI_MCA_btl": "^tcp",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}


def local_workers(config: Config) -> int:
    """Count the ranks to start: `per_gpu` for each GPU, or one for each core without GPUs."""
    from rankshift.device import visible_gpus  # torch takes seconds to import

    gpus = visible_gpus()
    ranks = config.ranks
    if ranks.workers == "auto":
        return gpus * ranks.per_gpu if gpus else _cpu_workers(config)
    if gpus and gpus * ranks.per_gpu < ranks.workers:
        needed = math.ceil(ranks.workers / gpus)
        raise InputError(
            f"ranks.workers is {ranks.workers}, and the {gpus} GPUs here take {ranks.per_gpu} "
            f"each. To share them, set ranks.per_gpu={needed}. To run on the "
            "CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )
    return ranks.workers


def _cpu_workers(config: Config) -> int:
    threads = 1 if config.ranks.threads == "auto" else config.ranks.threads
    cell = config.cell_size()
    possible_cells = len(allowed_cores()) // threads // cell
    # A rank without a group to generate would only cost memory.
    useful_cells = max(2, config.rollout.prompts_per_step)
    return max(1, min(possible_cells, useful_cells)) * cell


@contextmanager
def _started(
    workers: int, rank: list[str], env: dict[str, str], pipe: str
) -> Iterator[tuple[subprocess.Popen[bytes], Iterator[str]]]:
    """Start the launcher. Yields its process, and the lines that it and its ranks print.

    Ranks write to a named pipe of ours, since mpiexec.gforker (MPICH 5.0) closes their output at
    its first byte outside ASCII.
    """
    os.mkfifo(pipe)
    into_the_pipe = ["/bin/sh", "-c", 'exec "$@" >"$0" 2>&1', pipe]
    command = [*local_launcher(), "-n", str(workers), *into_the_pipe, *rank]
    with (
        open(os.open(pipe, os.O_RDWR), errors="replace") as output,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,
            preexec_fn=partial(die_with_parent, signal.SIGKILL),
        ) as job,
    ):

        def mark_the_end(descriptor: int) -> None:
            # A process that a reward has left behind may hold the pipe open for ever.
            with open(descriptor, "w") as file:
                job.wait()
                file.write(_END)

        def lines() -> Iterator[str]:
            line = output.readline()
            while not line.endswith(_END):
                yield line
                line = output.readline()
            yield from line.removesuffix(_END).splitlines()

        threading.Thread(target=mark_the_end, args=[os.dup(output.fileno())], daemon=True).start()
        try:
            yield job, lines()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            raise


def launch(run: CheckedRun, workers: int, show: Callable[[str], None]) -> None:
    """Run the job to its end, giving each line of its output to `show`."""
    folder = RunFolder(run.config.output)
    earlier = len(attempts.read(folder))
    caught: list[signal.Signals] = []

    def pass_on(launcher: int, number: signal.Signals) -> None:
        """Ask rank 0 to save and stop. A repeated signal kills, as does one before the start."""
        starts = attempts.read(folder)[earlier:]
        with suppress(ProcessLookupError):
            if starts and number not in caught:
                os.kill(starts[0]["pid"], signal.SIGTERM if number == signal.SIGINT else number)
            else:
                os.killpg(launcher, signal.SIGKILL)
        caught.append(number)

    with tempfile.TemporaryDirectory(prefix="rankshift-") as private:
        handoff = Handoff(Path(private))
        handoff.write_run(run)
        config_file = Path(private, "config.yaml")
        config_file.write_text(dump_config(run.config))
        rank = [sys.executable, "-P", "-u", "-m", "rankshift", "run", str(config_file)]
        env = clean_environment() | ONE_HOST
        env[OWN_LAUNCH] = private
        env[BATCH_JOB] = batch_job_id() or ""
        with (
            _started(workers, rank, env, f"{private}/output") as (job, output),
            signals.handled(partial(pass_on, job.pid), signal.SIGINT),
        ):
            for line in output:
                show(line.rstrip("\n"))
        handoff.raise_refusal()
        # mpiexec.gforker also gives 0 if all ranks were killed, and a summary may be an old one.
        if job.returncode == 0 and handoff.is_finished():
            return

    stop = _find_stop(folder, earlier, caught)
    if stop is None:
        how = f"with status {job.returncode}" if job.returncode else "early"
        raise JobError(folder.describe_failure(f"the job ended {how}"))
    if stop.by == signal.SIGINT:
        show(f"stopped: {stop}")
        raise KeyboardInterrupt
    raise stop


def _find_stop(
    folder: RunFolder, earlier: int, caught: list[signal.Signals]
) -> StoppedError | None:
    """Find the signal that has ended a job early, and record it if the ranks could not.

    The first `earlier` lines of the attempts are other jobs'. `caught` holds our own signals.
    """
    lines = attempts.read(folder)[earlier:]
    last_event = lines[-1]["event"] if lines else None
    if caught:
        by = caught[-1]
    elif last_event == "stopped":
        by = signal.Signals[lines[-1]["signal"]]
    else:
        return None
    stop = StoppedError(by, folder.saved_steps())
    if last_event == "start":
        attempts.note(folder, "stopped", signal=stop.by.name, steps=stop.steps)
    return stop
