"""The sum of a step's gradients on one rank: in fp32, or in fixed point for the same bits."""

import math

import numpy as np
import torch

from rankshift.device import Device
from rankshift.errors import JobError
from rankshift.models.weights import Layout

# Integers add up to the same total in any order. The sums are not yet divided by the token count,
# so a resolution of 2^-32 lies far below fp32's, and each value has 31 bits before the point.
_FIXED_SCALE = 2.0**32


def _add_whole_numbers(total: torch.Tensor, values: torch.Tensor, block_elements: int) -> None:
    for part, block in zip(total.split(block_elements), values.split(block_elements), strict=True):
        part.add_(block.long())


class GradientSum:
    def __init__(
        self, layout: Layout, device: Device, max_terms: int | None, on_host: float = 0.0
    ) -> None:
        """`max_terms` bounds a step's micro-batches on all ranks, and asks for fixed point.

        The last parameters, at least the share `on_host` of all, are then summed in host memory.
        """
        self._layout, self._device = layout, device
        starts = [span.start for span, _ in layout.places.values()] + [layout.elements]
        self._on_device = max(at for at in starts if at <= (1 - on_host) * layout.elements)
        self._landing: torch.Tensor | None = None
        """Where their gradients wait, as they came, until the micro-batch ends."""
        self._limit = 2.0**62 / max_terms if max_terms else None
        self.dtype = torch.int64 if max_terms else torch.float32
        self.scale = _FIXED_SCALE if max_terms else 1.0
        self._total: torch.Tensor | None = None
        self._parked: torch.Tensor | None = None
        self._is_empty = True
        self._unchecked: list[tuple[str, torch.Tensor]] = []
        self.is_non_finite = False
        """Fixed point has no NaN, so this stands for one."""

    def begin(self) -> None:
        """Call it before a micro-batch, so that the sum never has to fit between activations.

        Its memory stays until `park`: a fragmented cache might not have so large a block again.
        """
        if self._total is None:
            self._total = torch.empty(self._on_device, dtype=self.dtype, device=self._device.torch)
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
        span, values = self._layout.places[name][0], gradient.reshape(-1)
        smallest, largest = torch.aminmax(values)
        self._unchecked.append((name, torch.maximum(-smallest, largest)))
        if span.start < self._on_device:
            return _add_whole_numbers(self.of(name).view(-1), values, self._device.block_elements)
        if self._landing is None:
            size, is_gpu = self._layout.elements - self._on_device, self._device.is_gpu
            self._landing = torch.empty(size, dtype=values.dtype, pin_memory=is_gpu)
        self._landed(span).copy_(values, non_blocking=True)

    def _landed(self, span: slice) -> torch.Tensor:
        assert self._landing is not None
        return self._landing[span.start - self._on_device : span.stop - self._on_device]

    def _on_host(self) -> torch.Tensor:
        if self._parked is None:
            # Unlike torch's, these zeros take no memory until they are written to.
            kind = np.int64 if self._limit else np.float32
            self._parked = torch.from_numpy(np.zeros(self._layout.elements, kind))
        return self._parked

    def check(self) -> None:
        """Call it after a micro-batch. The cast wraps a large value, and makes NaN a number."""
        if not (self._limit and self._unchecked):
            return
        (names, magnitudes), self._unchecked = zip(*self._unchecked, strict=True), []
        for name, magnitude in zip(names, torch.stack(magnitudes).tolist(), strict=True):
            # Reading the magnitudes has also waited for the copies.
            if (span := self._layout.places[name][0]).start >= self._on_device:
                _add_whole_numbers(self._on_host()[span], self._landed(span), 2**20)
            if not math.isfinite(magnitude):
                self.is_non_finite = True
            elif magnitude >= self._limit:
                raise JobError(
                    f"the gradient of {name} reaches {magnitude / self.scale:g}, and a "
                    f"reproducible run sums values up to {self._limit / self.scale:g}. "
                    "Lower train.learning_rate."
                )

    def park(self) -> None:
        """Move the sum to host memory. It stays there until the update, whatever the role."""
        if self._total is not None and not self._is_empty:
            self._device.stow(self._total, self._on_host()[: self._on_device])
        self._total, self._is_empty = None, True

    def take(self, span: slice) -> torch.Tensor:
        """A slice of the sum on the device, which the caller may overwrite."""
        device, size = self._device.torch, span.stop - span.start
        own = None if self._is_empty or self._total is None else self._total[span]
        if self._parked is None and own is not None and len(own) == size:
            return own
        if self._parked is None:
            total = torch.zeros(size, dtype=self.dtype, device=device)
        else:
            total = self._parked[span].to(device)
        if own is not None:
            total[: len(own)].add_(own)
        return total

    def clear(self) -> None:
        self._parked, self._is_empty, self.is_non_finite = None, True, False
