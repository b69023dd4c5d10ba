"""What the work costs, as the coordinator measures it while the job runs."""

import math
from collections import Counter, deque

from rankshift.schedule.cells import Cells
from rankshift.schedule.messages import Generated, GroupId, Role, Scored


class Average:
    """A ratio of two sums that forget: what is `window` events old counts for about a third."""

    def __init__(self, window: float) -> None:
        self._window = window
        self._amount = 0.0
        self.units = 0.0
        self.value = 0.0

    def add(self, amount: float, units: float = 1.0, events: float = 1) -> None:
        kept = math.exp(-events / self._window)
        self._amount = kept * self._amount + amount
        self.units = kept * self.units + units
        self.value = self._amount / self.units if self.units else 0.0


class Rates:
    def __init__(
        self, cells: Cells, groups_per_step: int, samples: int, epochs: int, lag: int
    ) -> None:
        self._cells = cells
        self._groups = groups_per_step
        self._samples = samples
        self._epochs = epochs
        half_a_step = max(4.0, groups_per_step / 2)
        self._rollout_s_per_group = Average(half_a_step)
        self._train_s_per_token = Average(half_a_step)
        self._train_tokens_per_group = Average(half_a_step)
        self._train_tokens_per_batch = Average(half_a_step)
        self._informative_share = Average(half_a_step)
        self.wait_s = Average(4 * groups_per_step)
        """How long a group waits for its tools or its rewards."""
        self.latency_s = Average(2)
        """The time from a step's first group being handed out to its last being scored."""
        self.switch_s = Average(max(4.0, cells.engines / 4))
        self._batches: dict[int, tuple[float, int]] = {}
        """By engine, the seconds and the ended samples of a batch that is not yet empty."""
        self._started_at: dict[int, float] = {}
        # The steps in flight begin together, and so their groups arrive in waves of that length.
        wave = max(2, lag + 1) * groups_per_step
        self._arrivals: deque[tuple[float, float]] = deque([(0.0, 0.0)], maxlen=wave + 1)
        """When each of the latest groups was scored, and the tokens to train up to then."""
        self._waiting_since: dict[GroupId, float] = {}
        self._scored: Counter[int] = Counter()

    def step_work_s(self, role: Role) -> float:
        """How long one cell would take for this role's part of a step."""
        if role is Role.ROLLOUT:
            return self._groups * self._rollout_s_per_group.value / self._cells.engines_per_cell
        if not self._train_s_per_token.units:
            # Until a group has been trained, guess that this costs as much as generating it did.
            return self._informative_share.value * self.step_work_s(Role.ROLLOUT)
        return self.training_s(self._groups * self._train_tokens_per_group.value)

    @property
    def round_s(self) -> float:
        """How long a round takes that has a micro-batch in each seat."""
        tokens = self._cells.size * self._train_tokens_per_batch.value
        return tokens * self._train_s_per_token.value

    def note_started(self, step: int, now: float) -> None:
        self._started_at.setdefault(step, now)

    def pass_s(self, tokens: float) -> float:
        """How long a cell takes to train on so many tokens once. It is endless until measured."""
        rate = self._train_s_per_token
        return tokens * rate.value if rate.units else math.inf

    def training_s(self, tokens: float) -> float:
        return self._epochs * tokens * self._train_s_per_token.value

    def arrivals(self, now: float) -> tuple[float, float]:
        """The tokens to train that arrive each second, and a step's seconds, by recent groups."""
        oldest_at, tokens_before = self._arrivals[0]
        _, tokens_so_far = self._arrivals[-1]
        seconds = max(now - oldest_at, 1e-9)
        groups = max(1, len(self._arrivals) - 1)
        tokens_per_s = (tokens_so_far - tokens_before) / seconds
        step_s = seconds * self._groups / groups
        return tokens_per_s, step_s

    def note_generated(self, event: Generated, batch_is_empty: bool) -> None:
        seconds, samples = self._batches.pop(event.rank, (0.0, 0))
        seconds += event.seconds
        samples += sum(len(part.samples) for part in event.ended)
        # Samples share their decode steps, so only a whole batch has a cost for each group.
        if batch_is_empty:
            groups = samples / self._samples
            self._rollout_s_per_group.add(seconds, groups, events=groups)
        else:
            self._batches[event.rank] = seconds, samples

    def note_waiting(self, group: GroupId, now: float) -> None:
        self._waiting_since[group] = now

    def note_answered(self, group: GroupId, now: float) -> None:
        """Note that a group's tools or rewards have answered."""
        since = self._waiting_since.pop(group, None)
        if since is not None:
            self.wait_s.add(now - since)

    def note_scored(self, event: Scored, now: float) -> None:
        self._train_tokens_per_group.add(event.cost)
        self._informative_share.add(1 if event.batches else 0)
        if event.batches:
            self._train_tokens_per_batch.add(event.cost, sum(size.ranks for size in event.batches))
        _, tokens_so_far = self._arrivals[-1]
        self._arrivals.append((now, tokens_so_far + event.cost))
        step = event.group.step
        self._scored[step] += 1
        if self._scored[step] == self._groups:
            del self._scored[step]
            self.latency_s.add(now - self._started_at.pop(step))

    def note_trained(self, seconds: float, tokens: float, groups: float) -> None:
        self._train_s_per_token.add(seconds, tokens, events=groups)
