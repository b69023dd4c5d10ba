"""Turns settings into a plan, for a job and for the simulator alike."""

from dataclasses import replace

from rankshift.config.learning import RolloutConfig, TrainConfig
from rankshift.schedule.cells import Cells
from rankshift.schedule.state import Plan


def plan_for(
    rollout: RolloutConfig,
    train: TrainConfig,
    reproducible: bool | str,
    workers: int,
    steps: int,
    shards: int = 1,
) -> Plan:
    """Make the plan of a job of `workers` ranks."""
    repeats_rollout = reproducible is True
    # In fixed order a sample's seed alone decides its tokens, wherever it is handed.
    may_preempt = rollout.is_first_done or (rollout.traits.keeps_streams and not repeats_rollout)
    may_redraw = rollout.drop_flat_groups and not rollout.replay_from
    plan = Plan(
        cells=Cells(workers, shards, rollout.tensor_parallel),
        steps=steps,
        groups_per_step=rollout.prompts_per_step,
        lag=0 if rollout.replay_from else rollout.lag,
        max_groups=rollout.max_groups,
        micro_batch_tokens=train.micro_batch_tokens,
        fixed_unit=rollout.fixed_unit if repeats_rollout else None,
        samples=rollout.samples_per_prompt,
        max_age=rollout.max_age if rollout.is_first_done else None,
        preempts=may_preempt,
        trains_singly=bool(reproducible),
        parts=train.updates_per_step,
        epochs=train.epochs,
        needs_whole_step=train.advantage == "batch_normalized",
        max_redraws=rollout.max_redraws if may_redraw else 0,
    )
    if train.loss != "sft":
        return plan
    # The next step's rows are read while this one trains, so all of a step are there to be packed.
    return replace(plan, is_supervised=True, lag=1, needs_whole_step=True, fixed_unit=None)
