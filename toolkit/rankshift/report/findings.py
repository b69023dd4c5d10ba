"""Is it learning? Rules that read a run's metrics, and say in a sentence what they find.

docs/reports.md states each rule. They are functions of values, and open no file.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from rankshift.report.series import Line, Series

WINDOW = 5
"""A rule judges the mean of this many last steps, so that one odd step raises no alarm."""
_LEAST_GROUPS = 32
_ALL_FLAT = 0.98
_ALL_THE_SAME = 0.9
_MOSTLY_CUT_OFF = 0.5
_COLLAPSED_ENTROPY = 0.1
"""As a share of the entropy at the start."""
_SOLVED = 0.95
_NEARLY_SOLVED = 0.8
"""Both are shares of the top reward."""
_ONSET = 0.2
"""A drift has begun once it has gone this share of the way from its usual level to the alarm's."""


@dataclass(frozen=True)
class Finding:
    name: str
    """Such as `flat_groups`, for scripts."""
    sentence: str
    since: int | None = None
    """The step at which it began."""
    is_alarm: bool = True
    metric: str | None = None
    """The one whose curve shows it."""
    good_version: int | None = None
    """The last version of the weights that was seen before it began, if there was one."""
    set_name: str = ""
    checkpoint: str | None = None
    """The newest one that is kept from before it began."""

    @property
    def short(self) -> str:
        named_set = f"{self.set_name}: " if self.set_name else ""
        return f"{named_set}{self.name.replace('_', ' ')} since step {self.since}"


@dataclass(frozen=True)
class History:
    """What the rules know of a run, or of one of its sets."""

    metrics: list[Line]
    groups_per_step: float
    cut_off_on_purpose: bool = False
    evaluations: list[Line] = field(default_factory=list)
    held_out_samples: dict[str, int] = field(default_factory=dict)
    """Each held-out set's size, by its name. Of some sets it may not be known."""

    def series(self, key: str) -> Series:
        return Series.of(self.metrics, key)

    def of_set(self, name: str) -> "History":
        """The steps in which a set was trained, with its own metrics under the usual names."""
        prefix = f"sets/{name}/"
        lines = []
        for line in self.metrics:
            if line.get(f"{prefix}share"):
                own = {k.removeprefix(prefix): v for k, v in line.items() if k.startswith(prefix)}
                lines.append(own | {key: line[key] for key in ("step", "policy_version")})
        groups = self.groups_per_step * Series.of(lines, "share").last(WINDOW)
        return History(lines, groups, self.cut_off_on_purpose)

    def alarm(self, name: str, key: str, step: int, sentence: str) -> Finding:
        before = [line for line in self.metrics if line["step"] < step]
        version = before[-1].get("policy_version", before[-1]["step"]) if before else None
        return Finding(name, sentence, int(step), metric=key, good_version=version)


def findings_of(history: History) -> list[Finding]:
    """The alarms, the earliest first. Where there is none, one sentence on how the run is doing.

    A mixture is judged set by set, since its overall curves move with its weights.
    """
    sets = [name for name in set_names(history.metrics) if _is_being_rewarded(history, name)]
    if not sets:
        return _findings_of_one_task(history)
    found = [_same_answers(history, is_solved=False), _not_finite(history)]
    found += _held_out_worsens(history)
    for name in sets:
        for finding in _findings_of_one_task(history.of_set(name)):
            sentence = f"Set {name}: {finding.sentence}"
            metric = finding.metric and f"sets/{name}/{finding.metric}"
            found.append(replace(finding, sentence=sentence, metric=metric, set_name=name))
    return sorted(filter(None, found), key=lambda each: (not each.is_alarm, each.since or 0))


def set_names(metrics: list[Line]) -> list[str]:
    """Those of `data.sets`. Every step has each one's share, even if that is 0."""
    keys = metrics[-1] if metrics else {}
    return list(dict.fromkeys(key.split("/")[1] for key in keys if key.startswith("sets/")))


def _is_being_rewarded(history: History, name: str) -> bool:
    is_retired = history.metrics[-1].get(f"sets/{name}/weight") == 0
    return not is_retired and bool(history.series(f"sets/{name}/reward"))


def _findings_of_one_task(history: History) -> list[Finding]:
    share_of_top = _share_of_top_reward(history)
    is_solved = share_of_top >= _SOLVED
    found = [
        _same_answers(history, is_solved),
        _cut_off(history, is_solved),
        _reward_falls(history),
        _not_finite(history),
        *_held_out_worsens(history),
    ]
    # A model that gets everything right is sure of itself, and its groups are flat.
    if not is_solved:
        found.append(_flat_groups(history))
    if share_of_top < _NEARLY_SOLVED:
        found.append(_entropy_collapse(history))
    alarms = sorted(filter(None, found), key=lambda finding: finding.since or 0)
    if alarms:
        return alarms
    return [_solved(history) if is_solved else _progress(history)]


def _top_reward(history: History) -> float:
    """The highest that any sample has got. Without that metric, rewards are taken to end at 1."""
    highest = history.series("reward_max")
    return float(highest.values.max()) if len(highest) else 1.0


