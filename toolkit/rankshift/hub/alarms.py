"""Warns of the signs that a run is learning nothing."""

import math
from statistics import median

from rankshift.config import Config
from rankshift.hub.metrics import Line
from rankshift.printing import log

_QUIET_STEPS = 50
_GAP = "sampling/sampling_logp_difference/mean"
# The gap of the last few steps is held against that of the first ones that were off-policy.
_FIRST_STEPS = 10
_LAST_STEPS = 3
_GROWTH = 3
_HARMLESS_NATS = 0.05
# A metric, the share above which it is warned of, and the warning.
_SHARES = {
    "completions/unfinished_thinking_ratio": (
        0.5,
        "the samples never stopped thinking, and so have no answer. Raise rollout.max_new_tokens, "
        "or turn thinking off in model.chat_template_kwargs.",
    ),
    "tools/unread_call_ratio": (
        0.2,
        "the tool calls were not well formed, and did not run. `rankshift samples` shows them.",
    ),
    "tools/turn_limit_ratio": (0.5, "the episodes were ended by tools.max_turns."),
    "agent/fork_ratio": (
        0.5,
        "the agent's later calls forked, and so their prompts were trained as new sequences. If it "
        "means to go on, it must send its earlier messages and tools unchanged.",
    ),
}


class Alarms:
    def __init__(self, config: Config, earlier: list[Line]) -> None:
        """`earlier` has the metrics from before a resume."""
        self._is_on = config.tracking.warn
        self._expects_ends = not config.rollout.ignore_eos
        self._steps = config.steps
        self._lag = config.rollout.lag
        self._gaps = [line[_GAP] for line in earlier[self._lag :] if line.get(_GAP) is not None]
        self._updates = config.train.updates_per_step * config.train.epochs
        self._quiet_until: dict[str, float] = {}

    def _when(self, line: Line) -> str:
        # The progress line counts steps from 1.
        return f"in step {line['step'] + 1}/{self._steps}"

    def check_finite(self, line: Line) -> None:
        """Warn of a loss or a gradient that is not finite."""
        when = self._when(line)
        if line["grad_norm"] is None:
            log.warning(
                f"{when}, the loss or its gradient is not finite, so the weights were left "
                "as they were."
            )
        elif line.get("skipped_updates"):
            log.warning(
                f"{when}, the loss or its gradient is not finite in {line['skipped_updates']} of "
                f"the {self._updates} updates. Only the others were applied."
            )
        elif line["loss"] is None:
            log.warning(f"{when}, the loss is not finite, although its gradient is.")

    def check(self, line: Line) -> None:
        """Warn of whatever looks wrong in a step's metrics."""
        step = line["step"]
        cut = line["completions/clipped_ratio"]
        flat = line["frac_reward_zero_std"]
        when = self._when(line)
        self.check_finite(line)
        if "groups_dropped" in line and flat and self._is_time_for("redraws", step):
            log.warning(
                f"{when}, {flat:.0%} of the groups are still flat after rollout.max_redraws."
            )
        if line["completions/stripped_ratio"] and self._is_time_for("special", step, math.inf):
            log.warning(
                f"{when}, special tokens were sampled, and the rewards got text without them. If a "
                "reward looks for one, set rollout.keep_special_tokens=true."
            )
        if not self._is_on:
            return
        self._check_gap(line, when)
        for metric, (most, warning) in _SHARES.items():
            if line.get(metric, 0) > most and self._is_time_for(metric, step):
                log.warning(f"{when}, {line[metric]:.0%} of {warning}")
        advice = []
        if cut > 0.5 and self._expects_ends:
            advice.append("Raise rollout.max_new_tokens, if the task needs longer answers.")
        if flat == 1 and "teacher_kl" not in line and not line.get("lost_samples"):
            advice.append("The rewards tell no sample from another, so there is nothing to learn.")
        # Each sentence is asked about, since that starts its own quiet time.
        due = [sentence for sentence in advice if self._is_time_for(sentence, step)]
        if due:
            log.warning(
                f"{when}, {cut:.0%} of the samples were cut off, and {flat:.0%} of the groups "
                f"have no variance. {' '.join(advice)}"
            )

    def _is_time_for(self, warning: str, step: int, quiet_steps: float = _QUIET_STEPS) -> bool:
        """Whether this warning may be given now. If so, it then stays quiet for so many steps."""
        if step < self._quiet_until.get(warning, 0):
            return False
        self._quiet_until[warning] = step + quiet_steps
        return True

    def _check_gap(self, line: Line, when: str) -> None:
        """Warn if the sampler's and the trainer's log-probabilities have drifted apart."""
        if line["step"] >= self._lag and line[_GAP] is not None:
            self._gaps.append(line[_GAP])
        if len(self._gaps) < _FIRST_STEPS + _LAST_STEPS:
            return
        first = median(self._gaps[:_FIRST_STEPS])
        last = median(self._gaps[-_LAST_STEPS:])
        if last > max(_GROWTH * first, _HARMLESS_NATS) and self._is_time_for(_GAP, line["step"]):
            log.warning(
                f"{when}, the gap between sampler and trainer has grown from {first:.3f} to "
                f"{last:.3f} nats. Lower rollout.lag, rollout.max_age or train.learning_rate."
            )
