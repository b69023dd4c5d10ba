"""InterleavedAdamW against torch's AdamW, on the CPU alone and beside an emulated GPU."""

import io
import logging
import subprocess
from pathlib import Path

import psutil
import pytest
import torch

from emulator import Emulator, behind, random_delays
from rankshift import InputError
from rankshift.offload import InterleavedAdamW, memory

SHAPES = [(1,), (1023,), (1025,), (7, 601), (0,), (3, 5, 4, 4), (10_007,)]


def parameters(dtype=torch.float32):
    rng = torch.Generator().manual_seed(0)
    tensors = [torch.rand(shape, generator=rng).sub(0.5).to(dtype) for shape in SHAPES]
    tensors[5] = tensors[5].contiguous(memory_format=torch.channels_last)
    return [torch.nn.Parameter(tensor) for tensor in tensors]


def grouped(params):
    other = {"lr": 3e-3, "weight_decay": 0.0, "betas": (0.8, 0.95), "eps": 1e-6}
    return [{"params": params[:3], "weight_decay": 0.1}, {"params": params[3:], **other}]


def interleaved(params, device=None, **options):
    with behind("offload.optimizer", device):
        return InterleavedAdamW(params, **{"subgroup_size": 1024} | options)


def train(optimizer, params, steps=range(4), dtype=None):
    """Seeded gradients, rounded to `dtype`. One parameter has none at every second step."""
    for step in steps:
        rng = torch.Generator().manual_seed(step)
        for number, parameter in enumerate(params):
            gradient = torch.randn(parameter.shape, generator=rng).to(dtype or parameter.dtype)
            parameter.grad = None if number == 2 and step % 2 else gradient.to(parameter.dtype)
        optimizer.step()
    return params


def expected(dtype=torch.float32, steps=range(4)):
    params = [torch.nn.Parameter(parameter.float()) for parameter in parameters(dtype)]
    return train(torch.optim.AdamW(grouped(params), foreach=False), params, steps, dtype)


def masters(optimizer, params):
    optimizer.swap_out()
    return [optimizer.state[parameter].get("master", parameter) for parameter in params]


def assert_close(found, wanted, atol=1e-6):
    torch.testing.assert_close(list(found), list(wanted), rtol=0, atol=atol, check_stride=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("residents", [0, 1, 5, 99, "auto"])
@pytest.mark.parametrize("fraction", [0, 0.1, 1 / 3, 0.5, 0.8, 1, "auto"])
def test_any_fraction_delay_and_residents_give_adamw_to_the_same_bits(fraction, residents, dtype):
    device = Emulator(delay=random_delays(f"{fraction} {residents}", 2e-4), capacity=100_000)
    params, alone = parameters(dtype), parameters(dtype)
    optimizer = interleaved(grouped(params), device, gpu_fraction=fraction, residents=residents)
    on_cpu = interleaved(grouped(alone))
    train(optimizer, params), train(on_cpu, alone)
    if fraction != "auto":
        assert optimizer.gpu_fraction == pytest.approx(fraction, abs=0.04)
    assert_close(masters(optimizer, params), expected(dtype))
    assert_close(masters(optimizer, params), masters(on_cpu, alone), atol=0)
    assert_close(params, (master.to(dtype) for master in masters(on_cpu, alone)), atol=0)


def test_an_fp32_parameter_on_the_cpu_is_its_own_master_also_beside_a_gpu():
    params = parameters()
    params[3].stays_on_cpu, address = True, params[3].data_ptr()
    optimizer = interleaved(grouped(params), Emulator(), gpu_fraction=1, residents=99)
    assert_close(train(optimizer, params), expected())
    assert [n for n, p in enumerate(params) if "master" not in optimizer.state[p]] == [3]
    assert params[3].data_ptr() == address


def test_a_scheduler_a_closure_and_a_later_group_work_as_with_torch():
    def fit(kind):
        torch.manual_seed(0)
        model, inputs = torch.nn.Sequential(*(torch.nn.Linear(9, 9) for _ in "ab")), torch.eye(9)
        optimizer = kind(model[0].parameters(), lr=0.05)

        def closure():
            model.zero_grad()
            (loss := model(inputs).square().sum()).backward()
            return loss

        optimizer.step(closure)
        optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.01})
        schedule, losses = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 8), []
        for _ in range(7):
            losses.append(optimizer.step(closure).item())
            schedule.step()
        return losses

    assert fit(InterleavedAdamW) == pytest.approx(fit(torch.optim.AdamW), rel=1e-5)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_a_saved_state_keeps_its_fp32_digits_and_its_residents(optimizer_first):
    params, resumed = parameters(torch.bfloat16), parameters(torch.bfloat16)
    first = interleaved(grouped(params), Emulator(), gpu_fraction=0.7, residents=6)
    train(first, params, range(2))
    second = interleaved(grouped(resumed), Emulator(), gpu_fraction=1, residents=3)
    train(second, resumed, [7])
    loads = [
        lambda: second.load_state_dict(through_a_file(first.state_dict())),
        lambda: torch.nn.ParameterList(resumed).load_state_dict(
            torch.nn.ParameterList(params).state_dict()
        ),
    ]
    for load in loads[:: 1 if optimizer_first else -1]:
        load()
    train(second, resumed, range(2, 4))
    assert_close(masters(second, resumed), expected(torch.bfloat16))


