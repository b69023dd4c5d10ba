"""The simulator's costs, from a model's sizes and a GPU's data sheet.

One set of constants serves every model and GPU. benchmarks/published_times.py holds them against
published times, and docs/planning.md says which of those they were set by.
"""

import math
from dataclasses import dataclass

from rankshift.config import Config
from rankshift.config.gpus import Gpu
from rankshift.models.shape import Shape
from rankshift.offload.performance import PerformanceModel, Rates, Traffic
from rankshift.train.setup import TrainingSetup

Seconds = dict[str, float]
"""Some of a scenario's costs, by name."""

# Attention's speed, as a share of the best matrix product's.
_ATTENTION_SHARE = 0.52
# All that is neither attention nor a product at full speed takes as long as moving so many bytes,
# for each of a token's values in each layer.
_BYTES_A_VALUE = 115
# The share of the memory's bandwidth at which decoding reads the weights and the cache.
_READING_SHARE = 0.85
# What a layer's kernels take however little they have to do, and a sum over an engine's ranks.
_LAYER_S = 50e-6
_ALL_REDUCE_S = 20e-6
# The host's work for each sampled token.
_SAMPLING_S = 35e-6
# The share of a pass's transfers that its arithmetic does not hide.
_EXPOSED_SHARE = 0.5
# Of its share of a GPU, vLLM keeps so much from the cache, and so much more for each logit.
_ENGINE_BYTES = 2**30
_BYTES_A_LOGIT = 24
# Waking vLLM from level-2 sleep, beside loading its weights.
_WAKING_S = 1.7
# The values that a rank's CPU cores update in a second, and those that they cast.
_CPU_UPDATES_PER_S = 2e9
_CPU_CASTS_PER_S = 4e9
# The bytes that AdamW reads and writes for a parameter.
_ADAMW_BYTES = 28


