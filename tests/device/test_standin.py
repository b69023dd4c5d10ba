"""The stand-in refuses what a GPU would refuse, and gets wrong what a GPU would get wrong."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import standin
from standin import nccl
from standin.gpu import DeviceError


@pytest.fixture
def gpu():
    with standin.installed(count=2, memory_bytes=2**20) as gpu:
        yield gpu


def ones(*shape):
    return torch.ones(*shape, device="cuda")


@pytest.mark.parametrize(
    "mix",
    [
        lambda: ones(3) + torch.ones(3),
        lambda: torch.ones(()).add_(ones(())),
        lambda: torch.cat([ones(3), torch.ones(3)]),
        lambda: torch.nn.Linear(3, 3)(ones(3)),
        lambda: torch.nn.Embedding(3, 3).cuda()(torch.tensor([0])),
        lambda: torch.ones(3)[ones(3).long()],
        lambda: ones(3).numpy(),
    ],
)
def test_a_mix_of_host_and_device_is_refused(gpu, mix):
    with pytest.raises(DeviceError):
        mix()


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[[0, 1]], 1),
        (lambda x: torch.tensor([1.0], device="cuda"), 1),
        (lambda x: torch.ones(3).to("cuda", non_blocking=True), 1),
        (lambda x: torch.ones(3).pin_memory().to("cuda", non_blocking=True), 0),
        (lambda x: (x * torch.tensor(2.0)).exp().sum().backward(), 0),
    ],
)
def test_each_wait_of_the_host_is_counted(gpu, work, waits):
    work(ones(3).requires_grad_())
    assert gpu.waits == waits


def test_memory_is_counted_and_limited(gpu):
    kept = ones(1000)[:10]
    ones(2000).double()
    assert (gpu.used, gpu.peak) == (4000, 4000 + 8000 + 16000)
    with pytest.raises(torch.OutOfMemoryError):
        kept.repeat(2**16)


def test_a_new_thread_starts_on_gpu_0(gpu):
    torch.cuda.set_device(1)
    assert ones(1).device == torch.device("cuda:1")
    with ThreadPoolExecutor(1) as thread, pytest.raises(DeviceError, match="context on cuda:0"):
        thread.submit(ones, 1).result()


def test_a_result_is_not_there_until_it_is_waited_for(gpu):
    values, host, side = ones(3), torch.zeros(3).pin_memory(), torch.cuda.Stream()
    side.queue.run((gate := threading.Event()).wait)
    with torch.cuda.stream(side):
        values.add_(1)
    assert values.tolist() == [1, 1, 1]
    gate.set()
    torch.cuda.current_stream().wait_stream(side)
    host.copy_(values, non_blocking=True)
    assert host.tolist() == [0, 0, 0]
    torch.cuda.synchronize()
    assert host.tolist() == [2, 2, 2]


def test_a_graph_repeats_its_kernels_and_not_its_python(gpu):
    values, factor, graph = ones(1), 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        result = values.add_(1) * factor
        with pytest.raises(DeviceError, match="while a graph is being recorded"):
            result.item()
    factor = 100
    graph.replay()
    graph.replay()
    assert (values.item(), result.item()) == (3, 6)
    del values
    with pytest.raises(DeviceError, match="freed"):
        graph.replay()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda group: group.allreduce([ones(3)]), None),
        (lambda group: group.allreduce([ones(4)]), "another call"),
        (lambda group: group.shutdown(), "another call"),
        (lambda group: None, "does not come"),
    ],
)
def test_collectives_follow_nccls_rules(gpu, monkeypatch, other, message):
    if message == "does not come":
        monkeypatch.setattr(nccl, "PATIENCE", timedelta(seconds=0.2))
    store, options = dist.HashStore(), SimpleNamespace(_timeout=timedelta(seconds=20))
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda n: dist.ProcessGroupNCCL(store, n, 2, options), (0, 1))
        with pytest.raises(DeviceError, match="host tensor"):
            first.allreduce([torch.ones(3)])
        threads.submit(other, second)
        if message:
            with pytest.raises(DeviceError, match=message):
                first.allreduce([ones(3)])
        else:
            first.allreduce([values := ones(3)])
            assert values.tolist() == [2, 2, 2]
    # The collective that nobody answered ends when its peer goes.
    del second
