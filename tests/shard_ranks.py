"""Runs trainers in cells without a job. `run` starts this file, which forks the ranks."""

import os
import pickle
import random
import sys
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import jobs
import standin
from groups import group_of, sample_of
from rankshift.algorithm.presets import Algorithm
from rankshift.comm.shard_group import ShardGroup
from rankshift.device import Device
from rankshift.models.files import locate
from rankshift.models.module import Model
from rankshift.models.weights import PRETRAINED, Weights
from rankshift.schedule.messages import BatchId, GroupId
from rankshift.train.cut import Cut
from rankshift.train.setup import TrainingSetup
from rankshift.train.totals import Totals
from rankshift.train.trainer import Trainer


def made_up_groups():
    rng = random.Random(0)

    def ids(least, most):
        return rng.choices(range(3, 200), k=rng.randint(least, most))

    def sample():
        own = ids(1, rng.choice([6, 25, 70]))
        return sample_of(own, [-5.5] * len(own), reward=rng.random())

    return [group_of(ids(2, 9), [sample() for _ in range(3)]) for _ in range(4)]


@dataclass
class Case:
    config: object
    setup: TrainingSetup
    nodes: str = "a"
    """A letter for each rank of the cell."""
    groups: list = field(default_factory=made_up_groups)


@dataclass
class Result:
    gradient: dict
    totals: list
    """Each rank's."""
    pass_bytes: list
    """On the stand-in GPU, what each rank's passes need beyond its shards and its sum."""
    kept_bytes: list
    """There, what each rank keeps while it is asleep."""


def run(cases, folder, on_gpu=False):
    """Gives a result for each of these named cases."""
    (folder / "cases").write_bytes(pickle.dumps((cases, on_gpu)))
    env = {"PYTHONPATH": os.pathsep.join([str(jobs.TESTS), os.environ.get("PYTHONPATH", "")])}
    if on_gpu:
        env |= {"CUDA_VISIBLE_DEVICES": "0", "DS_ACCELERATOR": "cuda"}
    code, printed = jobs.finish(jobs.start(sys.executable, __file__, folder, env=env), timeout=600)
    assert code == 0, printed
    return {name: pickle.loads((folder / str(at)).read_bytes()) for at, name in enumerate(cases)}


def counted(result):
    return Totals.merge(result.totals).metrics(divisor=1)


def assert_same_bits(found, expected):
    assert found.gradient.keys() == expected.gradient.keys()
    assert all(values.dtype == torch.int64 for values in found.gradient.values())
    assert sum(bool(values.any()) for values in expected.gradient.values()) > 10
    for name, values in expected.gradient.items():
        assert torch.equal(found.gradient[name], values), name
    assert counted(found) == counted(expected)


def deal(cut, groups, seats):
    """Rounds in a shuffled order, in which some seats stay empty."""
    rng = random.Random(seats)
    left = [
        (BatchId(name, number), size.ranks)
        for name, group in groups.items()
        for number, size in enumerate(cut.sizes(group))
    ]
    rng.shuffle(left)
    rounds = []
    while left:
        taken = []
        while len(taken) < seats:
            fits = left and len(taken) % left[-1][1] == 0 and rng.random() < 0.85
            batch, ranks = left.pop() if fits else (None, 1)
            taken += [(batch,) if batch else ()] * ranks
        rounds.append(tuple(taken))
    return rounds


def pretrained(model, dtype, base=False):
    layout = model.base_layout if base else model.layout
    flat = torch.zeros(layout.elements, dtype=dtype)
    model.read_pretrained(slice(0, len(flat)), flat, base)
    return Weights(PRETRAINED if base else 1, flat, layout)


