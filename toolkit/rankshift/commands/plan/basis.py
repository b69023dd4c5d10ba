"""What a plan's times rest on: a GPU's data sheet, and any measurements that correct it."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import Any

from transformers import Qwen3Config

from rankshift.commands.plan.inputs import find_shape
from rankshift.config import Config
from rankshift.config.gpus import Gpu, find_gpu
from rankshift.config.loading import validate
from rankshift.errors import InputError
from rankshift.models.shape import Shape
from rankshift.preflight.memory_parts import Machine, weight_bytes
from rankshift.preflight.memory_plan import MemoryPlan
from rankshift.simulate import calibration
from rankshift.simulate.cpu_rates import measure_cpu
from rankshift.simulate.estimate import Estimate, Seconds
from rankshift.simulate.scenario import Scenario
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder
from rankshift.train.batching import count_pairs
from rankshift.train.setup import TrainingSetup

CPU = "cpu"
# Each kind of work that a measurement can correct, and how the names of its costs begin.
_KINDS = {
    "generating": ("prompt_", "decode_"),
    "training": ("train_",),
    "the update": ("update",),
    "a switch of role": ("switch",),
}
# The model and the work of benchmarks/gpu_speed.py.
CHECKED_SIZE = "Qwen3-1.7B"
CHECKED_MODEL: dict[str, Any] = {
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
}
CHECKED_SAMPLES = 8
CHECKED_TOKENS = 4000


@dataclass(frozen=True)
class Basis:
    name: str
    gpu: Gpu
    source: str = ""
    """Where the factors were measured."""
    factors: dict[str, float] = field(default_factory=dict)
    """For each kind of work that was measured, its time over the estimate's."""

    def corrected(self, costs: Seconds) -> Seconds:
        costs = dict(costs)
        for kind, factor in self.factors.items():
            for name in _costs_of(kind, costs):
                costs[name] *= factor
        return costs

    def machine(self, config: Config, workers: int, nodes: int) -> Machine:
        """Describe the nodes, with no more memory than the config allows for."""
        slurm = config.slurm
        if not slurm.gpus_per_node:
            return Machine(workers, nodes, False, host_bytes=slurm.mem_bytes)
        gpu_bytes = 2**30 * self.memory_gib(config)
        unified_bytes = slurm.gpus_per_node * gpu_bytes if self.gpu.shares_memory else None
        return Machine(workers, nodes, True, gpu_bytes, slurm.mem_bytes, None, unified_bytes)

    def memory_gib(self, config: Config) -> float:
        return min(self.gpu.memory_gib, config.slurm.gpu_memory_gib or self.gpu.memory_gib)


def _costs_of(kind: str, costs: Seconds) -> list[str]:
    return [name for name in costs if name.startswith(_KINDS[kind])]


def find_basis(config: Config, name: str | None, measured: Path | None) -> Basis:
    """Find the GPU that is named, or else the config's, and read what was `measured` on it."""
    has_gpus = config.slurm.gpus_per_node > 0
    name = name or (config.slurm.gpu if has_gpus else CPU)
    if not name:
        raise InputError("name a GPU, as in --gpu h100, or a slurm.site that has one.")
    if name == CPU:
        threads = 1 if config.ranks.threads == "auto" else config.ranks.threads
        basis = Basis(name, measure_cpu(threads, weight_bytes(config, has_gpus=False)))
    else:
        basis = Basis(name, find_gpu(name))
    if basis.gpu.is_cpu and has_gpus:
        raise InputError(f"--gpu {name} plans a job without GPUs. Set slurm.gpus_per_node=0.")
    if not (basis.gpu.is_cpu or has_gpus):
        raise InputError(
            f"--gpu is {name}, and slurm.gpus_per_node is 0. Set that or, if the figures are a "
            "CPU's, add `is_cpu: true` to them."
        )
    if measured is None:
        return basis
    if measured.is_dir():
        return _with_a_run(basis, config, RunFolder.existing(measured))
    return _with_the_gpu_check(basis, config, measured)


