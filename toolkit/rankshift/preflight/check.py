"""The one place where a config is checked and settled. What follows is handed a `CheckedRun`.

A run is checked where the user starts it. A job that has waited in the queue is checked again by
its rank 0, since its folder and its inputs may have changed meanwhile.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from rankshift.config import Config
from rankshift.config.defaults import Defaults
from rankshift.hub.start import Inputs, Origin
from rankshift.preflight import replay
from rankshift.preflight.branch import find_origin
from rankshift.preflight.images import check_resume_trains_the_same, settle_vision_tower
from rankshift.preflight.inputs import check_inputs
from rankshift.preflight.resume import Resume
from rankshift.preflight.settle import settle_config
from rankshift.preflight.splitting import Split
from rankshift.storage import attempts
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder


class Purpose(Enum):
    """What a run is checked for, which decides how much of its inputs is needed."""

    RUN = auto()
    """The job starts on this host, so the rows are kept and an environment may be tried out."""
    SUBMIT = auto()
    """The job starts later and elsewhere, and reads the rows again there."""
    DRY_RUN = auto()
    """No job starts, so no weights are fetched, and a finished run is checked like any other."""


@dataclass(frozen=True)
class CheckedRun:
    """A run that may start: its settled config, and all that checking it has found."""

    config: Config
    """The config as the run folder stores it, with each `{from_env: NAME}` still unfilled."""
    inputs: Inputs
    origin: Origin
    defaults: Defaults
    """The defaults that the run began with."""
    earlier_threads: int | None
    """The thread count that a reproducible run began with, and must keep."""
    earlier_gpu_fraction: float | None
    """The GPU's share of the update that a reproducible run began with, and must keep."""
    kept_split: Split | None
    """How long samples were split in the reproducible run that this one resumes or replays."""
    earlier_attempts: list[dict[str, Any]]
    """The folder's attempts at the time of the check, which holds only while none is added."""


def check_run(
    config: Config,
    code: Code,
    purpose: Purpose,
    check_place: Callable[[Config], object] | None = None,
    inputs: Inputs | None = None,
) -> CheckedRun | None:
    """Refuse a run that cannot work, or else settle it. Returns None if it is already finished.

    `code` stands in for the files that it was frozen from. `check_place` refuses a config that
    does not suit the ranks or the queue, before the slow reading of the inputs. `inputs` saves
    that reading, where a run with the same ones has been checked.
    """
    is_dry_run = purpose is Purpose.DRY_RUN
    resume = Resume(config)
    is_finished = resume.is_finished()
    if is_finished and not is_dry_run:
        return None
    earlier_attempts = attempts.read(RunFolder(config.output))
    config = replay.without_sampler_settings(resume.config)
    if check_place:
        check_place(config)

    if inputs is None:
        inputs = check_inputs(
            config,
            code,
            revision=resume.revision,
            with_weights=not is_dry_run,
            keep_rows=purpose is Purpose.RUN,
        )
    if not is_dry_run:
        resume.check_unchanged(inputs.hashes)
        replay.check_same_model(config, inputs)

    config = settle_vision_tower(config, inputs)
    check_resume_trains_the_same(config, inputs, resume.earlier)
    origin = find_origin(config, inputs, is_resume=bool(resume.earlier))
    config = settle_config(config, inputs, origin, resume.earlier)
    # With `epochs`, only the data has told how many steps the run has.
    is_finished = is_finished or resume.is_finished_at(config.steps)
    if not is_finished:
        replay.check_stored_steps(config, origin)
    elif not is_dry_run:
        return None
    return CheckedRun(
        config=config,
        inputs=inputs,
        origin=origin,
        defaults=resume.defaults,
        earlier_threads=resume.earlier_threads,
        earlier_gpu_fraction=resume.earlier_gpu_fraction,
        kept_split=resume.earlier_split or replay.split_of_source(config),
        earlier_attempts=earlier_attempts,
    )
