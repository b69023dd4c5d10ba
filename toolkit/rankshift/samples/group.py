"""The samples of one task."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from rankshift.samples.image import Images
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import TRAINED, VERSION, TokenSequence
from rankshift.samples.task import Task


class Heading(NamedTuple):
    """What an archive lists of a group, apart from its samples."""

    step: int
    position: int
    row: int
    version: int
    prompt_length: int
    samples: int
    set_name: str


@dataclass
class Group:
    step: int
    position: int
    row: int
    version: int
    """The oldest that has sampled one of its tokens."""
    prompt_ids: np.ndarray
    """What all its sequences begin with. They hold only what follows."""
    samples: list[Sample]
    prompt: str | None = None
    """The text of `prompt_ids`."""
    set_name: str = ""
    """Its task's. `row` counts within that set."""
    images: Images = ()
    """Those of its row, in the order of their placeholders."""
    task: Task | None = None
    """Known until the group is stored."""
    logged: dict[str, list[float]] = field(default_factory=dict)
    """Further numbers that its rewards have given to the metrics."""
    step_reward_std: float = 0.0
    """Known only to its trainer."""
    advantages: list[float] | None = None
    """Set where a user's function gives them. It is asked once, as it might not answer alike."""

    @classmethod
    def of(cls, task: Task, samples: list[Sample], version: int) -> "Group":
        """Take what the samples' sequences share out of them. `version` is for one without any."""
        sequences = [each for sample in samples for each in sample.sequences if each.trained_tokens]
        prompt_ids = common_start([each.ids[: each.prompt_length] for each in sequences])
        if sequences:
            version = min(int(each.of_trained(VERSION).min()) for each in sequences)
        own = []
        for sample in samples:
            kept = [each[len(prompt_ids) :] for each in sample.sequences if each.trained_tokens]
            own.append(replace(sample, sequences=kept or [TokenSequence.given([])]))
        place = (task.step, task.position, task.row_number)
        images = task.images or samples[0].images
        return cls(
            *place, version, prompt_ids, own, set_name=task.set_name, images=images, task=task
        )

    @property
    def heading(self) -> Heading:
        sizes = (len(self.prompt_ids), len(self.samples))
        return Heading(self.step, self.position, self.row, self.version, *sizes, self.set_name)

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sequence for sample in self.samples for sequence in sample.sequences]

    def versions_of(self, sequence: TokenSequence) -> np.ndarray:
        if VERSION in sequence.tokens:
            return sequence.tokens[VERSION]
        return np.full(len(sequence), self.version, np.int32)

    def drop_implied_columns(self, keep_versions: bool) -> None:
        """Leave out the columns that say nothing, which would take a third of an archive."""
        sequences = self.sequences
        has_turns = any(sample.turns for sample in self.samples)
        if not has_turns and all(each.trained.all() for each in sequences):
            for each in sequences:
                each.tokens.pop(TRAINED, None)
        if not keep_versions and all(
            (self.versions_of(s) == self.version).all() for s in sequences
        ):
            for each in sequences:
                each.tokens.pop(VERSION, None)

    def settle_rewards(self) -> None:
        """Call it after the last scorer. A lost sample gets the lowest, so failing never pays."""
        rewards = [s.reward for s in self.samples if s.reward is not None and not s.lost]
        names = dict.fromkeys(name for sample in self.samples for name in sample.scores)
        for sample in self.samples:
            sample.scores = {name: sample.scores.get(name) for name in names}
            if sample.lost:
                sample.reward = min(rewards, default=None)


def common_start(prompts: list[np.ndarray]) -> np.ndarray:
    """Return the ids that all of these begin with."""
    if not prompts:
        return np.empty(0, np.int32)
    shortest = min(map(len, prompts))
    starts = np.stack([prompt[:shortest] for prompt in prompts])
    differences = np.flatnonzero((starts != starts[0]).any(axis=0))
    return starts[0][: differences[0] if len(differences) else shortest].copy()
