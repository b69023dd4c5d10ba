"""The schedule of the interleaved update, its placement and its model, on an emulated GPU."""

import ast
from pathlib import Path

import pytest
import torch

from emulator import Emulator, random_delays
from rankshift.offload import pipeline
from rankshift.offload.adamw import Settings
from rankshift.offload.performance import PerformanceModel, Rates, Traffic, measure
from rankshift.offload.pipeline import LaneTimes, Task
from rankshift.offload.subgroups import states_of
from rankshift.offload.updater import Updater

SIZE, COUNT = 1024, 12
WAITS = sorted(
    node.end_lineno
    for node in ast.walk(ast.parse(Path(pipeline.__file__).read_text()))
    if isinstance(node, ast.Attribute) and node.attr in ("wait", "synchronize")
)


def new_states(count=COUNT):
    master = torch.linspace(-1, 1, count * SIZE)
    return states_of([master, torch.zeros_like(master), torch.zeros_like(master)], SIZE, 0)


def two_updates(device, fraction=0.5):
    """All that is to be seen right after each call returns. The caller computes asynchronously."""
    updater, states, seen = Updater(device, SIZE, fraction, residents=1), new_states(), []
    gradients, sent, spare = torch.zeros(3, COUNT, SIZE)
    on_host, on_device = torch.zeros(2, COUNT, SIZE, dtype=torch.bfloat16)
    for step in (1, 2):
        values = torch.randn(COUNT, SIZE, generator=torch.Generator().manual_seed(step))
        updater.place(states, Traffic("device"))
        tasks = []
        for n, state in enumerate(states):
            task = Task(state, Settings(step, 0.1, 0.1), gradients[n], True, None, on_device[n])
            task.host_weights = on_host[n] if n % 3 == 0 else None
            tasks.append(task)
            if n % 4 == 1:
                # As a job does: the gradient leaves early, and its memory is used again at once.
                device.current().convert(spare[n], values[n])
                updater.pipeline.send_to_host(sent[n], spare[n])
                device.current().convert(spare[n], torch.zeros(SIZE))
                task.gradient, task.gradient_on_device = sent[n], False
        device.current().convert(gradients, values)
        updater.run(tasks)
        seen += [on_device.clone(), on_host.clone()]
        updater.write_back()
        seen += [torch.cat([tensor for state in states for tensor in state.host])]
    return seen


def same(found, expected):
    return all(map(torch.equal, found, expected))


def slow(number, seconds=2e-3):
    return lambda stream: seconds * (stream == number)


@pytest.fixture(scope="module")
def expected():
    seen = two_updates(Emulator(), fraction=0)
    weight = torch.nn.Parameter(torch.linspace(-1, 1, COUNT * SIZE))
    optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0.1)
    for step in (1, 2):
        weight.grad = torch.randn(COUNT * SIZE, generator=torch.Generator().manual_seed(step))
        optimizer.step()
    assert torch.allclose(seen[-1].view(COUNT, 3, SIZE)[:, 0].ravel(), weight, rtol=0, atol=1e-6)
    return seen


@pytest.mark.parametrize("fraction", [0, 0.5, 1])
def test_no_delay_changes_a_bit(expected, fraction):
    for delay in [*map(slow, range(6)), *map(random_delays, range(4))]:
        assert same(two_updates(Emulator(delay=delay), fraction), expected)


@pytest.mark.parametrize("line", WAITS)
def test_taking_out_any_one_wait_gives_wrong_weights(expected, line):
    assert len(WAITS) > 8
    devices = (
        Emulator(delay=slow(stream, seconds), ignored_line=(pipeline.__file__, line))
        for seconds in (2e-3, 1e-2, 5e-2)
        for stream in range(6)
    )
    assert not all(same(two_updates(device), expected) for device in devices)


def step(updater, states, may_stay=True):
    updater.place(states, Traffic("device"), may_stay)
    updater.run([Task(state, Settings(1, 0.1, 0), torch.ones(SIZE), True) for state in states])


