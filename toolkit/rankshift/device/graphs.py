"""CUDA graphs. A decode step is a thousand small kernels, which Python launches too slowly."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from rankshift.printing import log

Step = Callable[[torch.Tensor], torch.Tensor]


class Graphed:
    """Runs a step once, records its kernels, and from then on replays them.

    So the step's Python runs no more, and its shapes must not change. Each result is overwritten by
    the next. A step that waits for the device cannot be recorded, and is run as it is. A model's
    experts wait where `grouped_mm` has no kernel of its own: on an A100, on ROCm, and in fp32.
    """

    def __init__(self, step: Step, stream: torch.cuda.Stream) -> None:
        # The graph keeps no tensor alive. The step does.
        self._step = step
        self._stream = stream
        self._graph: torch.cuda.CUDAGraph | None = None
        self._has_run = False

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        if not self._has_run:
            self._has_run = True
            return self._run_and_record(values)
        if self._graph is None:
            return self._step(values)
        self._input.copy_(values)
        self._graph.replay()
        return self._output

    def _run_and_record(self, values: torch.Tensor) -> torch.Tensor:
        self._input = values.clone()
        # Libraries load kernels and make a stream's workspace at first use, which no graph allows.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), _noting_waits() as notes:
            result = self._step(self._input)
        torch.cuda.current_stream().wait_stream(self._stream)
        if any("called a synchronizing" in str(note.message) for note in notes):
            _warn_once()
            return result
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog goes on calling CUDA from its own thread.
        with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            self._output = self._step(self._input)
        return result


@contextmanager
def _noting_waits() -> Iterator[list[warnings.WarningMessage]]:
    """Have torch warn of each operation that waits for the device, and collect all warnings."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        earlier = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield notes
        finally:
            torch.cuda.set_sync_debug_mode(earlier)


@cache
def _warn_once() -> None:
    log.warning("decoding goes without graphs, and will be slower: the model waits for this GPU.")
