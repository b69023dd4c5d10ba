"""From settings to a plan, for a job and for the simulator alike."""

from rankshift.config.learning import RolloutConfig
from rankshift.schedule.state import Plan


def plan_for(
    rollout: RolloutConfig, reproducible: bool | str, tokens: int, workers: int, steps: int
) -> Plan:
    """`tokens` are a micro-batch's."""
    repeats_rollout = reproducible is True
    # In fixed order a sample's seed alone decides its tokens, wherever it is handed.
    may_hand_back = rollout.is_first_done or (rollout.traits.keeps_streams and not repeats_rollout)
    return Plan(
        workers,
        steps,
        rollout.prompts_per_step,
        rollout.lag,
        rollout.max_groups,
        tokens,
        fixed_unit=rollout.fixed_unit if repeats_rollout else None,
        samples=rollout.samples_per_prompt,
        max_age=rollout.max_age if rollout.is_first_done else None,
        hands_back=may_hand_back,
        trains_singly=bool(reproducible),
    )
