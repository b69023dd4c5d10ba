import os
import time
import uuid
from functools import cache

import psutil
import pytest

import leftovers

# Tests stay on loopback and on the CPU. test_gpu.py gives the GPUs back to its own jobs.
os.environ.setdefault("RANKSHIFT_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    VLLM_NO_USAGE_STATS="1",
    UCX_NET_DEVICES="lo",
    FI_TCP_IFACE="lo",
    GLOO_SOCKET_IFNAME="lo",
    SLURM_CONF=os.devnull,
    # On a busy machine, OpenMP's threads would spin for ten times as long as a tiny model computes.
    OMP_WAIT_POLICY="PASSIVE",
    RANKSHIFT_TEST_SESSION=uuid.uuid4().hex,
)


def pytest_collection_modifyitems(items):
    """An engine of vLLM's changes torch for its whole process, so those tests come last."""
    items.sort(key=lambda item: item.path.name.startswith("test_vllm_"))


@pytest.fixture(scope="session", autouse=True)
def nothing_is_left_behind():
    """Every process that a test starts inherits the session's mark."""

    def marked():
        mark, me = os.environ["RANKSHIFT_TEST_SESSION"], os.getpid()
        return [
            process.info["cmdline"]
            for process in psutil.process_iter(["environ", "cmdline"])
            if mark in (process.info["environ"] or {}).values() and process.pid != me
        ]

    with leftovers.none_in_shared_memory():
        yield
        if marked():
            time.sleep(2)
        assert not marked()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny model with random weights, by architecture."""
    import tiny

    return cache(lambda name="llama": tiny.save_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def make_config(tiny_model, tmp_path_factory):
    """Gives a small run's config, in a folder of its own, changed by `key=value` overrides."""
    import rankshift
    import tiny

    data = tiny.save_prompts(tmp_path_factory.mktemp("data") / "prompts.jsonl")

    def make(*overrides, model="llama"):
        base = {
            "output": tmp_path_factory.mktemp("run") / "run",
            "steps": 4,
            "model": {"name": tiny_model(model)},
            "data": {"path": data},
            "rewards": [f"{tiny.REWARDS}:checksum"],
            "scoring": {"processes": 1},
            "rollout": {"prompts_per_step": 5, "samples_per_prompt": 3, "max_new_tokens": 10},
            "train": {"learning_rate": 1e-3},
            "offload": {"subgroup_size": 4096},
        }
        return rankshift.load_config(base, overrides)

    return make


@pytest.fixture
def warnings(monkeypatch):
    """The warnings that rankshift logs in this process."""
    from rankshift.printing import log

    seen = []
    monkeypatch.setattr(
        log, "warning", lambda text, *values: seen.append(text % values if values else text)
    )
    return seen
