"""Refuses a vLLM, a model or an argument that cannot work, before a GPU is held."""

import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
)

from rankshift.config.engines import SAMPLERS
from rankshift.config.learning import RolloutConfig
from rankshift.errors import InputError, did_you_mean, first_line
from rankshift.models.image_processing import FAMILIES, is_only_multimodal

# What the engine uses of each class. Importing the engine tries the names that it imports.
_NAMES = {
    "vllm:EngineArgs": (
        "logprobs_mode",
        "generation_config",
        "skip_tokenizer_init",
        "language_model_only",
        "enable_sleep_mode",
        "enable_return_routed_experts",
        "kv_cache_memory_bytes",
        "disable_custom_all_reduce",
    ),
    "vllm:LLMEngine": (
        "from_vllm_config",
        "apply_model",
        "collective_rpc",
        "reset_encoder_cache",
        "sleep",
        "wake_up",
        "engine_core",
        "output_processor",
        "vllm_config",
    ),
    "vllm:SamplingParams": ("output_kind", "routed_experts_prompt_start"),
    "vllm.outputs:CompletionOutput": ("routed_experts",),
    "vllm.v1.engine.core_client:InprocClient": ("engine_core",),
    "vllm.v1.engine.core:EngineCore": ("scheduler",),
    "vllm.v1.core.sched.scheduler:Scheduler": ("requests", "running"),
    "vllm.v1.request:Request": (
        "num_output_tokens",
        "num_output_placeholders",
        "num_computed_tokens",
        "cache_salt",
    ),
    "vllm.v1.engine.output_processor:OutputProcessor": ("request_states",),
    "vllm.v1.engine.output_processor:RequestState": (
        "external_req_id",
        "detokenizer",
        "logprobs_processor",
        "routed_experts_chunks",
    ),
    "vllm.model_executor.layers.linear:QKVParallelLinear": ("num_kv_head_replicas",),
    "vllm.model_executor.model_loader.reload.types:LayerReloadingInfo": ("loaded_weights",),
}

_NEED_TORCHVISION = FAMILIES.keys() - {"idefics3"}


def check(folder: Path, config: RolloutConfig) -> None:
    """Raise an InputError that names the first thing which vLLM lacks or would not take."""
    _import_engine()
    _check_names()
    from rankshift.engines.vllm_arguments import ARGUMENTS, SET_BY_RANKSHIFT

    for name in config.engine_args:
        if name == "tensor_parallel_size":
            raise InputError(f"rollout.engine_args: for {name}, set rollout.tensor_parallel.")
        if name in SET_BY_RANKSHIFT:
            raise InputError(f"rollout.engine_args: rankshift sets {name} itself. Leave it out.")
        if name not in ARGUMENTS:
            hint = did_you_mean(name, ARGUMENTS)
            raise InputError(f"rollout.engine_args: vLLM has no {name}.{hint}")
    speculation = config.engine_args.get("speculative_config")
    if speculation and not (isinstance(speculation, dict) and speculation.get("method") == "ngram"):
        raise InputError(
            "rollout.engine_args: speculative_config must have `method: ngram`. Any other draft "
            "has weights of its own, which sleep would drop and no update would follow."
        )
    _check_model(folder, config.tensor_parallel)


def _import_engine() -> None:
    """Import the engine before anything else imports vLLM, since it sets vLLM's variables."""
    try:
        importlib.import_module("rankshift.engines.vllm_engine")
    except ImportError as error:
        raise _unfit(f"cannot be imported as rankshift needs ({first_line(error)})") from None


def _check_names() -> None:
    for place, names in _NAMES.items():
        dotted = place.replace(":", ".")
        try:
            kind = pkgutil.resolve_name(place)
        except (ImportError, AttributeError):
            raise _unfit(f"has no {dotted}") from None
        for name in names:
            if not _has(kind, name):
                raise _unfit(f"has no {dotted}.{name}")


def _has(kind: type, name: str) -> bool:
    """Whether the class or its instances have this attribute.

    Most exist only in an instance, which would need a GPU. So this reads the source.
    """
    if hasattr(kind, name):
        return True
    own = [each for each in kind.__mro__ if each.__module__.startswith("vllm.")]
    assignment = re.compile(rf"(self\.|^    ){re.escape(name)}\s*(:|=[^=])", re.MULTILINE)
    return any(assignment.search(inspect.getsource(each)) for each in own)


def _unfit(fault: str) -> InputError:
    return InputError(
        f"rollout.engine: this vLLM {fault}. Install 'vllm{SAMPLERS['vllm'].versions}', or use "
        "rollout.engine=torch."
    )


def check_heads(folder: Path, ranks: int) -> None:
    """Refuse an engine of so many ranks, if they cannot share the model's attention heads."""
    text = AutoConfig.from_pretrained(folder).get_text_config()
    heads = text.num_attention_heads
    keys = getattr(text, "num_key_value_heads", None) or ranks
    if heads % ranks or (keys % ranks and ranks % keys):
        raise InputError(
            f"rollout.tensor_parallel is {ranks}, which does not divide the model's {heads} heads "
            f"and {keys} key heads."
        )


def _check_model(folder: Path, ranks: int) -> None:
    from vllm import ModelRegistry

    check_heads(folder, ranks)
    shape = AutoConfig.from_pretrained(folder)
    if shape.model_type in _NEED_TORCHVISION and not importlib.util.find_spec("torchvision"):
        raise InputError(
            f"vLLM needs torchvision for {shape.model_type}. Install the one that suits your "
            "torch, or use rollout.engine=torch."
        )
    kinds = MODEL_FOR_CAUSAL_LM_MAPPING
    if is_only_multimodal(shape):
        kinds = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind: Any = kinds[type(shape)]
    is_known = kind.__name__ in ModelRegistry.get_supported_archs()
    # What vLLM lacks, it can run through transformers, if the model's attention can be replaced.
    if not is_known and not kind.is_backend_compatible():
        raise InputError(f"vLLM does not support {kind.__name__}. Use rollout.engine=torch.")
