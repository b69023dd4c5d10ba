"""A group on its home rank, from its task to its last sample.

It is each sample's `Sampler`, and decides when their requests go out.
"""

import asyncio
from collections import Counter
from collections.abc import Callable

from rankshift.chat.format import ChatFormat
from rankshift.episodes.sampler import TurnRequest, TurnResult
from rankshift.errors import JobError
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import TokenSequence
from rankshift.samples.task import SamplingParams, Task
from rankshift.schedule.messages import GroupId


class GroupState:
    """Only the thread of the event loop may use it."""

    def __init__(
        self,
        name: GroupId,
        task: Task,
        version: int,
        home: int,
        on_change: Callable[["GroupState"], None],
    ) -> None:
        """`on_change` is called when a sample has asked for a turn, or has ended."""
        self.name = name
        self.task = task
        self.version = version
        """The newest when it began."""
        self.home = home
        self.samples: dict[int, Sample] = {}
        self.has_begun = False
        """Whether any of its requests has gone out."""
        self._on_change = on_change
        self._waiting: dict[int, asyncio.Future[TurnResult]] = {}
        self._unsent: list[TurnRequest] = []
        self._unreported_ends = 0

    @property
    def size(self) -> int:
        return len(self.task.seeds)

    @property
    def is_between_turns(self) -> bool:
        """Whether some sample has neither ended nor asked for its next turn."""
        return len(self._waiting) + len(self.samples) < self.size

    @property
    def all_want_a_turn(self) -> bool:
        return len(self._unsent) == self.size

    def request(self, request: TurnRequest) -> asyncio.Future[TurnResult]:
        self._check_is_not_waiting(request.number)
        self._waiting[request.number] = asyncio.get_running_loop().create_future()
        self._unsent.append(request)
        self._on_change(self)
        return self._waiting[request.number]

    def deliver(self, result: TurnResult) -> None:
        if self._waiting[result.number].cancelled():
            self._check_is_not_waiting(result.number)
        self._waiting.pop(result.number).set_result(result)

    def finish(self, number: int, sample: Sample) -> None:
        self._check_is_not_waiting(number)
        self.samples[number] = sample
        self._unreported_ends += 1
        self._on_change(self)

    def take_news(self) -> tuple[list[TurnRequest], int]:
        """The requests that have been made since the last call, and how many samples have ended."""
        requests = sorted(self._unsent, key=lambda request: request.number)
        ended = self._unreported_ends
        self._unsent = []
        self._unreported_ends = 0
        self.has_begun |= bool(requests)
        return requests, ended

    def _check_is_not_waiting(self, number: int) -> None:
        """An engine has the sample's turn, and cannot be told to drop it."""
        if number in self._waiting:
            raise JobError(
                f"the episode {self.task.episode} has given up a turn. It must wait for each one "
                "that it asks for, with no time limit."
            )


class SampleSampler:
    """The `Sampler` of one sample."""

    def __init__(self, group: GroupState, number: int, chat_format: ChatFormat) -> None:
        self.format = chat_format
        self.counts = Counter[str]()
        self._group = group
        self._number = number
        self._is_first = True
        # The coordinator counts on one turn at a time from each sample.
        self._one_at_a_time = asyncio.Lock()

    async def generate(
        self, context: TokenSequence, params: SamplingParams, seed: int
    ) -> TokenSequence:
        room = self.format.tokenizer.context - len(context)
        if not (len(context) and 0 < params.max_tokens <= room):
            raise JobError(
                f"the episode {self._group.task.episode} asked for {params.max_tokens} tokens "
                f"after {len(context)}, and the context has {self.format.tokenizer.context}."
            )
        async with self._one_at_a_time:
            request = TurnRequest(
                group=self._group.name,
                number=self._number,
                home=self._group.home,
                context_ids=context.ids,
                params=params,
                seed=seed,
                is_first=self._is_first,
                is_last=self._group.task.ends_with_its_turn,
                images=self._group.task.images,
            )
            self._is_first = False
            result = await self._group.request(request)
        self.counts["preempted"] += len(result.preempted_tokens)
        self.counts["preempted_tokens"] += sum(result.preempted_tokens)
        return result.turn
