"""Sees which experts each token goes to, and can send it to those that sampled it instead.

Every router in transformers ends in a `topk` over its experts, and takes its weights from that or
from the same indices. So that one call is all that has to be known of it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode


def pack(experts: np.ndarray) -> bytes:
    """Encode a token's experts in each layer. No bytes at all mean that they are not known."""
    return (experts.astype(np.int32) + 1).astype("<u2").tobytes()


def expert_blocks(module: torch.nn.Module) -> dict[int, Any]:
    """Find the mixture-of-experts blocks, by their layer's number."""
    blocks = {}
    for name, block in module.named_modules():
        if hasattr(getattr(block, "experts", None), "num_experts"):
            layer = next(part for part in name.split(".") if part.isdigit())
            blocks[int(layer)] = block
    return blocks


class Routing:
    def __init__(self, module: Any, replays: bool) -> None:
        blocks = expert_blocks(module)
        self.top_k = getattr(module.config.get_text_config(), "num_experts_per_tok", 0)
        self.layers = list(blocks) if self.top_k else []
        self.experts = max((block.experts.num_experts for block in blocks.values()), default=0)
        self.replays = replays
        self.forced: torch.Tensor | None = None
        """The experts to use, as (tokens, layers, experts). At -1 the router may choose."""
        self.chosen: dict[int, torch.Tensor] = {}
        """The experts that the tokens of the last pass went to, by layer."""
        self._loads: torch.Tensor | None = None
        for at, layer in enumerate(self.layers):
            blocks[layer].forward = partial(_watched, self, at, blocks[layer].forward)

    def force(self, packed: Sequence[bytes], upload: Callable[..., torch.Tensor]) -> None:
        """Set each token's experts for the next pass, and for its layers' recomputation."""
        if not self.replays:
            return
        token_bytes = 2 * len(self.layers) * self.top_k
        joined = b"".join(each.ljust(token_bytes, b"\0") for each in packed)
        experts = np.frombuffer(joined, "<u2").astype(np.int64) - 1
        self.forced = upload(experts).view(len(packed), -1, self.top_k)

    def last_pass(self) -> torch.Tensor:
        """Return the experts that the last pass chose, as (tokens, layers, experts)."""
        return torch.stack([self.chosen[at] for at in range(len(self.layers))], dim=1)

    def count(self, tokens: torch.Tensor) -> None:
        """Add these tokens of the last pass to the load, if they are being trained."""
        if self.chosen and torch.is_grad_enabled():
            chosen = self.last_pass().index_select(0, tokens).transpose(0, 1).flatten(1)
            if self._loads is None:
                self._loads = chosen.new_zeros(len(self.layers), self.experts)
            self._loads.scatter_add_(1, chosen, torch.ones_like(chosen))

    def finish(self) -> np.ndarray | None:
        """End a backward pass, and return how many tokens each expert of each layer got."""
        loads = self._loads
        self._loads = None
        self.forced = None
        self.chosen = {}
        return None if loads is None else np.array(loads.tolist())


def _watched(routing: Routing, at: int, forward: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    if not (routing.replays or torch.is_grad_enabled()):
        return forward(*args, **kw)
    with _AtTheRouter(routing, at):
        return forward(*args, **kw)


class _AtTheRouter(TorchFunctionMode):
    def __init__(self, routing: Routing, at: int) -> None:
        super().__init__()
        self._routing = routing
        self._at = at

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        routing = self._routing
        if func not in (torch.topk, torch.Tensor.topk):
            return result
        scores = args[0]
        chosen = result[1]
        is_the_router = scores.shape[-1] == routing.experts and chosen.shape[1:] == (routing.top_k,)
        if not is_the_router:
            return result
        if routing.forced is not None:
            forced = routing.forced[:, self._at]
            chosen = torch.where(forced < 0, chosen, forced)
            result = torch.return_types.topk((scores.gather(1, chosen), chosen))
        routing.chosen[self._at] = chosen
        return result
