"""The `torch` rollout engine: a decode loop in which ended rows leave and new groups join.

The rows are fixed for a stretch of steps, in which each token goes from one step to the next on
the device. The host looks at them once in a burst. `Device.pace` says how long both are.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from rankshift.config.learning import RolloutConfig
from rankshift.device.graphs import Step
from rankshift.engines.decoding import Decoder, Row
from rankshift.engines.engine import (
    Completion,
    Decode,
    Key,
    Progress,
    Request,
    RequestSlot,
    Seed,
    Work,
    default_params,
)
from rankshift.engines.packed_decoder import PackedDecoder
from rankshift.engines.padded_decoder import PaddedDecoder
from rankshift.engines.sampling import draw
from rankshift.errors import JobError
from rankshift.models.module import Model
from rankshift.models.routing import pack
from rankshift.models.weights import Weights

# Turns bring many short prompts, and each pass has a fixed cost.
_TOKENS_READ_TOGETHER = 1024


@dataclass
class _Running:
    request: Request
    number: int
    completion: Completion
    generator: np.random.Generator
    is_past_a_stop: bool = False

    @property
    def tokens_left(self) -> int:
        if self.completion.ended or self.is_past_a_stop:
            return 0
        return self.request.max_new_tokens - len(self.completion.ids)

    @property
    def row(self) -> Row:
        position = len(self.request.prompt_ids) + len(self.completion.ids) - 1
        return Row(self.number, position, position + self.tokens_left - 1)


@dataclass
class _Stretch:
    """A run of decode steps over fixed rows."""

    rows: list[_Running]
    advance: Step
    tokens: torch.Tensor
    steps_left: int

    @property
    def is_over(self) -> bool:
        live = sum(row.tokens_left > 0 for row in self.rows)
        return not self.steps_left or 2 * live <= len(self.rows)


class TorchEngine:
    cache_tokens = None

    def __init__(
        self,
        model: Model,
        config: RolloutConfig,
        eos_ids: frozenset[int],
        *_: float,
        decode: Decode | None = None,
    ) -> None:
        self._decode = decode
        self._model = model
        self._params = default_params(config)
        self._eos_ids = eos_ids
        self._decoder: Decoder = (
            PackedDecoder(model) if model.shares_prompts else PaddedDecoder(model)
        )
        self._queue: deque[Request] = deque()
        self._running: dict[Key, list[_Running]] = {}
        self._stretch: _Stretch | None = None
        self._slots = max(config.max_sequences, config.samples_per_prompt)
        # In `fixed` order a prompt is read alone, which the bits of stored runs depend on.
        self._most_read = _TOKENS_READ_TOGETHER if config.is_first_done else 0

    @property
    def is_busy(self) -> bool:
        return bool(self._queue or self._running)

    def load(self, weights: Weights) -> None:
        self._model.load(weights)

    def add(self, request: Request) -> None:
        self._queue.append(request)

    @torch.no_grad()
    def step(self) -> Progress:
        """Read waiting prompts or, when none waits, give every unfinished sample a burst."""
        work = self._join() if self._next_fits() else self._burst()
        finished: dict[RequestSlot, Completion] = {}
        for key, rows in list(self._running.items()):
            ended = {(key, row.number): row.completion for row in rows if not row.tokens_left}
            if ended:
                finished |= ended
                self._running[key] = [row for row in rows if row.tokens_left]
                if not self._running[key]:
                    del self._running[key]
        if not self._running:
            self.close()
        return Progress(finished, work)

    def take_back(self) -> dict[RequestSlot, tuple[Completion, Seed]]:
        rows = [row for rows in self._running.values() for row in rows]
        rows += [row for request in self._queue for row in self._rows_of(request)]
        self._queue = deque()
        self._running = {}
        self.close()
        return {(row.request.key, row.number): (row.completion, row.generator) for row in rows}

    def _next_fits(self) -> bool:
        """Whether the next request can join. Every lane of the cache is as long as the fullest."""
        if not (self._queue and self._running):
            return bool(self._queue)
        fullest = max(len(self._queue[0].seeds), *map(len, self._running.values()))
        return (len(self._running) + 1) * fullest <= self._slots

    def _rows_of(self, request: Request) -> list[_Running]:
        generators = map(np.random.default_rng, request.seeds)
        return [_Running(request, n, Completion(), each) for n, each in enumerate(generators)]

    def _join(self) -> Work:
        """Read the prompts of the requests that fit, and draw their samples' first tokens."""
        self._stretch = None
        requests: list[Request] = []
        tokens = 0
        while self._next_fits():
            if requests and tokens + len(self._queue[0].prompt_ids) > self._most_read:
                break
            request = self._queue.popleft()
            requests.append(request)
            self._running[request.key] = self._rows_of(request)
            tokens += len(request.prompt_ids)
        rows = [row for request in requests for row in self._running[request.key]]
        self._extend(rows, [self._draw(rows, self._decoder.join(requests))])
        return Work(tokens)

    def _burst(self) -> Work:
        """Decode a few steps without waiting for the device, and then read their tokens."""
        if not self._stretch or self._stretch.is_over:
            # The old one's memory must be free first.
            self._stretch = None
            self._stretch = self._arrange()
        stretch = self._stretch
        drawn = []
        longest = max(row.tokens_left for row in stretch.rows)
        context = sum(row.row.position for row in stretch.rows if row.tokens_left)
        for _ in range(min(self._model.device.pace.burst, stretch.steps_left, longest)):
            drawn.append(self._draw(stretch.rows, stretch.advance(stretch.tokens)))
            stretch.tokens = drawn[-1][0]
        stretch.steps_left -= len(drawn)
        steps = len(drawn)
        new_tokens = self._extend(stretch.rows, drawn)
        return Work(decode_steps=steps, decode_rows=new_tokens, context_tokens=steps * context)

    def _arrange(self) -> _Stretch:
        rows = []
        batch = {}
        for key, of_request in self._running.items():
            rows += of_request
            batch[key] = [running.row for running in of_request]
        steps = min(self._model.device.pace.stretch, max(row.tokens_left for row in rows))
        advance = self._decoder.arrange(batch, steps)
        latest_tokens = self._model.tensor([row.completion.ids[-1] for row in rows])
        return _Stretch(rows, advance, latest_tokens, steps)

    def _draw(self, rows: list[_Running], logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return each row's token, its log-probability and, if they are replayed, its experts."""
        routing = self._model.routing
        routes = []
        if routing.replays:
            width = len(routing.layers) * routing.top_k
            routes.append(logits[:, -width:].clone())
            logits = logits[:, :-width]
        drawn = []
        start = 0
        for params, alike in groupby(rows, lambda row: row.request.params or self._params):
            generators = [row.generator for row in alike]
            stop = start + len(generators)
            drawn.append(draw(logits[start:stop], params, generators, self._model.never_sampled))
            start = stop
        if len(drawn) == 1:
            tokens, logprobs = drawn[0]
        else:
            tokens = torch.cat([each[0] for each in drawn])
            logprobs = torch.cat([each[1] for each in drawn])
        return (tokens, logprobs, *routes)

    def _extend(self, rows: list[_Running], drawn: list[tuple[torch.Tensor, ...]]) -> int:
        """Give each row its tokens up to its end, and count them. This waits for the device."""
        columns = [torch.stack(each, dim=1).double() for each in zip(*drawn, strict=True)]
        count = 0
        table = torch.cat([each.view(len(rows), len(drawn), -1) for each in columns], 2)
        for row, of_row in zip(rows, table.tolist(), strict=True):
            for token, logprob, *experts in of_row:
                if not row.tokens_left:
                    break
                if not math.isfinite(logprob):
                    raise JobError("the model's logits are not finite. Lower train.learning_rate.")
                row.completion.ids.append(int(token))
                row.completion.logprobs.append(logprob)
                row.completion.versions.append(self._model.version)
                if experts:
                    row.completion.experts.append(pack(np.array(experts)))
                row.completion.ended = token in self._eos_ids
                row.is_past_a_stop = row.request.is_past_a_stop(row.completion.ids, self._decode)
                count += 1
        return count

    def sleep(self) -> None:
        # The cache went with the last sample.
        self._model.release()

    def fingerprint(self) -> int:
        return self._model.fingerprint()

    def close(self) -> None:
        self._stretch = None
        self._decoder.clear()
