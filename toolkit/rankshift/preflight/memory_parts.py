"""GPU and host bytes by part, from the model's config and without its weights.

A part marked ~ is an estimate that depends on the data.
"""

import math
from dataclasses import dataclass

from rankshift.config import Config
from rankshift.device import logits_per_chunk
from rankshift.models.shape import Shape
from rankshift.models.vision import CACHE_BYTES
from rankshift.offload.pipeline import RING
from rankshift.offload.subgroups import IN_FLIGHT, auto_size
from rankshift.preflight import live_processes
from rankshift.preflight.activations import Activations
from rankshift.train.setup import TrainingSetup

Parts = dict[str, float]

ALLOWANCE = "CUDA and NCCL~"
WAITING = "waiting samples~"
FULL = 0.95
"""The share of a memory that the plan may fill."""
# An estimate of a rank's interpreter and torch. benchmarks/memory_plan.py checks the total.
_RANK_GIB = 0.45
# An allowance that no one has measured: the context, NCCL's buffers and the allocator's gaps.
_CUDA_GIB = 4
_USUAL_GPU_BYTES = 79 * 2**30
# The columns of one token of a sample that waits to be trained.
_WAITING_TOKEN_BYTES = 17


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

    @property
    def planned_gpu_bytes(self) -> float:
        """A GPU's memory, or that of a usual one where it is not known."""
        return self.gpu_bytes or _USUAL_GPU_BYTES


def weight_bytes(config: Config, has_gpus: bool) -> int:
    dtype = config.model.dtype
    return 2 if dtype == "bfloat16" or (dtype == "auto" and has_gpus) else 4


def exact(parts: Parts) -> float:
    return sum(size for name, size in parts.items() if not name.endswith("~"))


def total(parts: Parts) -> float:
    return sum(parts.values())


def activations_on(machine: Machine, config: Config, shape: Shape) -> Activations:
    chunk = logits_per_chunk(machine.planned_gpu_bytes if machine.has_gpus else None)
    width = weight_bytes(config, machine.has_gpus)
    return Activations(config, shape, width, chunk, machine.has_gpus)


def gathered_bytes(shape: Shape, width: int) -> int:
    """Count a sharded trainer's whole weights: two layers, and all that lies outside the layers."""
    return width * (shape.outside_layers + 2 * shape.in_a_layer)


