"""The script that `submit` writes. None of this needs Slurm."""

from pathlib import Path

import pytest

from rankshift import InputError, api, load_config
from rankshift.config import sites
from rankshift.launch.mpi_library import srun_plugin
from rankshift.slurm.submit import Submission


def test_the_script_asks_for_what_the_config_says(make_config):
    config = make_config("slurm={nodes: 2, time: 1-12:00:00, account: 'a; b', cpus_per_task: 8}")
    lines = api.batch_script(config).splitlines()
    flags = ["nodes=2", "gpus-per-node=4", "ntasks-per-node=4", "time=1-12:00:00", "account='a; b'"]
    assert {f"#SBATCH --{flag}" for flag in flags} <= set(lines)
    assert "--mpi=pmi2 --cpus-per-task=8 --kill-on-bad-exit=1" in "\n".join(lines)
    assert not Path(config.output).exists()


def script(make_config, *overrides):
    return Submission([make_config(*overrides)]).script()


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("2", 30), ("2:00", 30), ("0:10:00", 150), ("02:00:00", 300), ("1-0", 300), ("0", 300)],
)
def test_a_short_job_gets_a_shorter_warning(make_config, time, seconds):
    assert f"--signal=USR2@{seconds}\n" in script(make_config, f"slurm.time='{time}'")


def test_ranks_that_share_a_gpu_are_more_tasks_on_the_same_gpus(make_config):
    text = script(make_config, "ranks.per_gpu=3", "slurm.gpus_per_node=1")
    assert ("--gpus-per-node=1\n" in text, "--ntasks-per-node=3\n" in text) == (True, True)


SITES = {
    "alps": [
        "--partition=normal",
        "--ntasks-per-node=4",
        "export NCCL_NET='AWS Libfabric'",
        "export NCCL_PROTO='^LL128'",
        "export FI_CXI_DISABLE_HOST_REGISTER=1",
        "export FI_MR_CACHE_MONITOR=userfaultfd",
        "export SLURM_NETWORK=disable_rdzv_get",
    ],
    "frontier": [
        "--partition=batch",
        "--cpus-per-task=7",
        "--gpus-per-task=1 --gpu-bind=closest",
        "#SBATCH --network=disable_rdzv_get",
        "module load rocm || exit\nmodule load rccl-net-plugin",
    ],
    "jean-zay": [
        "--constraint=h100",
        "--gres=gpu:4",
        "--cpus-per-task=24",
        "--hint=nomultithread",
        "module load arch/h100",
    ],
    "juwels-booster": ["--partition=booster", "--gres=gpu:4"],
    "leonardo": ["--partition=boost_usr_prod", "--gres=gpu:4", "--cpus-per-task=8"],
    "lumi": ["--partition=standard-g", "--gpus-per-node=8", "export NCCL_SOCKET_IFNAME=hsn"],
    "perlmutter": [
        "--constraint=gpu",
        "--qos=regular",
        "--gpus-per-node=4",
        "--cpus-per-task=32",
        "module load nccl",
    ],
}


@pytest.mark.parametrize("site", SITES)
def test_a_site_profile_gives_its_options_and_says_that_it_is_untested(make_config, site):
    text = script(make_config, f"slurm.site={site}")
    assert [option for option in SITES[site] if option not in text] == []
    assert "untested there" in sites.shipped()[site].read_text()


def test_the_config_wins_over_a_profile_and_outlives_its_file(make_config, tmp_path):
    (file := tmp_path / "mine.yaml").write_text("qos: a\npartition: b\nenv: {X: 1, Y: 2}")
    config = load_config(make_config("slurm={qos: c, env: {Y: 3}}"), [f"slurm.site={file}"])
    file.unlink()
    slurm = load_config(config.model_dump()).slurm
    assert (slurm.qos, slurm.partition, slurm.env) == ("c", "b", {"X": "1", "Y": "3"})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slurm.site=perlmuter", "Did you mean perlmutter"),
        ('slurm.account="a\\ntouch x"', "must be one line"),
        ("slurm.env={'A;b': c}", "not a variable's name"),
        ("slurm.sbatch_options=[-C gpu]", "long form"),
    ],
)
def test_what_could_not_stay_text_is_refused(make_config, override, message):
    with pytest.raises(InputError, match=message):
        make_config(override)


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
