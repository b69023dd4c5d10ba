"""Takes turns through a rank's engine, and sends each on: to its episode, or to another rank."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from rankshift.comm.messages import Address, EpisodeReport, Report
from rankshift.comm.node_store import NodeStore
from rankshift.config import Config
from rankshift.engines.engine import Completion, Request, RequestSlot, RolloutEngine, Work
from rankshift.episodes.runner import EpisodeRunner
from rankshift.episodes.sampler import TurnRequest, TurnResult
from rankshift.samples.sequence import TokenSequence
from rankshift.samples.task import Task
from rankshift.schedule.messages import Generate, Generated, GroupId, Part


class Generation:
    def __init__(
        self,
        rank: int,
        engine_number: int,
        config: Config,
        engine: RolloutEngine,
        runner: EpisodeRunner,
        store: NodeStore,
        send: Callable[[Report], None],
    ) -> None:
        self.engine = engine
        self._rank = rank
        self._engine_number = engine_number
        self._same_bits = config.repeats_rollout
        self._max_sequences = config.rollout.max_sequences
        self._runner = runner
        self._store = store
        self._send = send
        self._running: dict[tuple[GroupId, int], TurnRequest] = {}
        self._running_of = Counter[GroupId]()
        self._finished: defaultdict[GroupId, list[TurnRequest]] = defaultdict(list)
        """The turns that have ended since the last report."""
        self._unreported_s = 0.0
        self._reading_s = 0.0
        self._read_tokens = 0
        self._context_tokens = 0.0

    def start(self, command: Generate, payload: tuple[Task | list[Address], ...]) -> None:
        """Begin the groups that are new, and fetch the requests of the others."""
        began = time.perf_counter()
        work = list(zip(command.parts, payload, strict=True))
        tasks = {part.group: each for part, each in work if isinstance(each, Task)}
        addresses = [one for _, each in work if not isinstance(each, Task) for one in each]
        requests = self._store.take_objects(addresses)
        if tasks:
            requests += self._runner.begin(tasks, command.version)
        by_sample = {(request.group, request.number): request for request in requests}
        for name, numbers in command.parts:
            # A new group's episodes may have other things to do before their first turns.
            if (name, numbers[0]) in by_sample:
                self._add([by_sample[name, number] for number in numbers])
        self._unreported_s += time.perf_counter() - began

    def step(self) -> Work:
        began = time.perf_counter()
        finished, work = self.engine.step()
        if work.prompt_tokens:
            self._reading_s += time.perf_counter() - began
            self._read_tokens += work.prompt_tokens
        elif work.decode_steps:
            self._context_tokens = work.context_tokens / work.decode_steps
        for slot, completion in finished.items():
            request = self._leave(slot, completion)
            self._finished[request.group].append(request)
        self._unreported_s += time.perf_counter() - began
        if finished and self._report_is_due():
            self._report([])
        return work

    def preempt(self) -> None:
        """Give up every unfinished turn, for another rank to go on with."""
        if not self.engine.is_busy:
            return
        preempted = []
        for slot, (completion, seed) in self.engine.take_back().items():
            request = self._leave(slot, completion)
            request.seed = seed
            if request.sampled_tokens:
                request.preempted_tokens.append(len(request.context_ids) + request.sampled_tokens)
            preempted.append(request)
        self._report(preempted)

    def _add(self, requests: list[TurnRequest]) -> None:
        """Add some turns of one group. Those that begin with one prompt share a request."""
        fresh = [each for each in requests if each.is_first and not each.sampled_tokens]
        shared = fresh if all(_are_alike(fresh[0], each) for each in fresh) else []
        sharing = {each.number for each in shared}
        alone = [[each] for each in requests if each.number not in sharing]
        for together in filter(None, [shared, *alone]):
            first = together[0]
            context = np.concatenate([first.context_ids, *(each.ids for each in first.sampled)])
            self.engine.add(
                Request(
                    key=(first.group, *(each.number for each in together)),
                    prompt_ids=context.tolist(),
                    seeds=[each.seed for each in together],
                    max_new_tokens=first.params.max_tokens - first.sampled_tokens,
                    # An engine draws for all rows with equal parameters at once.
                    params=first.params._replace(max_tokens=0, stop=()),
                    stop=first.params.stop,
                    images=first.images,
                )
            )
        for request in requests:
            self._running[request.group, request.number] = request
            self._running_of[request.group] += 1

    def _leave(self, slot: RequestSlot, completion: Completion) -> TurnRequest:
        (name, *numbers), place = slot
        request = self._running.pop((name, numbers[place]))
        self._running_of[name] -= 1
        if not self._running_of[name]:
            del self._running_of[name]
        if completion.ids:
            request.sampled.append(completion.as_sequence())
        return request

    def _reportable(self) -> list[GroupId]:
        """For the same bits a group's next turn is one batch, and so waits for all of this one."""
        return [name for name in self._finished if not (self._same_bits and self._running_of[name])]

    def _report_is_due(self) -> bool:
        """Whether someone waits for one of the finished turns, or many have left the batch."""
        turns = [request for name in self._reportable() for request in self._finished[name]]
        is_awaited = any(not each.is_last or not self._running_of[each.group] for each in turns)
        return is_awaited or 4 * len(turns) >= self._max_sequences

    def _report(self, preempted: list[TurnRequest]) -> None:
        finished = [request for name in self._reportable() for request in self._finished.pop(name)]
        event = Generated(
            self._engine_number,
            self._unreported_s,
            ended=_parts(each for each in finished if each.is_last),
            paused=_parts(each for each in finished if not each.is_last),
            preempted=_parts(preempted),
            reread_s=self._reread_seconds(),
        )
        self._unreported_s = 0.0
        results = defaultdict[int, list[TurnResult]](list)
        for each in finished:
            turn = TokenSequence.join(each.sampled)
            results[each.home].append(
                TurnResult(each.group, each.number, turn, each.preempted_tokens)
            )
        own = results.pop(self._rank, None)
        requests = {(each.group, each.number): self._store.put_object(each) for each in preempted}
        away = {home: self._store.put_object(turns) for home, turns in results.items()}
        self._send(EpisodeReport(event, requests, away))
        if own:
            self._runner.deliver(own)

    def _reread_seconds(self) -> float:
        """What another rank would take to read the samples that are still in the batch."""
        if not (self.engine.is_busy and self._read_tokens):
            return 0.0
        return self._context_tokens * self._reading_s / self._read_tokens


def _are_alike(one: TurnRequest, other: TurnRequest) -> bool:
    return one.params == other.params and np.array_equal(one.context_ids, other.context_ids)


def _parts(requests: Iterable[TurnRequest]) -> tuple[Part, ...]:
    numbers = defaultdict(list)
    for request in requests:
        numbers[request.group].append(request.number)
    return tuple(Part(name, tuple(sorted(each))) for name, each in numbers.items())