def _share_of_top_reward(history: History) -> float:
    """How near the recent reward is to full marks, or 0 if no sample is known to have had them."""
    reward = history.series("reward")
    top = _top_reward(history)
    if len(reward) < WINDOW or top <= 0 or reward.values.max() > top + 1e-9:
        return 0.0
    keys = [key for key in history.metrics[-1] if key.startswith("rewards/")]
    parts = [history.series(key) for key in keys if key.endswith("/mean")]
    parts = [part for part in parts if len(part)]
    is_one_never_earned = any(not part.values.any() for part in parts)
    # Their weights may add up to less than 1.
    are_all_full = bool(parts) and all(part.last(WINDOW) >= _NEARLY_SOLVED for part in parts)
    if is_one_never_earned or (top < 1 and not are_all_full):
        return 0.0
    return reward.last(WINDOW) / top


def _onset(series: Series, level: float) -> tuple[int, float | None]:
    """The step at which a series set out for `level`, and its usual value before, if it had one."""
    crossing = series.above_since(level)
    if crossing == 0:
        return series.steps[0], None
    usual = min(level, float(np.quantile(series.values[:crossing], 0.25)))
    return series.steps[series.above_since(usual + _ONSET * (level - usual))], usual


def _same_answers(history: History, is_solved: bool) -> Finding | None:
    key = "completions/same_ratio"
    same = history.series(key)
    if len(same) < WINDOW or history.groups_per_step < 2 or same.last(WINDOW) < _ALL_THE_SAME:
        return None
    step, _ = _onset(same, _ALL_THE_SAME)
    sentence = (
        f"Every answer is the same, whatever the prompt: {same.last(WINDOW):.0%} of the samples "
        f"are one text. It began at step {step}."
    )
    if is_solved:
        sentence += " That text earns the top reward, so see whether the reward has a loophole."
    return history.alarm("same_answers", key, step, sentence)


def _cut_off(history: History, is_solved: bool) -> Finding | None:
    key = "completions/clipped_ratio"
    cut = history.series(key)
    if len(cut) < WINDOW or cut.last(WINDOW) <= _MOSTLY_CUT_OFF:
        return None
    step, usual = _onset(cut, _MOSTLY_CUT_OFF)
    is_from_the_start = step < cut.steps[0] + WINDOW
    if is_from_the_start and (is_solved or history.cut_off_on_purpose):
        return None
    rise = "" if usual is None else f", up from {usual:.0%}"
    sentence = (
        f"Answers run into the cap of rollout.max_new_tokens: {cut.last(WINDOW):.0%} are cut "
        f"off{rise}. It began at step {step}."
    )
    return history.alarm("cut_off", key, step, sentence)


def _flat_groups(history: History) -> Finding | None:
    key = "frac_reward_zero_std"
    flat = history.series(key)
    reward = history.series("reward")
    # A few groups are all flat by chance, now and then.
    window = max(WINDOW, math.ceil(_LEAST_GROUPS / history.groups_per_step))
    if len(flat) < window or not len(reward) or flat.last(window) < _ALL_FLAT:
        return None
    # A teacher tells samples apart where the rewards do not.
    if len(history.series("teacher_kl")):
        return None
    step = flat.steps[flat.above_since(_ALL_FLAT)]
    sentence = (
        f"All groups are flat since step {step}, at a reward of {reward.last(window):.3g}: each "
        "prompt's samples score alike, so the rewards teach nothing."
    )
    return history.alarm("flat_groups", key, step, sentence)


