"""Workarounds that vLLM needs on a CPU, in the versions that `config/engines.py` names.

Only `vllm_engine.py` may import this, since it sets the variables that vLLM reads at its import.
"""

import sys
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


def patch_runner(runner: Any) -> None:
    """Mend the CPU's model runner.

    Up to 0.32 at least, it is a GPU's runner with a few changes. 0.36 has one of its own.
    """
    if not hasattr(runner, "_bookkeeping_sync"):
        return
    rejection_sampler = sys.modules["vllm.v1.sample.rejection_sampler"]
    vars(rejection_sampler)["expand_batch_to_tokens"] = _for_each_draft
    bookkeeping = runner._bookkeeping_sync

    def without_generators(*args: Any, **kwargs: Any) -> Any:
        # vLLM winds a generator back after a part of a prompt, which a CPU's does not allow.
        generators = runner.input_batch.generators
        runner.input_batch.generators = {}
        result = bookkeeping(*args, **kwargs)
        runner.input_batch.generators = generators
        return result

    runner._bookkeeping_sync = without_generators


def _for_each_draft(
    values: torch.Tensor, ends: torch.Tensor, _: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """Repeat each request's value for each of its draft tokens.

    The CPU's own kernel fills an int64 copy, and leaves a draft's temperature unset.
    """
    counts = ends.diff(prepend=ends.new_zeros(1))
    return values.where(values != replace_from, replace_to).repeat_interleave(counts)


def forget_expert_kernels(served: torch.nn.Module) -> None:
    """Have the experts' kernels made anew, since only that packs their weights on a CPU."""
    for layer in served.modules():
        method = getattr(layer, "quant_method", None)
        if hasattr(method, "moe_kernel"):
            vars(method)["moe_kernel"] = None


def repack_heads(served: torch.nn.Module) -> None:
    """Renew the packed copy that a tied head multiplies by. `reload_weights` leaves it stale."""
    for layer in served.modules():
        if isinstance(layer, VocabParallelEmbedding):
            layer.quant_method.process_weights_after_loading(layer)
