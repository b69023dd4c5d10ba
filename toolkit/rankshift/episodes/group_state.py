"""A group from its row to its last turn. Its samples can part, and move from rank to rank."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from rankshift.chat.turn import Turn
from rankshift.data.prompts import Message, Prompt
from rankshift.data.store import Entry
from rankshift.engines.engine import Request, SamplingParams, Seed, sample_seeds
from rankshift.samples import EXPERTS, TOKEN_VERSIONS, TOOL_MASK, Sample
from rankshift.schedule.messages import GroupId, Part
from rankshift.usercode.snapshot import Snapshot


class Stage(Enum):
    SAMPLING, CALLING, DONE = range(3)


@dataclass
class Strand:
    """One sample on its way."""

    seed: int
    sample: Sample = field(default_factory=lambda: Sample([], [], columns={TOKEN_VERSIONS: []}))
    stage: Stage = Stage.SAMPLING
    turns: int = 0
    """Those that have ended."""
    turn_start: int = 0
    stream: Seed = None
    """From the engine that has handed it back in the middle of this turn."""
    said: list[Turn] = field(default_factory=list)
    """Its turns, as far as they have been read."""
    chat: list[Message] = field(default_factory=list)
    """With tools: its turns and their results."""
    counts: Counter[str] = field(default_factory=Counter)
    """For the metrics."""
    prompt: Prompt | None = None
    """With what its environment's reset has returned."""
    lead: int = 0
    """The tokens of that prompt which the group does not share. The sample begins with them."""
    max_new_tokens: int | None = None
    """Its own limit, if it has begun after the rest of its group."""
    lost: str | None = None
    """Why its environment has failed."""
    own_reward: float | None = None
    snapshot: Snapshot | None = None

    def read(self, ids: list[int], version: int) -> None:
        """Add tokens that are not the model's own. Its next turn begins after them."""
        self.sample.columns.setdefault(TOOL_MASK, [])
        self.sample.extend(
            ids, [0.0] * len(ids), {TOOL_MASK: 0, TOKEN_VERSIONS: version, EXPERTS: b""}
        )
        self.turn_start = len(self.sample.ids)

    @property
    def completion(self) -> Sample:
        """The sample as rewards get it: without the part of the prompt that it begins with."""
        ids = self.sample.ids[self.lead :]
        logprobs = self.sample.logprobs[self.lead :]
        columns = {name: values[self.lead :] for name, values in self.sample.columns.items()}
        return replace(self.sample, ids=ids, logprobs=logprobs, columns=columns)

    @property
    def turn_tokens(self) -> int:
        return len(self.sample.ids) - self.turn_start

    @property
    def turn_seed(self) -> int:
        return sample_seeds(self.seed, (self.turns,), 1)[0] if self.turns else self.seed


@dataclass(eq=False)
class Episode:
    group: GroupId
    entry: Entry
    size: int
    strands: dict[int, Strand]
    """Some or all of the group's samples, by number."""
    progress: dict[str, Any]
    """The attributes of TRL's `trainer_state`."""
    prompt_ids: list[int] = field(default_factory=list)
    max_new_tokens: int = 0
    """For each sample, over all its turns and with its tools' output."""
    params: SamplingParams | None = None
    prompt_column: str = "prompt"
    max_turn_tokens: int | None = None
    home: int | None = None
    """The rank on which its environments live."""

    @property
    def part(self) -> Part:
        return Part(self.group, tuple(sorted(self.strands)))

    @property
    def is_complete(self) -> bool:
        return len(self.at(Stage.DONE)) == self.size

    def at(self, stage: Stage) -> list[int]:
        return sorted(number for number, strand in self.strands.items() if strand.stage is stage)

    def split_off(self, numbers: Iterable[int]) -> "Episode":
        return replace(self, strands={number: self.strands.pop(number) for number in numbers})

    def room(self, strand: Strand) -> int:
        return (strand.max_new_tokens or self.max_new_tokens) + strand.lead - len(strand.sample.ids)

    def requests(self) -> list[Request]:
        """Samples without a token share their prompt. Each other goes on from its own ids."""
        new = [number for number in self.part.samples if not self.strands[number].sample.ids]
        others = [[number] for number in self.part.samples if number not in new]
        return [self._request(numbers) for numbers in (new, *others) if numbers]

    def _request(self, numbers: list[int]) -> Request:
        first, *_ = strands = [self.strands[number] for number in numbers]
        seeds = [each.turn_seed if each.stream is None else each.stream for each in strands]
        ids = self.prompt_ids + first.sample.ids
        room = min(self.room(first), (self.max_turn_tokens or 2**31) - first.turn_tokens)
        return Request((self.group, *numbers), ids, seeds, room, self.params)
