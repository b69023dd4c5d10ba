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
_CUDA_GIB = 4
ALLOWANCE = "CUDA and NCCL~"
_USUAL_GPU_BYTES = 79 * 2**30
# The share of a GPU that a trainer may plan to fill.
_FULL = 0.95
# A checkpoint that needs a faster file system than this may not fit the time-limit warning.
_WRITE_BYTES_PER_S = 1e9
# The columns of one token of a sample that waits to be trained.
_WAITING_TOKEN_BYTES = 17
_WAITING = "waiting samples~"
_USUAL_TO_LOWER = "train.micro_batch_tokens or rollout.max_sequences"


@dataclass(frozen=True)
class Machine:
    """The ranks and the memory that a job has. A size that is not known is not checked."""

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
    """Count the master weights and two moments in fp32, and the versions still sampled from."""
    return (shape.adapter or shape.parameters) * (12 + width * (config.versions_kept - 1))


def _exact(parts: Parts) -> float:
    return sum(size for name, size in parts.items() if not name.endswith("~"))


def _total(parts: Parts) -> float:
    return sum(parts.values())


def _check(
    place: str, parts: Parts, limit: float | None, remedy: str, lower: str = _USUAL_TO_LOWER
) -> None:
    """Refuse exact parts over the limit, naming `remedy`. Warn of estimates, naming `lower`."""
    if not limit:
        return
    exact = _exact(parts)
    if exact > limit:
        raise InputError(f"{place} needs at least {gib(exact)}, and has {gib(limit)}. {remedy}.")
    total = _total(parts)
    if total > limit:
        log.warning(
            f"{place} may need {gib(total)}, and has {gib(limit)}. If it runs out, lower {lower}."
        )


