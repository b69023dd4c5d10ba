"""Sizes an engine's KV cache, and says when it is too small."""

from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.preflight.memory_plan import MemoryPlan
from rankshift.simulate.estimate import Estimate
from rankshift.simulate.load import Load
from rankshift.simulate.scenario import Scenario

# A cache is too small when even a full one leaves this share of a decode step to the weights.
_IDLE_SHARE = 0.55


def cache_tokens(config: Config, memory: MemoryPlan, estimate: Estimate, load: Load) -> int | None:
    """Size the cache, where the engine's is fixed. Refuses one that cannot hold a usual sample."""
    rollout = config.rollout
    if estimate.gpu.is_cpu or rollout.replay_from or not rollout.traits.reserves_memory:
        return None
    ranks = rollout.tensor_parallel
    tokens = estimate.cache_tokens(memory.sampler["keys and values~"], ranks, rollout.max_sequences)
    if tokens < load.prompt_tokens + load.answer_tokens:
        raise InputError(
            f"with rollout.tensor_parallel={ranks} the KV cache holds about {tokens:,} tokens, "
            "which is less than one sample. Raise it."
        )
    return tokens


def may_not_start(scenario: Scenario, context: int) -> list[str]:
    """Say so if the cache is smaller than the context, which vLLM refuses as it starts."""
    longest = scenario.rollout.max_model_len or context
    if not scenario.cache_tokens or scenario.cache_tokens >= longest:
        return []
    return [
        f"with rollout.tensor_parallel={scenario.rollout.tensor_parallel} the KV cache holds about "
        f"{scenario.cache_tokens:,} tokens, and vLLM starts only if it holds the context of "
        f"{longest:,}. Raise it, or lower rollout.engine_args.max_model_len."
    ]


def leaves_idle(scenario: Scenario, load: Load) -> list[str]:
    """Say so if the cache holds too few samples to keep a GPU busy."""
    if not scenario.cache_tokens:
        return []
    rollout = scenario.rollout
    costs = scenario.costs
    rows = max(1, scenario.cache_tokens / load.context_tokens)
    engines = scenario.workers / rollout.tensor_parallel
    at_hand = rollout.groups_at_once * rollout.samples_per_prompt / engines
    useful_s = rows * costs.decode_row + scenario.cache_tokens * costs.decode_context_token
    idle_share = costs.decode_step / (costs.decode_step + useful_s)
    if rows >= min(at_hand, rollout.max_sequences) or idle_share < _IDLE_SHARE:
        return []
    return [
        f"with rollout.tensor_parallel={rollout.tensor_parallel} the KV cache is too small to keep "
        f"a GPU busy. It holds about {scenario.cache_tokens:,} tokens, or {rows:.0f} samples, so "
        f"{idle_share:.0%} of a decode step goes to reading the weights."
    ]