@pytest.mark.parametrize(
    "kinds", [(torch.optim.AdamW, interleaved), (interleaved, torch.optim.AdamW)]
)
def test_state_moves_to_and_from_torchs_adamw(kinds):
    params = parameters()
    train(first := kinds[0](grouped(params)), params, range(2))
    (second := kinds[1](grouped(params))).load_state_dict(through_a_file(first.state_dict()))
    assert_close(train(second, params, range(2, 4)), expected())


def test_weights_that_someone_else_sets_are_not_overwritten():
    weight = torch.nn.Parameter(torch.ones(3000, dtype=torch.bfloat16))
    optimizer = interleaved([weight], Emulator(), lr=1e-5, gpu_fraction=1, residents=9)
    train(optimizer, [weight], range(2))
    torch.nn.init.constant_(weight, 5.0)
    assert set(train(optimizer, [weight], [2])[0].tolist()) == {5.0}


def test_steps_too_small_for_bfloat16_add_up_in_the_master_across_a_resize():
    weight = torch.nn.Parameter(torch.ones(2048, dtype=torch.bfloat16))
    options = {"lr": 1e-5, "weight_decay": 0, "gpu_fraction": 0.5, "residents": 1}
    optimizer = interleaved([weight], Emulator(), **options)
    for step in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        if step == 50:
            optimizer.swap_out()
    assert_close(masters(optimizer, [weight]), [torch.full((2048,), 0.999)], atol=1e-5)


def test_host_memory_is_of_exact_size_and_flat_over_20_role_switches():
    size, device = 2**20 + 1, Emulator()
    weight = torch.nn.Parameter(torch.ones(size, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    optimizer = interleaved([weight], device, gpu_fraction=0.5, residents=2, subgroup_size=2**16)
    seen = []
    for _ in range(20):
        optimizer.step()
        optimizer.swap_out()
        seen.append((psutil.Process().memory_info().rss, sum(device.pinned.values())))
    assert 12 * size <= seen[0][1] == seen[-1][1] <= 1.1 * 12 * size
    assert seen[-1][0] - seen[4][0] < 0.2 * 12 * size
    del optimizer
    assert not device.pinned


@pytest.mark.parametrize("pins", [0, 2])
def test_a_failure_to_pin_gives_one_warning_and_the_same_weights(pins, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("rankshift"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("rankshift"), "propagate", False)
    params = parameters()
    groups, device = grouped(params), Emulator(pins=pins)
    optimizer = interleaved(groups[:1], device, gpu_fraction=0.5)
    optimizer.add_param_group(groups[1])
    assert_close(train(optimizer, params), expected())
    assert len(device.pinned) == pins
    assert caplog.text.count("cannot pin host memory") == 1


def test_no_compiler_is_needed(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delattr(subprocess, "Popen")
    params = parameters()
    assert_close(train(InterleavedAdamW(grouped(params)), params), expected())


def test_state_that_cannot_fit_is_refused_at_the_start_with_the_sizes(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 2**30)
    with pytest.raises(InputError, match=r"needs 1\.5 GiB of host memory, and 1\.0 GiB is avail"):
        InterleavedAdamW([torch.nn.Parameter(torch.empty(2**27, dtype=torch.bfloat16))])


@pytest.mark.skipif(not Path("/proc/self/numa_maps").exists(), reason="the kernel has no NUMA")
def test_the_arena_prefers_the_gpus_numa_node():
    (block,) = memory.HostMemory(Emulator()).arena([2**20])
    assert f"{block.data_ptr():x} prefer:0" in Path("/proc/self/numa_maps").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_fraction": 1.5}, "gpu_fraction is 1.5"),
        ({"gpu_fraction": "half"}, "gpu_fraction is 'half'"),
        ({"residents": -1}, "residents is -1"),
        ({"subgroup_size": 1000}, "multiple of 1024"),
        ({"lr": -1}, "lr is -1"),
        ({"betas": (0.9, 1)}, "betas is"),
        ({"params": [torch.ones(2, dtype=torch.float64, requires_grad=True)]}, "torch.float64"),
    ],
)
def test_a_wrong_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        InterleavedAdamW(**{"params": parameters()} | options)