@pytest.mark.parametrize(("fraction", "residents"), [(1, 0), (0.25, 0), (0.5, 4), (1, 12)])
def test_only_what_must_cross_the_link_does(fraction, residents):
    device, states = Emulator(), new_states()
    step(updater := Updater(device, SIZE, fraction, residents), states)
    device.engines["up"].values = device.engines["down"].values = 0
    step(updater, states)
    streamed = 3 * (fraction * COUNT - residents) * SIZE
    assert device.engines["up"].values == streamed
    # The gradients of the GPU's subgroups never leave it.
    assert device.engines["down"].values == streamed + (1 - fraction) * COUNT * SIZE


def test_staging_does_not_grow_with_the_model():
    devices = Emulator(), Emulator()
    updaters = [Updater(device, SIZE, 0.5, 0) for device in devices]
    step(updaters[0], new_states(12)), step(updaters[1], new_states(60))
    assert devices[0].spare_bytes() == devices[1].spare_bytes() == -13 * 4 * SIZE


def test_residents_fill_spare_memory_and_leave_when_it_gets_tight_or_the_rank_leaves():
    device, states = Emulator(capacity=4 * SIZE * (13 + 3 * 5 + 2)), new_states()
    step(updater := Updater(device, SIZE, 0.75), states)
    assert (len(updater.residents), device.spare_bytes()) == (5, 4 * SIZE * 2)
    device.capacity -= 4 * SIZE * 6
    updater.relieve()
    assert sum(state.resident is not None for state in states) == 3
    step(updater, states, may_stay=False)
    assert not any(state.resident for state in states)
    assert all(torch.allclose(state.exp_avg, torch.tensor(0.19)) for state in states)


@pytest.mark.parametrize("owners", [1, 2, 3, 8])
@pytest.mark.parametrize("fraction", [0.2, 0.5, 0.7])
def test_a_reproducible_placement_is_even_and_ignores_the_worker_count(owners, fraction):
    alone, shared = new_states(480), new_states(480)
    Updater(Emulator(), SIZE, fraction, 0, same_bits=True).place(alone, Traffic("in place"))
    for own in (shared[owner::owners] for owner in range(owners)):
        Updater(Emulator(), SIZE, fraction, 2, same_bits=True).place(own, Traffic("in place"))
        assert sum(state.on_gpu for state in own) / len(own) == pytest.approx(fraction, abs=0.1)
    assert [state.on_gpu for state in shared] == [state.on_gpu for state in alone]


@pytest.mark.parametrize(
    "rates", [Rates(3e9, 2e9, 8.7e9, 35e9), Rates(12e9, 1e9, 4e9, 1e11), Rates(1e9, 9e9, 9e9, 1e11)]
)
def test_the_best_share_is_the_papers(rates):
    b, u_c, d_c, u_g = rates
    denominator = 1 / u_c + 1 / d_c - 1 / (2 * b)
    share = 1 / ((3 / b + 1 / u_g) / denominator + 1) if denominator > 0 else 0
    found = PerformanceModel(rates).best_share(Traffic("in place", device_weight_bytes=2))
    assert found == pytest.approx(share, abs=0.005)


@pytest.mark.parametrize("wrong", [{"link": 3e10}, {"link": 3e8}, {"cpu_update": 2e10}])
def test_the_model_corrects_wrong_rates_from_the_times_it_sees(wrong):
    rates, traffic = Rates(3e9, 2e9, 8e9, 35e9), Traffic("device", 0, 2)
    truth, model = PerformanceModel(rates), PerformanceModel(rates._replace(**wrong))

    def loss():
        best = max(truth.lanes(traffic, truth.best_share(traffic)))
        return max(truth.lanes(traffic, model.best_share(traffic))) / best

    assert loss() > 1.2
    for _ in range(20):
        share = model.best_share(traffic)
        model.correct(traffic, share, 0, LaneTimes(*truth.lanes(traffic, share)))
    assert loss() < 1.05


def test_every_rate_is_measured_with_the_nodes_ranks_lined_up():
    meetings = []
    rates = measure(Emulator(link=1e5, gpu_update=2e5), SIZE, lambda: meetings.append(1))
    assert len(meetings) == len(rates)
    assert 0 < rates.link <= 1e5
    assert 0 < rates.gpu_update <= 2e5
