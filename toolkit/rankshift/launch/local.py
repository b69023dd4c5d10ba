"""Starts a job's ranks on this host, and passes on what they print."""

import os
import pickle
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
from rankshift.hub.start import Inputs
from rankshift.launch.mpi_library import local_launcher
from rankshift.launch.task import OWN_LAUNCH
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
    """`per_gpu` ranks for each GPU, or one for each core where there is no GPU."""
    from rankshift.device import visible_gpus  # torch takes seconds to import

    gpus, ranks = visible_gpus(), config.ranks
    if ranks.workers == "auto":
        threads = 1 if ranks.threads == "auto" else ranks.threads
        # A rank without a group to generate would only cost memory.
        useful = max(2, config.rollout.prompts_per_step)
        cell = config.rollout.tensor_parallel
        cells = max(1, min(len(allowed_cores()) // threads // cell, useful))
        return gpus * ranks.per_gpu or cells * cell
    if 0 < gpus * ranks.per_gpu < ranks.workers:
        raise InputError(
            f"ranks.workers is {ranks.workers}, and the {gpus} GPUs here take {ranks.per_gpu} "
            f"each. To share them, set ranks.per_gpu={-(-ranks.workers // gpus)}. To run on the "
            "CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )
    return ranks.workers


@contextmanager
def _started(
    workers: int, rank: list[str], env: dict[str, str], pipe: str
) -> Iterator[tuple[subprocess.Popen[bytes], Iterator[str]]]:
    """The launcher, and the lines that it and its ranks print.

    Ranks write to a named pipe of ours, since mpiexec.gforker (MPICH 5.0) closes their output at
    its first byte outside ASCII.
    """
    os.mkfifo(pipe)
    with (
        open(os.open(pipe, os.O_RDWR), errors="replace") as output,
        subprocess.Popen(
            [
                *(*local_launcher(), "-n", str(workers)),
                *("/bin/sh", "-c", 'exec "$@" >"$0" 2>&1', pipe, *rank),
            ],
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
            while not (line := output.readline()).endswith(_END):
                yield line
            yield from line.removesuffix(_END).splitlines()

        threading.Thread(target=mark_the_end, args=[os.dup(output.fileno())], daemon=True).start()
        try:
            yield job, lines()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            raise


def launch(config: Config, inputs: Inputs, workers: int, show: Callable[[str], None]) -> None:
    """Run the job to its end, giving each line of its output to `show`."""
    folder = RunFolder(config.output)
    earlier = len(attempts.read(folder))
    caught: list[signal.Signals] = []

    def pass_on(launcher: int, number: signal.Signals) -> None:
        """Rank 0 has all ranks save. A repeated signal kills, as does one before the start."""
        starts = attempts.read(folder)[earlier:]
        with suppress(ProcessLookupError):
            if starts and number not in caught:
                os.kill(starts[0]["pid"], signal.SIGTERM if number == signal.SIGINT else number)
            else:
                os.killpg(launcher, signal.SIGKILL)
        caught.append(number)

    with tempfile.TemporaryDirectory(prefix="rankshift-") as private:
        Path(settings := f"{private}/config.yaml").write_text(dump_config(config))
        Path(private, "inputs").write_bytes(pickle.dumps(inputs))
        rank = [sys.executable, "-P", "-u", "-m", "rankshift", "run", settings]
        env = (
            clean_environment() | ONE_HOST | {OWN_LAUNCH: private, BATCH_JOB: batch_job_id() or ""}
        )
        with (
            _started(workers, rank, env, f"{private}/output") as (job, output),
            signals.handled(partial(pass_on, job.pid), signal.SIGINT),
        ):
            for line in output:
                show(line.rstrip("\n"))
        if (refusal := Path(private, "refusal")).exists():
            raise pickle.loads(refusal.read_bytes())
    if len(lines := attempts.read(folder)) > earlier and lines[-1]["event"] == "stopped":
        caught.insert(0, signal.Signals[lines[-1]["signal"]])
    if caught and (job.returncode or not folder.summary.exists()):
        stop = StoppedError(caught[-1], folder.saved_steps())
        if len(lines) > earlier and lines[-1]["event"] == "start":
            attempts.note(folder, "stopped", signal=stop.by.name, steps=stop.steps)
        if stop.by == signal.SIGINT:
            show(f"stopped: {stop}")
            raise KeyboardInterrupt
        raise stop
    if job.returncode or not folder.summary.exists():
        raise JobError(folder.describe_failure(f"the job ended with status {job.returncode}"))
