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
from rankshift.engines.decoding import Decoder, PlainDecoder, Row, SharedDecoder
from rankshift.engines.engine import (
    Completion,
    Key,
    Progress,
    Request,
    RequestSlot,
    Seed,
    Work,
    default_params,
)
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

    @property
    def tokens_left(self) -> int:
        return (
            0 if self.completion.ended else self.request.max_new_tokens - len(self.completion.ids)
        )

    @property
    def row(self) -> Row:
        position = len(self.request.prompt_ids) + len(self.completion.ids) - 1
        return Row(self.number, position, position + self.tokens_left - 1)


@dataclass
class _Stretch:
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
        self, model: Model, config: RolloutConfig, eos_ids: frozenset[int], *_: float
    ) -> None:
        self._model, self._params, self._eos_ids = model, default_params(config), eos_ids
        self._decoder: Decoder = (SharedDecoder if model.shares_prompts else PlainDecoder)(model)
        self._queue: deque[Request] = deque()
        self._running: dict[Key, list[_Running]] = {}
        self._stretch: _Stretch | None = None
        self._seats = max(config.max_sequences, config.samples_per_prompt)
        # In `fixed` order a prompt is read alone, which the bits of stored runs depend on.
        self._most_read = _TOKENS_READ_TOGETHER * config.is_first_done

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
            if ended := {(key, row.number): row.completion for row in rows if not row.tokens_left}:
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
        self._queue, self._running = deque(), {}
        self.close()
        return {(row.request.key, row.number): (row.completion, row.generator) for row in rows}

    def _next_fits(self) -> bool:
        """Every request's lane of the cache is as long as the fullest one's."""
        if not (self._queue and self._running):
            return bool(self._queue)
        fullest = max(len(self._queue[0].seeds), *map(len, self._running.values()))
        return (len(self._running) + 1) * fullest <= self._seats

    def _rows_of(self, request: Request) -> list[_Running]:
        generators = map(np.random.default_rng, request.seeds)
        return [_Running(request, n, Completion(), each) for n, each in enumerate(generators)]

    def _join(self) -> Work:
        self._stretch, requests, tokens = None, list[Request](), 0
        while self._next_fits():
            if requests and tokens + len(self._queue[0].prompt_ids) > self._most_read:
                break
            requests.append(request := self._queue.popleft())
            self._running[request.key] = self._rows_of(request)
            tokens += len(request.prompt_ids)
        rows = [row for request in requests for row in self._running[request.key]]
        self._extend(rows, [self._draw(rows, self._decoder.join(requests))])
        return Work(tokens)

    def _burst(self) -> Work:
        if not self._stretch or self._stretch.is_over:
            # The old one's memory must be free first.
            self._stretch = None
            self._stretch = self._arrange()
        stretch, drawn = self._stretch, []
        longest = max(row.tokens_left for row in stretch.rows)
        context = sum(row.row.position for row in stretch.rows if row.tokens_left)
        for _ in range(min(self._model.device.pace.burst, stretch.steps_left, longest)):
            drawn.append(self._draw(stretch.rows, stretch.advance(stretch.tokens)))
            stretch.tokens = drawn[-1][0]
        stretch.steps_left -= len(drawn)
        return Work(0, len(drawn), self._extend(stretch.rows, drawn), len(drawn) * context)

    def _arrange(self) -> _Stretch:
        live = self._running
        rows = [row for of_group in live.values() for row in of_group]
        steps = min(self._model.device.pace.stretch, max(row.tokens_left for row in rows))
        advance = self._decoder.arrange({g: [r.row for r in live[g]] for g in live}, steps)
        return _Stretch(
            rows, advance, self._model.tensor([r.completion.ids[-1] for r in rows]), steps
        )

    def _draw(self, rows: list[_Running], logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Each row's token, its log-probability and, if they are replayed, its experts."""
        drawn, at, routing, routes = [], 0, self._model.routing, list[torch.Tensor]()
        if routing.replays:
            width = len(routing.layers) * routing.top_k
            logits, *routes = logits[:, :-width], logits[:, -width:].clone()
        for params, alike in groupby(rows, lambda row: row.request.params or self._params):
            generators = [row.generator for row in alike]
            drawn.append(draw(logits[at : (at := at + len(generators))], params, generators))
        joined = drawn[0] if len(drawn) == 1 else map(torch.cat, zip(*drawn, strict=True))
        return (*joined, *routes)

    def _extend(self, rows: list[_Running], drawn: list[tuple[torch.Tensor, ...]]) -> int:
        """Give each row its tokens up to its end, and count them. This waits for the device."""
        columns = [torch.stack(each, dim=1).double() for each in zip(*drawn, strict=True)]
        count, table = 0, torch.cat([each.view(len(rows), len(drawn), -1) for each in columns], 2)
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
