"""What the work costs, as the coordinator measures it while the job runs."""

import math
from collections import Counter

from rankshift.schedule.messages import Generated, GroupId, Role, Scored, Trained


class Average:
    """A ratio of two sums that forget: what is `window` events old counts for about a third."""

    def __init__(self, window: float) -> None:
        self._window, self._amount = window, 0.0
        self.units = self.value = 0.0

    def add(self, amount: float, units: float = 1.0, events: int = 1) -> None:
        kept = math.exp(-events / self._window)
        self._amount, self.units = kept * self._amount + amount, kept * self.units + units
        self.value = self._amount / self.units if self.units else 0.0


class Rates:
    def __init__(self, workers: int, groups_per_step: int) -> None:
        self._groups = groups_per_step
        half_a_step = max(4.0, groups_per_step / 2)
        self._rollout_s_per_group = Average(half_a_step)
        self._train_s_per_token = Average(half_a_step)
        self._train_tokens_per_group = Average(half_a_step)
        self._informative_share = Average(half_a_step)
        self.wait_s = Average(4 * groups_per_step)
        self.latency_s = Average(2)
        """From a step's first group being handed out to its last being scored."""
        self.switch_s = Average(max(4.0, workers / 4))
        self._batches: dict[int, tuple[float, int]] = {}
        self._started_at: dict[int, float] = {}
        self._generated_at: dict[GroupId, float] = {}
        self._scored: Counter[int] = Counter()
        self._train_tokens: dict[GroupId, int] = {}

    def step_work_s(self, role: Role) -> float:
        """How long one rank would take for this role's part of a step."""
        if role is Role.ROLLOUT:
            return self._groups * self._rollout_s_per_group.value
        if not self._train_s_per_token.units:
            # Until a group has been trained, guess that this costs as much as generating it did.
            return self._informative_share.value * self.step_work_s(Role.ROLLOUT)
        return self._groups * self._train_tokens_per_group.value * self._train_s_per_token.value

    @property
    def train_group_s(self) -> float:
        """How long a group takes to train, when it is not skipped."""
        tokens = self._train_tokens_per_group.value / (self._informative_share.value or 1)
        return tokens * self._train_s_per_token.value

    def note_started(self, step: int, now: float) -> None:
        self._started_at.setdefault(step, now)

    def note_generated(self, event: Generated, now: float, batch_is_empty: bool) -> None:
        self._generated_at |= dict.fromkeys(event.groups, now)
        seconds, groups = self._batches.pop(event.rank, (0.0, 0))
        seconds, groups = seconds + event.seconds, groups + len(event.groups) - len(event.paused)
        # Groups share their decode steps, so only a whole batch has a cost for each group.
        if batch_is_empty:
            self._rollout_s_per_group.add(seconds, groups, events=groups)
        else:
            self._batches[event.rank] = seconds, groups

    def note_wait(self, group: GroupId, now: float) -> None:
        """Its tools or its rewards have answered."""
        self.wait_s.add(now - self._generated_at.pop(group))

    def note_scored(self, event: Scored, now: float) -> None:
        self._train_tokens_per_group.add(event.train_tokens)
        self._informative_share.add(bool(event.train_tokens))
        if event.train_tokens:
            self._train_tokens[event.group] = event.train_tokens
        self._scored[step := event.group.step] += 1
        if self._scored[step] == self._groups:
            del self._scored[step]
            self.latency_s.add(now - self._started_at.pop(step))

    def note_trained(self, event: Trained) -> None:
        tokens = sum(map(self._train_tokens.pop, event.groups))
        self._train_s_per_token.add(event.seconds, tokens, events=len(event.groups))
