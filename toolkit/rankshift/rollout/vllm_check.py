"""Checks that vLLM computes with the weights that it was given.

Comparing its parameters would miss a stale copy that a kernel has packed for itself. So each layer
multiplies a one-hot vector, which gives back a column of its weights exactly, in any dtype.
"""

import re
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from rankshift.errors import JobError
from rankshift.models.weights import Weights

_HEAD = "the output head"
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def check_weights(served: Any, stored: dict[str, torch.Tensor], weights: Weights) -> int:
    """Raise if a layer differs from its `stored` column. Returns a checksum of what was read."""
    checksum = 0
    for key, found in _served_columns(served, weights.flat.dtype):
        layer = key.split(".")[-2] if "." in key else key
        keys = [key] if key in stored else [key.replace(layer, p) for p in _FUSED.get(layer, ())]
        # A layer that vLLM names or shapes in a way of its own goes unchecked.
        if not keys or not all(map(stored.__contains__, keys)):
            continue
        expected, found = torch.cat([stored[key] for key in keys]).float(), found.float().cpu()
        # vLLM pads the vocabulary at its end, and may reorder a fused layer's rows.
        if not torch.equal(found[: len(expected)].sort().values, expected.sort().values):
            raise JobError(
                f"vLLM was given version {weights.version}, and computes {key} with other weights. "
                "Its samples would not be the policy's. Use a tested vLLM, or rollout.engine=torch."
            )
        checksum = zlib.crc32(found.numpy().tobytes(), checksum)
    return checksum


def _key(name: str) -> str:
    """A parameter's name without the prefix, on which the two libraries differ."""
    in_a_layer = re.search(r"\.\d+\..*", name)
    return f"layer {in_a_layer[0][1:]}" if in_a_layer else ".".join(name.split(".")[-2:])


def stored_columns(module: Any, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """What the check needs of one parameter that vLLM is being given."""
    layer = module.get_submodule(name.rpartition(".")[0])
    is_head = getattr(layer, name.rpartition(".")[2]) is module.get_output_embeddings().weight
    if tensor.dim() == 2:
        is_transposed = isinstance(getattr(layer, "base_layer", layer), Conv1D)
        tensor = tensor[0] if is_transposed else tensor[:, 0]
    keys = [_key(name)] * (tensor.dim() == 1) + [_HEAD] * is_head
    return {key: tensor.to("cpu", copy=True) for key in keys}


def _served_columns(served: Any, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    device = next(served.parameters()).device

    def through(layer: Any, width: int) -> torch.Tensor:
        one_hot = torch.eye(1, width, dtype=dtype, device=device)
        return layer.quant_method.apply(layer, one_hot, None)[0]

    for name, layer in served.named_modules():
        if isinstance(layer, LinearBase):
            yield _key(f"{name}.weight"), through(layer, layer.input_size)
        elif isinstance(layer, VocabParallelEmbedding):
            yield _key(f"{name}.weight"), layer.weight[:, 0]
    if head := getattr(served, "lm_head", None):
        yield _HEAD, through(head, head.embedding_dim)
    for name, parameter in served.named_parameters():
        if parameter.dim() == 1 and parameter.numel():
            yield _key(name), parameter.detach()
