"""Checks that vLLM computes with the weights that it was given.

Comparing its parameters would miss a stale copy that a kernel has packed for itself. So each layer
multiplies a one-hot vector, which gives back a column of its weights exactly, in any dtype.
An engine's ranks join their parts of it.
"""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from rankshift.errors import JobError
from rankshift.models.weights import Weights

_HEAD = "the output head"
_OWN = ", from this rank's first input"
_SPLIT_BY_OUTPUT = ColumnParallelLinear, VocabParallelEmbedding
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@contextmanager
def requiring_every_matrix(served: Any, version: int) -> Iterator[None]:
    """Around a reload, raise if a matrix got no value. Of that, vLLM itself only logs a warning.

    This covers what `check_weights` cannot read, such as experts. They would keep the random
    values of the start, or whatever lay in their memory after sleep.
    """
    load_weights = served.load_weights
    missing: list[str] = []

    # A tied matrix comes under only one of its names.
    named = list(served.named_parameters(remove_duplicate=False))
    uses = Counter(id(parameter) for _, parameter in named)
    matrices = [name for name, each in named if each.dim() > 1 and uses[id(each)] == 1]

    def watched(tensors: Any) -> Any:
        # The names that this returns are not always those of the parameters.
        loaded = load_weights(tensors)
        missing.extend(name for name in matrices if _has_no_value(served, name))
        return loaded

    served.load_weights = watched
    try:
        yield
    finally:
        del served.load_weights
    if missing:
        raise JobError(
            f"vLLM was given version {version}, and found no {missing[0]} in it. "
            "Its samples would not be the policy's. Use a tested vLLM, or rollout.engine=torch."
        )


def _has_no_value(served: Any, name: str) -> bool:
    """Whether a matrix has got no value so far in a reload.

    A layer then lies on the meta device, and queues what it gets until it is whole.
    """
    owner, _, own_name = name.rpartition(".")
    layer = served.get_submodule(owner)
    # Some parameters are derived from others after the load, and do not exist during it.
    parameter = getattr(layer, own_name, None)
    queued = [each for each, _ in get_layerwise_info(layer).loaded_weights]
    return parameter is not None and parameter.is_meta and own_name not in queued


def check_weights(served: Any, stored: dict[str, torch.Tensor], weights: Weights) -> int:
    """Raise if a layer differs from its `stored` column. Returns a checksum of what was read."""
    checksum = 0
    for key, found, owner in _served_columns(served, weights.flat.dtype):
        keys = [key] if key in stored else _fused_parts(key)
        # A layer that vLLM names or shapes in a way of its own goes unchecked.
        if not keys or not all(each in stored for each in keys):
            continue
        # Where an engine has more ranks than there are key heads, several hold each.
        copies = getattr(owner, "num_kv_head_replicas", 1)
        if copies > 1:
            keys += keys[1:] * (copies - 1)
        columns = [stored[each] for each in keys]
        if isinstance(owner, RowParallelLinear) and key.endswith("weight"):
            columns = [stored[each + _OWN] for each in keys]
        elif len(found) < sum(map(len, columns)) or isinstance(owner, _SPLIT_BY_OUTPUT):
            found = _joined(found, owner)
        expected = torch.cat(columns).float()
        found = found.float().cpu()
        # vLLM pads the vocabulary at its end, and may reorder a fused layer's rows.
        if not torch.equal(found[: len(expected)].sort().values, expected.sort().values):
            raise JobError(
                f"vLLM was given version {weights.version}, and computes {key} with other weights. "
                "Its samples would not be the policy's. Use a tested vLLM, or rollout.engine=torch."
            )
        checksum = zlib.crc32(found.numpy().tobytes(), checksum)
    return checksum


def _fused_parts(key: str) -> list[str]:
    """Name the parameters that vLLM has fused into this one, if it is of a known kind."""
    layer = key.split(".")[-2] if "." in key else key
    return [key.replace(layer, part) for part in _FUSED.get(layer, ())]


def _joined(part: torch.Tensor, owner: Any) -> torch.Tensor:
    """Gather a column from the ranks of the engine, if its layer is split between them."""
    is_split = getattr(owner, "tp_size", 2) > 1
    return get_tp_group().all_gather(part.contiguous(), dim=0) if is_split else part


def common_name(name: str) -> str:
    """Return a parameter's name without the prefix, on which the two libraries differ."""
    in_a_layer = re.search(r"\.\d+\..*", name)
    # A vision tower's layers are numbered and named as the decoder's are.
    tower = "the vision tower's " if re.search(r"\b(visual|vision_\w+)\.", name) else ""
    if in_a_layer:
        return f"{tower}layer {in_a_layer[0][1:]}"
    return tower + ".".join(name.split(".")[-2:])


def stored_columns(module: Any, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Copy what the check needs of one parameter that vLLM is being given."""
    owner, _, own_name = name.rpartition(".")
    layer = module.get_submodule(owner)
    is_head = getattr(layer, own_name) is module.get_output_embeddings().weight
    columns = {common_name(name): tensor} if tensor.dim() == 1 else {}
    if tensor.dim() == 2:
        is_transposed = isinstance(getattr(layer, "base_layer", layer), Conv1D)
        inputs = tensor if is_transposed else tensor.t()
        ranks = get_tp_group()
        own = inputs[len(inputs) // ranks.world_size * ranks.rank_in_group]
        columns = {common_name(name): inputs[0], common_name(name) + _OWN: own}
        if is_head:
            columns[_HEAD] = inputs[0]
    return {key: column.to("cpu", copy=True) for key, column in columns.items()}


def _served_columns(served: Any, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor, Any]]:
    """Yield the key, the column that vLLM computes with, and the layer of each parameter."""
    device = next(served.parameters()).device

    def through(layer: Any, width: int, dtype: torch.dtype) -> torch.Tensor:
        one_hot = torch.eye(1, width, dtype=dtype, device=device)
        return layer.quant_method.apply(layer, one_hot, None)[0]

    for name, layer in served.named_modules():
        # Linear attention keeps its convolution in such a layer, which then cannot multiply.
        if isinstance(layer, LinearBase) and layer.weight.dim() < 3:
            width = getattr(layer, "input_size_per_partition", layer.input_size)
            yield common_name(f"{name}.weight"), through(layer, width, layer.params_dtype), layer
        elif isinstance(layer, VocabParallelEmbedding):
            yield common_name(f"{name}.weight"), layer.weight[:, 0], layer
    head = getattr(served, "lm_head", None)
    if head:
        yield _HEAD, through(head, head.embedding_dim, dtype), head
    for name, parameter in served.named_parameters():
        if parameter.dim() == 1 and parameter.numel():
            yield (
                common_name(name),
                parameter.detach(),
                served.get_submodule(name.rpartition(".")[0]),
            )
