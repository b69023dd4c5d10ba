"""A rehearsal at full size: the real trainer makes one pass of a large example, on fake tensors.

It needs no GPU and no weights. Memory, operations and bytes are counted, for one rank of a cell
under the setup that the memory plan chooses. The share of peak is arithmetic on those counts.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import rankshift
from fake_tensors import Counts, FakeGpu, FakeKernels, untouched
from published_models import save_config
from rankshift.comm.shard_group import ShardGroup
from rankshift.config import Config
from rankshift.config.gpus import find_gpu
from rankshift.models.files import ModelFiles
from rankshift.models.module import Model
from rankshift.models.shape import Shape, empty_module
from rankshift.models.weights import PRETRAINED, Layout, Weights
from rankshift.preflight.memory_parts import ALLOWANCE, Machine, total
from rankshift.preflight.memory_plan import MemoryPlan
from rankshift.samples.sequence import TokenSequence
from rankshift.train.batching import Example, Piece
from rankshift.train.cut import Pass
from rankshift.train.setup import TrainingSetup
from rankshift.train.trainer import Trainer

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = ("qwen_7b", "qwen_32b", "qwen_30b_a3b", "llama_70b")
LONG_ANSWER = (
    "data.max_prompt_tokens=768",
    "rollout.max_new_tokens=32000",
    "slurm={gpu_memory_gib: 79, mem: 470G}",
)

H100 = find_gpu("h100")
PEAK_FLOPS = 1e12 * H100.tflops
MEMORY_BYTES_PER_S = 1e9 * H100.memory_gb_per_s
NVLINK_BYTES_PER_S = 1e9 * H100.link_gb_per_s
NETWORK_BYTES_PER_S = 1e9 * H100.network_gb_per_s
HOST_BYTES_PER_S = 1e9 * H100.host_gb_per_s
# FlashAttention 2 reaches 35% of an H100's peak, by the paper on its successor.
ATTENTION_FLOPS = 0.35 * PEAK_FLOPS


def rehearse(example: str, overrides: list[str]) -> dict[str, Any]:
    """Plan an example with one long answer, count its pass, and return the figures."""
    path = EXAMPLES / f"{example}.yaml"
    with tempfile.TemporaryDirectory() as scratch:
        folder = save_config(rankshift.load_config(path).model.name, Path(scratch))
        overrides = [f"model.name={folder}", *LONG_ANSWER, *overrides]
        config = rankshift.load_config(path, overrides)
        slurm = config.slurm
        gpu_bytes = int(slurm.gpu_memory_gib * 2**30)
        workers = slurm.nodes * slurm.gpus_per_node
        machine = Machine(workers, slurm.nodes, True, gpu_bytes, slurm.mem_bytes)
        shape = Shape.of(folder, config)
        plan = MemoryPlan(config, shape, machine)
        counts = count_a_pass(config, plan.setup, machine)
    # The trainer alone is rehearsed, and the allocator's gaps are not counted.
    beside_the_pass = plan.trainer[ALLOWANCE] + plan.trainer["update buffers"]
    # With an adapter or a reference, the useful work is not three forward passes.
    is_plain = not config.keeps_pretrained
    return {
        "example": example,
        "shards": plan.setup.shards,
        "activation_checkpointing": plan.setup.activation_checkpointing,
        "split_ranks": plan.setup.most_split_ranks,
        "parameters": shape.parameters,
        "planned_bytes": total(plan.trainer) - beside_the_pass,
        "peak_bytes": counts.peak_bytes,
        "beside_the_pass_bytes": beside_the_pass,
        "planned_host_bytes": total(plan.host),
        "planned_pinned_bytes": plan.host.get("layers' inputs~", 0) / machine.ranks_per_node,
        "pinned_bytes": counts.peak_pinned_bytes,
        "kernels": counts.kernels,
        "flops": dict(counts.flops),
        "received_bytes": counts.received.total(),
        "share_of_peak": share_of_peak(counts, machine.ranks_per_node) if is_plain else None,
    }


def count_a_pass(config: Config, setup: TrainingSetup, machine: Machine) -> Counts:
    """Count the first rank's pass over the longest sample that the config allows."""
    model = weightless_model(config, FakeGpu(int(machine.planned_gpu_bytes)))
    base = weights_of(model.base_layout, PRETRAINED)
    model.rest_on(base)
    reference = weights_of(model.layout, PRETRAINED) if config.train.kl_coef else None
    weights = weights_of(model.layout, 0)
    length = config.rollout.max_new_tokens
    answer = TokenSequence.sampled([1] * length, [-1.0] * length)
    piece = Piece(np.ones(config.data.max_prompt_tokens, np.int32), [Example(answer, 1.0, length)])
    fake = FakeKernels()
    with fake_cell(setup, machine.ranks_per_node) as shards, fake.installed():
        trainer = Trainer(model, config, {}, setup, reference, shards)
        trainer.load(weights)
        peak_of_loading = fake.counts.peak_bytes
        counts = fake.start_counting()
        trainer.accumulate([Pass([piece], setup.ranks_for(piece.tokens()))])
    counts.peak_bytes = max(counts.peak_bytes, peak_of_loading)
    if model.adapter and model.device_weights is not None:
        # A GPU would have a copy of the weights under the adapter. A CPU makes none.
        counts.peak_bytes += base.flat.nbytes
    return counts


