"""The arguments that vLLM starts with: our defaults, the user's, and those that must hold.

Import it only after `vllm_engine.py`, which sets the variables that vLLM reads at its import.
"""

import dataclasses
import os
from typing import Any

import torch.distributed as dist
from vllm import EngineArgs

from rankshift.config.learning import RolloutConfig
from rankshift.engines import vllm_images
from rankshift.engines.engine import default_params
from rankshift.models.long_rope import has_long_rope
from rankshift.models.module import Model
from rankshift.models.shape import Shape

# What is learned depends on these, or the ranks' own GPUs do. The config cannot change them.
_FIXED = {
    # Log-probabilities otherwise ignore the temperature.
    "logprobs_mode": "processed_logprobs",
    "generation_config": "vllm",
    "skip_tokenizer_init": True,
    "trust_remote_code": False,
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "quantization": None,
}
# Newer versions have these switches, which must be off.
_OFF = (
    # From 0.36 it is on by default, and caps the GPU memory of the whole process, in which the
    # trainer and the update also work.
    "enable_extensible_kv_cache",
    # It would go round the engine's `_divide_logits`.
    "enable_batch_sharded_sampling",
)
SET_BY_RANKSHIFT = (
    *_FIXED,
    *_OFF,
    "model",
    "dtype",
    "enable_sleep_mode",
    "distributed_executor_backend",
)
ARGUMENTS = [field.name for field in dataclasses.fields(EngineArgs)]


def engine_arguments(model: Model, config: RolloutConfig, gpu_share: float) -> dict[str, Any]:
    """Return vLLM's arguments: our defaults, then the user's, then those that must hold."""
    dtype = model.module.dtype
    is_gpu = model.device.is_gpu
    defaults: dict[str, Any] = {
        "max_num_seqs": max(config.max_sequences, config.samples_per_prompt),
        "enable_prefix_caching": True,
        # The weights come from the store, so no rank reads the files for vLLM.
        "load_format": "dummy",
        "language_model_only": True,
    }
    text = model.module.config.get_text_config()
    if has_long_rope(text):
        # vLLM would stop at the length up to which the short rotation holds.
        defaults["max_model_len"] = text.max_position_embeddings
    if is_gpu:
        defaults |= {"gpu_memory_utilization": gpu_share}
        # Its own all-reduce shares a graph's buffers by CUDA IPC, which refuses expandable segments
        # (vLLM's issue 42609, open in 0.32).
        settings = (value for name, value in os.environ.items() if name.endswith("_ALLOC_CONF"))
        if any("expandable_segments:True" in value for value in settings):
            defaults["disable_custom_all_reduce"] = True
    else:
        # A CPU would compile for minutes, and take nearly all of the node's memory for its cache.
        cache_bytes = Shape.read(model.folder).cpu_cache_bytes(dtype.itemsize, config)
        defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": cache_bytes}
    ours = {"model": str(model.folder), "dtype": dtype, "enable_sleep_mode": is_gpu}
    ours["tensor_parallel_size"] = config.tensor_parallel
    ours["distributed_executor_backend"] = "external_launcher" if dist.is_initialized() else "uni"
    if model.routing.replays:
        ours["enable_return_routed_experts"] = True
    if leaves_tokens_out(model, config):
        # The processed ones would be normalised over the tokens that are left.
        ours["logprobs_mode"] = "raw_logprobs"
    if model.vision:
        vllm_images.check(model.vision, config, is_gpu)
    if model.vision and model.vision.is_used:
        ours |= vllm_images.arguments_for(model.vision)
    ours |= {name: False for name in _OFF if name in ARGUMENTS}
    return defaults | config.engine_args | _FIXED | ours


def leaves_tokens_out(model: Model, config: RolloutConfig) -> bool:
    return default_params(config).is_truncated or bool(model.never_sampled)
