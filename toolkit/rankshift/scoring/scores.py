"""A group's scores as they come in, and the rewards that follow from them."""

from dataclasses import dataclass, field

from rankshift.samples import Sample


@dataclass
class Scores:
    """A score of None is skipped, as in TRL. A sample that has failed is *lost* instead."""

    rewards: list[float | None] = field(default_factory=list)
    """Each sample's weighted sum so far. A lost sample has none."""
    by_name: dict[str, list[float | None]] = field(default_factory=dict)
    """Each reward's own scores, without its weight."""
    logged: dict[str, list[float]] = field(default_factory=dict)
    lost: dict[int, str] = field(default_factory=dict)
    """The first cause, by the sample's number."""
    timeouts: int = 0
    lost_episodes: int = 0

    def add(self, name: str, weight: float, scores: list[float | None]) -> None:
        """Add one more reward of the same samples."""
        self.by_name[name] = scores
        for number, (total, score) in enumerate(zip(self.rewards, scores, strict=True)):
            if score is not None and number not in self.lost:
                self.rewards[number] = (total or 0.0) + weight * score

    def lose(self, number: int, cause: str) -> None:
        """Note that a sample has failed. A sum that lacks a term says nothing, so it is dropped."""
        self.lost.setdefault(number, cause)
        self.rewards[number] = None

    def insert_lost_episodes(self, causes: list[str | None]) -> None:
        """Put back the samples that no reward has seen. `causes` covers the whole group."""
        kept = [number for number, cause in enumerate(causes) if not cause]
        self.lost = {kept[number]: cause for number, cause in self.lost.items()}
        for number, cause in enumerate(causes):
            if cause:
                for scores in (self.rewards, *self.by_name.values()):
                    scores.insert(number, None)
                self.lose(number, cause)
                self.lost_episodes += 1

    def give_to(self, samples: list[Sample]) -> None:
        """Give one group its rewards. A lost sample gets the lowest, so that failing never pays."""
        lowest = min((reward for reward in self.rewards if reward is not None), default=None)
        for number, sample in enumerate(samples):
            sample.lost = self.lost.get(number)
            sample.reward = lowest if sample.lost else self.rewards[number]
            sample.scores = {name: each[number] for name, each in self.by_name.items()}

    def extend(self, other: "Scores") -> None:
        """Append the scores of further samples."""
        self.lost |= {len(self.rewards) + number: cause for number, cause in other.lost.items()}
        self.rewards += other.rewards
        self.timeouts += other.timeouts
        self.lost_episodes += other.lost_episodes
        for name, scores in other.by_name.items():
            self.by_name.setdefault(name, []).extend(scores)
        for name, values in other.logged.items():
            self.logged.setdefault(name, []).extend(values)