class MemoryPlan:
    """The bytes that a trainer's GPU, a rollout GPU and a node need, and what follows from them."""

    def __init__(
        self, config: Config, shape: Shape, machine: Machine, environments: int = 0
    ) -> None:
        """`environments` is how many are live at once, in the whole job."""
        self._config = config
        self._shape = shape
        self._machine = machine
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
        self._limit = machine.gpu_bytes / config.ranks.per_gpu if machine.gpu_bytes else None
        chunk = logits_per_chunk(self._gpu_bytes if machine.has_gpus else None)
        self._activations = Activations(config, shape, self._width, chunk, machine.has_gpus)
        self.host_sum_fraction = 0.0
        self._room = self._room_of_a_rank()
        self.gpu_share = self._engines_share()
        self.team = self._smallest_team()
        self.host_sum_fraction = self._sum_on_host()
        self.trainer = self._trainer(self.team)
        self.sampler = self._sampler()
        self.host = self._host(self.trainer)
        self.resident_bytes = self._left_for_residents()

    def lines(self) -> list[str]:
        """Describe the plan, with a line for each place."""
        places = {}
        if self._machine.has_gpus:
            team = f", one of {self.team}" if self._is_sharded else ""
            places[f"trainer GPU{team}"] = self.trainer
            places["rollout GPU"] = self.sampler
        places["host, each node"] = self.host
        lines = [f"memory plan in GiB, for {self._shape.parameters / 1e6:,.0f}M parameters"]
        for place, parts in places.items():
            terms = " + ".join(f"{name} {size / 2**30:.1f}" for name, size in parts.items())
            lines.append(f"  {place}: {_total(parts) / 2**30:.1f} = {terms}")
        return lines

    def check(self) -> None:
        """Refuse what cannot fit, and warn of what may not."""
        self._check_gpus()
        self._check_nodes()

    def _check_gpus(self) -> None:
        sharers = self._config.ranks.per_gpu
        part = f" (one of {sharers} parts, by ranks.per_gpu)" if sharers > 1 else ""
        remedy = "Use rollout.engine=vllm with a larger rollout.tensor_parallel"
        lower = "gpu_memory_utilization" if self._reserves else _USUAL_TO_LOWER
        _check(f"a rollout GPU{part}", self.sampler, self._limit, remedy, lower)
        if not self._config.eval.only:
            remedy = "Use more trainers" if self._is_sharded else "Use train.backend=deepspeed"
            _check(f"a trainer's GPU{part}", self.trainer, self._limit, remedy)

    def _check_nodes(self) -> None:
        machine = self._machine
        remedy = "Use more nodes or memory, or a lower rollout.lag"
        if self._environments:
            remedy = f"Use more nodes or memory, or {live_processes.REMEDY}"
        _check("each node", self.host, machine.host_bytes, remedy)
        one_memory = "each node, whose host and GPUs share one memory,"
        _check(one_memory, self._host_and_gpus(), machine.unified_bytes, remedy)
        shared = {_WAITING: self.host[_WAITING]}
        # A rank that has a node to itself keeps the weights in its own memory.
        if machine.workers > machine.nodes:
            shared["weights"] = self.host["weight store"]
        remedy = "Enlarge it, or lower rollout.lag"
        lower = "rollout.lag or rollout.prompts_per_step"
        _check("/dev/shm", shared, machine.shared_bytes, remedy, lower)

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
        """Return the bytes of a GPU that the plan may fill for one rank."""
        machine = self._machine
        room = self._gpu_bytes / self._config.ranks.per_gpu
        if machine.unified_bytes:
            on_the_host = _total(self._host(self._trainer(machine.workers)))
            room = min(room, (machine.unified_bytes - on_the_host) / machine.ranks_per_node)
        return room

    def _host_and_gpus(self) -> Parts:
        """Add the GPUs to the parts of a node, with all its ranks in the larger role."""
        roles = [self.sampler] if self._config.eval.only else [self.sampler, self.trainer]
        exact = max(map(_exact, roles))
        estimated = max(map(_total, roles)) - exact
        ranks = self._machine.ranks_per_node
        return self.host | {"GPUs": ranks * exact, "GPUs~": ranks * estimated}

    def _left_for_residents(self) -> float:
        """Return what a trainer's largest step leaves free, however short its steps so far."""
        # On a shared GPU, what looks spare may be what another rank is about to need. In one
        # memory with the host, a resident is a second copy.
        if self._config.ranks.per_gpu > 1 or self._machine.unified_bytes:
            return 0.0
        return max(0.0, _FULL * self._room - _total(self.trainer))

    def _engines_share(self) -> float:
        """Return the engine's share of a GPU: what the config says, or what the rest leaves."""
        share = self._config.rollout.engine_args.get("gpu_memory_utilization")
        if isinstance(share, int | float):
            return share
        room = self._room - _total(self._beside_engine())
        return min(max(math.floor(100 * room / self._gpu_bytes) / 100, 0.01), 0.9)

    def _sum_on_host(self) -> float:
        """Return the share of a trainer's gradient sum that stays in host memory."""
        if not (self._config.reproducible and self._machine.has_gpus):
            return 0.0
        asked = self._config.offload.host_sum_fraction
        if asked != "auto":
            return asked
        if self._machine.unified_bytes:
            return 0.0
        parts = self._trainer(self.team)
        over = _total(parts) - _FULL * self._room
        return min(max(0.0, over / parts["gradient sum"]), 1.0)

    def _smallest_team(self) -> int:
        """Return the fewest trainers that the policy names, or else the fewest that fit."""
        ranks = self._config.ranks
        workers = self._machine.workers
        if ranks.policy in ("static", "scripted", "colocated"):
            return min(ranks.named_trainers, default=workers)
        for team in range(self._cell, workers + 1, self._cell):
            if not self._limit or _total(self._trainer(team)) <= _FULL * self._room:
                return team
        return workers

    @property
    def _in_flight_bytes(self) -> int:
        """The bytes of the gradients between ranks, of the one just landed, and of that in fp32."""
        return self._subgroup * ((IN_FLIGHT + 1) * self._sum_width + 4)

    def _on_any_gpu(self, in_flight_bytes: int) -> Parts:
        """Return the parts that a GPU holds in either role."""
        parts: Parts = {}
        if not self._machine.has_gpus:
            return parts
        if self._shape.frozen:
            parts["frozen models~"] = self._activations.of_scoring()
        ring = 4 * 4 * RING * self._subgroup if self._config.offload.gpu_fraction else 0
        parts["update buffers"] = ring + in_flight_bytes
        parts[ALLOWANCE] = 2**30 * (_CUDA_GIB + self._config.rollout.traits.gpu_gib)
        return parts

    def _trainer(self, team: int) -> Parts:
        """Return the parts of one trainer in a team of this size."""
        config = self._config
        shape = self._shape
        width = self._width
        machine = self._machine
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
        return parts | self._in_an_update(activations) | self._on_any_gpu(0)

    def _in_an_update(self, activations: float) -> Parts:
        """Return what the update adds to a trainer's GPU, beyond the room of its activations."""
        parts: Parts = {}
        fraction = self._config.offload.gpu_fraction
        residents = self._config.offload.residents
        owned = self._subgroup * math.ceil(self._trained / self._subgroup / self._machine.workers)
        on_gpu = owned if fraction == "auto" else min(owned, fraction * owned + self._subgroup)
        if residents != "auto" and residents and fraction:
            parts["residents"] = 12 * min(residents * self._subgroup, on_gpu)
        # Gradients that a trainer applies on its GPU wait there, unless they are views of a whole
        # fp32 sum.
        waiting = 4 * on_gpu if fraction and (self._is_sharded or self._config.reproducible) else 0
        more = waiting + self._in_flight_bytes - activations
        if more > 0:
            parts["gradients to apply~"] = more
        return parts

    def _beside_engine(self) -> Parts:
        """Return the parts that a GPU holds outside the share which its engine reserves."""
        # A version arrives a parameter at a time, and an adapter is merged in fp32.
        width = self._width + 12 if self._shape.adapter else self._width
        loading: Parts = {"loading~": width * self._shape.largest_parameter}
        return loading | self._on_any_gpu(self._in_flight_bytes)

    def _sampler(self) -> Parts:
        """Return the parts of one rollout rank."""
        shape = self._shape
        if not self._reserves:
            weights: float = self._width * (shape.parameters + shape.adapter)
            cache = self._activations.of_decoding()
            rest = self._on_any_gpu(self._in_flight_bytes)
        elif self._machine.has_gpus:
            weights = self._width * shape.parameters / self._cell
            cache = max(0, self.gpu_share * self._gpu_bytes - weights)
            rest = self._beside_engine()
        else:
            weights = self._width * shape.parameters / self._cell
            cache = shape.cpu_cache_bytes(self._width, self._config.rollout)
            rest = {}
        return {"weights": weights, "keys and values~": cache} | rest

    def _host(self, trainer: Parts) -> Parts:
        """Return the parts of one node's host memory, given those of a trainer."""
        config = self._config
        machine = self._machine
        ranks = machine.ranks_per_node
        libraries = _RANK_GIB + sum(engine.host_gib for engine in config.engines.values())
        parts: Parts = {
            "optimizer state": self._state_width() * self._trained * ranks / machine.workers,
            "weight store": self._weight_store_bytes(),
            _WAITING: self._waiting_bytes() / machine.nodes,
            "libraries~": ranks * 2**30 * libraries,
        }
        if self._environments:
            on_a_node = math.ceil(self._environments / machine.nodes)
            parts["live environments"] = on_a_node * live_processes.LEAST_BYTES
        if self._shape.in_experts:
            parts["experts, while loading~"] = ranks * self._width * self._shape.in_experts
        if not machine.has_gpus:
            parts["engines~"] = ranks * self._cpu_engines_bytes(trainer)
            return parts
        share = self.host_sum_fraction
        if share:
            parts["gradient sums~"] = ranks * share * (8 + self._width) * self._trained
        if not self._is_sharded and config.ranks.policy not in ("static", "colocated"):
            parts["offloaded gradients~"] = ranks * trainer["gradient sum"]
        return parts

    def _state_width(self) -> int:
        """Return the optimizer's bytes on the host for each trained parameter."""
        if self._config.eval.only:
            return 0
        return 16 if self._machine.has_gpus else 12

    def _weight_store_bytes(self) -> int:
        versions = self._config.versions_kept
        if self._config.has_interim_weights:
            versions += 1
        frozen = sum(shape.parameters for shape in self._shape.frozen)
        if self._config.keeps_pretrained:
            frozen += self._shape.parameters
        return self._width * (self._trained * versions + frozen)

    def _waiting_bytes(self) -> int:
        """Estimate the whole job's scored samples that wait to be trained, at full length."""
        rollout = self._config.rollout
        samples = (rollout.lag + 1) * rollout.prompts_per_step * rollout.samples_per_prompt
        tokens = samples * min(rollout.max_new_tokens, self._shape.context)
        of_routes = 2 * self._shape.routes if self._config.train.replay_routing else 0
        return tokens * (_WAITING_TOKEN_BYTES + of_routes)

    def _cpu_engines_bytes(self, trainer: Parts) -> float:
        """Estimate both roles of a CPU rank, which keeps the most memory that it has used."""
        # The `torch` engines read their weights from the store.
        training = _total(trainer)
        if not self._is_sharded:
            training -= trainer["weights"]
        sampling = self.sampler["keys and values~"]
        if self._reserves:
            sampling += self.sampler["weights"]
        return training + sampling
