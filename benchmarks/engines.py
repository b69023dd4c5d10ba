"""Each engine's tokens per second and switch time, and the vLLM adapter beside bare vLLM.

One process on one core or GPU. Run it with .venv-engines/bin/python.
"""

import argparse
import os
import pkgutil
import random
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import count

import numpy as np
import torch

import rankshift
from measure import medians
from rankshift.algorithm.presets import Algorithm
from rankshift.comm.shard_group import ShardGroup
from rankshift.device import Device
from rankshift.engines.engine import Request, RolloutEngine
from rankshift.launch.local import ONE_HOST
from rankshift.models.files import locate
from rankshift.models.module import Model
from rankshift.models.weights import Weights
from rankshift.samples.group import Group
from rankshift.samples.sample import Sample
from rankshift.samples.task import sample_seeds
from rankshift.schedule.messages import GroupId
from rankshift.train.batching import pieces_of
from rankshift.train.cut import Pass
from rankshift.train.setup import TrainingSetup
from rankshift.train.trainer import Trainer

GROUPS, SAMPLES, PROMPT, NEW = 2, 8, 96, 24


def requests() -> list[Request]:
    """New prompts each time, so that no cache of an earlier turn helps."""
    groups = [GroupId(0, position) for position in range(GROUPS)]
    prompts = [random.choices(range(300, 9000), k=PROMPT) for _ in groups]
    return [
        Request(group, prompt, sample_seeds(0, group[:2], SAMPLES), NEW)
        for group, prompt in zip(groups, prompts, strict=True)
    ]


def generate(engine: RolloutEngine, batch: list[Request]) -> list[Group]:
    finished = {}
    for request in batch:
        engine.add(request)
    while engine.is_busy:
        finished |= engine.step().finished
    groups = []
    for request in batch:
        samples = [Sample([finished[request.key, n].as_sequence()]) for n in range(SAMPLES)]
        groups.append(Group(0, 0, 0, 0, np.array(request.prompt_ids), samples))
    return groups


def bare_vllm(llm: object, batch: list[Request]) -> None:
    """What `LLM.generate` does, on the adapter's own engine, asking for no log-probabilities."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    common = {"ignore_eos": True, "detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
    for request in batch:
        for seed in request.seeds:
            prompt = {"type": "token", "prompt_token_ids": request.prompt_ids}
            llm.add_request(str(seed), prompt, SamplingParams(seed=seed, max_tokens=NEW, **common))
    while llm.has_unfinished_requests():
        llm.step()


def join_a_cell_of_one(device: Device, resources: ExitStack) -> None:
    """Make torch's default group as a job of one rank does, for DeepSpeed. vLLM will end it."""
    # MPI starts as these are imported.
    os.environ.update(ONE_HOST)
    from rankshift.comm.tensor_group import TensorGroup
    from rankshift.comm.world import World

    world = resources.enter_context(closing(World()))
    tensors = resources.enter_context(closing(TensorGroup(world, device, timeout_s=600)))
    tensors.make_default([0])


def main(resources: ExitStack) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    (device := Device()).configure(threads=1, reproducible=False)
    join_a_cell_of_one(device, resources)
    folder, numbers = locate(args.model), count(1)
    base = {
        "output": "-",
        "steps": 1,
        "model": {"name": args.model},
        "data": {"path": "-"},
        "rewards": "-",
    }

    def build(make: Callable, override: str) -> object:
        model = Model(folder, device.dtype("auto"), device, serves_both_roles=False)
        return model, make(
            rankshift.load_config(base, [override, "rollout.prompts_per_step=2"]), model
        )

    def sampler(config: rankshift.Config, model: Model) -> object:
        return pkgutil.resolve_name(config.rollout.traits.adapter)(
            model, config.rollout, frozenset(), 0.4
        )

    def trainer(config: rankshift.Config, model: Model) -> object:
        shards = ShardGroup(["here"], device=device.wire)
        return Trainer(model, config, {}, TrainingSetup(), None, shards)

    model, plain = build(sampler, "rollout.engine=torch")
    flat = torch.zeros(model.layout.elements, dtype=model.module.dtype)
    model.read_pretrained(slice(0, len(flat)), flat)
    vllm = resources.enter_context(closing(build(sampler, "rollout.engine=vllm")[1]))
    trainers = {
        f"{n} trainer": build(trainer, f"train.backend={n}")[1] for n in ("torch", "deepspeed")
    }
    resources.callback(trainers["deepspeed trainer"].sleep)

    def switch(engine: object) -> None:
        engine.sleep()
        engine.load(Weights(next(numbers), flat, model.layout))

    everyone = {"torch engine": plain, "vLLM adapter": vllm} | trainers
    switch_s = medians({n: lambda e=e: switch(e) for n, e in everyone.items()}, args.repeats)
    groups = generate(plain, requests())
    for sample in (sample for group in groups for sample in group.samples):
        sample.reward = random.random()
    passes = [Pass(list(pieces_of(group, Algorithm(), 4096, shares=True))) for group in groups]
    work = {
        "torch engine": lambda: generate(plain, requests()),
        "vLLM adapter": lambda: generate(vllm, requests()),
        "bare vLLM": lambda: bare_vllm(vllm.llm, requests()),
        **{name: lambda t=t: t.accumulate(passes) for name, t in trainers.items()},
    }
    work_s = medians(work, args.repeats)
    print(f"measured on {device.name}, medians of {args.repeats}")
    print(f"{'':20}{'tokens/s':>10}{'switch s':>10}")
    for name, seconds in work_s.items():
        switching = f"{switch_s[name]:10.3f}" if name in switch_s else ""
        print(f"{name:20}{GROUPS * SAMPLES * NEW / seconds:10.1f}{switching}")
    print(f"the adapter reaches {work_s['bare vLLM'] / work_s['vLLM adapter']:.2f}x of bare vLLM")


if __name__ == "__main__":
    with ExitStack() as stack:
        main(stack)
