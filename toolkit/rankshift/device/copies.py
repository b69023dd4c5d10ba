"""Copies between host and device that run beside the arithmetic."""

from collections.abc import Callable, Sequence

import torch


class SideCopies:
    """On a GPU they have a stream of their own. A CPU makes them at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(
        self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]
    ) -> Callable[[], None]:
        """Copy once the arithmetic so far is done. The result makes later arithmetic wait for it.

        The caller keeps the tensors on the device alive until it has called that.
        """
        stream = self._stream
        if stream is None:
            _copy(targets, sources)
            return lambda: None
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            _copy(targets, sources)
        done = stream.record_event()
        return lambda: torch.cuda.current_stream(stream.device).wait_event(done)


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
