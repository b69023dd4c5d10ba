"""Answers the calls of one agent's episode, and keeps what was sampled for each."""

import asyncio
import hashlib
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from rankshift.agents import meaning
from rankshift.agents.calls import Answer, ModelCall, RefusedError
from rankshift.agents.rendering import Rendering
from rankshift.agents.tree import Node
from rankshift.chat.format import ChatFormat
from rankshift.episodes.sampler import Sampler
from rankshift.errors import InputError
from rankshift.samples.sequence import TokenSequence
from rankshift.samples.task import SamplingParams, Task, sample_seeds


class AgentCalls:
    """Calls that come side by side are sampled one after the other."""

    def __init__(
        self, task: Task, sampler: Sampler, seed: int, most: int, on_change: Callable[[], object]
    ) -> None:
        """`on_change` is called when a call has come, and when one is over."""
        self.answered: list[Node] = []
        self.under_way: set[asyncio.Task[Answer]] = set()
        self.is_over_budget = False
        self.failure: BaseException | None = None
        """A fault of the job's, and not of the agent's."""
        self._task = task
        self._sampler = sampler
        self._seed = seed
        self._calls_left = most
        self._on_change = on_change
        self._by_meaning = defaultdict[bytes, list[Node]](list)
        self._times_asked = Counter[bytes]()
        self._one_at_a_time = asyncio.Lock()
        self._sampling: asyncio.Task[Answer] | None = None

    def accept(self, call: ModelCall) -> asyncio.Future[Answer]:
        self._on_change()
        if not self._calls_left:
            self.is_over_budget = True
            raise RefusedError("this episode has used up agent.max_calls.")
        self._calls_left -= 1
        try:
            rendering = Rendering(self._sampler.format, call, self._task.row)
            start = meaning.digest(call.tools, rendering.settings)
            digests = list(accumulate(call.messages, meaning.extended, initial=start))
            node = rendering.node(*self._parent_of(call, digests))
        except InputError as error:
            raise RefusedError(str(error)) from None
        context = TokenSequence.given(node.ids())
        most = min(self._room(node, len(context)), call.max_tokens or 2**31)
        params = self._task.params._replace(max_tokens=most, stop=call.stop)
        seed = self._seed_for(context, params)
        if node.parent:
            node.parent.is_continued = True

        async def answer() -> Answer:
            async with self._one_at_a_time:
                self._sampling = running
                sampled = await self._sampler.generate(context, params, seed)
            read = _read(node, call, rendering.format, context, sampled, seed)
            self._remember(node, call, digests, read)
            return read

        running = asyncio.create_task(answer())
        self.under_way.add(running)
        running.add_done_callback(self._note_end)
        return running

    def count_tokens(self, call: ModelCall) -> int:
        try:
            return len(Rendering(self._sampler.format, call, self._task.row).whole())
        except InputError as error:
            raise RefusedError(str(error)) from None

    async def finish(self) -> None:
        """Drop the calls that wait. An engine cannot drop the one that it has, so that is kept."""
        for running in self.under_way - {self._sampling}:
            running.cancel()
        await asyncio.gather(*self.under_way, return_exceptions=True)

    def _note_end(self, running: asyncio.Task[Answer]) -> None:
        self.under_way.discard(running)
        if not running.cancelled():
            self.failure = self.failure or running.exception()
        self._on_change()

    def _parent_of(self, call: ModelCall, digests: list[bytes]) -> tuple[Node | None, int]:
        """Find the call that this one extends furthest, and how many messages it accounts for."""
        most = len(call.messages) - call.continues_last_message
        for count in range(most, 0, -1):
            alike = self._by_meaning.get(digests[count])
            if not alike:
                continue
            # Equal answers can follow different thinking. The latest wins a tie.
            thinking = call.messages[count - 1].get("reasoning_content")
            parent = max(
                reversed(alike),
                key=lambda node: (node.turn.thinking == thinking, not node.is_continued),
            )
            return parent, count
        return None, 0

    def _room(self, node: Node, context_tokens: int) -> int:
        """Return how many tokens a call may sample, or refuse it."""
        tokenizer = self._sampler.format.tokenizer
        most = self._task.params.max_tokens
        longest = tokenizer.context - 1 if node.parent else tokenizer.longest_prompt
        if not 0 < context_tokens <= longest:
            cause = f"{context_tokens} tokens > {longest} maximum"
        elif node.completion_tokens() >= most:
            cause = f"its conversation has used up the {most} tokens of rollout.max_new_tokens"
        else:
            return min(most - node.completion_tokens(), tokenizer.context - context_tokens)
        # Agents know this code and these words, and may then shorten their context.
        raise RefusedError(f"prompt is too long: {cause}.", code="context_length_exceeded")

    def _seed_for(self, context: TokenSequence, params: SamplingParams) -> int:
        """It follows from what is asked and how often that was, and not from when."""
        asked = hashlib.sha256(context.ids.tobytes() + meaning.digest(params)).digest()
        place = (int.from_bytes(asked[:16]), self._times_asked[asked])
        self._times_asked[asked] += 1
        return sample_seeds(self._seed, place, 1)[0]

    def _remember(self, node: Node, call: ModelCall, digests: list[bytes], answer: Answer) -> None:
        """List a call under each chat by which a client may go on from it."""
        self.answered.append(node)
        before = digests[-1]
        text = answer.text
        if call.continues_last_message:
            before = digests[-2]
            text = call.messages[-1]["content"] + text
        # Some agents put back the stop text, which the answer leaves out.
        for said in {text, text + (answer.stop_text or "")}:
            message = node.turn.message | {"content": said}
            self._by_meaning[meaning.extended(before, message)].append(node)


def _read(
    node: Node,
    call: ModelCall,
    chat_format: ChatFormat,
    context: TokenSequence,
    sampled: TokenSequence,
    seed: int,
) -> Answer:
    """Give a node its turn, and return that as the agent gets it."""
    node.sampled, stop_text = _up_to_a_stop(sampled, call.stop, chat_format)
    turn = chat_format.read(node.sampled.ids.tolist(), context.ids, until=stop_text)
    node.turn = replace(turn, calls=turn.calls[:1]) if call.one_tool_at_a_time else turn
    has_ended = node.sampled.ended or stop_text is not None
    node.is_whole = has_ended or len(node.sampled) == call.max_tokens
    answer = Answer(
        id=f"{seed:016x}",
        text=turn.answer,
        thinking=turn.thinking,
        tool_calls=node.turn.calls,
        ending="end",
        stop_text=stop_text,
        prompt_tokens=len(context),
        tokens=len(node.sampled),
        thinking_tokens=turn.thinking_tokens,
    )
    if not has_ended:
        answer.ending = "length"
    elif turn.calls:
        answer.ending = "tool calls"
    elif stop_text:
        answer.ending = "stop text"
    return answer


def _up_to_a_stop(
    sampled: TokenSequence, stops: tuple[str, ...], chat_format: ChatFormat
) -> tuple[TokenSequence, str | None]:
    """Cut a turn after the token that completes a stop text. An engine runs a few past it."""
    ids = sampled.ids[: len(sampled) - sampled.ended].tolist()

    def stop_within(tokens: int) -> str | None:
        text = chat_format.tokenizer.decode(ids[:tokens], skip_special=False)
        return min((stop for stop in stops if stop in text), key=text.index, default=None)

    if not (stops and stop_within(len(ids))):
        return sampled, None
    tokens = bisect_left(range(len(ids)), True, key=lambda count: bool(stop_within(count)))
    return sampled[:tokens], stop_within(tokens)
