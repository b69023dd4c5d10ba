"""Whether a node may have a process for each environment or agent that is live at once."""

import math
import os
import resource
from collections.abc import Sequence, Sized

from rankshift import host
from rankshift.config import Config
from rankshift.errors import InputError

# Measured on an empty environment: the pages that it cannot share, and its two threads.
LEAST_BYTES = 2 * 2**20
_THREADS = 2
REMEDY = (
    "lower rollout.prompts_per_step, rollout.samples_per_prompt, rollout.lag or eval.max_prompts"
)


def count(config: Config, eval_data: Sequence[Sized]) -> int:
    """Count the environments or agents that can be live at once, in the whole job."""
    if not (config.has_environments or config.has_agents):
        return 0
    rollout = config.rollout
    # All samples of the steps within the lag begin together, as do a held-out set's.
    steps = 0 if config.eval.only else min(config.steps, rollout.lag + 1)
    sets = zip(eval_data, config.eval_sets.values(), strict=True)
    evaluated = sum(len(data) * view.eval.samples_per_prompt for data, view in sets)
    return max(steps * rollout.prompts_per_step * rollout.samples_per_prompt, evaluated)


def check(environments: int, workers: int, nodes: int) -> None:
    """Refuse more environments than this node allows. A login node's limits would not do."""
    on_a_node = math.ceil(environments / nodes)
    on_a_rank = math.ceil(environments / workers)
    limits = host.thread_limits()
    # The kernel does not hold root to this one.
    if os.geteuid():
        limits["`ulimit -u`"] = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    for name, limit in limits.items():
        _refuse_over(limit, name, environments, _THREADS * on_a_node, "threads on each node")
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    _refuse_over(open_files, "`ulimit -Hn`", environments, on_a_rank, "open files on each rank")


def _refuse_over(limit: int, name: str, environments: int, needed: int, what: str) -> None:
    if limit != resource.RLIM_INFINITY and needed > limit:
        raise InputError(
            f"{environments:,} live environments or agents need {needed:,} {what}, and "
            f"{name} allows {limit:,}. Use more nodes, or {REMEDY}."
        )
