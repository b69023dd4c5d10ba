"""CUDA graphs. A decode step is a thousand small kernels, which Python launches too slowly."""

from collections.abc import Callable

import torch

Step = Callable[[torch.Tensor], torch.Tensor]


class Graphed:
    """Runs a step once, records its kernels, and from then on replays them.

    So the step's Python runs no more, its shapes must not change, and it must not wait for the
    device. Each result is overwritten by the next.
    """

    def __init__(self, step: Step, stream: torch.cuda.Stream) -> None:
        # The graph keeps no tensor alive. The step does.
        self._step, self._stream = step, stream
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        if self._graph is None:
            return self._run_and_record(values)
        self._input.copy_(values)
        self._graph.replay()
        return self._output

    def _run_and_record(self, values: torch.Tensor) -> torch.Tensor:
        self._input, self._graph = values.clone(), torch.cuda.CUDAGraph()
        # Libraries load kernels and make a stream's workspace at first use, which no graph allows.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._step(self._input)
        torch.cuda.current_stream().wait_stream(self._stream)
        # NCCL's watchdog goes on calling CUDA from its own thread.
        with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            self._output = self._step(self._input)
        return result
