"""What the samples and their scores say about a step or an evaluation, under TRL's names."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rankshift.algorithm.advantages import has_variance, mean_and_std
from rankshift.config import Config
from rankshift.samples import TEACHER_LOGPROBS, Group
from rankshift.scoring.scores import Scores

Line = dict[str, Any]


@dataclass(frozen=True)
class GroupFacts:
    """What is known about a group and is not stored with its samples."""

    scores: Scores
    counts: Counter[str]
    """Of turns, tool calls and hand-backs, over its samples."""
    score_seconds: float


def _spread(values: Sequence[float | None]) -> tuple[float | None, float | None]:
    known = [value for value in values if value is not None]
    return mean_and_std(known) if known else (None, None)


def sample_metrics(config: Config, groups: list[Group], facts: list[GroupFacts]) -> Line:
    samples, scores = [sample for group in groups for sample in group.samples], Scores()
    for each in facts:
        scores.extend(each.scores)
    reward, reward_std = _spread([sample.reward for sample in samples])
    line: Line = {
        "reward": reward,
        "reward_std": reward_std,
        "frac_reward_zero_std": fmean(
            not has_variance([sample.reward for sample in group.samples]) for group in groups
        ),
    }
    for name, values in scores.by_name.items():
        line[f"rewards/{name}/mean"], line[f"rewards/{name}/std"] = _spread(values)
    lengths = [sample.sampled_tokens for sample in samples]
    ended = [sample.sampled_tokens for sample in samples if sample.ended] or [0]
    for name, summary in (("mean", fmean), ("min", min), ("max", max)):
        line[f"completions/{name}_length"] = summary(lengths)
        line[f"completions/{name}_terminated_length"] = summary(ended)
    line["completions/clipped_ratio"] = fmean(not sample.ended for sample in samples)
    line["entropy"] = -fmean(value for sample in samples for value in sample.own(sample.logprobs))
    if TEACHER_LOGPROBS in samples[0].columns:
        taught = (value for s in samples for value in s.own(s.columns[TEACHER_LOGPROBS]))
        line["teacher_kl"] = -line["entropy"] - fmean(taught)
    counts = sum((each.counts for each in facts), Counter[str]())
    # A replay reads no turn.
    if counts["turns"]:
        line |= _turn_metrics(config, counts, lengths)
    if config.tools.environment:
        line["tools/lost_episodes"] = scores.lost_episodes
    if config.tools.has_turns:
        line["tools/call_frequency"] = counts["calls"] / len(samples)
        line["tools/failure_frequency"] = counts["failures"] / max(1, counts["calls"])
    line["completions/stripped_ratio"] = counts["stripped"] / len(samples)
    line["reward_timeouts"] = scores.timeouts
    line["lost_samples"] = len(scores.lost)
    logged = {name: sum(values) / len(values) for name, values in scores.logged.items()}
    return line | {name: value for name, value in logged.items() if name not in line}


def _turn_metrics(config: Config, counts: Counter[str], lengths: list[int]) -> Line:
    """`lengths` has each sample's sampled tokens."""
    samples = len(lengths)
    line = {
        "completions/mean_thinking_length": counts["thinking_tokens"] / samples,
        "completions/mean_answer_length": (sum(lengths) - counts["thinking_tokens"]) / samples,
        "completions/unfinished_thinking_ratio": counts["still_thinking"] / samples,
    }
    if config.tools.has_turns:
        written_calls = counts["read_calls"] + counts["unread_calls"]
        line["tools/mean_turns"] = counts["turns"] / samples
        line["tools/turn_limit_ratio"] = counts["at_turn_limit"] / samples
        line["tools/unread_call_ratio"] = counts["unread_calls"] / max(1, written_calls)
    return line


def age_metrics(step: int, groups: list[Group], facts: list[GroupFacts]) -> Line:
    """How many versions lie between sampling a token and training it, and what was handed back."""
    versions = [v for g in groups for s in g.samples for v in s.own(g.versions_of(s))]
    return {
        "policy_version": min(versions),
        "sampling/token_age/mean": step - fmean(versions),
        "sampling/token_age/max": step - min(versions),
        "sampling/handed_back/samples": sum(each.counts["handed_back"] for each in facts),
        "sampling/handed_back/tokens": sum(each.counts["handed_back_tokens"] for each in facts),
    }


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that `k` of these samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def eval_metrics(config: Config, groups: list[Group], facts: list[GroupFacts]) -> Line:
    line, settings = sample_metrics(config, groups, facts), config.eval
    judge, count = settings.pass_reward, settings.samples_per_prompt
    # A lost sample has no sum of its own, and so cannot pass on its group's lowest reward.
    judged = [each.scores.by_name[judge] if judge else each.scores.rewards for each in facts]
    passed = [sum(s is not None and s >= settings.pass_threshold for s in each) for each in judged]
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
