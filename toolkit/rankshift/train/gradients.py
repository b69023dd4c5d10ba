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


def _add_in_blocks(total: torch.Tensor, values: torch.Tensor, block_elements: int) -> None:
    for part, block in zip(total.split(block_elements), values.split(block_elements), strict=True):
        part.add_(block.to(total.dtype))


class GradientSum:
    def __init__(
        self, layout: Layout, device: Device, max_terms: int | None, on_host: float = 0.0
    ) -> None:
        """`max_terms` bounds a step's micro-batches on all ranks, and asks for fixed point.

        The last parameters, at least the share `on_host` of all, are then summed in host memory.
        """
        self._layout = layout
        self._device = device
        on_host = on_host if max_terms else 0.0
        starts = [span.start for span, _ in layout.places.values()] + [layout.elements]
        self._device_elements = max(at for at in starts if at <= (1 - on_host) * layout.elements)
        self._staging: torch.Tensor | None = None
        """Where the gradients that are summed on the host wait until the micro-batch ends."""
        self._staged_spans: list[slice] = []
        self._limit = 2.0**62 / max_terms if max_terms else None
        self.dtype = torch.int64 if max_terms else torch.float32
        self.scale = _FIXED_SCALE if max_terms else 1.0
        self._total: torch.Tensor | None = None
        self._host_total: torch.Tensor | None = None
        self._is_empty = True
        self._unchecked: list[tuple[str, torch.Tensor]] = []
        self.is_non_finite = False
        """Whether a gradient was not finite. Fixed point has no NaN to show that."""

    def begin(self) -> None:
        """Allocate the sum before a micro-batch, so that it need not fit between activations.

        Its memory stays until `offload`: a fragmented cache might not have so large a block again.
        """
        if self._total is None:
            self._total = torch.empty(
                self._device_elements, dtype=self.dtype, device=self._device.torch
            )
        if self._is_empty:
            self._total.zero_()
        self._is_empty = False

    def of(self, name: str) -> torch.Tensor:
        """Return one parameter's part of the sum, in its shape."""
        assert self._total is not None
        span, shape = self._layout.places[name]
        return self._total[span].view(shape)

    def add(self, name: str, gradient: torch.Tensor) -> None:
        """Add one parameter's gradient of a loss that was multiplied by `scale`."""
        if self._limit is None:
            self.of(name).add_(gradient)
            return
        self._watch(name, gradient)
        span = self._layout.places[name][0]
        values = gradient.reshape(-1)
        if span.start < self._device_elements:
            _add_in_blocks(self.of(name).view(-1), values, self._device.block_elements)
            return
        if self._staging is None:
            size = self._layout.elements - self._device_elements
            is_gpu = self._device.is_gpu
            self._staging = torch.empty(size, dtype=values.dtype, pin_memory=is_gpu)
        self._staged(span).copy_(values, non_blocking=True)
        self._staged_spans.append(span)

    def sum_of_rows(self, terms: torch.Tensor) -> torch.Tensor:
        """Add gradients up in the sum's own dtype. Each becomes that before it meets another."""
        total = terms.new_zeros(terms.shape[1], dtype=self.dtype)
        self._add_rows(total, terms)
        return total

    def add_rows(self, span: slice, terms: torch.Tensor) -> None:
        """Add several gradients of one span to the sum."""
        assert self._total is not None
        on_device = self._total[span]
        self._add_rows(on_device, terms[:, : len(on_device)])
        if len(on_device) < terms.shape[1]:
            rest = self.sum_of_rows(terms[:, len(on_device) :])
            self._device.add_to_host(rest, self._on_host()[span][len(on_device) :])

    def _add_rows(self, total: torch.Tensor, terms: torch.Tensor) -> None:
        for term in terms:
            _add_in_blocks(total, term, self._device.block_elements)

    def _watch(self, name: str, gradient: torch.Tensor) -> None:
        """Note a gradient's size, for `finish` to check."""
        if self._limit:
            smallest, largest = torch.aminmax(gradient.reshape(-1))
            self._unchecked.append((name, torch.maximum(-smallest, largest)))

    def _staged(self, span: slice) -> torch.Tensor:
        assert self._staging is not None
        return self._staging[span.start - self._device_elements : span.stop - self._device_elements]

    def _on_host(self) -> torch.Tensor:
        if self._host_total is None:
            # Unlike torch's, these zeros take no memory until they are written to.
            kind = np.int64 if self._limit else np.float32
            self._host_total = torch.from_numpy(np.zeros(self._layout.elements, kind))
        return self._host_total

    def finish(self) -> None:
        """Finish a micro-batch: add the gradients that wait on the host, and check all sizes.

        The cast to fixed point wraps a large value, and makes NaN a number.
        """
        if not (self._limit and self._unchecked):
            return
        names, magnitudes = zip(*self._unchecked, strict=True)
        self._unchecked = []
        for name, magnitude in zip(names, torch.stack(magnitudes).tolist(), strict=True):
            if not math.isfinite(magnitude):
                self.is_non_finite = True
            elif magnitude >= self._limit:
                raise JobError(
                    f"the gradient of {name} reaches {magnitude / self.scale:g}, and a "
                    f"reproducible run sums values up to {self._limit / self.scale:g}. "
                    "Lower train.learning_rate."
                )
        # Reading the magnitudes has also waited for the copies.
        for span in self._staged_spans:
            _add_in_blocks(self._on_host()[span], self._staged(span), 2**20)
        self._staged_spans = []

    def offload(self) -> None:
        """Move the sum to host memory. It stays there until the update, whatever the role."""
        if self._total is not None and not self._is_empty:
            self._device.add_to_host(self._total, self._on_host()[: self._device_elements])
        self._total = None
        self._is_empty = True

    def take(self, span: slice) -> torch.Tensor:
        """Return a slice of the sum on the device, which the caller may overwrite."""
        device = self._device.torch
        size = span.stop - span.start
        own = None if self._is_empty or self._total is None else self._total[span]
        if self._host_total is None and own is not None and len(own) == size:
            return own
        if self._host_total is None:
            total = torch.zeros(size, dtype=self.dtype, device=device)
        else:
            total = self._host_total[span].to(device)
        if own is not None:
            total[: len(own)].add_(own)
        return total

    def clear(self) -> None:
        self._host_total = None
        self._is_empty = True
        self.is_non_finite = False
