"""The interleaved update on one GPU, beside DeepSpeed's offload where that is installed.

The model is a Llama with random bf16 weights, so nothing is downloaded. Each contender runs in a
process of its own. Without a GPU, `--model tiny` only checks that the script works.
"""

import argparse
import importlib.util
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median
from typing import Any

# Hidden size, MLP size, layers and attention heads.
MODELS = {
    "tiny": (64, 128, 2, 2),
    "1B": (2048, 5632, 18, 16),
    "3B": (3072, 8192, 25, 24),
    "7B": (4096, 11008, 32, 32),
}
VOCABULARY, RATE, WARM_UP_STEPS = 32_000, 1e-4, 3
OURS = {
    "all CPU": (0, 0),
    **{f"fraction {fraction}": (fraction, 0) for fraction in (0.25, 0.5, 0.75)},
    "all GPU": (1, 0),
    "auto, no residents": ("auto", 0),
    "auto": ("auto", "auto"),
}
# The share of the state that DeepSpeed offloads, and whether it gets our adapter.
DEEPSPEED = {
    "ZeRO-3 offload": (1.0, False),
    "ZeRO-3 Twin-Flow 0.5": (0.5, False),
    "ZeRO-3 with the adapter": (1.0, True),
}
Loop = tuple[Callable[..., Any], Callable[[Any], None], Callable[[], None]]


def our_loop(model: Any, contender: str, micro_batches: int) -> Loop:
    from rankshift.offload import InterleavedAdamW

    fraction, residents = OURS[contender]
    optimizer = InterleavedAdamW(
        model.parameters(), RATE, gpu_fraction=fraction, residents=residents
    )

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return model, lambda loss: (loss / micro_batches).backward(), update


def deepspeed_loop(model: Any, contender: str, micro_batches: int) -> Loop:
    import deepspeed
    import torch

    from rankshift.offload import interleave_deepspeed

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    ratio, adapted = DEEPSPEED[contender]
    offload = {"device": "cpu", "pin_memory": torch.cuda.is_available(), "ratio": ratio}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": 0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": RATE, "weight_decay": 0.01}},
        "zero_optimization": {"stage": 3, "sub_group_size": 10**8, "offload_optimizer": offload},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    if adapted:
        interleave_deepspeed(engine)

    def backward(loss: Any) -> None:
        engine.backward(loss)
        if not engine.is_gradient_accumulation_boundary():
            engine.step()

    return engine, backward, engine.step


def run_one(contender: str, micro_batches: int, args: argparse.Namespace) -> dict[str, Any]:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda:0" if has_gpu else "cpu")

    def now() -> float:
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    torch.manual_seed(0)
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = LlamaConfig(vocab_size=VOCABULARY, **dict(zip(names, MODELS[args.model], strict=True)))
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        batches = torch.randint(VOCABULARY, (micro_batches, 1, args.tokens))
    loop = our_loop if contender in OURS else deepspeed_loop
    forward, backward, update = loop(model, contender, micro_batches)
    times = []
    for _ in range(WARM_UP_STEPS + args.steps):
        began = now()
        for ids in batches:
            backward(loss := forward(input_ids=ids, labels=ids, use_cache=False).loss)
        middle = now()
        update()
        times.append((now() - middle, now() - began))
    update_s, iteration_s = map(median, zip(*times[WARM_UP_STEPS:], strict=True))
    return {
        "device": torch.cuda.get_device_name() if has_gpu else "no GPU",
        "update_s": update_s,
        "iteration_s": iteration_s,
        "gpu_gib": torch.cuda.max_memory_allocated() / 2**30 if has_gpu else 0,
        "host_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "loss": loss.item(),
    }


def compare(contenders: list[str], micro_batches: int) -> None:
    baseline = None
    for contender in contenders:
        with tempfile.NamedTemporaryFile("r") as file:
            command = [sys.executable, *sys.argv, "--one", contender, str(micro_batches), file.name]
            if (child := subprocess.run(command, capture_output=True, text=True)).returncode:
                print(f"{contender:25}failed: {(child.stderr.splitlines() or ['killed'])[-1]}")
                continue
            run = json.load(file)
        if baseline is None:
            baseline = run
            print(f"\nmeasured on {run['device']}, {micro_batches} micro-batches a step")
            print(
                f"{'':25}{'update s':>16}{'iteration s':>16}  GPU GiB  host GiB     loss  baseline"
            )
        times = (f"{run[k]:9.3f}{baseline[k] / run[k]:6.2f}x" for k in ("update_s", "iteration_s"))
        print(
            f"{contender:25}{''.join(times)}{run['gpu_gib']:9.1f}{run['host_gib']:10.1f}"
            f"{run['loss']:9.4f}{baseline['loss']:10.4f}",
            flush=True,
        )


def main() -> None:
    everyone = [*OURS, *(DEEPSPEED if importlib.util.find_spec("deepspeed") else ())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="1B")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=1024, help="in a micro-batch")
    parser.add_argument("--steps", type=int, default=3, help="timed, after a warm-up")
    parser.add_argument(
        "--contenders", nargs="+", choices=everyone, default=everyone, help="the baseline first"
    )
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        with open(args.one[2], "w") as file:
            json.dump(run_one(args.one[0], int(args.one[1]), args), file)
        return
    for micro_batches in args.micro_batches:
        compare(args.contenders, micro_batches)


if __name__ == "__main__":
    main()
