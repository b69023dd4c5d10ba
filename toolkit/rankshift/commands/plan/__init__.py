"""`rankshift plan`: how many nodes a run should have, and for how long. See docs/planning.md."""

from pathlib import Path

from rankshift.commands.plan.basis import find_basis
from rankshift.commands.plan.inputs import find_inputs
from rankshift.commands.plan.layouts import Planner
from rankshift.commands.plan.text import Plan
from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.preflight.settings import check_settings
from rankshift.usercode.policy import OwnPolicy


def make_plan(
    config: Config,
    gpu: str | None,
    answer_tokens: float,
    prompt_tokens: float | None = None,
    spread: float | None = None,
    nodes: list[int] | None = None,
    measured: Path | None = None,
) -> Plan:
    """Predict the run for each of these node counts, or for a few around the config's own."""
    if config.eval.only:
        raise InputError("eval.only: a plan is of training, and this config trains nothing.")
    if config.is_supervised:
        # An engine's settings would else be planned for, in a job that has no engine.
        check_settings(config, None)
    elif ":" in config.ranks.policy:
        # Its faults would else be taken for those of each layout.
        OwnPolicy(config.ranks.policy, {})
    basis = find_basis(config, gpu, measured)
    inputs = find_inputs(config, answer_tokens, prompt_tokens, spread)
    planner = Planner(inputs, basis)
    layouts = planner.for_nodes(nodes) if nodes else planner.around_the_config()
    if not layouts:
        most, cause = planner.misfits[-1]
        raise InputError(f"no layout that was tried fits. On {most}: {cause}")
    return Plan(inputs, basis, layouts, planner.misfits)
