"""The `torch` rollout engine: a decode loop in which ended rows leave and new groups join."""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from rankshift.errors import JobError
from rankshift.models.module import Model
from rankshift.models.weights import Weights
from rankshift.rollout.decoding import Decoder, PlainDecoder, Row, SharedDecoder
from rankshift.rollout.engine import Key, Progress, Request
from rankshift.rollout.sampling import draw
from rankshift.storage.trajectories import Sample


@dataclass
class _Running:
    request: Request
    samples: list[Sample]
    generators: list[np.random.Generator]

    def live(self) -> list[int]:
        limit = self.request.max_new_tokens
        return [n for n, s in enumerate(self.samples) if not s.ended and len(s.ids) < limit]

    def rows(self) -> list[Row]:
        before = len(self.request.prompt_ids) - 1
        return [
            Row(n, self.samples[n].ids[-1], before + len(self.samples[n].ids)) for n in self.live()
        ]


class TorchEngine:
    def __init__(self, model: Model, temperature: float, eos_ids: frozenset[int]) -> None:
        self._model, self._temperature, self._eos_ids = model, temperature, eos_ids
        self._decoder: Decoder = (SharedDecoder if model.shares_prompts else PlainDecoder)(model)
        self._queue: deque[Request] = deque()
        self._running: dict[Key, _Running] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._queue or self._running)

    def load(self, weights: Weights) -> None:
        self._model.load(weights)

    def add(self, request: Request) -> None:
        self._queue.append(request)

    @torch.no_grad()
    def step(self) -> Progress:
        """Read one waiting prompt or, when none waits, give every unfinished sample a token."""
        prompt_tokens = 0
        if self._queue:
            request = self._queue.popleft()
            self._running[request.group] = _Running(
                request,
                [Sample([], []) for _ in request.seeds],
                [np.random.default_rng(seed) for seed in request.seeds],
            )
            groups, prompt_tokens = [request.group], len(request.prompt_ids)
            logits = self._decoder.join(request.group, request.prompt_ids, len(request.seeds))
        else:
            groups = list(self._running)
            logits = self._decoder.advance({group: self._running[group].rows() for group in groups})
        self._extend([self._running[group] for group in groups], logits)
        done = [group for group in groups if not self._running[group].live()]
        finished = {group: self._running.pop(group).samples for group in done}
        if not self._running:
            self._decoder.clear()
        return Progress(finished, prompt_tokens, 0 if prompt_tokens else len(logits))

    def _extend(self, groups: list[_Running], logits: torch.Tensor) -> None:
        live = [(group, number) for group in groups for number in group.live()]
        tokens, logprobs = draw(logits, self._temperature, [g.generators[n] for g, n in live])
        if not math.isfinite(sum(logprobs)):
            raise JobError("the model's logits are not finite. Lower train.learning_rate.")
        for (group, number), token, logprob in zip(live, tokens, logprobs, strict=True):
            sample = group.samples[number]
            sample.ids.append(token)
            sample.logprobs.append(logprob)
            sample.ended = token in self._eos_ids

    def sleep(self) -> None:
        # The cache went with the last sample.
        self._model.release()

    def fingerprint(self) -> int:
        return self._model.fingerprint()

    def close(self) -> None:
        self._decoder.clear()
