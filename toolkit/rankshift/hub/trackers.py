"""Copies the metrics to TensorBoard and to Weights & Biases. Neither can end a run."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rankshift.config import Config
from rankshift.config.private import public_values
from rankshift.errors import first_line
from rankshift.printing import log
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder

# The network may be gone, and the job holds its GPUs until this has passed.
_FINISH_S = 60


def _scalars(line: dict[str, Any]) -> dict[str, float]:
    """Name a line's metrics as transformers' Trainer does, so that TRL's dashboards fit."""
    scalars = {}
    for name, value in line.items():
        if name == "step" or value is None:
            continue
        if name.startswith("eval_"):
            scalars[f"eval/{name.removeprefix('eval_')}"] = value
        else:
            scalars[f"train/{name}"] = value
    return scalars


class _TensorBoard:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Written anew from the metrics, so that it never shows a step that a resume has discarded.
        files.remove(folder.tensorboard)
        self._writer = SummaryWriter(str(folder.tensorboard))
        for line in folder.read_metrics() + folder.read_evaluations():
            self._add(line)

    def _add(self, line: dict[str, Any]) -> None:
        for name, value in _scalars(line).items():
            self._writer.add_scalar(name, value, line["step"])

    def write(self, line: dict[str, Any]) -> None:
        self._add(line)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        # Every attempt at a run has the same id, and a new run in the same place has another.
        first = files.read_lines(folder.attempts)[0]["time"]
        self._run = wandb.init(
            project=config.tracking.wandb_project,
            id=hashlib.sha256(f"{config.output} {first}".encode()).hexdigest()[:16],
            name=folder.root.name,
            dir=folder.root,
            config=public_values(folder.read_config()),
            mode=config.tracking.wandb_mode,
            resume="allow",
            # Its metadata would have the command line, with the overrides' values.
            settings=wandb.Settings(console="off", finish_timeout=_FINISH_S, x_disable_meta=True),
        )
        # Its own step only counts up, and a resume goes back.
        self._run.define_metric("*", step_metric="train/global_step")

    def write(self, line: dict[str, Any]) -> None:
        self._run.log(_scalars(line) | {"train/global_step": line["step"]})

    def close(self) -> None:
        import wandb

        self._run.finish()
        wandb.teardown()


class Trackers:
    """The trackers that `tracking.report_to` names. One that fails is given up."""

    def __init__(self, config: Config) -> None:
        self._trackers: dict[str, _TensorBoard | _WeightsAndBiases] = {}
        for name in dict.fromkeys(config.tracking.report_to):
            kind = _TensorBoard if name == "tensorboard" else _WeightsAndBiases
            with self._given_up_on_failure(name):
                self._trackers[name] = kind(config, RunFolder(config.output))

    def write(self, line: dict[str, Any]) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._given_up_on_failure(name):
                tracker.write(line)

    def close(self) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._given_up_on_failure(name):
                tracker.close()

    @contextmanager
    def _given_up_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._trackers.pop(name, None)
            log.warning(f"{name} failed, and the run goes on without it: {first_line(error)}")
