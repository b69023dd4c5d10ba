"""Run under mpiexec: a user's ZeRO-3 offload script, with and without the adapter.

`zero3_ranks.py FOLDER` writes each variant's losses to FOLDER/results.json.
"""

import contextlib
import io
import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param

from emulator import Emulator, behind, random_delays
from rankshift import InputError
from rankshift.offload import interleave_deepspeed

folder, rank = Path(sys.argv[1]), int(os.environ["PMI_RANK"])
os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
# DeepSpeed would spend a minute compiling a shared-memory all-reduce that nothing here needs.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None


def build(dtype="fp32", kind=torch.optim.AdamW, **zero):
    torch.manual_seed(0)
    layers = torch.nn.Linear(67, 131), torch.nn.Tanh(), torch.nn.Linear(131, 53)
    model = torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(53, 3))
    weights, biases = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases, "weight_decay": 0}]
    optimizer = kind(groups, lr=1e-2)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.3,
        "bf16": {"enabled": dtype == "bf16"},
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "cpu"},
            "sub_group_size": 3000,
            "reduce_bucket_size": 10_000,
            "stage3_param_persistence_threshold": 100,
        }
        | zero,
    }
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=schedule, config=config
    )[0]


def adapted(engine, device=None, **options):
    with behind("offload.deepspeed_adapter", device):
        interleave_deepspeed(engine, subgroup_size=1024, **options)
    return engine


def emulated(engine):
    return adapted(engine, Emulator(delay=random_delays(rank)), gpu_fraction=0.6, residents=2)


def train(engine, steps=range(8)):
    losses, dtype = [], next(engine.parameters()).dtype
    for batch in range(2 * steps.start, 2 * steps.stop):
        inputs = torch.randn(4, 67, generator=torch.Generator().manual_seed(2 * batch + rank))
        loss = (engine(inputs.to(dtype)).float() - inputs[:, :3]).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def resumed(saver, loader):
    first, second = saver(build()), loader(build())
    losses = train(first, range(4))
    first.save_checkpoint(folder, "half")
    torch.distributed.barrier()
    train(second, range(1))
    second.load_checkpoint(folder, "half")
    return losses + train(second, range(4, 8))


def refusal(engine):
    try:
        interleave_deepspeed(engine)
    except InputError as error:
        return str(error)


def master(engine):
    train(engine, range(3))
    return safe_get_full_fp32_param(engine.module[0].weight).ravel().tolist()


late = build()
results = {
    "baseline": train(build()),
    "adapter": train(adapted(build())),
    "emulated GPU": train(emulated(build())),
    "adapted after three steps": train(late, range(3)) + train(emulated(late), range(3, 8)),
    "saved and loaded with it": resumed(emulated, emulated),
    "saved with it, loaded without": resumed(emulated, lambda engine: engine),
    "saved without it, loaded with": resumed(lambda engine: engine, adapted),
    "bf16": [train(build("bf16")), train(emulated(build("bf16")))],
    "masters": [master(build()), master(emulated(build()))],
    "refusals": [
        refusal(build(stage=2)),
        refusal(build(offload_optimizer=None)),
        refusal(build(kind=torch.optim.Adam)),
        refusal(late),
    ],
}
with mock.patch("importlib.metadata.version", lambda _: "0.99.0"):
    results["refusals"].append(refusal(late))
with contextlib.redirect_stdout(io.StringIO()) as printed:
    runpy.run_path(str(Path(__file__).parent.parent / "examples/deepspeed_zero3.py"))
if rank == 0:
    (folder / "results.json").write_text(json.dumps(results | {"example": printed.getvalue()}))
torch.distributed.destroy_process_group()
