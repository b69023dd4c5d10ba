"""The sum of a step's gradients on one rank: in fp32, or in fixed point for the same bits."""

import math

import torch

from rankshift.device import Device
from rankshift.errors import JobError
from rankshift.models.weights import Layout

# Integers add up to the same total in any order. The sums are not yet divided by the token count,
# so a resolution of 2^-32 lies far below fp32's, and each value has 31 bits before the point.
_FIXED_SCALE = 2.0**32


class GradientSum:
    def __init__(self, layout: Layout, device: Device, max_terms: int | None) -> None:
        """`max_terms` bounds a step's micro-batches on all ranks, and asks for fixed point."""
        self._layout, self._device = layout, device
        self._limit = 2.0**62 / max_terms if max_terms else None
        self.dtype = torch.int64 if max_terms else torch.float32
        self.scale = _FIXED_SCALE if max_terms else 1.0
        self._total: torch.Tensor | None = None
        self._parked: torch.Tensor | None = None
        self.is_spoiled = False
        """Fixed point has no NaN, so this stands for one."""

    def of(self, name: str) -> torch.Tensor:
        """One parameter's part of the sum, in its shape."""
        if self._total is None:
            self._total = torch.zeros(
                self._layout.elements, dtype=self.dtype, device=self._device.torch
            )
        span, shape = self._layout.places[name]
        return self._total[span].view(shape)

    def add(self, name: str, gradient: torch.Tensor) -> None:
        """Add one parameter's gradient of a loss that was multiplied by `scale`."""
        if self._limit is None:
            self.of(name).add_(gradient)
            return
        total, values = self.of(name).view(-1), gradient.reshape(-1)
        # The cast would wrap a large value around, and turn NaN into a number.
        smallest, largest = torch.aminmax(values)
        if not math.isfinite(magnitude := torch.maximum(-smallest, largest).item()):
            self.is_spoiled = True
            return
        if magnitude >= self._limit:
            raise JobError(
                f"the gradient of {name} reaches {magnitude / self.scale:g}, and a reproducible "
                f"run sums values up to {self._limit / self.scale:g}. Lower train.learning_rate."
            )
        size = self._device.block_elements
        for part, block in zip(total.split(size), values.split(size), strict=True):
            part.add_(block.long())

    def park(self) -> None:
        """Move the sum to host memory. It stays there until the update, whatever the role."""
        if self._total is not None:
            self._parked, self._total = self._device.stow(self._total, self._parked), None

    def take(self, span: slice) -> torch.Tensor:
        """A slice of the sum on the device, which the caller may overwrite."""
        device = self._device.torch
        parts = [
            whole[span].to(device) for whole in (self._total, self._parked) if whole is not None
        ]
        if not parts:
            return torch.zeros(span.stop - span.start, dtype=self.dtype, device=device)
        return parts[0].add_(parts[1]) if parts[1:] else parts[0]

    def clear(self) -> None:
        self._total = self._parked = None
        self.is_spoiled = False
