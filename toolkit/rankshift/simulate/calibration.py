"""Learns a simulator's costs and load from a finished run."""

import math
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
from rankshift.simulate.scenario import OF_TRAIN, GroupShape, Steps
from rankshift.storage import code, files
from rankshift.storage.archives import read_archive
from rankshift.storage.run_folder import RunFolder

Spans = list[tuple[dict[str, float], float]]

# Each cost, and the amount of work in a span that it multiplies.
_GENERATE = {
    "prompt_token": "prompt_tokens",
    "decode_step": "decode_steps",
    "decode_row": "decode_rows",
    "decode_context_token": "context_tokens",
}
_TRAIN = {
    "train_group": "groups",
    "train_prompt_token": "prompt_tokens",
    "train_completion_token": "completion_tokens",
}


def scenario_of(folder: RunFolder) -> dict[str, Any]:
    """The run as a scenario's values. Its load comes from `steps_of`."""
    manifest = folder.read_manifest()
    if manifest is None or folder.read_summary() is None:
        raise InputError(f"{folder.root} has not finished, so its costs are not known.")
    config, trace = folder.read_config(), files.read_json(folder.trace)
    hardware, facts = manifest["hardware"], trace["otherData"]
    sizes = {name: facts[name] for name in ("parameters", "weight_bytes") if name in facts}
    return sizes | {
        "workers": hardware["workers"],
        "ranks_per_node": math.ceil(hardware["workers"] / hardware["nodes"]),
        "steps": config.steps,
        "reproducible": config.reproducible,
        "lockstep": config.train.traits.is_sharded,
        **config.train.model_dump(include=OF_TRAIN),
        "rollout": config.rollout.model_dump(),
        "ranks": {"policy": config.ranks.policy},
        "costs": _costs(trace, hardware["workers"]),
        "cache_tokens": facts.get("cache_tokens"),
    }


def steps_of(folder: RunFolder) -> Steps:
    folder.warn_of_lost_samples()
    config = folder.read_config()
    algorithm = Algorithm.of(config, code.read(folder.code))
    lines = {line["step"]: line for line in files.read_lines(folder.schedule)}

    def shape(group: Group) -> GroupShape:
        score_s, tool_s = (
            each[group.position] if (each := lines.get(group.step, {}).get(name)) else 0.0
            for name in ("score_seconds", "tool_seconds")
        )
        has_turns = any(TRAINED in sequence.tokens for sequence in group.sequences)
        turns = list(map(_turns_of, group.samples)) if has_turns else []
        lengths = [max(1, sample.trained_tokens) for sample in group.samples]
        trains = bool(algorithm.to_train(group))
        return GroupShape(len(group.prompt_ids), lengths, trains, score_s, turns, tool_s)

    return [list(map(shape, read_archive(path))) for path in folder.archives()]


def _turns_of(sample: Sample) -> int:
    stretches = [stretch for sequence in sample.sequences for stretch in sequence.stretches()]
    return max(1, sum(is_sampled for is_sampled, _ in stretches))


def _costs(trace: dict[str, Any], workers: int) -> dict[str, float]:
    def spans(name: str) -> Spans:
        return [(e["args"], e["dur"] / 1e6) for e in trace["traceEvents"] if e["name"] == name]

    generating, facts = spans("generate"), trace["otherData"]
    # Two short measurements must hold their own against the whole run's.
    steps = sum(work.get("decode_steps", 0) for work, _ in generating) / 4 or 1
    probes = [
        ({"decode_steps": steps, "decode_rows": steps * probe["rows"]}, steps * probe["seconds"])
        for probe in facts["decode_probes"]
    ]
    switches = [seconds for _, seconds in spans("switch")]
    return {
        **_match_total(_fit(generating + probes, _GENERATE), generating, _GENERATE),
        **_match_total(_fit(spans("train"), _TRAIN), spans("train"), _TRAIN),
        **_of_updates(spans("update"), facts.get("parameters", 0) / workers),
        "switch": median(switches) if switches else 0.0,
    }


def _of_updates(spans: Spans, owned: float) -> dict[str, float]:
    """What grows with a rank's parameters, what grows with the bytes that move, and the rest."""
    by_step: dict[float, list[dict[str, float]]] = {}
    for work, _ in spans:
        if "moved_bytes" in work:
            by_step.setdefault(work["step"], []).append(work)

    def usual(pick: Callable[..., float], name: str) -> float:
        return mean([pick(work[name] for work in each) for each in by_step.values()] or [0])

    # The rank that came last has waited for no other.
    adamw_s, moved = usual(mean, "adamw_seconds"), usual(max, "moved_bytes")
    moving_s = usual(min, "moving_seconds") if moved else 0.0
    return {
        "update": max(0.0, mean(seconds for _, seconds in spans) - adamw_s - moving_s),
        "update_parameter": adamw_s / (owned or 1),
        "update_byte": moving_s / (moved or 1),
    }


def _fit(spans: Spans, terms: dict[str, str]) -> dict[str, float]:
    """The costs, none of them negative, that best explain the spans' seconds by their work."""
    rows = [[*(work.get(key, 0) for key in terms.values()), seconds] for work, seconds in spans]
    table = np.array([row for row in rows if any(row[:-1]) and row[-1]]).reshape(-1, len(terms) + 1)
    # Longer spans vary more, so they weigh less.
    table = table / np.sqrt(table[:, -1:])
    work, seconds = table[:, :-1], table[:, -1]
    best, best_error = np.zeros(len(terms)), np.inf
    for count in range(1, len(terms) + 1 if len(table) else 0):
        for used in map(list, combinations(range(len(terms)), count)):
            costs = np.zeros(len(terms))
            costs[used] = np.linalg.lstsq(work[:, used], seconds)[0]
            if costs.min() >= 0 and (error := np.square(work @ costs - seconds).sum()) < best_error:
                best, best_error = costs, error
    return dict(zip(terms, best.tolist(), strict=True))


def _match_total(costs: dict[str, float], spans: Spans, terms: dict[str, str]) -> dict[str, float]:
    """Whatever a fit misses in single spans, it must give the measured total."""
    fitted = sum(costs[cost] * work.get(terms[cost], 0) for work, _ in spans for cost in costs)
    factor = sum(seconds for _, seconds in spans) / fitted if fitted else 1.0
    return {name: factor * cost for name, cost in costs.items()}
