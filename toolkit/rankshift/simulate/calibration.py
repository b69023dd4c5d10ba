"""Learns a simulator's costs and load from a finished run."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import combinations
from statistics import mean, median
from typing import Any

import numpy as np

from rankshift.algorithm.presets import Algorithm
from rankshift.errors import InputError
from rankshift.samples.group import Group
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import TRAINED
from rankshift.schedule.cells import Cells
from rankshift.simulate.scenario import OF_TRAIN, GroupShape, Steps
from rankshift.storage import code, files
from rankshift.storage.archives import read_archive
from rankshift.storage.run_folder import RunFolder

Spans = list[tuple[dict[str, float], float]]
"""Each span's amounts of work, and its seconds."""

# Each cost, and the amount of work in a span that it multiplies.
_GENERATE = {
    "prompt_token": "prompt_tokens",
    "decode_step": "decode_steps",
    "decode_row": "decode_rows",
    "decode_context_token": "context_tokens",
}
_TRAIN = {
    # Only the traces of earlier releases count groups.
    "train_group": "groups",
    "train_pass": "passes",
    "train_prompt_token": "prompt_tokens",
    "train_completion_token": "completion_tokens",
}
# What a scenario takes over from the facts in a trace, where they are there.
_FACTS = ("parameters", "weight_bytes", "shards", "max_rank_tokens", "may_leave_in_mid_step")


def scenario_of(folder: RunFolder) -> dict[str, Any]:
    """The run as a scenario's values. Its load comes from `steps_of`."""
    manifest = folder.read_manifest()
    if manifest is None or not folder.is_finished():
        raise InputError(f"{folder.root} has not finished, so its costs are not known.")
    config = folder.read_config()
    if config.eval.only:
        raise InputError(f"{folder.root} is an evaluation, which has no costs of training.")
    trace = files.read_json(folder.trace)
    hardware = manifest["hardware"]
    facts = trace["otherData"]
    known = {name: facts[name] for name in _FACTS if name in facts}
    cells = Cells(hardware["workers"], facts.get("shards", 1), config.rollout.tensor_parallel)
    return known | {
        "workers": hardware["workers"],
        "ranks_per_node": math.ceil(hardware["workers"] / hardware["nodes"]),
        "steps": config.steps,
        "reproducible": config.reproducible,
        "supervised": config.is_supervised,
        **config.train.model_dump(include=OF_TRAIN),
        "rollout": config.rollout.model_dump(),
        "ranks": {"policy": config.ranks.policy},
        "costs": _costs(trace, cells),
        "cache_tokens": facts.get("cache_tokens"),
    }


def steps_of(folder: RunFolder) -> Steps:
    """The shape of each group that the run has stored, by step."""
    folder.warn_of_lost_samples()
    config = folder.read_config()
    algorithm = Algorithm.of(config, code.read(folder.code))
    lines = {line["step"]: line for line in files.read_lines(folder.schedule)}

    def seconds_of(group: Group, name: str) -> float:
        by_position = lines.get(group.step, {}).get(name)
        return by_position[group.position] if by_position else 0.0

    def shape(group: Group) -> GroupShape:
        score_s = seconds_of(group, "score_seconds")
        tool_s = seconds_of(group, "tool_seconds")
        has_turns = any(TRAINED in sequence.tokens for sequence in group.sequences)
        turns = list(map(_turns_of, group.samples)) if has_turns else []
        lengths = [max(1, sample.trained_tokens) for sample in group.samples]
        trains = bool(algorithm.to_train(group))
        return GroupShape(len(group.prompt_ids), lengths, trains, score_s, turns, tool_s)

    return [list(map(shape, read_archive(path))) for path in folder.archives()]


def work_of(folder: RunFolder) -> dict[str, float]:
    """How much of each piece of work the run's ranks have done, by the name of its cost."""
    events = folder.read_spans()
    work = {}
    for span, terms in (("generate", _GENERATE), ("train", _TRAIN)):
        amounts = [event["args"] for event in events if event["name"] == span]
        for cost, amount in terms.items():
            work[cost] = sum(each.get(amount, 0) for each in amounts)
    return work


def _turns_of(sample: Sample) -> int:
    stretches = [stretch for sequence in sample.sequences for stretch in sequence.stretches()]
    return max(1, sum(is_sampled for is_sampled, _ in stretches))


def _costs(trace: dict[str, Any], cells: Cells) -> dict[str, float]:
    def spans(name: str) -> Spans:
        events = (event for event in trace["traceEvents"] if event["name"] == name)
        return [(event["args"], event["dur"] / 1e6) for event in events]

    facts = trace["otherData"]
    generating = spans("generate")
    if cells.shards > 1:
        loading = [(work, s / cells.shards) for work, s in spans("train") if _is_loading(work)]
        training = _of_shard_groups(trace, cells) + loading
    else:
        training = [(work, s) for work, s in spans("train") if not _is_empty_seat(work)]
    # Two short measurements must hold their own against the whole run's.
    steps = sum(work.get("decode_steps", 0) for work, _ in generating) / 4 or 1
    probes = []
    for probe in facts["decode_probes"]:
        work = {"decode_steps": steps, "decode_rows": steps * probe["rows"]}
        probes.append((work, steps * probe["seconds"]))
    switches = [seconds for _, seconds in spans("switch")]
    return {
        **_match_total(_fit(generating + probes, _GENERATE), generating, _GENERATE),
        **_match_total(_fit(training, _TRAIN), training, _TRAIN),
        **_of_updates(spans("update"), facts.get("parameters", 0) / cells.ranks),
        "switch": median(switches) if switches else 0.0,
    }


