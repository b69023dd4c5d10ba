"""What a rank finds on a compute node: its GPUs, its limits and its caches."""

import os
import resource
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import jobs
import rankshift
import slurm_cluster
import standin
from rankshift.comm import network
from rankshift.comm.tensor_group import own_address
from rankshift.device import Device
from rankshift.launch import gpus, local, node
from rankshift.slurm import doctor
from rankshift.storage import attempts
from rankshift.storage.run_folder import RunFolder


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(
        os, "environ", {k: v for k, v in os.environ.items() if k not in node._CACHES}
    )
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def visible(is_amd):
    """The node's GPUs as its runtime filters them. ROCm applies one list after the other."""
    gpus = [f"GPU-{letter}" for letter in "abcd"]
    for name in ["ROCR_VISIBLE_DEVICES"] * is_amd + ["CUDA_VISIBLE_DEVICES"]:
        if name in os.environ:
            known = {str(n): gpu for n, gpu in enumerate(gpus)} | {gpu: gpu for gpu in gpus}
            gpus = [known[entry] for entry in os.environ[name].split(",") if entry in known]
    return gpus


@pytest.mark.parametrize("is_amd", [False, True])
@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (["2,3", "2,3"], ["GPU-c", "GPU-d"]),
        (["3", "1"], ["GPU-d", "GPU-b"]),
        (["GPU-b,GPU-a"] * 2, ["GPU-b", "GPU-a"]),
        (["", ""], [None, None]),
    ],
)
def test_each_rank_gets_its_own_granted_device(monkeypatch, is_amd, listed, expected):
    monkeypatch.setattr(node, "_AMD_DRIVER", Path("/" if is_amd else "/no/driver"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible(is_amd)))
    monkeypatch.setattr(
        torch.cuda,
        "get_device_properties",
        lambda d: SimpleNamespace(uuid=visible(is_amd)[d.index]),
    )
    found = []
    for rank, granted in enumerate(listed):
        os.environ.update(CUDA_VISIBLE_DEVICES=granted, ROCR_VISIBLE_DEVICES=granted)
        node.prepare()
        found.append(Device(rank).identity)
    assert found == expected


def test_ranks_that_would_share_a_gpu_on_every_node_are_refused_and_no_node_is_blamed(make_config):
    with pytest.raises(rankshift.InputError, match="started 4 ranks, and they see 2 GPUs") as error:
        gpus.check(make_config(), ["n1", "n1", "n2", "n2"], ["a", "a", "b", "b"])
    assert gpus.bad_nodes(str(error.value)) == []
    gpus.check(make_config("ranks.per_gpu=2"), ["n1", "n1"], ["a", "a"])


@pytest.mark.parametrize("seen", [["c", "c"], ["c", None], [None, None]])
def test_a_node_that_has_lost_a_gpu_is_named(make_config, seen):
    with pytest.raises(rankshift.InputError) as error:
        gpus.check(make_config(), ["n1", "n1", "n2", "n2"], ["a", "b", *seen])
    assert gpus.bad_nodes(str(error.value)) == ["n2"]


def test_a_restart_whose_gpus_do_not_answer_does_not_go_on_without_them(make_config):
    config = make_config()
    folder = RunFolder(config.output)
    with folder.lock.hold():
        attempts.note_start(folder, workers=1, gpus=1)
    gpus.check(config, ["n1"], [None])
    os.environ["RANKSHIFT_FULL_SIZE"] = "1 1"
    fault = RuntimeError("CUDA error: unknown error")
    with standin.installed(), mock.patch("torch.cuda.get_device_properties", side_effect=fault):
        seen = gpus.identify(Device())
    with pytest.raises(rankshift.InputError, match="GPUs are missing on n1"):
        gpus.check(config, ["n1"], [seen])


def test_ranks_per_gpu_sets_how_many_ranks_start_and_how_they_talk(make_config):
    with standin.installed(count=2):
        assert local.local_workers(make_config("ranks.per_gpu=3")) == 6
        with pytest.raises(rankshift.InputError, match=r"set ranks\.per_gpu=2"):
            local.local_workers(make_config("ranks.workers=3"))
        devices = [Device(rank, ranks_per_gpu=2) for rank in range(4)]
        assert [device.torch.index for device in devices] == [0, 1, 0, 1]
        assert (devices[0].backend, Device(0).backend) == ("gloo", "nccl")


