"""What the groups' summaries say about a step or an evaluation, under TRL's names."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rankshift.algorithm.advantages import has_variance, mean_and_std
from rankshift.config import Config
from rankshift.samples.sequence import LOGPROBS, TEACHER_LOGPROBS, VERSION
from rankshift.samples.summary import GroupSummary, SampleSummary

Line = dict[str, Any]


def sample_metrics(views: list[Config], groups: list[GroupSummary]) -> Line:
    """`views` are those of the sets that the groups may be of."""
    samples = [sample for group in groups for sample in group.samples]
    counts = sum((group.counts for group in groups), Counter[str]())
    line = _reward_metrics(groups, samples) | _length_metrics(samples)
    line["entropy"] = -_token_mean(groups, LOGPROBS)
    if any(TEACHER_LOGPROBS in group.sums for group in groups):
        line["teacher_kl"] = -line["entropy"] - _token_mean(groups, TEACHER_LOGPROBS)
    # A replay reads no turn.
    if counts["turns"]:
        line |= _turn_metrics(views, counts, samples)
    if any(view.makes_own_prompts for view in views):
        line["tools/lost_episodes"] = counts["lost_episodes"]
    if any(view.tools.has_turns for view in views):
        line["tools/call_frequency"] = counts["calls"] / len(samples)
        line["tools/failure_frequency"] = counts["failures"] / max(1, counts["calls"])
    line["completions/stripped_ratio"] = counts["stripped"] / len(samples)
    line["reward_timeouts"] = counts["timeouts"]
    line["lost_samples"] = sum(bool(sample.lost) for sample in samples)
    return line | {name: mean for name, mean in _logged(groups).items() if name not in line}


def _spread(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    known = [value for value in values if value is not None]
    return mean_and_std(known) if known else (None, None)


def _reward_metrics(groups: list[GroupSummary], samples: list[SampleSummary]) -> Line:
    line: Line = {}
    line["reward"], line["reward_std"] = _spread([sample.reward for sample in samples])
    line["reward_max"] = max((s.reward for s in samples if s.reward is not None), default=None)
    line["frac_reward_zero_std"] = fmean(
        not has_variance([sample.reward for sample in group.samples]) for group in groups
    )
    for name in dict.fromkeys(name for sample in samples for name in sample.scores):
        scores = [sample.scores.get(name) for sample in samples]
        line[f"rewards/{name}/mean"], line[f"rewards/{name}/std"] = _spread(scores)
    return line


def _length_metrics(samples: list[SampleSummary]) -> Line:
    lengths = [sample.trained_tokens for sample in samples]
    ended = [sample.trained_tokens for sample in samples if sample.ended] or [0]
    line: Line = {}
    for name, summary in (("mean", fmean), ("min", min), ("max", max)):
        line[f"completions/{name}_length"] = summary(lengths)
        line[f"completions/{name}_terminated_length"] = summary(ended)
    # One that was lost before its first turn has not been cut off.
    is_cut_off = [not sample.ended and sample.trained_tokens > 0 for sample in samples]
    line["completions/clipped_ratio"] = fmean(is_cut_off)
    answers = Counter(sample.checksum for sample in samples if sample.trained_tokens)
    line["completions/same_ratio"] = max(answers.values(), default=0) / len(samples)
    return line


def _turn_metrics(views: list[Config], counts: Counter[str], samples: list[SampleSummary]) -> Line:
    size = len(samples)
    tokens = sum(sample.trained_tokens for sample in samples)
    line = {
        "completions/mean_thinking_length": counts["thinking_tokens"] / size,
        "completions/mean_answer_length": (tokens - counts["thinking_tokens"]) / size,
        "completions/unfinished_thinking_ratio": counts["still_thinking"] / size,
    }
    if any(view.has_turns for view in views):
        written_calls = counts["read_calls"] + counts["unread_calls"]
        line["tools/mean_turns"] = counts["turns"] / size
        line["tools/mean_sequences"] = counts["sequences"] / size
        line["tools/turn_limit_ratio"] = counts["at_turn_limit"] / size
        line["tools/unread_call_ratio"] = counts["unread_calls"] / max(1, written_calls)
    if any(view.agent.is_given for view in views):
        line["agent/mean_calls"] = counts["turns"] / size
        line["agent/mean_sequences"] = counts["sequences"] / size
        line["agent/fork_ratio"] = counts["forks"] / max(1, counts["later_calls"])
    return line


def _token_mean(groups: list[GroupSummary], column: str) -> float:
    """Over the tokens that were sampled. NaN where there is none."""
    tokens = sum(sample.trained_tokens for group in groups for sample in group.samples)
    total = math.fsum(group.sums.get(column, 0.0) for group in groups)
    return total / tokens if tokens else math.nan


def _logged(groups: list[GroupSummary]) -> Line:
    values = defaultdict[str, list[float]](list)
    for group in groups:
        for name, own in group.logged.items():
            values[name] += own
    return {name: sum(each) / len(each) for name, each in values.items()}


def age_metrics(step: int, groups: list[GroupSummary]) -> Line:
    """How many versions lie between sampling a token and training it, and what was preempted."""
    oldest = min(group.heading.version for group in groups)
    return {
        "policy_version": oldest,
        "sampling/token_age/mean": step - _token_mean(groups, VERSION),
        "sampling/token_age/max": step - oldest,
        "sampling/handed_back/samples": sum(each.counts["preempted"] for each in groups),
        "sampling/handed_back/tokens": sum(each.counts["preempted_tokens"] for each in groups),
    }


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that `k` of these samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def eval_metrics(config: Config, groups: list[GroupSummary]) -> Line:
    settings = config.eval
    count = settings.samples_per_prompt

    def passes(sample: SampleSummary) -> bool:
        # A lost sample must not pass on its group's lowest reward.
        score = None if sample.lost else sample.reward
        if settings.pass_reward:
            score = sample.scores.get(settings.pass_reward)
        return score is not None and score >= settings.pass_threshold

    line = sample_metrics([config], groups)
    passed = [sum(map(passes, group.samples)) for group in groups]
    for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
        line[f"pass@{k}"] = fmean(pass_at(k, count, each) for each in passed)
    return line


def update_metrics(updates: list[Line]) -> Line:
    """A step's, from those of its updates. The result does not depend on their order."""
    applied = [update for update in updates if math.isfinite(update["grad_norm"])]
    line: Line = {"skipped_updates": len(updates) - len(applied)}
    for name in sorted({name for update in updates for name in update}):
        values = [update[name] for update in applied or updates if update.get(name) is not None]
        is_most = name == "trainers" or name.endswith("/max") or len(set(values)) == 1
        is_finite = values and all(map(math.isfinite, values))
        line[name] = (max if is_most else fmean)(values) if is_finite else None
    return line
