"""Training, activations on the host, decoding, the update and a switch, each beside its baseline.

`gpu_check.py` runs these. The weights are random, so nothing is downloaded.
"""

import itertools
import random
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

import rankshift
from measure import medians
from rankshift.algorithm.presets import Algorithm
from rankshift.comm.shard_group import ShardGroup
from rankshift.config import RolloutConfig
from rankshift.device import Device
from rankshift.engines.engine import Request
from rankshift.engines.torch_engine import TorchEngine
from rankshift.models.files import ModelFiles
from rankshift.models.module import Model
from rankshift.models.weights import Weights
from rankshift.offload import InterleavedAdamW
from rankshift.offload.accelerator import accelerator_for
from rankshift.offload.performance import Traffic
from rankshift.offload.subgroups import auto_size, states_of
from rankshift.offload.updater import Updater
from rankshift.samples.group import Group
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import TokenSequence
from rankshift.samples.task import sample_seeds
from rankshift.train.batching import Example, Piece, pieces_of
from rankshift.train.cut import Pass
from rankshift.train.logprobs import LogprobOptions, completion_logprobs
from rankshift.train.setup import TrainingSetup
from rankshift.train.trainer import Trainer

# Dense bf16, by the makers' data sheets. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "NVL": 835, "H100": 989, "H200": 989, "A100": 312}
PROMPT, SAMPLES, GROUPS, WINDOWS, REPEATS = 16, 8, 4, 8, 3
MOST_DEVIATION = 0.3
READING = LogprobOptions(temperature=1.0)


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    heads: int
    head_size: int
    vocabulary: int
    tokens: int
    """In a sample, with its prompt."""

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": 3 * self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads // 2,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": True,
        }

    def save(self, folder: Path) -> Path:
        config = Qwen3Config(**self.settings)
        with torch.device("cuda" if torch.backends.cuda.is_built() else "cpu"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        return folder


SIZES = {"Qwen3-1.7B": Size(28, 2048, 16, 128, 151_936, 4000), "tiny": Size(2, 32, 4, 8, 512, 48)}


def versus(seconds: dict[str, float], target: float, deviation: float) -> dict[str, Any]:
    """The first is ours, and the second the baseline. A wrong result has no speed."""
    if not deviation < MOST_DEVIATION:
        raise ValueError(f"the result is wrong: it deviates from the baseline's by {deviation:.2f}")
    ours, baseline = seconds.values()
    speed_up = baseline / ours
    return {"seconds": seconds, "speed_up": speed_up, "target": target, "deviation": deviation}


def deviation_of(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The mean error over the expected values' spread. Unrelated values give about 1."""
    expected = expected.float().cpu()
    return ((found.float().cpu() - expected).abs().mean() / expected.std()).item()


@torch.no_grad()
def plain_logprobs(plain: Any, prompt: list[int], completion: list[int]) -> torch.Tensor:
    ids = torch.tensor([prompt + completion], device=plain.device)
    logits = plain(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(dim=1).gather(1, ids[0, len(prompt) :, None])[:, 0]


class Bench:
    def __init__(self, size: Size, folder: Path) -> None:
        self.size, self.folder, self.device = size, folder, Device()
        self.device.configure(torch.get_num_threads(), reproducible=False)
        # Samples in a pass, for both sides. With more, transformers' logits would not fit.
        self.batch = 2 if self.device.memory_bytes > 70e9 else 1

    def ours(self, checkpointing: Any = False) -> tuple[Model, Trainer, Weights]:
        model = Model(ModelFiles(self.folder), torch.bfloat16, self.device)
        flat = torch.zeros(model.layout.elements, dtype=torch.bfloat16, pin_memory=True)
        model.read_pretrained(slice(0, len(flat)), flat)
        model.load(weights := Weights(0, flat, model.layout))
        unused = {"output": "-", "steps": 1, "model": {"name": "-"}, "data": {"path": "-"}}
        config = rankshift.load_config(unused | {"rewards": "-"})
        setup = TrainingSetup(activation_checkpointing=checkpointing)
        trainer = Trainer(model, config, {}, setup, None, ShardGroup())
        trainer.load(weights)
        return model, trainer, weights

    def passes(self, group: Group) -> list[Pass]:
        pieces = pieces_of(group, Algorithm(), self.batch * self.size.tokens, shares=True)
        return [Pass([piece]) for piece in pieces]

    def plain(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.bfloat16).cuda()

    def ids(self, count: int) -> list[int]:
        return random.choices(range(self.size.vocabulary), k=count)

    def group(self, samples: int) -> Group:
        length = self.size.tokens - PROMPT
        logprobs = [-np.log(self.size.vocabulary)] * length
        sequences = [TokenSequence.sampled(self.ids(length), logprobs) for _ in range(samples)]
        each = [Sample([sequence], reward=float(n)) for n, sequence in enumerate(sequences)]
        return Group(0, 0, 0, 0, np.array(self.ids(PROMPT)), each)

    def training(self) -> dict[str, Any]:
        """Forward and backward. The prompt is too short for sharing it to count."""
        (model, trainer, _), plain, group = self.ours(), self.plain(), self.group(SAMPLES)
        rows = model.tensor(np.stack([np.append(group.prompt_ids, s.ids) for s in group.sequences]))

        def baseline() -> None:
            # Its shapes repeat, so it gains from the cuDNN attention that rankshift turns off.
            torch.backends.cuda.enable_cudnn_sdp(True)
            for ids in rows.split(self.batch):
                plain(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            torch.backends.cuda.enable_cudnn_sdp(False)

        passes = self.passes(group)
        work = {"rankshift": lambda: trainer.accumulate(passes), "transformers": baseline}
        seconds, size = medians(work, REPEATS), self.size
        # Without the logits that are computed twice, and with half of the attention's square.
        attention = size.layers * size.heads * size.head_size * size.tokens
        tflops = (
            6 * (model.layout.elements + attention) * rows.numel() / seconds["rankshift"] / 1e12
        )
        peak = next((n for name, n in PEAK_TFLOPS.items() if name in self.device.name), None)
        sequence = group.sequences[0]
        piece = Piece(group.prompt_ids, [Example(sequence, 1.0, len(sequence))])
        with torch.no_grad():
            found = completion_logprobs(model, [piece], READING)
        expected = plain_logprobs(plain, group.prompt_ids.tolist(), sequence.ids.tolist())
        return versus(seconds, 1.5, deviation_of(found[:, 0], expected)) | {
            "flash": model.has_flash,
            "tflops": tflops,
            "share_of_peak": peak and tflops / peak,
            "share_of_peak_target": 0.4,
        }

    def host_activations(self) -> dict[str, Any]:
        """One sample of four times the usual length, with the layers' inputs on the host or not."""
        length = 4 * self.size.tokens - PROMPT
        logprobs = [-np.log(self.size.vocabulary)] * length
        sequence = TokenSequence.sampled(self.ids(length), logprobs)
        piece = Piece(np.array(self.ids(PROMPT)), [Example(sequence, 1.0, length)])
        trainers = {"on the host": self.ours("host")[1], "on the GPU": self.ours(True)[1]}
        work = {name: partial(each.accumulate, [Pass([piece])]) for name, each in trainers.items()}
        seconds = medians(work, REPEATS)
        sums = [each.gradient(slice(0, 2**14)) for each in trainers.values()]
        return versus(seconds, 1 / 1.1, deviation_of(*sums)) | {"tokens": piece.tokens()}

    def decoding(self) -> dict[str, Any]:
        """`generate` takes minutes, so each side runs once, and is timed in windows of tokens."""
        prompts, new = [self.ids(PROMPT) for _ in range(GROUPS)], self.size.tokens - PROMPT
        model, ours, theirs = self.ours()[0], [], []
        engine = TorchEngine(model, RolloutConfig(), frozenset())
        for number, prompt in enumerate(prompts):
            engine.add(Request((0, number), prompt, sample_seeds(0, (0, number), SAMPLES), new))
        samples = {}
        while engine.is_busy:
            finished, work = engine.step()
            samples.update(finished)
            steps = work.decode_steps
            ours += [time.perf_counter()] * (steps or not ours)

        def note_time(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            theirs.append(time.perf_counter())
            return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

        ids = model.tensor(prompts).repeat(SAMPLES, 1)
        plain = self.plain()
        plain.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            top_k=0,
            max_new_tokens=new,
            stopping_criteria=[note_time],
        )

        def a_step(times: list[float]) -> float:
            """The edges lie between two bursts."""
            burst = self.device.pace.burst
            window = max(1, (new - 1) // WINDOWS // burst) * burst
            return median(np.diff(times[::window])) / window

        seconds = {"rankshift": a_step(ours), "generate": a_step(theirs)}
        last = samples[(0, GROUPS - 1), SAMPLES - 1]
        expected = plain_logprobs(plain, prompts[-1], last.ids)
        deviation = deviation_of(torch.tensor(last.logprobs), expected)
        return versus(seconds, 3.0, deviation) | {"rows": len(ids)}

    def update(self) -> dict[str, Any]:
        """Without residents, which would leave the host nothing to do at this size."""
        parameters = list(self.plain().parameters())
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizers = {
            name: InterleavedAdamW(parameters, 1e-6, gpu_fraction=fraction, residents=0)
            for name, fraction in (("interleaved", "auto"), ("all on the CPU", 0))
        }
        seconds = medians({name: each.step for name, each in optimizers.items()}, 2 * REPEATS + 1)
        largest = max(parameters, key=torch.numel)
        moments = [each.state[largest]["exp_avg"] for each in optimizers.values()]
        fraction = optimizers["interleaved"].gpu_fraction
        return versus(seconds, 1.75, deviation_of(*moments)) | {"gpu_fraction": fraction}

    def switch(self) -> dict[str, Any]:
        """A trainer becomes a sampler of another version: after an update, and in mid-step.

        Its whole share of the optimizer, as one of 8 ranks, is resident and must leave.
        """
        model, trainer, weights = self.ours()
        engine, group = TorchEngine(model, RolloutConfig(), frozenset()), self.group(2)
        versions, seconds = itertools.count(1), {}
        size = auto_size(elements := model.layout.elements)
        updater = Updater(accelerator_for(self.device.torch), size, 1, residents=elements)
        states = states_of(updater.memory.arena([elements // 8] * 3), size, 0)
        for name in ("seconds", "seconds_with_a_gradient_to_park") * (REPEATS + 1):
            trainer.load(weights)
            trainer.accumulate(self.passes(group))
            if name == "seconds":
                trainer.finish_step()
            updater.place(states, Traffic("in place"))
            torch.cuda.synchronize()
            began = time.perf_counter()
            updater.swap_out()
            trainer.sleep()
            engine.load(Weights(next(versions), weights.flat, weights.layout))
            seconds.setdefault(name, []).append(time.perf_counter() - began)
            trainer.finish_step()
        return {name: median(times[1:]) for name, times in seconds.items()} | {"target": 0.5}
