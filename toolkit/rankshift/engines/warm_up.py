"""Decodes a few throwaway tokens before a run's first step."""

import time
from statistics import median_low

from rankshift.config.learning import RolloutConfig
from rankshift.engines.engine import Request, RolloutEngine


def warm_up(
    engine: RolloutEngine, config: RolloutConfig, burst: int, context: int
) -> list[dict[str, float]]:
    """Measure what a decode step costs for a large batch and for a small one.

    A run may only ever decode batches of one size. These two let the simulator tell a step's fixed
    cost from a row's.
    """
    large = min(config.max_groups, config.prompts_per_step) * config.samples_per_prompt
    tokens = min(max(6, 1 + 3 * burst), context - 1)
    probes = []
    for size in (large, 2):
        engine.add(Request(("warm-up",), [0], list(range(size)), tokens))
        steps = []
        while engine.is_busy:
            began = time.perf_counter()
            work = engine.step().work
            seconds = time.perf_counter() - began
            if work.decode_steps and work.decode_rows:
                steps.append((seconds / work.decode_steps, work.decode_rows / work.decode_steps))
        if steps:
            seconds, rows = median_low(steps)
            probes.append({"seconds": seconds, "rows": rows})
    return probes
