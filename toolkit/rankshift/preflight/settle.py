"""Fixes what a config leaves to its inputs: its steps, the model's commit, and its parent."""

import math
from pathlib import Path

from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.hub.start import Inputs, Origin
from rankshift.preflight.branch import warn_of_new_defaults
from rankshift.printing import log
from rankshift.storage.run_folder import RunFolder


def settle_config(config: Config, inputs: Inputs, origin: Origin, earlier: Config | None) -> Config:
    """Fill in what the config leaves open. Settling the result again changes nothing.

    `earlier` is the config of the run that this one resumes.
    """
    if origin.checkpoint and not earlier:
        warn_of_new_defaults(config, Path(origin.checkpoint))
    revision = inputs.model.commit or config.model.revision
    settled = {
        "steps": _count_steps(config, inputs, origin, earlier),
        "model": config.model.model_copy(update={"revision": revision}),
        "checkpoint": config.checkpoint.model_copy(update={"start_from": origin.checkpoint}),
    }
    config = config.model_copy(update=settled)
    if origin.checkpoint and origin.step >= config.steps:
        raise InputError(
            f"steps is {config.steps}, and {origin.checkpoint} already holds {origin.step}. A "
            "branch counts on from there."
        )
    return config


def _count_steps(config: Config, inputs: Inputs, origin: Origin, earlier: Config | None) -> int:
    if not config.epochs:
        return config.steps
    if config.eval.only:
        return config.steps
    if not inputs.data:
        return config.steps or RunFolder(config.rollout.replay_from or "").read_config().steps
    rows = sum(map(len, inputs.data.values()))
    prompts = config.epochs * rows - sum(origin.data_offsets.values())
    steps = math.ceil(prompts / config.rollout.prompts_per_step)
    if config.steps in (0, steps):
        return steps
    # A released version let steps overrule epochs, and such a run goes on as it began.
    if earlier and (earlier.steps, earlier.epochs) == (config.steps, config.epochs):
        return config.steps
    raise InputError(
        f"steps is {config.steps}, and epochs={config.epochs:g} makes {steps}. Leave one out."
    )


def warn_of_idle_steps(config: Config) -> None:
    """Warn if the learning rate reaches 0 before the run's last step."""
    until = config.decay_until
    if until and until < config.steps and not config.train.min_rate_ratio:
        log.warning(
            f"the rate has decayed to 0 by step {until}, so the {config.steps - until} steps after "
            "it change nothing. For a longer schedule, branch with checkpoint.start_from."
        )