def _is_loading(work: dict[str, float]) -> bool:
    """Whether a training span has only loaded new weights. It then counts towards the total."""
    return "completion_tokens" not in work


def _is_empty_seat(work: dict[str, float]) -> bool:
    """Whether a rank has had nothing to compute. Unless it is sharded, it then makes no pass."""
    return work.get("completion_tokens") == 0


def _of_shard_groups(trace: dict[str, Any], cells: Cells) -> Spans:
    """Join the training spans that the ranks of a shard group went through together."""
    by_rank: defaultdict[int, list[dict[str, Any]]] = defaultdict(list)
    for event in trace["traceEvents"]:
        if event["name"] == "train" and "seats" in event["args"]:
            by_rank[event["tid"]].append(event)
    joined = []
    for first in range(cells.spare_ranks, cells.ranks, cells.shards):
        latest_first = [reversed(by_rank[rank]) for rank in range(first, first + cells.shards)]
        for events in zip(*latest_first, strict=False):
            start_us = max(event["ts"] for event in events)
            ends_us = [event["ts"] + event["dur"] for event in events]
            rounds = {len(event["args"]["seats"]) for event in events}
            # An earlier attempt at the run may have had other cells.
            if start_us > min(ends_us) or len(rounds) > 1:
                break
            work = _of_dearest_seats([event["args"] for event in events])
            joined.append((work, (max(ends_us) - start_us) / 1e6))
    return joined


def _of_dearest_seats(of_ranks: list[dict[str, Any]]) -> dict[str, float]:
    """The work that sets a shard group's time: that of each round's fullest seat."""
    rounds = len(of_ranks[0]["seats"])
    prompt_tokens = 0.0
    completion_tokens = 0.0
    for number in range(rounds):
        fullest = max(of_ranks, key=lambda work: work["seats"][number])
        share = fullest["seats"][number] / (sum(fullest["seats"]) or 1)
        prompt_tokens += share * fullest["prompt_tokens"]
        completion_tokens += share * fullest["completion_tokens"]
    return {
        "passes": rounds,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
    }


def _of_updates(spans: Spans, owned: float) -> dict[str, float]:
    """Split an update's time into a cost for each parameter, one for each byte, and the rest."""
    by_step: dict[float, list[dict[str, float]]] = {}
    for work, _ in spans:
        if "moved_bytes" in work:
            by_step.setdefault(work["step"], []).append(work)

    def usual(pick: Callable[..., float], name: str) -> float:
        """The mean over the steps of what `pick` makes of the ranks' values."""
        picked = []
        for of_ranks in by_step.values():
            picked.append(pick(work[name] for work in of_ranks))
        return mean(picked) if picked else 0

    adamw_s = usual(mean, "adamw_seconds")
    moved = usual(max, "moved_bytes")
    # The rank that came last has waited for no other.
    moving_s = usual(min, "moving_seconds") if moved else 0.0
    return {
        "update": max(0.0, mean(seconds for _, seconds in spans) - adamw_s - moving_s),
        "update_parameter": adamw_s / (owned or 1),
        "update_byte": moving_s / (moved or 1),
    }


def _fit(spans: Spans, terms: dict[str, str]) -> dict[str, float]:
    """The costs, none of them negative, that best explain the spans' seconds by their work."""
    rows = []
    for span_work, span_s in spans:
        amounts = [span_work.get(key, 0) for key in terms.values()]
        if any(amounts) and span_s:
            rows.append([*amounts, span_s])
    if not rows:
        return dict.fromkeys(terms, 0.0)
    table = np.array(rows)
    # Longer spans vary more, so they weigh less.
    table = table / np.sqrt(table[:, -1:])
    work = table[:, :-1]
    seconds = table[:, -1]
    best = np.zeros(len(terms))
    best_error = np.inf
    # There are so few terms that each subset of them can be fitted by least squares.
    for count in range(1, len(terms) + 1):
        for subset in combinations(range(len(terms)), count):
            used = list(subset)
            costs = np.zeros(len(terms))
            costs[used] = np.linalg.lstsq(work[:, used], seconds)[0]
            error = np.square(work @ costs - seconds).sum()
            if costs.min() >= 0 and error < best_error:
                best = costs
                best_error = error
    return dict(zip(terms, best.tolist(), strict=True))


def _match_total(costs: dict[str, float], spans: Spans, terms: dict[str, str]) -> dict[str, float]:
    """Scale the costs to give the measured total, whatever the fit misses in single spans."""
    fitted = sum(costs[cost] * work.get(terms[cost], 0) for work, _ in spans for cost in costs)
    factor = sum(seconds for _, seconds in spans) / fitted if fitted else 1.0
    return {name: factor * cost for name, cost in costs.items()}
