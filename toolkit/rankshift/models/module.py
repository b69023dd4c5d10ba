"""The transformers module that a rank's engines compute with, or take their names from."""

import copy
import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from rankshift.device import Device
from rankshift.errors import JobError
from rankshift.models.weights import Layout, Weights, fingerprint

# Models whose tokens meet only in plain causal attention, and whose logits are a linear head's.
_SHARING_MODELS = {"gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"}


class Attention(Protocol):
    """Decides which tokens of a packed sequence see which."""

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Attend. Arguments and result have the shape (tokens, heads, head size)."""


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention over one sequence of (tokens, heads, head size). Causal when there is no mask."""
    if (copies := query.shape[1] // key.shape[1]) > 1:
        key, value = (t.unsqueeze(2).expand(-1, -1, copies, -1).flatten(1, 2) for t in (key, value))
    query, key, value = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale
    )
    return output.squeeze(0).transpose(0, 1)


def _call_packing(
    module: Any, *tensors: Any, packing: Attention, scaling: float, **_: Any
) -> tuple[torch.Tensor, None]:
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in tensors[:3])
    return packing(module.layer_idx, query, key, value, scaling).unsqueeze(0), None


AttentionInterface.register("rankshift", _call_packing)


def can_share_prompts(config: Any) -> bool:
    """Whether a group's samples can share one computation of their prompt."""
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        config.model_type in _SHARING_MODELS
        and not getattr(config, "sliding_window", None)
        # These two change every position's rotation with the longest sequence of the batch.
        and rope not in ("dynamic", "longrope")
    )


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


class Model:
    """A module with dropout off. Once loaded, its parameters are views of one flat tensor."""

    def __init__(
        self, folder: Path, dtype: torch.dtype, device: Device, serves_both_roles: bool = True
    ) -> None:
        self.device, self._serves_both_roles = device, serves_both_roles
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.shares_prompts = can_share_prompts(config)
        self.module: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="rankshift" if self.shares_prompts else None,
            trust_remote_code=False,
        ).eval()
        if self.shares_prompts:
            device.tune(self.module)
        self.parameters: dict[str, torch.nn.Parameter] = dict(self.module.named_parameters())
        self.layout = Layout(self.parameters.items())
        self.head = self.module.get_output_embeddings()
        self._flat: torch.Tensor | None = None
        self._loaded: Weights | None = None
        self.device_weights: torch.Tensor | None = None
        """The flat weights, where the device has a copy of its own."""

    def read_pretrained(self, span: slice, out: torch.Tensor) -> None:
        """Copy a slice of the flat weights that the model came with. Call it before `load`."""
        for name, (place, _) in self.layout.places.items():
            start, stop = max(span.start, place.start), min(span.stop, place.stop)
            if start < stop:
                values = self.parameters[name].detach().reshape(-1)
                out[start - span.start : stop - span.start] = values[
                    start - place.start : stop - place.start
                ]

    def load(self, weights: Weights) -> None:
        """Compute with these weights, on the device."""
        if not self._loaded or weights.version != self._loaded.version:
            previous, self._flat = self._flat, self.device.mirror(weights.flat, self._flat)
            if self._flat is not previous:
                self._point_at(self._flat)
            if previous is None:
                self.module.to(self.device.torch)
            is_copy = self._flat.data_ptr() != weights.flat.data_ptr()
            self.device_weights, self._loaded = self._flat if is_copy else None, weights
        if self.fingerprint() != fingerprint(weights.flat):
            raise JobError(f"the weights on the device are not those of version {weights.version}.")

    def prefetch(self, weights: Weights, missing: Sequence[slice]) -> None:
        """Start the copies that complete a version whose other parts are in `device_weights`."""
        assert self.device_weights is not None
        for span in missing:
            self.device_weights[span].copy_(weights.flat[span], non_blocking=True)
        self._loaded = weights

    def view(self, weights: Weights) -> None:
        """Hold these weights where they lie, in host memory, and none on the device."""
        self._point_at(weights.flat)
        self._flat = self.device_weights = self._loaded = None

    def release(self) -> None:
        """Give up device memory as the rank changes role. Weights that both roles use stay."""
        if self._loaded and not self._serves_both_roles:
            self.view(self._loaded)
        self.device.release_cached_memory()

    def replica(self, weights: Weights) -> "Model":
        """A module for a backend to take apart. Its parameters start as views of the store."""
        twin, views = copy.copy(self), self.layout.views(weights.flat)
        twin.parameters = {name: torch.nn.Parameter(view) for name, view in views}
        copies = {id(self.parameters[name]): new for name, new in twin.parameters.items()}
        twin.module = copy.deepcopy(self.module, copies)
        twin.head = twin.module.get_output_embeddings()
        return twin

    def recompute_layers(self) -> None:
        # transformers' own switch works only in training mode, which turns dropout on.
        for layer in self.module.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(_recomputed, layer.forward)

    def _point_at(self, flat: torch.Tensor) -> None:
        for name, view in self.layout.views(flat):
            self.parameters[name].data = view

    def fingerprint(self) -> int:
        assert self._flat is not None
        return fingerprint(self._flat)

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> torch.Tensor:
        return torch.as_tensor(values, dtype=dtype, device=self.device.torch)

    def hidden_states(self, ids: list[int], positions: list[int], packing: Attention) -> Any:
        """What the head reads, for a packed sequence. Only for a model that shares prompts."""
        output = self.module.base_model(
            input_ids=self.tensor([ids]),
            position_ids=self.tensor([positions]),
            use_cache=False,
            packing=packing,
        )
        return output.last_hidden_state.squeeze(0)

    def save(self, folder: Path) -> str:
        """Write what `from_pretrained` loads, and return the SHA-256 of its tensors."""
        self.module.save_pretrained(folder)
        shards = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
        shard_of = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118
        digest = hashlib.sha256()
        for name in sorted(shard_of):
            digest.update(name.encode())
            digest.update(shard_of[name].get_tensor(name).flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()
