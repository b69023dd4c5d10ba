"""Tells of samples that could not be scored, and ends a job that has no others."""

from collections.abc import Iterable

from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.hub.metrics import Line
from rankshift.printing import log
from rankshift.samples.summary import GroupSummary

_MOST_LOST_STEPS = 3


def causes_of(groups: Iterable[GroupSummary]) -> list[str]:
    """Return why each lost sample of these groups was lost."""
    causes = []
    for group in groups:
        causes += [sample.lost for sample in group.samples if sample.lost]
    return causes


def warn_of(causes: list[str], when: str) -> None:
    """Warn of how many samples were lost, and give the first cause."""
    if causes:
        count = "1 sample was" if len(causes) == 1 else f"{len(causes)} samples were"
        log.warning("%s, %s lost. The first, because %s", when, count, causes[0])


class LostSteps:
    """Counts the steps in a row in which every sample was lost."""

    def __init__(self, config: Config, earlier: list[Line]) -> None:
        """`earlier` has the metrics from before a resume, so that restarts do not hide them."""
        self._steps = config.steps
        self._samples = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
        self._in_a_row = 0
        for line in earlier:
            self._count(line)

    def check(self, line: Line, causes: list[str]) -> None:
        """Warn of a step's lost samples, or stop the run."""
        self._count(line)
        when = f"in step {line['step'] + 1}/{self._steps}"
        if self._in_a_row >= min(_MOST_LOST_STEPS, self._steps):
            before = f", as in the {self._in_a_row - 1} before it" if self._in_a_row > 1 else ""
            raise JobError(f"{when}, every sample was lost{before}. The first, because {causes[0]}")
        warn_of(causes, when)

    def _count(self, line: Line) -> None:
        # The count takes in dropped groups, and so does not tell alone.
        is_lost = line.get("lost_samples", 0) >= self._samples and line["reward"] is None
        self._in_a_row = self._in_a_row + 1 if is_lost else 0
