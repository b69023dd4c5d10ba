"""What a group of samples is asked to do."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rankshift.config.views import set_key
from rankshift.samples.image import Images, images_of

Message = dict[str, Any]
Prompt = str | list[Message]

# The built-in kinds of episode. Any other name is the path of a function of the user's.
ONE_TURN = "one turn"
TOOL_USE = "tool use"
ENVIRONMENT = "environment"
AGENT = "agent"
REPLAY = "replay"
SUPERVISED = "supervised"


class SamplingParams(NamedTuple):
    """How tokens are drawn. Their log-probabilities are those from before top-p and top-k."""

    temperature: float
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    max_tokens: int = 0
    stop: tuple[str, ...] = ()
    """An engine ends a turn a few tokens after one of these texts."""

    @property
    def is_truncated(self) -> bool:
        return self.top_p < 1 or self.top_k > 0


@dataclass(frozen=True, eq=False)
class Task:
    episode: str
    """The kind of episode that makes each of its samples."""
    step: int
    position: int
    row_number: int
    """The row's place in the data, from 0."""
    seeds: list[int]
    """One for each sample."""
    row: dict[str, Any] = field(default_factory=dict)
    prompt: Prompt = ""
    prompt_column: str = "prompt"
    completion_column: str = "completion"
    params: SamplingParams = field(default_factory=lambda: SamplingParams(1.0))
    """Its `max_tokens` covers all of a sample's turns, and what answers them."""
    max_turns: int | None = None
    max_turn_tokens: int | None = None
    set_name: str = ""
    """Its set in `data.sets` or `eval.sets`. That of `data.path` or `eval.path` has no name."""
    is_held_out: bool = False
    home: int | None = None
    """For an episode that needs no engine: the rank on which it runs."""
    progress: dict[str, Any] = field(default_factory=dict)
    """The attributes of TRL's `trainer_state`."""

    @property
    def set_key(self) -> str:
        """Its set's key in `Config.views`, by which a rank finds its episode and its rewards."""
        return set_key(self.set_name, self.is_held_out)

    @property
    def images(self) -> Images:
        return images_of(self.row)

    @property
    def ends_with_its_turn(self) -> bool:
        """Whether it is known beforehand that no sample asks for a second turn."""
        return self.episode in (ONE_TURN, REPLAY, SUPERVISED)

    @property
    def asks_in_any_order(self) -> bool:
        """Whether the clock may decide which of a sample's turns is asked for first."""
        return self.episode == AGENT


def sample_seeds(run_seed: int, place: tuple[int, ...], samples: int) -> list[int]:
    """Each sample's seed. It follows from the sample's place in the run, never from a rank."""
    state = np.random.SeedSequence(run_seed, spawn_key=place).generate_state(samples, np.uint64)
    return (state >> np.uint64(1)).tolist()
