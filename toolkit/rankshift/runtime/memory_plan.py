"""GPU and host bytes by part, from the model's config and without its weights.

A part marked ~ is an estimate that depends on the data. Only the exact parts can get a run refused.
"""

import logging
import math
from dataclasses import dataclass

from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.host import gib
from rankshift.models.shape import PROMPT_TOKENS, Shape
from rankshift.offload.pipeline import DEVICE_STAGING_SUBGROUPS
from rankshift.offload.subgroups import auto_size
from rankshift.train.logprobs import LOGITS_PER_CHUNK

log = logging.getLogger("rankshift")
Parts = dict[str, float]

# Estimates of a rank's interpreter and libraries. benchmarks/memory_plan.py checks their total.
_LIBRARY_BYTES = {"torch": 0.45 * 2**30, "vllm": 0.5 * 2**30, "deepspeed": 0.1 * 2**30}


@dataclass(frozen=True)
class Machine:
    """Sizes that are not known are not checked."""

    workers: int
    nodes: int
    has_gpus: bool
    gpu_bytes: float | None = None
    host_bytes: float | None = None
    shared_bytes: float | None = None


def _check(place: str, parts: Parts, limit: float | None, remedy: str) -> None:
    exact = sum(size for name, size in parts.items() if not name.endswith("~"))
    if limit and exact > limit:
        raise InputError(f"{place} needs at least {gib(exact)}, and has {gib(limit)}. {remedy}.")
    if limit and (total := sum(parts.values())) > limit:
        log.warning(
            f"{place} may need {gib(total)}, and has {gib(limit)}. If it runs out, lower "
            "train.micro_batch_tokens or rollout.max_sequences."
        )


class MemoryPlan:
    def __init__(self, config: Config, shape: Shape, machine: Machine) -> None:
        self._config, self._shape, self._machine = config, shape, machine
        dtype = config.model.dtype
        self._width = 2 if dtype == "bfloat16" or (dtype == "auto" and machine.has_gpus) else 4
        self._is_sharded = config.train.backend == "deepspeed"
        self._trained = shape.adapter or shape.parameters
        self.team = self._smallest_team()
        self.trainer, self.sampler = self._trainer(self.team), self._sampler()
        self.host = self._host()

    def lines(self) -> list[str]:
        places = {"host, each node": self.host}
        if self._machine.has_gpus:
            team = f", one of {self.team}" if self._is_sharded else ""
            places = {f"trainer GPU{team}": self.trainer, "rollout GPU": self.sampler} | places
        return [f"memory plan in GiB, for {self._shape.parameters / 1e6:,.0f}M parameters"] + [
            f"  {place}: {sum(parts.values()) / 2**30:.1f} = "
            + " + ".join(f"{name} {size / 2**30:.1f}" for name, size in parts.items())
            for place, parts in places.items()
        ]

    def check(self) -> None:
        """Refuse what cannot fit, and warn of what may not."""
        machine, store = self._machine, {"weights": self.host["weight store"]}
        sharding = "Use more trainers" if self._is_sharded else "Use train.backend=deepspeed"
        spreading = "Use more nodes or memory, or a lower rollout.lag"
        _check("a rollout GPU", self.sampler, machine.gpu_bytes, "Use a smaller model")
        _check("a trainer's GPU", self.trainer, machine.gpu_bytes, sharding)
        _check("each node", self.host, machine.host_bytes, spreading)
        # A rank that has a node to itself shares nothing.
        if machine.workers > machine.nodes:
            _check("/dev/shm", store, machine.shared_bytes, "Enlarge it, or lower rollout.lag")

    def _smallest_team(self) -> int:
        ranks, workers, limit = self._config.ranks, self._machine.workers, self._machine.gpu_bytes
        if ranks.policy != "elastic":
            named = {"static": [ranks.trainers], "scripted": ranks.script}.get(ranks.policy)
            return min(filter(None, named or [workers]))
        sizes = range(1, workers + 1)
        fitting = (n for n in sizes if not limit or sum(self._trainer(n).values()) <= 0.9 * limit)
        return next(fitting, workers)

    def _staging(self) -> Parts:
        offload = self._config.offload
        size = offload.subgroup_size
        size = auto_size(self._trained) if size == "auto" else size
        count = DEVICE_STAGING_SUBGROUPS if offload.gpu_fraction else 1
        return {"update buffers": 4 * size * count} if self._machine.has_gpus else {}

    def _trainer(self, team: int) -> Parts:
        config, shape, width = self._config, self._shape, self._width
        parts: Parts = {
            "weights": width * (shape.parameters + shape.adapter),
            "gradient sum": (8 if config.reproducible else 4) * self._trained,
        }
        if (
            config.train.kl_coef
            and self._machine.has_gpus
            and not (shape.adapter or self._is_sharded)
        ):
            parts["reference"] = width * shape.parameters
        if self._is_sharded:
            parts = {name: size / team for name, size in parts.items()}
            # The largest layer's weights and gradient, and the gradient in fp32 as it is reduced.
            parts["gathered layers~"] = (2 * width + 8) * shape.largest_parameter
        rollout = config.rollout
        groups = max(
            1, rollout.prompts_per_step // (team if self._is_sharded else 4 * self._machine.workers)
        )
        group_tokens = PROMPT_TOKENS + rollout.samples_per_prompt * rollout.max_new_tokens
        tokens = min(config.train.micro_batch_tokens, groups * group_tokens)
        layer = 12 * shape.hidden + 4 * shape.mlp
        recomputes = config.train.activation_checkpointing
        kept = shape.layers * shape.hidden + layer if recomputes else shape.layers * layer
        logits = min(LOGITS_PER_CHUNK, tokens * shape.vocabulary)
        return parts | {"activations~": width * tokens * kept + 8 * logits} | self._staging()

    def _sampler(self) -> Parts:
        rollout, shape, machine = self._config.rollout, self._shape, self._machine
        weights = self._width * shape.parameters
        cache: float = self._width * shape.cache_values * shape.cache_tokens(rollout)
        if rollout.engine == "vllm" and not machine.has_gpus:
            cache = shape.cpu_cache_bytes(self._width, rollout)
        elif rollout.engine == "vllm" and machine.gpu_bytes:
            cache = max(0, rollout.gpu_share * machine.gpu_bytes - weights)
        return {"weights": weights, "keys and values~": cache} | self._staging()

    def _host(self) -> Parts:
        config, machine, parameters = self._config, self._machine, self._trained
        ranks = math.ceil(machine.workers / machine.nodes)
        versions = min(config.rollout.lag, config.steps) + 1
        base = self._shape.parameters if config.keeps_pretrained else 0
        libraries = {"torch", config.rollout.engine, config.train.backend}
        parts: Parts = {
            "optimizer state": (16 if machine.has_gpus else 12)
            * parameters
            * ranks
            / machine.workers,
            "weight store": self._width * (parameters * versions + base),
            "libraries~": ranks * sum(_LIBRARY_BYTES[name] for name in libraries),
        }
        if machine.has_gpus:
            if not self._is_sharded and config.ranks.policy in ("elastic", "scripted"):
                parts["parked gradients~"] = ranks * self.trainer["gradient sum"]
            return parts
        # On a CPU the `torch` engines read the store, and a rank keeps the most that it has used.
        trainer = sum(self.trainer.values()) - (0 if self._is_sharded else self.trainer["weights"])
        sampler = self.sampler["keys and values~"]
        if config.rollout.engine == "vllm":
            sampler += self.sampler["weights"]
        return parts | {"engines~": ranks * (trainer + sampler)}
