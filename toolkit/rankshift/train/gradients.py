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
        self._is_empty = True
        self._unchecked: list[tuple[str, torch.Tensor]] = []
        self.is_spoiled = False
        """Fixed point has no NaN, so this stands for one."""

    def begin(self) -> None:
        """Call it before a micro-batch, so that the sum never has to fit between activations.

        Its memory stays until `park`: a fragmented cache might not have so large a block again.
        """
        if self._total is None:
            self._total = torch.empty(
                self._layout.elements, dtype=self.dtype, device=self._device.torch
            )
        if self._is_empty:
            self._total.zero_()
        self._is_empty = False

    def of(self, name: str) -> torch.Tensor:
        """One parameter's part of the sum, in its shape."""
        assert self._total is not None
        span, shape = self._layout.places[name]
        return self._total[span].view(shape)

    def add(self, name: str, gradient: torch.Tensor) -> None:
        """Add one parameter's gradient of a loss that was multiplied by `scale`."""
        if self._limit is None:
            self.of(name).add_(gradient)
            return
        total, values = self.of(name).view(-1), gradient.reshape(-1)
        smallest, largest = torch.aminmax(values)
        self._unchecked.append((name, torch.maximum(-smallest, largest)))
        size = self._device.block_elements
        for part, block in zip(total.split(size), values.split(size), strict=True):
            part.add_(block.long())

    def check(self) -> None:
        """Call it after a micro-batch. The cast wraps a large value, and makes NaN a number."""
        if not (self._limit and self._unchecked):
            return
        (names, magnitudes), self._unchecked = zip(*self._unchecked, strict=True), []
        for name, magnitude in zip(names, torch.stack(magnitudes).tolist(), strict=True):
            if not math.isfinite(magnitude):
                self.is_spoiled = True
            elif magnitude >= self._limit:
                raise JobError(
                    f"the gradient of {name} reaches {magnitude / self.scale:g}, and a "
                    f"reproducible run sums values up to {self._limit / self.scale:g}. "
                    "Lower train.learning_rate."
                )

    def park(self) -> None:
        """Move the sum to host memory. It stays there until the update, whatever the role."""
        if self._total is not None and not self._is_empty:
            self._parked = self._device.stow(self._total, self._parked)
        self._total, self._is_empty = None, True

    def take(self, span: slice) -> torch.Tensor:
        """A slice of the sum on the device, which the caller may overwrite."""
        device, wholes = self._device.torch, (None if self._is_empty else self._total, self._parked)
        parts = [whole[span].to(device) for whole in wholes if whole is not None]
        if not parts:
            return torch.zeros(span.stop - span.start, dtype=self.dtype, device=device)
        return parts[0].add_(parts[1]) if parts[1:] else parts[0]

    def clear(self) -> None:
        self._parked, self._is_empty, self.is_spoiled = None, True, False