def train(case, gpu):
    config, setup, device = case.config, case.setup, Device()
    device.configure(1, bool(config.reproducible))
    dtype = device.dtype(config.model.dtype)
    model = Model(locate(config.model.name), dtype, device, False, config)
    weights, base = pretrained(model, dtype), pretrained(model, dtype, base=True)
    reference = None
    if config.keeps_pretrained:
        # Otherwise an adapter would be zero, and the policy its own reference.
        noise = torch.randn(len(weights.flat), generator=torch.Generator().manual_seed(0))
        weights.flat.add_(0.02 * noise)
        model.rest_on(base)
        reference = model.reference(base) if config.train.kl_coef else None
    model.view(weights)
    shards = ShardGroup(case.nodes, setup.shards, setup.most_split_ranks, device.wire)
    trainer = Trainer(model, config, {}, setup, reference, shards)
    cut = Cut(model, Algorithm.of(config), config.train.micro_batch_tokens, setup)
    groups = {GroupId(0, at): group for at, group in enumerate(case.groups)}
    pieces = {name: cut.pieces(group) for name, group in groups.items()}
    passes = cut.passes(deal(cut, groups, len(case.nodes)), dist.get_rank(), pieces)

    # It begins with other weights, and changes its role in the middle of the step.
    trainer.load(Weights(0, weights.flat * 1.5, weights.layout))
    trainer.accumulate(passes[:1])
    trainer.finish_step()
    trainer.load(weights)
    if gpu:
        between_passes = gpu.peak = gpu.used
    trainer.accumulate(passes[:2])
    trainer.sleep()
    kept_bytes = gpu and gpu.used
    trainer.load(weights)
    trainer.accumulate(passes[2:])
    trainer_bytes = gpu and gpu.peak - between_passes, kept_bytes

    own = trainer.gradient(slice(0, len(weights.flat))).cpu()
    totals = trainer.finish_step()
    trainer.sleep()
    return model.layout, own, totals, trainer_bytes


def joined(case, by_rank):
    """Puts the ranks' shards together, each parameter being cut into equal parts."""
    layouts, parts, totals, sizes = zip(*by_rank, strict=True)
    shards = case.setup.shards
    gradient = {}
    read = [0] * len(parts)
    for name, (_, shape) in layouts[0].places.items():
        total = gradient[name] = parts[0].new_zeros(shape)
        size = -(-total.numel() // shards)
        for rank, part in enumerate(parts):
            own = total.view(-1)[rank % shards * size :][:size]
            start = layouts[0].places[name][0].start if shards == 1 else read[rank]
            own += part[start : start + len(own)]
            read[rank] += len(own)
    return Result(gradient, totals, *zip(*sizes, strict=True))


def rank_main(rank, size, folder, cases, on_gpu):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with standin.installed() if on_gpu else nullcontext() as gpu:
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.FileStore(str(folder / f"store of {size}"), size),
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=120),
        )
        for at, case in cases:
            print(f"case {at}", flush=True)
            (folder / f"{at}.{rank}").write_bytes(pickle.dumps(train(case, gpu)))
        dist.destroy_process_group()


def main(folder):
    cases, on_gpu = pickle.loads((folder / "cases").read_bytes())
    # The ranks then need not each import these.
    import torch.distributed.fsdp

    for case in cases.values():
        Model(locate(case.config.model.name), torch.float32, Device(), False, case.config)
        if case.config.train.backend == "deepspeed" and not on_gpu:
            import deepspeed  # noqa: F401
    for size in {len(case.nodes) for case in cases.values()}:
        own = [(at, case) for at, case in enumerate(cases.values()) if len(case.nodes) == size]
        arguments = size, folder, own, on_gpu
        torch.multiprocessing.start_processes(rank_main, arguments, size, start_method="fork")
        for at, case in own:
            by_rank = [pickle.loads((folder / f"{at}.{r}").read_bytes()) for r in range(size)]
            (folder / str(at)).write_bytes(pickle.dumps(joined(case, by_rank)))


if __name__ == "__main__":
    # What is pickled must belong to the module that the tests know.
    import shard_ranks

    torch.set_num_threads(1)
    shard_ranks.main(Path(sys.argv[1]))