def _with_a_run(basis: Basis, planned: Config, folder: RunFolder) -> Basis:
    """Compare what a finished run's work took with what would have been estimated for it."""
    fitted = validate(Scenario, calibration.scenario_of(folder), ())
    manifest = folder.read_manifest() or {}
    hardware = manifest["hardware"]
    has_gpus = hardware["device"] != CPU
    if has_gpus != bool(planned.slurm.gpus_per_node):
        raise InputError(
            f"--measured: {folder.root} ran on {hardware['device']}, and the plan is for "
            f"{basis.name}."
        )
    groups = [group for step in calibration.steps_of(folder) for group in step]
    if not groups:
        raise InputError(f"--measured: {folder.root} has no samples that it has trained on.")
    config = folder.read_config()
    _, shape = find_shape(config, manifest.get("image_tokens", 0))
    machine = basis.machine(planned, hardware["workers"], hardware["nodes"])
    setup = replace(MemoryPlan(config, shape, machine).setup, shards=fitted.shards)
    prompt_tokens = mean(group.prompt_tokens for group in groups)
    estimate = Estimate(shape, basis.gpu, fitted.weight_bytes)
    costs = estimate.costs(config, setup, machine.workers, machine.nodes, prompt_tokens)
    estimated = validate(Scenario, fitted.model_dump() | {"costs": costs}, ())

    work = calibration.work_of(folder)
    pairs = sum(count_pairs(group.prompt_tokens, group.lengths) for group in groups)
    tokens = sum(sum(group.lengths) for group in groups)
    work["train_pair"] = work["train_completion_token"] * pairs / tokens

    def seconds(scenario: Scenario) -> Seconds:
        each = scenario.costs.model_dump()
        found = {}
        for kind in ("generating", "training"):
            found[kind] = sum(each[name] * work[name] for name in _costs_of(kind, work))
        found["the update"] = scenario.update_s(machine.workers, machine.workers)
        return found | {"a switch of role": scenario.costs.switch}

    source = f"the run {folder.root}, on {hardware['device']}"
    is_same_engine = config.rollout.engine == planned.rollout.engine
    factors = _factors(seconds(fitted), seconds(estimated), is_same_engine)
    return replace(basis, source=source, factors=factors)


def _with_the_gpu_check(basis: Basis, planned: Config, path: Path) -> Basis:
    """Compare the times that `make test-gpu` has written with their estimates."""
    not_a_check = f"--measured: {path} is neither a run folder nor a result of `make test-gpu`"
    if not path.is_file():
        raise InputError(f"{not_a_check}.")
    found = files.read_json(path)
    if not isinstance(found, dict) or found.get("size") != CHECKED_SIZE:
        raise InputError(f"{not_a_check} at the size {CHECKED_SIZE}.")
    if not planned.slurm.gpus_per_node:
        raise InputError(f"--measured: {path} is of a GPU, and slurm.gpus_per_node is 0.")
    measured = {
        "generating": _figure(found, "decoding", "seconds", "rankshift"),
        "training": _figure(found, "training", "seconds", "rankshift"),
        "the update": _figure(found, "update", "seconds", "interleaved"),
        "a switch of role": _figure(found, "switch", "seconds"),
    }
    estimated = _estimate_the_gpu_check(basis.gpu, _figure(found, "decoding", "rows"))
    factors = _factors(measured, estimated, not planned.rollout.traits.extra)
    if not factors:
        raise InputError(f"--measured: {path} has no time that bears on this config.")
    return replace(basis, source=f"{path}, on {found.get('device')}", factors=factors)


def _figure(found: Any, *keys: str) -> float:
    """Look up a figure. It is 0 where that part of the check has failed."""
    for key in keys:
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, int | float) and 0 < found < 1e6 else 0.0


def _estimate_the_gpu_check(gpu: Gpu, rows: float) -> Seconds:
    with tempfile.TemporaryDirectory() as folder:
        Qwen3Config(**CHECKED_MODEL).save_pretrained(folder)
        shape = Shape.read(Path(folder))
    estimate = Estimate(shape, gpu)
    decoding = estimate.generating(1, 0)
    row_s = decoding["decode_row"] + decoding["decode_context_token"] * CHECKED_TOKENS / 2
    training = estimate.training(TrainingSetup(), 1)
    sample_s = training["train_completion_token"] * CHECKED_TOKENS
    sample_s += training["train_pair"] * count_pairs(0, [CHECKED_TOKENS])
    return {
        "generating": decoding["decode_step"] + rows * row_s,
        # Two samples share a pass.
        "training": CHECKED_SAMPLES * (sample_s + training["train_pass"] / 2),
        "the update": estimate.adamw_s * shape.parameters,
        "a switch of role": estimate.switch_s(1, wakes=False),
    }


def _factors(measured: Seconds, estimated: Seconds, is_same_engine: bool) -> dict[str, float]:
    """Divide each time by its estimate. One rollout engine's times say nothing of another's."""
    kinds = _KINDS if is_same_engine else ("training", "the update")
    known = [kind for kind in kinds if measured[kind] and estimated[kind]]
    return {kind: measured[kind] / estimated[kind] for kind in known}
