"""Whether a node may have a process for each environment or agent that is live at once."""

import math
import os
import resource
from collections.abc import Sequence, Sized

from rankshift import host
from rankshift.config import Config
from rankshift.config.inputs import weight_steps
from rankshift.data.mixture import Mixture
from rankshift.errors import InputError

# Measured on an empty environment: the pages that it cannot share, and its two threads.
LEAST_BYTES = 2 * 2**20
_THREADS = 2
REMEDY = (
    "lower rollout.prompts_per_step, rollout.samples_per_prompt, rollout.lag or eval.max_prompts"
)


def count(config: Config, eval_data: Sequence[Sized]) -> int:
    """Count the environments or agents that can be live at once, in the whole job."""
    if config.rollout.replay_from:
        return 0
    rollout = config.rollout
    # All samples of the steps within the lag begin together, as do a held-out set's.
    samples = min(config.steps, rollout.lag + 1) * rollout.prompts_per_step
    samples *= rollout.samples_per_prompt
    names = [name for name, view in config.training_sets.items() if view.makes_own_prompts]
    mixture = Mixture(config.set_weights, rollout.prompts_per_step)
    turning_points = map(mixture.shares, weight_steps(config.set_weights.values()))
    share = max(sum(shares[name] for name in names) for shares in turning_points) if names else 0
    evaluated = 0
    for number, view in enumerate(config.eval_sets.values()):
        if view.makes_own_prompts:
            evaluated += len(eval_data[number]) * view.eval.samples_per_prompt
    return max(math.ceil(share * samples), evaluated)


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