class NothingToRead:
    """Takes the place of `Pretrained` for a folder that has only a config."""

    layer_by_layer = nullcontext

    def __init__(self, files: ModelFiles, dtype: torch.dtype, classifies: bool) -> None:
        self.module = empty_module(files.folder).to(dtype).to_empty(device="cpu").eval()

    def finish(self) -> None:
        """There are no files to let go of."""


def take_the_packed_path(module: Any) -> None:
    """Skip the trial of the packed path, which needs values. These families pass it."""
    module.config._attn_implementation = "rankshift"


def weightless_model(config: Config, device: FakeGpu) -> Model:
    without_values = {"Pretrained": NothingToRead, "try_sharing": take_the_packed_path}
    with mock.patch.multiple("rankshift.models.module", **without_values):
        return Model(ModelFiles(Path(config.model.name)), torch.bfloat16, device, False, config)


def weights_of(layout: Layout, version: int) -> Weights:
    return Weights(version, untouched([layout.elements], [1], torch.bfloat16), layout)


@contextmanager
def fake_cell(setup: TrainingSetup, ranks_per_node: int) -> Iterator[ShardGroup]:
    """Be the first rank of a shard group whose other ranks do not exist."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=setup.shards)
    nodes = [str(rank // ranks_per_node) for rank in range(setup.shards)]
    try:
        yield ShardGroup(nodes, setup.shards, setup.most_split_ranks)
    finally:
        dist.destroy_process_group()


def share_of_peak(counts: Counts, ranks_per_node: int) -> tuple[float, float]:
    """Return the useful share of an H100's peak, if no transfer overlaps and if all do.

    Useful are a forward pass and a backward pass of twice its cost. What is recomputed is not.
    """
    computing_s = counts.flops["products"] / H100.product_flops
    computing_s += counts.flops["attention"] / ATTENTION_FLOPS
    computing_s += counts.memory_bytes / MEMORY_BYTES_PER_S
    exchanging_s = 0.0
    for (kind, ranks), size in counts.received.items():
        nodes = [rank // ranks_per_node for rank in ranks]
        if len(set(nodes)) == 1:
            exchanging_s += size / NVLINK_BYTES_PER_S
        elif kind == "ring":
            # What enters a node serves all of its ranks, and may come over the link of any.
            exchanging_s += size / (NETWORK_BYTES_PER_S * nodes.count(nodes[0]))
        else:
            exchanging_s += size / NETWORK_BYTES_PER_S
    copying_s = 2 * counts.peak_pinned_bytes / HOST_BYTES_PER_S
    useful_s = 3 * counts.flops["forward"] / PEAK_FLOPS
    parts_s = (computing_s, exchanging_s, copying_s)
    return useful_s / sum(parts_s), useful_s / max(parts_s)


def columns(figures: dict[str, Any]) -> dict[str, str]:
    shares = figures["share_of_peak"] or ()
    flops = figures["flops"]["products"] + figures["flops"]["attention"]
    return {
        "example": f"{figures['example']:12}",
        "shards": str(figures["shards"]),
        "checkpointing": str(figures["activation_checkpointing"]).lower(),
        "peak GiB": f"{figures['peak_bytes'] / 2**30:.1f}",
        "plan GiB": f"{figures['planned_bytes'] / 2**30:.1f}",
        "pinned GiB": f"{figures['pinned_bytes'] / 2**30:.1f}",
        "kernels": str(figures["kernels"]),
        "PFLOP": f"{flops / 1e15:.1f}",
        "bytes/parameter": f"{figures['received_bytes'] / figures['parameters']:.2f}",
        "share of peak": " to ".join(f"{share:.0%}" for share in shares),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--example", action="append", choices=MODELS, help="by default all")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each")
    parser.add_argument("overrides", nargs="*", help="such as train.shards=8")
    args = parser.parse_args()
    for number, example in enumerate(args.example or MODELS):
        figures = rehearse(example, args.overrides)
        if args.json:
            print(json.dumps(figures), flush=True)
            continue
        row = columns(figures)
        if number == 0:
            print("  ".join(title.rjust(len(text)) for title, text in row.items()))
        print("  ".join(text.rjust(len(title)) for title, text in row.items()), flush=True)


if __name__ == "__main__":
    main()
