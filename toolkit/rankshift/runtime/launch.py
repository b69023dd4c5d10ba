"""Starts a job's ranks on this host, and passes on what they print."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from rankshift.config import Config
from rankshift.config_file import dump_config
from rankshift.errors import InputError, JobError, StoppedError
from rankshift.processes import allowed_cores, clean_environment, die_with_parent
from rankshift.runtime import signals
from rankshift.runtime.mpi_library import local_launcher
from rankshift.runtime.preflight import Inputs
from rankshift.storage import attempts
from rankshift.storage.run_folder import RunFolder

OWN_LAUNCH = "RANKSHIFT_OWN_LAUNCH"
ONE_HOST = {
    # Left alone, MPI's transports listen on the host's network interfaces.
    "UCX_TLS": "self,sm",
    "OMPI_MCA_btl": "^tcp",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}


def local_workers(config: Config) -> int:
    """One rank for each GPU, or for each core where there is no GPU."""
    from rankshift.device import visible_gpus  # torch takes seconds to import

    gpus, ranks = visible_gpus(), config.ranks
    if ranks.workers == "auto":
        threads = 1 if ranks.threads == "auto" else ranks.threads
        # A rank without a group to generate would only cost memory.
        useful = max(2, config.rollout.prompts_per_step)
        return gpus or max(1, min(len(allowed_cores()) // threads, useful))
    if 0 < gpus < ranks.workers:
        raise InputError(
            f"ranks.workers is {ranks.workers}, and each needs one of the {gpus} GPUs here. "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )
    return ranks.workers


def checked_inputs() -> Inputs | None:
    """In a rank that `launch` has started: what was checked just before."""
    path = os.environ.get(OWN_LAUNCH)
    return pickle.loads(Path(path).read_bytes()) if path else None


def launch(config: Config, inputs: Inputs, workers: int, show: Callable[[str], None]) -> None:
    """Run the job to its end, giving each line of its output to `show`."""
    refusal, folder = None, RunFolder(config.output)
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
        Path(checked := f"{private}/inputs").write_bytes(pickle.dumps(inputs))
        rank = [sys.executable, "-P", "-u", "-m", "rankshift", "run", settings]
        with subprocess.Popen(
            [*local_launcher(), "-n", str(workers), *rank],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=clean_environment() | ONE_HOST | {OWN_LAUNCH: checked},
            start_new_session=True,
            preexec_fn=partial(die_with_parent, signal.SIGKILL),
        ) as job:
            assert job.stdout
            try:
                with signals.handled(partial(pass_on, job.pid), signal.SIGINT):
                    for line in job.stdout:
                        if line.startswith("refused: "):
                            refusal = line.removeprefix("refused: ").rstrip()
                        else:
                            show(line.rstrip("\n"))
            except BaseException:
                os.killpg(job.pid, signal.SIGKILL)
                raise
    if refusal:
        raise InputError(refusal)
    if len(lines := attempts.read(folder)) > earlier and lines[-1]["event"] == "stopped":
        caught.insert(0, signal.Signals[lines[-1]["signal"]])
    if caught and (job.returncode or not folder.summary.exists()):
        stop = StoppedError(caught[-1], folder.saved_steps())
        if stop.by == signal.SIGINT:
            show(f"stopped: {stop}")
            raise KeyboardInterrupt
        raise stop
    if job.returncode or not folder.summary.exists():
        raise JobError(folder.describe_failure(f"the job ended with status {job.returncode}"))
