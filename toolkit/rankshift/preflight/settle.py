"""Fixes what a config leaves to its inputs: its steps, the model's commit, and its parent."""

import math
from pathlib import Path

from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.preflight.resume import Resume
from rankshift.printing import log
from rankshift.runtime.start import Inputs
from rankshift.storage.run_folder import RunFolder


def settle(config: Config, inputs: Inputs) -> Config:
    """A settled config settles as itself."""
    steps, parent = config.steps, config.checkpoint.start_from
    if config.epochs and inputs.data and not (steps or config.eval.only):
        steps = math.ceil(config.epochs * len(inputs.data) / config.rollout.prompts_per_step)
    revision = inputs.model.commit or config.model.revision
    config = config.model_copy(
        update={"steps": steps, "model": config.model.model_copy(update={"revision": revision})}
    )
    if parent and not RunFolder(config.output).checkpoints():
        start = {"start_from": str(_parent(config, inputs, Path(parent)))}
        config = config.model_copy(
            update={"checkpoint": config.checkpoint.model_copy(update=start)}
        )
    # Its refusals may have waited for the steps.
    Resume(config).is_finished()
    return config


def warn_of_idle_steps(config: Config) -> None:
    until = config.decay_until
    if until and until < config.steps and not config.train.min_rate_ratio:
        log.warning(
            f"the rate has decayed to 0 by step {until}, so the {config.steps - until} steps after "
            "it change nothing. For a longer schedule, branch with checkpoint.start_from."
        )


def _parent(config: Config, inputs: Inputs, path: Path) -> Path:
    from rankshift.models.shape import trained_layout  # torch takes seconds to import
    from rankshift.storage.checkpoints import Checkpoint

    found = (
        [path]
        if path in RunFolder(path.parent.parent).checkpoints()
        else RunFolder(path).checkpoints()
    )
    if not found:
        raise InputError(
            f"checkpoint.start_from: {path} is no checkpoint, and no run that has one."
        )
    checkpoint = Checkpoint(found[-1])
    if checkpoint.step >= config.steps:
        raise InputError(
            f"steps is {config.steps}, and {checkpoint.path} already holds {checkpoint.step}. A "
            "branch counts on from there."
        )
    checkpoint.check_fits(
        trained_layout(inputs.model.folder, config).describe(), "checkpoint.start_from"
    )
    return checkpoint.path
