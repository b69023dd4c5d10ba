"""Optimizer state in host memory, updated on CPU and GPU at once. See docs/large-models.md.

This package works without the rest of rankshift. The names in `__all__` are public.
"""

from rankshift.offload.deepspeed_adapter import interleave_deepspeed
from rankshift.offload.optimizer import InterleavedAdamW

__all__ = ["InterleavedAdamW", "interleave_deepspeed"]
