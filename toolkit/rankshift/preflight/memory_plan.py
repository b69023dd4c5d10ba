"""GPU and host bytes by part, from the model's config and without its weights.

A part marked ~ is an estimate that depends on the data. Only the exact parts can get a run refused.
"""

import math
from dataclasses import dataclass

from rankshift.config import Config
from rankshift.device import logits_per_chunk
from rankshift.errors import InputError
from rankshift.host import gib
from rankshift.models.shape import Shape, zero3_bucket
from rankshift.offload.pipeline import RING
from rankshift.offload.subgroups import IN_FLIGHT, auto_size
from rankshift.preflight import live_processes
from rankshift.preflight.activations import Activations
from rankshift.printing import log

Parts = dict[str, float]

# An estimate of a rank's interpreter and torch. benchmarks/memory_plan.py checks the total.
_RANK_GIB = 0.45
# An allowance that no one has measured: the context, NCCL's buffers and the allocator's gaps.
ALLOWANCE, _CUDA_GIB = "CUDA and NCCL~", 4
_USUAL_GPU_BYTES = 79 * 2**30
# The share of a GPU that a trainer may plan to fill.
_FULL = 0.95
# A checkpoint that needs a faster file system than this may not fit the time-limit warning.
_WRITE_BYTES_PER_S = 1e9


@dataclass(frozen=True)
class Machine:
    """Sizes that are not known are not checked."""

    workers: int
    nodes: int
    has_gpus: bool
    gpu_bytes: float | None = None
    host_bytes: float | None = None
    shared_bytes: float | None = None
    unified_bytes: float | None = None
    """A node's memory, where its host and its GPUs have one between them."""

    @property
    def ranks_per_node(self) -> int:
        return math.ceil(self.workers / self.nodes)


def weight_bytes(config: Config, has_gpus: bool) -> int:
    dtype = config.model.dtype
    return 2 if dtype == "bfloat16" or (dtype == "auto" and has_gpus) else 4


def checkpoint_bytes(config: Config, shape: Shape, width: int) -> int:
    """Masters and two moments in fp32, and the older versions that are still sampled from."""
    return (shape.adapter or shape.parameters) * (12 + width * (config.versions_kept - 1))


def _exact(parts: Parts) -> float:
    return sum(size for name, size in parts.items() if not name.endswith("~"))


def _check(place: str, parts: Parts, limit: float | None, remedy: str, lower: str = "") -> None:
    exact = _exact(parts)
    if limit and exact > limit:
        raise InputError(f"{place} needs at least {gib(exact)}, and has {gib(limit)}. {remedy}.")
    if limit and (total := sum(parts.values())) > limit:
        log.warning(
            f"{place} may need {gib(total)}, and has {gib(limit)}. If it runs out, lower "
            f"{lower or 'train.micro_batch_tokens or rollout.max_sequences'}."
        )


