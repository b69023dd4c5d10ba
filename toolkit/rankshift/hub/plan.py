"""The coordinator's plan for one attempt at a run."""

from dataclasses import replace

from rankshift.config import Config
from rankshift.hub.start import Start
from rankshift.schedule.plans import plan_for
from rankshift.schedule.state import Evaluation, Plan, Sizes
from rankshift.storage.checkpoints import Position
from rankshift.storage.run_folder import RunFolder


def make_plan(
    config: Config, start: Start, position: Position, workers: int, is_packed: bool
) -> Plan:
    setup = start.training
    plan = plan_for(
        config.rollout, config.train, config.reproducible, workers, config.steps, setup.shards
    )
    return replace(
        plan,
        micro_batch_tokens=setup.budget(config.train.micro_batch_tokens),
        # On the padded path each micro-batch is a pass, for which the other shards would wait.
        trains_singly=plan.trains_singly or (setup.shards > 1 and not is_packed),
        may_leave_in_mid_step=setup.may_leave_in_mid_step,
        evaluation=_evaluation(config, start, plan, position),
        first_step=position.step,
        passed_over=position.passed_over,
        oldest_version=position.oldest_version,
    )


def _evaluation(config: Config, start: Start, plan: Plan, position: Position) -> Evaluation | None:
    if not start.inputs.eval_data:
        return None
    at_once = plan.fixed_unit * plan.samples if plan.fixed_unit else config.rollout.max_sequences
    sets = []
    for data, view in zip(start.inputs.eval_data, config.eval_sets.values(), strict=True):
        samples = view.eval.samples_per_prompt
        sets.append(Sizes(len(data), max(1, at_once // samples), samples))
    done = [line["step"] for line in RunFolder(config.output).read_evaluations()]
    first = max(max(done, default=-1) + 1, position.oldest_version)
    return Evaluation(tuple(sets), config.eval.every, first)
