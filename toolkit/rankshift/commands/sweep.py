"""`rankshift sweep`: a run for each cell of a grid, as job arrays or one after another here."""

import json
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, JsonValue

from rankshift import printing
from rankshift.config import Config, yaml_file
from rankshift.config.base import AbsolutePath, Count, Section
from rankshift.config.defaults import with_defaults
from rankshift.config.loading import check_key, load_changed, validate
from rankshift.config.private import label
from rankshift.errors import InputError, JobError, StoppedError
from rankshift.hub.start import Inputs
from rankshift.preflight.check import CheckedRun, Purpose, check_run
from rankshift.printing import log
from rankshift.slurm import queue, status
from rankshift.slurm.request import request, task_python
from rankshift.slurm.submit import QueueFullError, Submission, check_fits
from rankshift.storage import parent, sweep_folder
from rankshift.storage.run_folder import RunFolder
from rankshift.storage.sweep_folder import Cell

_MAX_RUNS = 10_000
# Slurm's default MaxArraySize is 1,001.
_MAX_ARRAY = 1000
# Runs that agree on these keys have the same inputs, and share one reading of them.
_KEYS_OF_THE_INPUTS = (
    "model",
    "data",
    "rewards",
    "tools",
    "agent",
    "lora",
    "eval",
    "tracking",
    "ranks.policy",
    "rollout.engine",
    "rollout.engine_args",
    "rollout.episode",
    "rollout.max_new_tokens",
    "rollout.replay_from",
    "rollout.tensor_parallel",
    "train.advantage",
    "train.backend",
    "train.kl_coef",
    "train.loss",
    "train.replay_routing",
    "train.teacher",
)


class Sweep(Section):
    """The contents of a sweep's file."""

    base: AbsolutePath
    output: AbsolutePath
    grid: Annotated[dict[str, Annotated[list[JsonValue], Field(min_length=1)]], Field(min_length=1)]
    max_parallel: Count = 16


@printing.forgiving()
def run(
    path: Path, overrides: list[str], wait: bool, run_here: Callable[..., object] | None
) -> None:
    """Queue every cell that is neither finished nor under way, or give it to `run_here`."""
    sweep = validate(Sweep, yaml_file.read(path), overrides)
    _check_grid(sweep)
    root = Path(sweep.output)
    base = yaml_file.read(Path(sweep.base))
    if RunFolder(root).read_manifest():
        raise InputError(f"output: {root} holds a single run. Choose another output.")
    labels = _labels(sweep)
    cells = sweep_folder.cells(root, labels)
    configs = _configs(sweep, base, cells)

    idle = []
    for config, state in zip(configs, _states(cells), strict=True):
        if state not in ("queued", "running"):
            idle.append(config)
    if run_here:
        due = _check_runs(idle, Purpose.RUN)
        arrays = []
    else:
        due = _check_runs(idle, Purpose.SUBMIT)
        for checked in due:
            check_fits(checked)
        arrays = _arrays(due, sweep)

    sweep_folder.write(root, labels)
    for checked in due:
        parent.keep(checked.config)
    finished = len(idle) - len(due)
    under_way = len(cells) - len(idle)
    log.info(f"{len(cells)} runs: {finished} finished, {under_way} under way, {len(due)} to start")
    if run_here:
        _run_one_by_one(due, run_here)
    else:
        _queue(arrays, sweep, wait)
    if run_here or wait:
        _conclude(root, cells)


def overview(root: Path) -> dict[str, status.Status]:
    """Return the status of each run of a sweep, by its folder's name."""
    folders = [cell.folder for cell in sweep_folder.cells(root, sweep_folder.read(root))]
    names = [folder.root.name for folder in folders]
    return dict(zip(names, status.of_many(folders), strict=True))


def _check_grid(sweep: Sweep) -> None:
    runs = math.prod(len(values) for values in sweep.grid.values())
    if runs > _MAX_RUNS:
        raise InputError(f"grid: it makes {runs:,} runs, and a sweep takes up to {_MAX_RUNS:,}.")
    for key, values in sweep.grid.items():
        check_key(Config, key)
        if key == "output":
            raise InputError("grid: each run gets its own output. Leave that key out.")
        texts = (sweep_folder.as_text(label(key, value)) for value in values)
        text, count = Counter(texts).most_common(1)[0]
        if count > 1:
            raise InputError(f"grid: {key} lists {text} twice.")


def _labels(sweep: Sweep) -> sweep_folder.Grid:
    """Return the grid as the folders' names show it. A value keeps the label that it has."""
    root = Path(sweep.output)
    stored = sweep_folder.read(root) if sweep_folder.is_sweep(root) else {}
    labels = {}
    for key, values in sweep.grid.items():
        known = stored.get(key, [])
        labels[key] = [value if value in known else label(key, value) for value in values]
    return labels