@pytest.mark.parametrize("has_its_own", [False, True])
def test_a_sites_libfabric_is_not_held_to_tcp(tmp_path, has_its_own):
    if has_its_own:
        (tmp_path / "libfabric.so.1").touch()
    os.environ.update(PMI_JOBID="1", LD_LIBRARY_PATH=f"/no/such:{tmp_path}")
    node.prepare()
    assert os.environ.get("FI_PROVIDER") == (None if has_its_own else "tcp")


WHICH_LIBFABRIC = """
import os, re
from rankshift.launch import libfabric
libfabric.choose()
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(*set(re.findall(r"/\\S+/libfabric.so.1", open("/proc/self/maps").read())))
print(os.environ.get("FI_PROVIDER"))
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="it builds a plugin, and there is no compiler")
@pytest.mark.parametrize("is_too_old", [False, True])
def test_a_libfabric_that_only_nccls_plugin_knows_is_used_if_mpi_can_and_never_held_to_tcp(
    tmp_path, is_too_old
):
    def build(path, *options):
        command = ["cc", "-shared", "-xc", "-", "-xnone", "-o", path, *options]
        subprocess.run(command, input=b"int fi_version;", check=True)

    mpichs = Path(sys.prefix, "lib/mpich/libfabric.so.1").resolve()
    sites = tmp_path / "fabric/libfabric.so.1"
    sites.parent.mkdir()
    if is_too_old:
        (tmp_path / "versions").write_text("FABRIC_1.0 { fi_version; };")
        build(sites, f"-Wl,-soname,libfabric.so.1,--version-script,{tmp_path}/versions")
    else:
        shutil.copy(mpichs, sites)
    build(tmp_path / "libnccl-net.so", f"-Wl,--no-as-needed,-rpath,{sites.parent}", sites)
    env = {"LD_LIBRARY_PATH": str(tmp_path)}
    _, printed = jobs.finish(jobs.start(sys.executable, "-c", WHICH_LIBFABRIC, env=env))
    assert printed.split() == [str(mpichs if is_too_old else sites), "None"]


@pytest.mark.parametrize(
    ("granted", "wanted", "expected"),
    [
        ("0,1,2,3", "3,2,1,0", "3,2,1,0"),
        ("0,1", "3,2,1,0", "1,0"),
        ("0,1", "", ""),
        ("0,1", "GPU-b", "GPU-b"),
    ],
)
def test_a_task_orders_its_gpus_as_the_config_says_and_takes_none_of_another_job(
    granted, wanted, expected
):
    os.environ.update(CUDA_VISIBLE_DEVICES=granted, RANKSHIFT_TASK_CUDA_VISIBLE_DEVICES=wanted)
    node.prepare()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == expected


def test_a_list_of_gpus_that_are_all_another_jobs_is_refused():
    os.environ.update(CUDA_VISIBLE_DEVICES="0,1", RANKSHIFT_TASK_CUDA_VISIBLE_DEVICES="2,3")
    with pytest.raises(
        rankshift.InputError, match=r"none of the GPUs that Slurm has granted \(0,1"
    ):
        node.prepare()


@pytest.mark.parametrize(
    ("name", "users", "expected"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", None, "expandable_segments:True"),
        ("PYTORCH_ALLOC_CONF", "a:1", "a:1,expandable_segments:True"),
        ("PYTORCH_ALLOC_CONF", "expandable_segments:False", "expandable_segments:False"),
    ],
)
def test_the_allocators_segments_expand_unless_the_user_has_chosen(name, users, expected):
    os.environ.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    if users:
        os.environ[name] = users
    node.prepare()
    assert {k: v for k, v in os.environ.items() if k.endswith("ALLOC_CONF")} == {name: expected}


@pytest.mark.standin
def test_a_run_on_two_nodes_says_once_that_nccl_has_fallen_back_to_sockets(make_config):
    """The stand-in's network is sockets."""
    config = make_config("steps=1")
    jobs.run_on_gpus(2, [config], standin.environment(1) | {"RANKSHIFT_TEST_NODES": "a b"})
    log = RunFolder(config.output).log.read_text()
    assert log.count("NCCL has fallen back to sockets on 2 of 2 nodes") == 1


