"""A conversation with the model, turn by turn. Episodes are written with it."""

import time
from collections import Counter
from functools import lru_cache

from rankshift.chat.format import ChatFormat
from rankshift.episodes.sampler import Sampler
from rankshift.errors import InputError, JobError
from rankshift.samples.sample import Sample, Transcript
from rankshift.samples.sequence import TokenSequence
from rankshift.samples.task import Message, Prompt, Task, sample_seeds
from rankshift.samples.turn import Turn


@lru_cache(maxsize=1)
def _prompt_of(task: Task, chat_format: ChatFormat) -> TokenSequence:
    """A group's samples begin one after the other, so this encodes its prompt once."""
    return TokenSequence.given(chat_format.tokenizer.encode(task.prompt, task.row))


class Chat:
    """Call `sample` and `add` in turn, and then `to_sample`."""

    def __init__(self, task: Task, sampler: Sampler, seed: int) -> None:
        self.prompt = task.prompt
        self.said: list[Turn] = []
        """The model's turns."""
        self.messages: list[Message] = []
        """Those turns, with what answered them."""
        self.counts = Counter[str]()
        """For the metrics."""
        self.is_whole = False
        """Whether the last turn has ended, with a stop token or at the limit for one turn."""
        self._task = task
        self._sampler = sampler
        self._format = sampler.format
        self._seed = seed
        self._prompt_for_model = task.prompt
        self._completion: list[TokenSequence] = []
        """Each turn and each reply, in order."""
        self._context: list[TokenSequence] = []
        """The pieces of the sequence in which the next turn is sampled."""
        self._earlier: list[TokenSequence] = []
        """The sequences that have been closed."""
        self._context_has_thinking = False
        self._has_no_room = False
        self._turn_ended_at = 0.0

    @property
    def seed(self) -> int:
        """For the next turn, and for whatever else is drawn before it."""
        return sample_seeds(self._seed, (len(self.said),), 1)[0] if self.said else self._seed

    @property
    def may_go_on(self) -> bool:
        """Whether the last turn is whole, and the model is allowed another."""
        most = self._task.max_turns
        return self.is_whole and (most is None or len(self.said) < most)

    @property
    def context_tokens(self) -> int:
        """Of the sequence in which the last turn was sampled, with that turn."""
        return sum(map(len, self._context))

    @property
    def last_turn(self) -> TokenSequence:
        return next(piece for piece in reversed(self._completion) if piece.trained_tokens)

    def begin_with(self, prompt: Prompt, escaped: Prompt) -> None:
        """Take another prompt than the task's. The model reads it in its `escaped` form."""
        ids = self._format.tokenizer.encode(escaped, self._task.row)
        if len(ids) >= self._format.tokenizer.context:
            raise InputError("it leaves no room in the model's context.")
        self.prompt = prompt
        self._prompt_for_model = escaped
        self._context = [TokenSequence.given(ids)]

    async def sample(self) -> Turn:
        """Let the model take its turn."""
        if not self._context:
            self._context = [_prompt_of(self._task, self._format)]
        if self._context[-1].trained_tokens:
            raise JobError("a chat was asked for a turn before its last one had been answered.")
        if self.said:
            waited_ms = round(1e3 * (time.perf_counter() - self._turn_ended_at))
            self.counts.update(answers=1, tool_ms=waited_ms)
        context = TokenSequence.join(self._context)
        most = min(self._room(len(context)), self._task.max_turn_tokens or 2**31)
        params = self._task.params._replace(max_tokens=most)
        sampled = await self._sampler.generate(context, params, self.seed)
        self._turn_ended_at = time.perf_counter()
        turn = self._format.read(sampled.ids.tolist(), context.ids)
        self._take_in(turn, sampled)
        return turn

    def add_user(self, text: str) -> bool:
        """Answer the last turn as the user. Returns False if the chat is over instead."""
        return self.add([{"role": "user", "content": text}])

    def add(self, replies: list[Message]) -> bool:
        """Answer the last turn. Returns False if the model can have no other, and adds nothing."""
        if not self.may_go_on:
            self.counts["at_turn_limit"] = int(self.is_whole)
            return False
        last = self._context[-1]
        stop_id = int(last.ids[-1]) if last.ended else None
        row = self._task.row
        reply = TokenSequence.given(self._format.reply_ids(self.said[-1], stop_id, replies, row))
        context = self._without_thinking(replies) or [*self._context, reply]
        if self._room(sum(map(len, context)), also_used=len(reply)) < 1:
            self._has_no_room = True
            return False
        if context[0] is not self._context[0]:
            self._earlier.append(TokenSequence.closed(self._context))
            self._context_has_thinking = False
        self._context = context
        self._completion.append(reply)
        self.messages += replies
        return True

    def to_sample(self) -> Sample:
        transcript = Transcript(
            self.prompt, TokenSequence.join(self._completion), self.said, self.messages
        )
        counts = self.counts + Counter(
            turns=len(self.said),
            thinking_tokens=sum(turn.thinking_tokens for turn in self.said),
            still_thinking=sum(turn.is_still_thinking for turn in self.said[-1:]),
        )
        sequences = [*self._earlier, TokenSequence.closed(self._context)]
        ended = self.is_whole and not self._has_no_room
        return Sample(sequences, ended, transcript=transcript, counts=counts)

    def _room(self, context_tokens: int, also_used: int = 0) -> int:
        """For the next turn, within the task's limit and the model's context."""
        used = sum(map(len, self._completion)) + also_used
        in_context = self._format.tokenizer.context - context_tokens
        return min(self._task.params.max_tokens - used, in_context)

    def _take_in(self, turn: Turn, sampled: TokenSequence) -> None:
        self.said.append(turn)
        self.messages.append(turn.message)
        self._completion.append(sampled)
        self._context.append(sampled)
        self._context_has_thinking |= bool(turn.thinking)
        self.is_whole = sampled.ended or len(sampled) == self._task.max_turn_tokens
        # A call that the limit on tokens has cut off says nothing about the model's format.
        if self.is_whole:
            self.counts.update(read_calls=len(turn.calls), unread_calls=turn.unread_calls)
            if turn.calls and not self.may_go_on:
                self.counts["at_turn_limit"] = 1

    def _without_thinking(self, replies: list[Message]) -> list[TokenSequence] | None:
        """A new context, where the template drops earlier thinking once these replies follow."""
        if not self._context_has_thinking:
            return None
        messages = [*self.messages, *replies]
        ids = self._format.history.ids(self._prompt_for_model, messages, self._task.row)
        return None if ids is None else [TokenSequence.given(ids)]