def _configs(sweep: Sweep, base: dict[str, Any], cells: list[Cell]) -> list[Config]:
    """Build each cell's config, under the defaults that the sweep began with."""
    configs = []
    for cell, values in zip(cells, sweep_folder.combinations(sweep.grid), strict=True):
        try:
            configs.append(load_changed(base | {"output": str(cell.folder.root)}, values.items()))
        except InputError as error:
            raise InputError(f"{cell.folder.root.name}: {error}") from None
    defaults = sweep_folder.read_defaults(Path(sweep.output))
    return [with_defaults(config, defaults) for config in configs]


def _states(cells: list[Cell]) -> list[str]:
    return [each.state for each in status.of_many([cell.folder for cell in cells])]


def _check_runs(configs: list[Config], purpose: Purpose) -> list[CheckedRun]:
    """Check every run, and return those that are not finished."""
    readings: dict[str, Inputs] = {}
    due = []
    for config in configs:
        signature = repr([config.get(key) for key in _KEYS_OF_THE_INPUTS])
        checked = check_run(config, {}, purpose, inputs=readings.get(signature))
        if checked:
            readings[signature] = checked.inputs
            due.append(checked)
    return due


def _run_one_by_one(due: list[CheckedRun], run_here: Callable[..., object]) -> None:
    """Run each in turn, and go on past one that fails."""
    for checked in due:
        try:
            # Like a queued job, it is checked again when its turn has come.
            run_here(checked.config, {}, checked.inputs)
        except StoppedError:
            raise
        except (InputError, JobError) as error:
            log.warning("%s: %s", Path(checked.config.output).name, error)


def _arrays(due: list[CheckedRun], sweep: Sweep) -> list[list[CheckedRun]]:
    """Group the runs by the shape of their allocation, and refuse one that Slurm cannot give."""
    shapes: defaultdict[str, list[CheckedRun]] = defaultdict(list)
    for checked in due:
        shape = json.dumps([request(checked.config), task_python(checked.config.slurm)])
        shapes[shape].append(checked)
    for alike in shapes.values():
        with suppress(QueueFullError):
            Submission([checked.config for checked in alike], Path(sweep.output)).check()
    return list(shapes.values())


def _queue(arrays: list[list[CheckedRun]], sweep: Sweep, wait: bool) -> None:
    """Submit as many runs as the site takes. With `wait`, submit the rest as there is room."""
    due = sum(len(members) for members in arrays)
    left = due
    began = time.monotonic()
    for members in arrays:
        while members:
            sent = _send_most(members, sweep, due)
            members = members[sent:]
            left -= sent
            if sent:
                continue
            if not wait:
                break
            _pause(began)
    if left:
        log.warning(
            f"the site allows no more jobs in the queue, and {left} runs are left. "
            "Run the same command later, or with --wait, which submits them as there is room."
        )


def _send_most(members: list[CheckedRun], sweep: Sweep, due: int) -> int:
    """Submit the first runs as one array, as large as the site takes. Returns its size."""
    size = min(len(members), _MAX_ARRAY)
    while size:
        configs = [checked.config for checked in members[:size]]
        codes = [checked.inputs.code for checked in members[:size]]
        # Arrays share `max_parallel` by their sizes.
        parallel = max(1, sweep.max_parallel * size // due)
        submission = Submission(configs, Path(sweep.output), parallel)
        with suppress(QueueFullError):
            jobs = submission.send(codes)
            log.info(f"submitted job {jobs[0].partition('_')[0]}, with {size} of them")
            break
        size //= 2
    return size


def _pause(began: float) -> None:
    time.sleep(queue.pause_s(time.monotonic() - began) + 1)


def _wait_for_jobs(cells: list[Cell]) -> None:
    """Return when each cell's job has ended or is held."""
    began = time.monotonic()
    job_ids = list(filter(None, [cell.folder.read_job_id() for cell in cells]))
    while True:
        jobs = queue.ask(job_ids).values()
        job_ids = [job.id for job in jobs if job.is_live and job.state != queue.HELD]
        if not job_ids:
            return
        _pause(began)


def _conclude(root: Path, cells: list[Cell]) -> None:
    """Wait for the sweep to end, and raise JobError unless all its runs have finished."""
    _wait_for_jobs(cells)
    left = [cell for cell, state in zip(cells, _states(cells), strict=True) if state != "finished"]
    if left:
        raise JobError(
            f"{len(left)} of {len(cells)} runs did not finish. For the first one's cause, run: "
            f"rankshift status {left[0].folder.root}"
        )
    log.info(
        "all %d runs are finished. For their table, run: rankshift report %s", len(cells), root
    )