class MemoryParts:
    """The bytes that a trainer's GPU, a rollout GPU and a node need under one training setup."""

    def __init__(
        self,
        config: Config,
        shape: Shape,
        machine: Machine,
        setup: TrainingSetup,
        environments: int = 0,
    ) -> None:
        """`environments` is how many are live at once, in the whole job."""
        self._config = config
        self._shape = shape
        self._machine = machine
        self._environments = environments
        self._width = weight_bytes(config, machine.has_gpus)
        self._sum_width = 8 if config.reproducible else 4
        self._gathers = config.train.gathers(setup.shards)
        self._reserves = config.rollout.traits.reserves_memory
        self._trained = shape.adapter or shape.parameters
        self._shard = self._trained / setup.shards
        size = config.offload.subgroup_size
        self._subgroup = auto_size(self._trained) if size == "auto" else size
        self._gpu_bytes = machine.planned_gpu_bytes
        self._activations = activations_on(machine, config, shape)
        self._pass_tokens = self._activations.pass_tokens(setup)
        self.setup = setup
        self.trainer = self._trainer()
        self.host = self._host()
        self.room = self._room_of_a_rank()
        self.gpu_share = self._engines_share()
        self.sampler = self._sampler()
        self.resident_bytes = self._left_for_residents()

    def _room_of_a_rank(self) -> float:
        """Return the bytes of a GPU that one rank has. Ranks that share it have equal parts."""
        machine = self._machine
        room = self._gpu_bytes / self._config.ranks.per_gpu
        if machine.unified_bytes:
            room = min(room, (machine.unified_bytes - total(self.host)) / machine.ranks_per_node)
        return room

    def _left_for_residents(self) -> float:
        """Return what a trainer's largest step leaves free, however short its steps so far."""
        # On a shared GPU, what looks spare may be what another rank is about to need. In one
        # memory with the host, a resident is a second copy.
        if self._config.ranks.per_gpu > 1 or self._machine.unified_bytes:
            return 0.0
        return max(0.0, FULL * self.room - total(self.trainer))

    def _engines_share(self) -> float:
        """Return the engine's share of a GPU: what the config says, or what the rest leaves."""
        share = self._config.rollout.engine_args.get("gpu_memory_utilization")
        if isinstance(share, int | float):
            return share
        room = self.room - total(self._beside_engine())
        return min(max(math.floor(100 * room / self._gpu_bytes) / 100, 0.01), 0.9)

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
        if self._shape.frozen_tower:
            parts["vision tower"] = self._width * self._shape.frozen_tower
        if self._shape.image_tokens:
            parts["reading an image~"] = self._activations.of_an_image()
        ring = 4 * 4 * RING * self._subgroup if self._config.offload.gpu_fraction else 0
        parts["update buffers"] = ring + in_flight_bytes
        parts[ALLOWANCE] = 2**30 * (_CUDA_GIB + self._config.rollout.traits.gpu_gib)
        return parts

    def _trainer(self) -> Parts:
        """Return the parts of one trainer."""
        shape = self._shape
        setup = self.setup
        has_gpus = self._machine.has_gpus
        parts: Parts = {
            "weights": self._width * (shape.parameters + shape.adapter) / setup.shards,
            "gradient sum": self._sum_width * self._shard * (1 - setup.host_sum_fraction),
        }
        # Under sharding the reference takes the place of the shard for a while.
        if self._config.train.kl_coef and has_gpus and not (shape.adapter or self._gathers):
            parts["reference"] = self._width * shape.parameters
        if self._gathers:
            parts["gathered layers~"] = gathered_bytes(shape, self._width)
        activations = self._activations.of_training(self._pass_tokens, setup, self._between_nodes())
        activations += self._activations.of_a_trained_tower(self._pass_tokens, setup)
        parts["activations~"] = activations
        if not has_gpus:
            return parts
        return parts | self._in_an_update(activations) | self._on_any_gpu(0)

    def _between_nodes(self) -> float:
        """Return the size of a node's sum of a gradient, as a share of it. 0 where none is made."""
        per_node = math.gcd(self.setup.shards, self._machine.ranks_per_node)
        share = self._sum_width / (self._width * per_node)
        return share if per_node < self.setup.shards and share < 1 else 0.0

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
        are_views = self.setup.shards == 1 and not self._config.reproducible
        waiting = 4 * on_gpu if fraction and not are_views else 0
        more = waiting + self._in_flight_bytes - activations
        if more > 0:
            parts["gradients to apply~"] = more
        return parts

    def _beside_engine(self) -> Parts:
        """Return the parts that a GPU holds outside the share which its engine reserves."""
        # A version arrives a parameter at a time, and an adapter is merged in fp32.
        width = self._width + 12 if self._shape.adapter else self._width
        # A layer's experts are there twice: as they were uploaded, and as vLLM lays them out.
        layer = self._width * self._shape.in_a_layer * (2 if self._shape.routes else 1)
        loading: Parts = {"loading~": max(layer, width * self._shape.largest_parameter)}
        return loading | self._on_any_gpu(self._in_flight_bytes)

    def _sampler(self) -> Parts:
        """Return the parts of one rollout rank."""
        if self._config.is_supervised:
            return {}
        shape = self._shape
        if not self._reserves:
            weights: float = self._width * (shape.parameters + shape.adapter)
            cache = self._activations.of_decoding()
            rest = self._on_any_gpu(self._in_flight_bytes)
        elif self._machine.has_gpus:
            weights = self._width * shape.parameters / self._config.rollout.tensor_parallel
            cache = max(0, self.gpu_share * self._gpu_bytes - weights)
            rest = self._beside_engine()
        else:
            weights = self._width * shape.parameters / self._config.rollout.tensor_parallel
            cache = shape.cpu_cache_bytes(self._width, self._config.rollout)
            rest = {}
        return {"weights": weights, "keys and values~": cache} | rest

    def _host(self) -> Parts:
        """Return the parts of one node's host memory."""
        config = self._config
        machine = self._machine
        ranks = machine.ranks_per_node
        libraries = _RANK_GIB + sum(engine.host_gib for engine in config.engines.values())
        parts: Parts = {
            "optimizer state": self._state_width() * self._trained * ranks / machine.workers,
            "weight store": self._weight_store_bytes(),
            WAITING: self._waiting_bytes() / machine.nodes,
            "libraries~": ranks * 2**30 * libraries,
        }
        if self._shape.image_tokens and self._shape.frozen_tower:
            tower = self._width * self._shape.frozen_tower
            parts["vision towers~"] = ranks * (tower + CACHE_BYTES)
        if self._environments:
            on_a_node = math.ceil(self._environments / machine.nodes)
            parts["live environments"] = on_a_node * live_processes.LEAST_BYTES
        if not machine.has_gpus:
            parts["engines~"] = ranks * self._cpu_engines_bytes()
            return parts
        setup = self.setup
        if setup.activation_checkpointing == "host":
            parts["layers' inputs~"] = ranks * self._activations.of_saved_inputs(self._pass_tokens)
        if setup.host_sum_fraction:
            on_the_host = setup.host_sum_fraction * self._shard
            parts["gradient sums~"] = ranks * (8 + self._width) * on_the_host
        keeps_roles = config.ranks.policy in ("static", "colocated") or config.is_supervised
        if setup.may_leave_in_mid_step and not keeps_roles:
            parts["offloaded gradients~"] = ranks * self.trainer["gradient sum"]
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

    def _cpu_engines_bytes(self) -> float:
        """Estimate both roles of a CPU rank, which keeps the most memory that it has used."""
        # The `torch` engines read their weights from the store.
        training = total(self.trainer)
        if not self._gathers:
            training -= self.trainer["weights"]
        sampler = self._sampler()
        sampling = sampler.get("keys and values~", 0)
        if self._reserves:
            sampling += sampler["weights"]
        return training + sampling