def _entropy_collapse(history: History) -> Finding | None:
    entropy = history.series("entropy")
    reward = history.series("reward")
    if len(entropy) < WINDOW or len(reward) < 2 * WINDOW:
        return None
    start = float(np.median(entropy.values[:3]))
    level = _COLLAPSED_ENTROPY * start
    if entropy.last(WINDOW) >= level:
        return None
    # While the reward still rises, a model is right to grow sure of itself.
    window = max(WINDOW, len(reward) // 10)
    earlier, now = reward.moving_mean(window)[[-1 - window, -1]]
    if now - earlier > 2 * reward.noise(window):
        return None
    step, _ = _onset(-entropy, -level)
    sentence = (
        f"Entropy has collapsed, from {start:.3g} to {entropy.last(WINDOW):.3g} nats a token, and "
        f"the reward stays at {reward.last(WINDOW):.3g}: the model has stopped exploring. It began "
        f"at step {step}."
    )
    return history.alarm("entropy_collapse", "entropy", step, sentence)


def _reward_falls(history: History) -> Finding | None:
    reward = history.series("reward")
    if len(reward) < 2 * WINDOW:
        return None
    means = reward.moving_mean(WINDOW)
    best = means.max()
    fall = best - means[-1]
    # The best of thousands of windows lies some four standard errors above their mean by chance.
    if fall <= max(8 * reward.noise(WINDOW), 0.3 * (best - means[0]), 0.1 * abs(best), 1e-9):
        return None
    # Before the reward rose, it may have been as low as it is now.
    peak = means.argmax()
    later = Series(reward.steps[peak:], reward.values[peak:])
    step = later.steps[(-later).above_since(fall / 3 - best)]
    sentence = f"The reward has fallen since step {step}, from {best:.3g} to {means[-1]:.3g}."
    return history.alarm("reward_falls", "reward", step, sentence)


def _not_finite(history: History) -> Finding | None:
    lines = [line for line in history.metrics if "grad_norm" in line]
    marks = [{"step": line["step"], "skipped": line["grad_norm"] is None} for line in lines]
    skipped = Series.of(marks, "skipped")
    if len(skipped) < WINDOW or skipped.last(WINDOW) <= 0.5:
        return None
    step = skipped.steps[skipped.above_since(0.5)]
    sentence = f"Since step {step}, most gradients are not finite, and their updates are skipped."
    return history.alarm("not_finite", "grad_norm", step, sentence)


def held_out_curve(key: str) -> tuple[str, str] | None:
    """If this is the key of a held-out reward or loss: its set's name, and which of the two."""
    found = re.fullmatch(r"eval_(?:([\w-]+)_)?(reward|loss)", key)
    return (found[1] or "", found[2]) if found else None


def held_out_curves(evaluations: list[Line]) -> dict[str, tuple[str, str]]:
    keys = dict.fromkeys(key for line in evaluations for key in line)
    curves = {key: held_out_curve(key) for key in keys}
    return {key: curve for key, curve in curves.items() if curve}


def _held_out_worsens(history: History) -> Iterator[Finding]:
    for key, (name, measure) in held_out_curves(history.evaluations).items():
        held_out = Series.of(history.evaluations, key)
        if len(held_out) < 2:
            continue
        sign = 1 if measure == "reward" else -1
        scores = sign * held_out.values
        best = len(scores) - 1 - int(scores[::-1].argmax())
        step = int(held_out.steps[best])
        noise = _held_out_noise(history, key, name)
        # The more evaluations there are, the luckier is the best of them.
        chance = (2.5 + math.log(len(scores)) / 2) * noise
        if scores[best] - scores[-1] <= max(chance, 0.1 * abs(scores[best]), 1e-9):
            continue
        title = f"held-out {measure} on {name}" if name else f"held-out {measure}"
        better, worse = ("rises", "falls") if sign > 0 else ("falls", "rises")
        change = f"from {held_out.values[best]:.3g} at step {step} to {held_out.values[-1]:.3g}"
        sentence = f"The {title} {worse}, {change}."
        own = history.series(f"sets/{name}/{measure}") or history.series(measure)
        if len(own):
            then = own.around(step, WINDOW)
            now = own.around(held_out.steps[-1], WINDOW)
            if sign * (now - then) > 2 * own.noise(WINDOW):
                sentence = (
                    f"The {measure} {better}, from {then:.3g} to {now:.3g}, while the {title} "
                    f"{worse}, {change}: the model is overfitting"
                ) + (", or has found a loophole in the reward." if sign > 0 else ".")
        yield Finding("held_out_worsens", sentence, step, metric=key, good_version=step)


def _held_out_noise(history: History, key: str, name: str) -> float:
    """The standard error of the difference between two evaluations, where it is known."""
    spread = Series.of(history.evaluations, f"{key}_std")
    samples = history.held_out_samples.get(name)
    return float(spread.values.max()) * math.sqrt(2 / samples) if samples and len(spread) else 0.0


def _solved(history: History) -> Finding:
    reward = history.series("reward")
    top = _top_reward(history)
    step = int(reward.steps[reward.above_since(_SOLVED * top)])
    sentence = (
        f"The task is solved since step {step}: the reward is {reward.last(WINDOW):.3g}, "
        f"and the best sample gets {top:.3g}."
    )
    if step == reward.steps[0]:
        sentence += " That was so from the start, so see whether a wrong answer scores less."
    return Finding("solved", sentence, step, is_alarm=False, metric="reward")


def goal_of(metrics: list[Line]) -> str:
    """The metric that a run is there to improve."""
    for key in ("reward", "teacher_kl"):
        if any(line.get(key) is not None for line in metrics):
            return key
    return "loss"


def _progress(history: History) -> Finding:
    key = goal_of(history.metrics)
    goal = history.series(key)
    finding = Finding("too_early", "It is too early to say.", is_alarm=False)
    if len(goal) < WINDOW:
        return finding
    window = max(2, min(WINDOW, len(goal) // 3), len(goal) // 20)
    first = goal.first(window)
    last = goal.last(window)
    title = "KL to the teacher" if key == "teacher_kl" else key
    gain = last - first if key == "reward" else first - last
    change = f"the {title} has gone from {first:.3g} to {last:.3g}"
    if gain > 3 * goal.noise(window):
        return replace(finding, name="learning", sentence=f"It is learning: {change}.")
    return replace(finding, name="no_gain", sentence=f"No clear gain so far: {change}.")
