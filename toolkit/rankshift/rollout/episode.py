"""A group from its row to its last turn. Between two turns it can move to another rank."""

from dataclasses import dataclass, field
from typing import Any

from rankshift.data.prompts import Message
from rankshift.data.store import Entry
from rankshift.rollout.engine import Key, Request, sample_seeds
from rankshift.samples import TOOL_MASK, Sample
from rankshift.schedule.messages import GroupId


@dataclass
class ToolUse:
    calls: int = 0
    failures: int = 0
    seconds: float = 0.0


@dataclass
class Episode:
    group: GroupId
    entry: Entry
    seeds: list[int]
    progress: dict[str, Any]
    """The attributes of TRL's `trainer_state`."""
    version: int = 0
    prompt_ids: list[int] = field(default_factory=list)
    max_new_tokens: int = 0
    """For each sample, over all its turns and with its tools' output."""
    samples: list[Sample] = field(default_factory=list)
    chats: list[list[Message]] = field(default_factory=list)
    """With tools: each sample's turns and results, as messages."""
    turns: int = 0
    going_on: list[int] = field(default_factory=list)
    """The samples that get another turn."""
    tools: ToolUse = field(default_factory=ToolUse)

    def requests(self) -> list[Request]:
        """The next turn. After the first, each sample goes on from its own ids."""
        if not self.turns:
            return [Request((self.group,), self.prompt_ids, self.seeds, self.max_new_tokens)]
        return [
            Request(
                (self.group, number),
                self.prompt_ids + self.samples[number].ids,
                [self.seed_of(number)],
                self.room(number),
            )
            for number in self.going_on
        ]

    def seed_of(self, number: int) -> int:
        return sample_seeds(self.seeds[number], (self.turns,), 1)[0]

    def room(self, number: int) -> int:
        return self.max_new_tokens - len(self.samples[number].ids)

    def take(self, key: Key, samples: list[Sample]) -> dict[int, list[int]]:
        """Add what a request has generated. Returns the new ids, by sample."""
        if not self.turns:
            self.samples = samples
            return {number: sample.ids for number, sample in enumerate(samples)}
        whole, (turn,) = self.samples[key[-1]], samples
        whole.ended = turn.ended
        whole.extend(turn.ids, turn.logprobs, {TOOL_MASK: 1})
        return {key[-1]: turn.ids}
