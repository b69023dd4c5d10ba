"""Starts a job's ranks on this host, and passes on what they print."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

from rankshift.config import Config
from rankshift.config_file import dump_config
from rankshift.errors import InputError, JobError
from rankshift.processes import allowed_cores, clean_environment, die_with_parent
from rankshift.runtime.mpi_library import local_launcher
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


def launch(config: Config, workers: int, show: Callable[[str], None]) -> None:
    """Run the job to its end, giving each line of its output to `show`."""
    refusal = None
    with tempfile.NamedTemporaryFile("w", prefix="rankshift-", suffix=".yaml") as file:
        file.write(dump_config(config))
        file.flush()
        rank = [sys.executable, "-P", "-u", "-m", "rankshift", "run", file.name]
        with subprocess.Popen(
            [*local_launcher(), "-n", str(workers), *rank],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=clean_environment() | ONE_HOST | {OWN_LAUNCH: "1"},
            start_new_session=True,
            preexec_fn=partial(die_with_parent, signal.SIGKILL),
        ) as job:
            assert job.stdout
            try:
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
    folder = RunFolder(config.output)
    if job.returncode or not folder.summary.exists():
        raise JobError(folder.describe_failure(f"the job ended with status {job.returncode}"))