def test_nccls_warnings_still_reach_a_user_who_has_asked_for_them(capsys):
    logs = []

    def start_nccl():
        assert os.environ["NCCL_DEBUG"] == "INFO"
        logs.append(os.open(os.environ["NCCL_DEBUG_FILE"], os.O_WRONLY))
        os.write(logs[0], b"n1:1:1 [0] NCCL INFO Using network IB\n")

    os.environ["NCCL_DEBUG"] = "WARN"
    assert network.observe(start_nccl).name == "IB"
    assert (os.environ["NCCL_DEBUG"], os.environ.get("NCCL_DEBUG_FILE")) == ("WARN", None)
    os.write(logs[0], b"n1:1:1 [0] net.cc:1 NCCL WARN a link is down\n")
    os.close(logs[0])
    printed = []
    slurm_cluster.wait_until(
        lambda: printed.extend(capsys.readouterr().out.splitlines()) or printed
    )
    assert printed == ["n1:1:1 [0] net.cc:1 NCCL WARN a link is down"]


def test_other_hosts_are_never_given_a_loopback_address(monkeypatch):
    names = {"plain": "10.1.0.5", "debian": "127.0.1.1"}
    monkeypatch.setattr(socket, "gethostbyname", names.get)
    with mock.patch("socket.socket") as made:
        route = made().__enter__()
        route.getsockname.return_value = "10.1.0.7", 40000
        assert [own_address(name, names) for name in names] == ["10.1.0.5", "10.1.0.7"]
    route.connect.assert_called_once_with(("10.1.0.5", 9))
    assert own_address("debian", ["debian"] * 2) == "127.0.0.1"


@pytest.mark.parametrize("is_taken", [False, True])
def test_compile_caches_are_private_and_on_the_node_unless_the_user_has_chosen(tmp_path, is_taken):
    if is_taken:
        (tmp_path / f"rankshift-cache-{os.getuid()}").symlink_to(tmp_path)
    os.environ["VLLM_CACHE_ROOT"] = "/mine"
    node.prepare()
    assert os.environ["VLLM_CACHE_ROOT"] == "/mine"
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
        root = Path(os.environ[name]).parent
        assert (root.parent, root.lstat().st_mode) == (tmp_path, stat.S_IFDIR | 0o700)


def test_a_low_soft_memlock_limit_is_raised():
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(
        resource.RLIMIT_MEMLOCK, (64 * 1024 if hard < 0 else min(hard, 64 * 1024), hard)
    )
    node.prepare()
    assert resource.getrlimit(resource.RLIMIT_MEMLOCK) == (hard, hard)


@pytest.mark.parametrize(
    ("facts", "problem", "remedy"),
    [
        ({"pin_error": "CUDA error 2"}, "the memlock limit is 64 KiB", "raise the limit"),
        ({"gpu": "GPU-a"}, "2 ranks share 1 GPUs", "one task for each GPU"),
        ({"gpu": None}, "torch sees one on 1 of 2 ranks", "Install a build of torch"),
        ({"shared_bytes": 2**26}, "/dev/shm has 0.1 GiB", "--shm-size"),
    ],
)
def test_doctor_names_each_failure_with_its_remedy(facts, problem, remedy):
    good = {
        "gpu": "GPU-a",
        "visible_gpus": 2,
        "pin_error": None,
        "memlock": 2**16,
        "shared_bytes": 2**36,
    }
    ranks = [good, good | {"gpu": "GPU-b"} | facts]
    findings = doctor._gpus(ranks, True), doctor._pinning(ranks), doctor._shared_memory(ranks)
    (failed,) = (finding for finding in findings if finding.remedy)
    assert problem in failed.text
    assert remedy in failed.remedy


@pytest.mark.parametrize(
    ("log", "verdict"),
    [
        ("Using network IB", "12.5 GB/s a rank, over IB"),
        ("NET/OFI Selected Provider is cxi\nUsing network AWS Libfabric", "AWS Libfabric (cxi)"),
        ("Using network Socket", "fallen back to sockets"),
        ("NET/OFI Selected provider is tcp;ofi_rxm\nUsing network Libfabric", "back to sockets"),
    ],
)
def test_doctor_reads_the_network_from_nccls_log(log, verdict):
    rank = {"backend": "NCCL", "in a node": None, "between nodes": 12.5e9}
    (finding,) = doctor._links([rank | {"network": network.Network.from_log(log)}] * 2, 2, "")
    assert finding.text.endswith(verdict)
    assert bool(finding.remedy) == ("sockets" in verdict)


def test_doctor_on_a_machine_without_slurm(tmp_path):
    status, printed = jobs.cli("doctor", cwd=tmp_path, env={"PATH": ""})
    assert (status, printed.count("\nok")) == (0, 7), printed
    assert "MPICH" in printed


def test_a_models_own_code_is_not_run(make_config, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.C"}}'
    )
    with pytest.raises(rankshift.InputError, match="custom code"):
        rankshift.run(make_config(f"model.name={folder}"))
    assert not (tmp_path / "ran").exists()