@dataclass(frozen=True)
class Estimate:
    """What each piece of work costs for one model on one kind of GPU."""

    shape: Shape
    gpu: Gpu
    width: int = 2
    """A weight's bytes."""

    @property
    def _memory_bytes_per_s(self) -> float:
        return 1e9 * self.gpu.memory_gb_per_s

    @property
    def model_bytes(self) -> int:
        return self.width * self.shape.parameters

    @property
    def _multiplied(self) -> int:
        """The parameters that one token is multiplied by."""
        shape = self.shape
        head = shape.hidden * shape.vocabulary
        if shape.routes:
            return shape.layers * shape.multiplied_in_a_layer + head
        return shape.parameters - shape.outside_layers + head

    def _token_s(self, speedup: float = 1) -> float:
        """Time one token's forward pass, without attention, where products are so much faster."""
        shape = self.shape
        values = shape.layers * (shape.hidden + shape.mlp) + shape.routes * shape.hidden
        products_s = 2 * self._multiplied / (speedup * self.gpu.product_flops)
        return products_s + _BYTES_A_VALUE * values / self._memory_bytes_per_s

    @property
    def _pair_s(self) -> float:
        """The forward pass of one token that attends to another."""
        flops = 4 * self.shape.queries * self.shape.layers
        return flops / (_ATTENTION_SHARE * self.gpu.product_flops)

    def _cached_token_bytes(self, ranks: int) -> float:
        """What a token takes on each of an engine's ranks. Each has one key head at least."""
        shape = self.shape
        key_heads = shape.keys * shape.heads / shape.queries
        return self.width * shape.cache_values / min(ranks, key_heads)

    def cache_tokens(self, free_bytes: float, ranks: int, max_sequences: int) -> int:
        """Size vLLM's cache, where each of its ranks has `free_bytes` beside the weights."""
        kept = _ENGINE_BYTES + _BYTES_A_LOGIT * max_sequences * self.shape.vocabulary
        return max(0, int((free_bytes - kept) / self._cached_token_bytes(ranks)))

    def generating(self, ranks: int, prompt_tokens: float) -> Seconds:
        """Return the costs of an engine of so many ranks."""
        shape = self.shape
        reading_bytes_per_s = _READING_SHARE * self._memory_bytes_per_s
        weights_s = self.model_bytes / ranks / reading_bytes_per_s
        # With several ranks, each layer sums its states twice.
        sums = 2 * shape.layers if ranks > 1 else 0
        summed_bytes = sums * 2 * self.width * shape.hidden * (ranks - 1) / ranks
        token_s = self._token_s() / ranks + summed_bytes / (1e9 * self.gpu.link_gb_per_s)
        return {
            "prompt_token": token_s + self._pair_s * prompt_tokens / 2 / ranks,
            "decode_step": weights_s + shape.layers * _LAYER_S + sums * _ALL_REDUCE_S,
            "decode_row": token_s + _SAMPLING_S,
            "decode_context_token": self._cached_token_bytes(ranks) / reading_bytes_per_s,
        }

    def training(
        self,
        setup: TrainingSetup,
        ranks_per_node: int,
        sum_width: int = 4,
        more_forwards: float = 0,
    ) -> Seconds:
        """Return a trainer's costs. `more_forwards` counts passes without a gradient."""
        shape = self.shape
        forwards = 1 + bool(setup.activation_checkpointing) + more_forwards
        # Under an adapter, the backward pass makes no gradient for the model's own weights.
        backwards = 1 if shape.adapter else 2
        sums_in_place = setup.shards == 1 and sum_width == self.width and not shape.adapter
        speedup = self.gpu.training_speedup if sums_in_place else 1
        token_s = (forwards + backwards) * self._token_s(speedup)
        if setup.activation_checkpointing == "host":
            there_and_back = 2 * self.width * shape.layers * shape.hidden
            token_s += _EXPOSED_SHARE * there_and_back / (1e9 * self.gpu.host_gb_per_s)
        trained = shape.adapter or shape.parameters
        summing_s = trained * (self.width + 2 * sum_width) / self._memory_bytes_per_s
        summing_s += setup.host_sum_fraction * trained / setup.shards / _CPU_UPDATES_PER_S
        layers_s = (forwards + backwards) * shape.layers * _LAYER_S
        exchanging_s = self._exchanging_s(setup.shards, ranks_per_node, sum_width, more_forwards)
        return {
            "train_pass": layers_s + summing_s + _EXPOSED_SHARE * exchanging_s,
            "train_prompt_token": token_s,
            "train_completion_token": token_s,
            # Attention's backward pass computes the scores again.
            "train_pair": (forwards + 2.5) * self._pair_s,
        }

    def _exchanging_s(
        self, shards: int, ranks_per_node: int, sum_width: int, more_forwards: float
    ) -> float:
        """Time a sharded pass's gathers of the weights, and its exchange of the gradients."""
        trained = self.shape.adapter or self.shape.parameters
        gathered = (2 + more_forwards) * self.model_bytes
        in_the_node = (gathered + self.width * trained) * (1 - 1 / shards)
        # What enters a node serves all of its ranks, and their gradients may be summed first.
        together = math.gcd(shards, ranks_per_node)
        between_nodes = gathered / together + trained * min(self.width, sum_width / together)
        between_nodes *= 1 - together / shards
        gpu = self.gpu
        return (in_the_node / gpu.link_gb_per_s + between_nodes / gpu.network_gb_per_s) / 1e9

    def scoring(self) -> Seconds:
        """Return what a teacher and reward models add to a group's training."""
        frozen = [Estimate(shape, self.gpu, self.width) for shape in self.shape.frozen]
        token_s = sum(each._token_s() for each in frozen)
        return {
            "train_group": sum(each._loading_s(1) for each in frozen),
            "train_prompt_token": token_s,
            "train_completion_token": token_s,
            "train_pair": sum(each._pair_s for each in frozen),
        }

    def _loading_s(self, ranks: int) -> float:
        """Time the copy of the weights from the host, to ranks that share them."""
        return self.model_bytes / ranks / (1e9 * self.gpu.host_gb_per_s)

    @property
    def adamw_s(self) -> float:
        """The interleaved update of one parameter, at the GPU's best share."""
        link = 1e9 * self.gpu.host_gb_per_s / 4
        gpu_updates_per_s = self._memory_bytes_per_s / _ADAMW_BYTES
        cpu_updates_per_s = min(_CPU_UPDATES_PER_S, gpu_updates_per_s)
        model = PerformanceModel(
            Rates(link, cpu_updates_per_s, _CPU_CASTS_PER_S, gpu_updates_per_s)
        )
        traffic = Traffic("device", host_weight_bytes=self.width)
        return max(model.lanes(traffic, model.best_share(traffic)))

    def updating(self, ranks: int, nodes: int) -> Seconds:
        """Return the update's costs, where so many ranks share the loading of a version."""
        gb_per_s = self.gpu.network_gb_per_s if nodes > 1 else self.gpu.link_gb_per_s
        return {
            "update": self._loading_s(ranks),
            "update_parameter": self.adamw_s,
            "update_byte": 1 / (1e9 * gb_per_s),
        }

    def switch_s(self, ranks: int, wakes: bool) -> float:
        """Time a change of role. Only every second one wakes an engine."""
        return self._loading_s(ranks) + (_WAKING_S / 2 if wakes else 0.0)

    def costs(
        self, config: Config, setup: TrainingSetup, workers: int, nodes: int, prompt_tokens: float
    ) -> Seconds:
        """Return all the costs of a job."""
        train = config.train
        more_forwards = float(bool(train.kl_coef))
        if train.importance_cap:
            # All but a step's first update also need the log-probabilities of its first weights.
            more_forwards += 1 - 1 / (train.updates_per_step * train.epochs)
        sum_width = 8 if config.reproducible else 4
        costs = self.training(setup, math.ceil(workers / nodes), sum_width, more_forwards)
        for name, seconds in self.scoring().items():
            costs[name] = costs.get(name, 0.0) + seconds / train.epochs
        engine = config.rollout.tensor_parallel
        generating = self.generating(engine, prompt_tokens)
        ranks = min(engine, setup.shards)
        generating["switch"] = self.switch_s(ranks, config.rollout.traits.reserves_memory)
        if config.rollout.replay_from or config.is_supervised:
            generating = dict.fromkeys(generating, 0.0)
        return costs | generating | self.updating(ranks, nodes)
