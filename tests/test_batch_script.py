"""The script that `submit` writes. None of this needs Slurm."""

from pathlib import Path

import pytest

from rankshift import api
from rankshift.runtime.mpi_library import srun_plugin


def test_the_script_asks_for_what_the_config_says(make_config):
    config = make_config("slurm={nodes: 2, time: 1-12:00:00, account: 'a; b', cpus_per_task: 8}")
    lines = api.batch_script(config).splitlines()
    flags = ["nodes=2", "gpus-per-node=4", "ntasks-per-node=4", "time=1-12:00:00", "account='a; b'"]
    assert {f"#SBATCH --{flag}" for flag in flags} <= set(lines)
    assert "--mpi=pmi2 --cpus-per-task=8 --kill-on-bad-exit=1" in lines[-1]
    assert not Path(config.output).exists()


@pytest.mark.parametrize(
    ("version", "plugin"),
    [
        ("MPICH Version:      5.0.2", "pmi2"),
        ("Open MPI v4.1.4, package: Debian OpenMPI", "pmix"),
        ("MPI VERSION    : CRAY MPICH version 8.1.28 (ANL base 3.4a2)", "cray_shasta"),
    ],
)
def test_the_srun_plugin_follows_the_mpi_library(version, plugin):
    assert srun_plugin(version) == plugin