class MemoryPlan:
    def __init__(
        self, config: Config, shape: Shape, machine: Machine, environments: int = 0
    ) -> None:
        """`environments` is how many are live at once, in the whole job."""
        self._config, self._shape, self._machine = config, shape, machine
        self._environments = environments
        self._width = weight_bytes(config, machine.has_gpus)
        self._sum_width = 8 if config.reproducible else 4
        self._is_sharded = config.train.traits.is_sharded
        self._reserves = config.rollout.traits.reserves_memory
        self._cell = config.rollout.tensor_parallel
        self._trained = shape.adapter or shape.parameters
        size = config.offload.subgroup_size
        self._subgroup = auto_size(self._trained) if size == "auto" else size
        self._gpu_bytes = machine.gpu_bytes or _USUAL_GPU_BYTES
        # Ranks that share a GPU each get an equal part.
        self._limit = machine.gpu_bytes and machine.gpu_bytes / config.ranks.per_gpu
        chunk = logits_per_chunk(self._gpu_bytes if machine.has_gpus else None)
        self._activations = Activations(config, shape, self._width, chunk, machine.has_gpus)
        self.host_sum_fraction = 0.0
        self._room = self._room_of_a_rank()
        self.gpu_share = self._engines_share()
        self.team = self._smallest_team()
        self.host_sum_fraction = self._sum_on_host()
        self.trainer, self.sampler = self._trainer(self.team), self._sampler()
        self.host = self._host(self.trainer)
        self.resident_bytes = self._left_for_residents()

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
        splitting = "Use rollout.engine=vllm with a larger rollout.tensor_parallel"
        lower = "gpu_memory_utilization" * self._reserves
        sharers = self._config.ranks.per_gpu
        part = f" (one of {sharers} parts, by ranks.per_gpu)" * (sharers > 1)
        _check(f"a rollout GPU{part}", self.sampler, self._limit, splitting, lower)
        if not self._config.eval.only:
            _check(f"a trainer's GPU{part}", self.trainer, self._limit, sharding)
        if self._environments:
            spreading = f"Use more nodes or memory, or {live_processes.REMEDY}"
        _check("each node", self.host, machine.host_bytes, spreading)
        one_memory = "each node, whose host and GPUs share one memory,"
        _check(one_memory, self._host_and_gpus(), machine.unified_bytes, spreading)
        # A rank that has a node to itself shares nothing.
        if machine.workers > machine.nodes:
            _check("/dev/shm", store, machine.shared_bytes, "Enlarge it, or lower rollout.lag")

    def check_warning(self, seconds: int) -> None:
        """Warn when a checkpoint may take longer than Slurm's warning leaves."""
        size = checkpoint_bytes(self._config, self._shape, self._width)
        if size > seconds * _WRITE_BYTES_PER_S:
            log.warning(
                f"a checkpoint has {size / 1e9:.0f} GB, and must be written in the {seconds} s "
                f"before the time limit. Unless the file system takes {size / seconds / 1e9:.1f} "
                "GB/s, raise slurm.warning_seconds."
            )

    def _room_of_a_rank(self) -> float:
        """What the plan may fill of a GPU."""
        machine = self._machine
        room = self._gpu_bytes / self._config.ranks.per_gpu
        if machine.unified_bytes:
            on_the_host = sum(self._host(self._trainer(machine.workers)).values())
            room = min(room, (machine.unified_bytes - on_the_host) / machine.ranks_per_node)
        return room

    def _host_and_gpus(self) -> Parts:
        """Of a node whose ranks are all in the larger role."""
        roles = [self.sampler] if self._config.eval.only else [self.sampler, self.trainer]
        exact = max(map(_exact, roles))
        estimated = max(sum(parts.values()) for parts in roles) - exact
        ranks = self._machine.ranks_per_node
        return self.host | {"GPUs": ranks * exact, "GPUs~": ranks * estimated}

    def _left_for_residents(self) -> float:
        """What a trainer's largest step leaves free, however short the steps so far have been."""
        # On a shared GPU, what looks spare may be what another rank is about to need. In one
        # memory with the host, a resident is a second copy.
        if self._config.ranks.per_gpu > 1 or self._machine.unified_bytes:
            return 0.0
        return max(0.0, _FULL * self._room - sum(self.trainer.values()))

    def _engines_share(self) -> float:
        """Of the whole GPU: what the config says, or else what the rest leaves."""
        share = self._config.rollout.engine_args.get("gpu_memory_utilization")
        if isinstance(share, int | float):
            return share
        room = self._room - sum(self._beside_engine().values())
        return min(max(math.floor(100 * room / self._gpu_bytes) / 100, 0.01), 0.9)

    def _sum_on_host(self) -> float:
        asked, parts = self._config.offload.host_sum_fraction, self._trainer(self.team)
        if not (self._config.reproducible and self._machine.has_gpus):
            return 0.0
        if asked == "auto" and self._machine.unified_bytes:
            return 0.0
        over = sum(parts.values()) - _FULL * self._room
        return min(max(0.0, over / parts["gradient sum"]), 1.0) if asked == "auto" else asked

    def _smallest_team(self) -> int:
        ranks, workers, limit = self._config.ranks, self._machine.workers, self._limit
        if ranks.policy in ("static", "scripted", "colocated"):
            named = {"static": [ranks.trainers], "scripted": ranks.script}.get(ranks.policy)
            return min(filter(None, named or [workers]))
        sizes = range(self._cell, workers + 1, self._cell)
        most = _FULL * self._room
        fitting = (n for n in sizes if not limit or sum(self._trainer(n).values()) <= most)
        return next(fitting, workers)

    @property
    def _in_flight_bytes(self) -> int:
        """Gradients on their way between ranks, the one that has just landed, and that in fp32."""
        return self._subgroup * ((IN_FLIGHT + 1) * self._sum_width + 4)

    def _on_any_gpu(self, in_flight_bytes: int) -> Parts:
        if not self._machine.has_gpus:
            return {}
        ring = 4 * 4 * RING * self._subgroup if self._config.offload.gpu_fraction else 0
        allowance = 2**30 * (_CUDA_GIB + self._config.rollout.traits.gpu_gib)
        judging = {"frozen models~": self._activations.of_judging()} if self._shape.frozen else {}
        return judging | {"update buffers": ring + in_flight_bytes, ALLOWANCE: allowance}

    def _trainer(self, team: int) -> Parts:
        config, shape, width, machine = self._config, self._shape, self._width, self._machine
        parts: Parts = {
            "weights": width * (shape.parameters + shape.adapter),
            "gradient sum": self._sum_width * self._trained * (1 - self.host_sum_fraction),
        }
        if config.train.kl_coef and machine.has_gpus and not (shape.adapter or self._is_sharded):
            parts["reference"] = width * shape.parameters
        if self._is_sharded:
            parts = {name: size / team for name, size in parts.items()}
            # A bucket of fp32 gradients, and two of weights, unless one layer is larger.
            bucket = zero3_bucket(shape.parameters)
            gathered = max(2 * bucket, shape.largest_parameter)
            parts["gathered layers~"] = 4 * bucket + width * gathered
        units = team if self._is_sharded else 4 * machine.workers
        groups = max(1, config.rollout.prompts_per_step // units)
        activations = self._activations.of_training(groups)
        parts["activations~"] = activations
        if not machine.has_gpus:
            return parts
        fraction, residents = config.offload.gpu_fraction, config.offload.residents
        owned = self._subgroup * math.ceil(self._trained / self._subgroup / machine.workers)
        on_gpu = owned if fraction == "auto" else min(owned, fraction * owned + self._subgroup)
        if residents != "auto" and residents and fraction:
            parts["residents"] = 12 * min(residents * self._subgroup, on_gpu)
        # In an update, gradients take the place of the activations. Those that a trainer applies
        # on its GPU wait there, unless they are views of a whole fp32 sum.
        waiting = 4 * on_gpu if fraction and (self._is_sharded or config.reproducible) else 0
        if (more := waiting + self._in_flight_bytes - activations) > 0:
            parts["gradients to apply~"] = more
        return parts | self._on_any_gpu(0)

    def _beside_engine(self) -> Parts:
        # A version arrives a parameter at a time, and an adapter is merged in fp32.
        width = self._width + 12 * bool(self._shape.adapter)
        loading: Parts = {"loading~": width * self._shape.largest_parameter}
        return loading | self._on_any_gpu(self._in_flight_bytes)

    def _sampler(self) -> Parts:
        rollout, shape = self._config.rollout, self._shape
        if not self._reserves:
            weights: float = self._width * (shape.parameters + shape.adapter)
            cache, rest = self._activations.of_decoding(), self._on_any_gpu(self._in_flight_bytes)
        elif self._machine.has_gpus:
            weights, rest = self._width * shape.parameters / self._cell, self._beside_engine()
            cache = max(0, self.gpu_share * self._gpu_bytes - weights)
        else:
            weights, rest = self._width * shape.parameters / self._cell, {}
            cache = shape.cpu_cache_bytes(self._width, rollout)
        return {"weights": weights, "keys and values~": cache} | rest

    def _host(self, trainer: Parts) -> Parts:
        config, machine, parameters = self._config, self._machine, self._trained
        ranks = machine.ranks_per_node
        base = self._shape.parameters if config.keeps_pretrained else 0
        base += sum(shape.parameters for shape in self._shape.frozen)
        state_bytes = 0 if config.eval.only else 16 if machine.has_gpus else 12
        libraries = _RANK_GIB + sum(engine.host_gib for engine in config.engines.values())
        parts: Parts = {
            "optimizer state": state_bytes * parameters * ranks / machine.workers,
            "weight store": self._width
            * (parameters * (config.versions_kept + config.has_interim_weights) + base),
            "libraries~": ranks * 2**30 * libraries,
        }
        if self._environments:
            on_a_node = math.ceil(self._environments / machine.nodes)
            parts["live environments"] = on_a_node * live_processes.LEAST_BYTES
        if self._shape.in_experts:
            parts["experts, while loading~"] = ranks * self._width * self._shape.in_experts
        if machine.has_gpus:
            if share := self.host_sum_fraction:
                parts["gradient sums~"] = ranks * share * (8 + self._width) * parameters
            if not self._is_sharded and config.ranks.policy not in ("static", "colocated"):
                parts["parked gradients~"] = ranks * trainer["gradient sum"]
            return parts
        # On a CPU the `torch` engines read the store, and a rank keeps the most that it has used.
        training = sum(trainer.values()) - (0 if self._is_sharded else trainer["weights"])
        sampler = self.sampler["keys and values~"]
        if self._reserves:
            sampler += self.sampler["weights"]
        return parts | {"engines~": ranks * (training + sampler)}
