"""Warns of the signs that a run is learning nothing."""

from rankshift.config import Config
from rankshift.printing import log
from rankshift.record.metrics import Line

_QUIET_STEPS = 50


class Alarms:
    def __init__(self, config: Config) -> None:
        self._is_on, self._expects_ends = config.tracking.warn, not config.rollout.ignore_eos
        self._steps = config.steps
        self._quiet_until: dict[str, int] = {}

    def check(self, line: Line) -> None:
        step, cut, flat = (
            line[key] for key in ("step", "completions/clipped_ratio", "frac_reward_zero_std")
        )
        # As the progress line counts.
        when = f"in step {step + 1}/{self._steps}"
        if line["grad_norm"] is None:
            log.warning(
                f"{when}, the loss or its gradient is not finite, so the weights were left "
                "as they were."
            )
        elif line["loss"] is None:
            log.warning(f"{when}, the loss is not finite, although its gradient is.")
        if timeouts := line["reward_timeouts"]:
            log.warning(f"{timeouts} samples are unscored: their rewards timed out.")
        if not self._is_on:
            return
        advice = []
        if cut > 0.5 and self._expects_ends:
            advice.append("Raise rollout.max_new_tokens, if the task needs longer answers.")
        if flat == 1:
            advice.append("The rewards tell no sample from another, so there is nothing to learn.")
        if any(step >= self._quiet_until.get(sentence, 0) for sentence in advice):
            self._quiet_until |= dict.fromkeys(advice, step + _QUIET_STEPS)
            log.warning(
                f"{when}, {cut:.0%} of the samples were cut off, and {flat:.0%} of the groups "
                f"have no variance. {' '.join(advice)}"
            )
