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
from rankshift.preflight.inputs import check_disk, check_inputs
from rankshift.preflight.resume import Resume
from rankshift.preflight.settle import settle
from rankshift.printing import log
from rankshift.slurm import queue, status
from rankshift.slurm.request import request, task_python
from rankshift.slurm.submit import QueueFullError, Submission, plan_memory
from rankshift.storage import parent, sweep_folder
from rankshift.storage.run_folder import RunFolder
from rankshift.storage.sweep_folder import Cell

_MAX_RUNS = 10_000
# Slurm's default MaxArraySize is 1,001.
_MAX_ARRAY = 1000
_READ_BY_PREFLIGHT = (
    *("model", "data", "rewards", "lora", "eval", "tracking", "ranks.policy"),
    *("train.backend", "train.loss", "train.kl_coef", "train.advantage", "rollout.engine"),
    *("rollout.engine_args", "rollout.max_new_tokens", "rollout.replay_from"),
    *("rollout.tensor_parallel", "train.replay_routing", "train.teacher", "tools"),
)


class Sweep(Section):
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
    root, base = Path(sweep.output), yaml_file.read(Path(sweep.base))
    if RunFolder(root).read_manifest():
        raise InputError(f"output: {root} holds a single run. Choose another output.")
    labels = _labels(sweep)
    cells = sweep_folder.cells(root, labels)
    rows = sweep_folder.combinations(sweep.grid)
    configs = [_config_of(cell, base, row) for cell, row in zip(cells, rows, strict=True)]
    defaults = sweep_folder.read_defaults(root)
    configs = [with_defaults(config, defaults) for config in configs]
    live = [state in ("queued", "running") for state in _states(cells)]
    idle = (config for config, is_live in zip(configs, live, strict=True) if not is_live)
    due = [config for config in idle if not Resume(config).is_finished()]
    inputs = _check_inputs(due, on_slurm=not run_here)
    due = [settle(config, inputs[config.output]).config for config in due]
    for config in () if run_here else due:
        plan_memory(config, inputs[config.output])
        check_disk(config, inputs[config.output])
    arrays = [] if run_here else _arrays(due, sweep)
    sweep_folder.write(root, labels)
    for config in due:
        parent.keep(config)
    done = len(cells) - len(due) - sum(live)
    log.info(f"{len(cells)} runs: {done} finished, {sum(live)} under way, {len(due)} to start")
    began, queued = time.monotonic(), 0
    for members in arrays:
        while members:
            sent = _send_most(members, inputs, sweep, len(due))
            members, queued = members[sent:], queued + sent
            if not (sent or wait):
                break
            time.sleep(0 if sent else queue.pause_s(time.monotonic() - began) + 1)
    if arrays and queued < len(due):
        log.warning(
            f"the site allows no more jobs in the queue, and {len(due) - queued} runs are left. "
            "Run the same command later, or with --wait, which submits them as there is room."
        )
    while run_here and due:
        try:
            run_here(config := due.pop(0), {}, inputs[config.output])
        except StoppedError:
            raise
        except (InputError, JobError) as error:
            log.warning("%s: %s", Path(config.output).name, error)
    if run_here or wait:
        _conclude(root, cells)


def overview(root: Path) -> dict[str, status.Status]:
    cells = sweep_folder.cells(root, sweep_folder.read(root))
    return {
        c.folder.root.name: s
        for c, s in zip(cells, status.of_many([c.folder for c in cells]), strict=True)
    }


def _check_grid(sweep: Sweep) -> None:
    if (runs := math.prod(map(len, sweep.grid.values()))) > _MAX_RUNS:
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
    """The grid as the folders' names and the table show it. A value keeps the label that it has."""
    root = Path(sweep.output)
    stored = sweep_folder.read(root) if sweep_folder.is_sweep(root) else {}
    return {
        key: [value if value in stored.get(key, []) else label(key, value) for value in values]
        for key, values in sweep.grid.items()
    }


def _config_of(cell: Cell, base: dict[str, Any], values: dict[str, Any]) -> Config:
    try:
        return load_changed(base | {"output": str(cell.folder.root)}, values.items())
    except InputError as error:
        raise InputError(f"{cell.folder.root.name}: {error}") from None


def _states(cells: list[Cell]) -> list[str]:
    return [each.state for each in status.of_many([cell.folder for cell in cells])]


def _arrays(configs: list[Config], sweep: Sweep) -> list[list[Config]]:
    """One for each shape of allocation."""
    shapes: defaultdict[str, list[Config]] = defaultdict(list)
    for config in configs:
        shapes[json.dumps([request(config), task_python(config.slurm)])].append(config)
    for alike in shapes.values():
        with suppress(QueueFullError):
            Submission(alike, Path(sweep.output)).check()
    return list(shapes.values())


def _send_most(members: list[Config], inputs: dict[str, Inputs], sweep: Sweep, due: int) -> int:
    """As many as the site takes in one array. Arrays share `max_parallel` by their sizes."""
    size = min(len(members), _MAX_ARRAY)
    while part := members[:size]:
        submission = Submission(part, Path(sweep.output), max(1, sweep.max_parallel * size // due))
        with suppress(QueueFullError):
            jobs = submission.send([inputs[config.output].code for config in part])
            log.info(f"submitted job {jobs[0].partition('_')[0]}, with {size} of them")
            break
        size //= 2
    return size


def _check_inputs(configs: list[Config], on_slurm: bool) -> dict[str, Inputs]:
    """Each run's inputs, by its output. Runs that have the same ones share one reading."""
    checked: dict[str, Inputs] = {}
    inputs = {}
    for config in configs:
        if (key := repr(list(map(config.get, _READ_BY_PREFLIGHT)))) not in checked:
            checked[key] = check_inputs(config, keep_rows=not on_slurm)
        inputs[config.output] = checked[key]
        Resume(config).check_unchanged(checked[key].hashes)
    return inputs


def _conclude(root: Path, cells: list[Cell]) -> None:
    began, jobs = time.monotonic(), list(filter(None, (c.folder.read_job_id() for c in cells)))
    while jobs := [
        job.id for job in queue.ask(jobs).values() if job.is_live and job.state != queue.HELD
    ]:
        time.sleep(queue.pause_s(time.monotonic() - began) + 1)
    if left := [
        cell for cell, state in zip(cells, _states(cells), strict=True) if state != "finished"
    ]:
        raise JobError(
            f"{len(left)} of {len(cells)} runs did not finish. For the first one's cause, run: "
            f"rankshift status {left[0].folder.root}"
        )
    log.info(
        "all %d runs are finished. For their table, run: rankshift report %s", len(cells), root
    )
