"""The run folder: where each file lives, who may write there, and what a resume keeps."""

import itertools
import os
from collections.abc import Iterable
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rankshift.errors import InputError, first_line
from rankshift.printing import log
from rankshift.storage import files
from rankshift.storage.lock import FolderLock

FORMAT = 1
TIMED = "timed"
"""An empty file in a checkpoint that only the clock has asked for."""
_IN_A_MANIFEST = (
    *("format", "versions", "threads", "sha256.model", "sha256.data"),
    *("hardware.nodes", "hardware.workers", "hardware.device"),
    *("config.steps", "config.reproducible", "config.model.name", "config.ranks.policy"),
    *("config.data", "config.rollout", "config.offload", "config.slurm"),
)


def step_of(path: Path) -> int:
    return int(path.name.partition("-")[2].partition(".")[0])


def unused_name(stem: str) -> str:
    names = (f"{stem}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    return next(name for name in names if not os.path.exists(name))


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.config = self.root / "config.yaml"
        self.manifest = self.root / "manifest.json"
        self.metrics = self.root / "metrics.jsonl"
        self.evaluations = self.root / "eval.jsonl"
        self.summary = self.root / "summary.json"
        self.trace = self.root / "trace.json"
        self.model = self.root / "model"
        self.adapter = self.root / "adapter"
        self.code = self.root / "reward-code"
        self.logs = self.root / "logs"
        self.tensorboard = self.logs / "tensorboard"
        self.log = self.logs / "run.log"
        self.schedule = self.logs / "schedule.jsonl"
        self.failure = self.logs / "failure.txt"
        self.attempts = self.logs / "attempts.jsonl"
        self.job_id = self.logs / "slurm-job-id"
        self.job_log = self.logs / "slurm.log"
        self.lock = FolderLock(self.root)
        self._trajectories = self.root / "trajectories"
        self._checkpoints = self.root / "checkpoints"

    @classmethod
    def existing(cls, root: str | Path) -> "RunFolder":
        folder = cls(root)
        if folder.read_manifest() is None:
            raise InputError(f"{root} is not a run folder: it has no manifest.json.")
        return folder

    def archive(self, step: int, kind: str = "step", name: str = "") -> Path:
        """`kind` is step, dropped or eval. `name` is that of a held-out set."""
        return self._trajectories / f"{kind}-{step:06d}{name and f'.{name}'}.h5"

    def archives(self, kind: str = "step") -> list[Path]:
        return sorted(sorted(self._trajectories.glob(f"{kind}-[0-9]*.h5")), key=step_of)

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:06d}"

    def checkpoints(self) -> list[Path]:
        """Oldest first. The number in a name is how many updates it holds."""
        names = self._checkpoints.glob("step-*")
        return sorted((path for path in names if path.name[5:].isdigit()), key=step_of)

    def saved_steps(self) -> int:
        return max(map(step_of, self.checkpoints()), default=0)

    def read_job_id(self) -> str | None:
        """The Slurm job that was last submitted for this run, as ID or ID@CLUSTER."""
        return self.job_id.read_text() if self.job_id.exists() else None

    def read_manifest(self) -> dict[str, Any] | None:
        if not self.manifest.exists():
            return None
        manifest = files.read_json(self.manifest)
        is_ours = isinstance(manifest, dict) and "rankshift" in manifest.get("versions", ())
        if not (is_ours or (isinstance(manifest, dict) and self.attempts.exists())):
            return None
        files.check_format(self.manifest, manifest.get("format", FORMAT), FORMAT)
        for key in _IN_A_MANIFEST:
            try:
                reduce(getitem, key.split("."), manifest)
            except (KeyError, TypeError):
                raise InputError(f"{self.manifest} has lost its {key}. Restore it.") from None
        return manifest

    def read_summary(self) -> dict[str, Any] | None:
        return files.read_json(self.summary) if self.summary.exists() else None

    def read_metrics(self) -> list[dict[str, Any]]:
        return files.read_lines(self.metrics)

    def read_evaluations(self) -> list[dict[str, Any]]:
        return files.read_lines(self.evaluations)

    def read_spans(self) -> list[dict[str, Any]]:
        try:
            return files.read_json(self.trace)["traceEvents"] if self.trace.exists() else []
        except InputError as error:
            log.warning(f"{error} The timeline so far is lost.")
            return []

    def warn_of_lost_samples(self) -> None:
        parent = (self.read_manifest() or {})["config"].get("checkpoint", {}).get("start_from")
        steps = [line["step"] for line in self.read_metrics()]
        own = steps[step_of(Path(parent)) if parent else 0 :]
        if lost := [self.archive(step) for step in own if not self.archive(step).exists()]:
            log.warning(f"{len(lost)} steps' samples are lost. The first missing is {lost[0]}.")

    def damage_to_model(self) -> str | None:
        """What a reader of `model/` would stumble over."""
        try:
            names = [path.name for path in self.model.glob("*.safetensors")]
            for path in self.model.glob("*.json"):
                names += files.read_json(path).get("weight_map", {}).values()
            for name in set(names) or ["model.safetensors"]:
                safe_open(self.model / name, "numpy")
        except (InputError, OSError, SafetensorError) as error:
            return f"{self.model} is not whole ({first_line(error).rstrip('.')})."
        return None if any(self.model.glob("*config.json")) else f"{self.model} has no config."

    def describe_failure(self, what_happened: str) -> str:
        if self.failure.exists():
            return f"{what_happened}. Its first cause is above, and in {self.failure}."
        return f"{what_happened}, and no rank said why. One may have been killed for memory."

    def check_writable(self, also: Iterable[Path] = ()) -> None:
        """Refuse a folder that a new run could not write in, or would damage."""
        nearest = next(path for path in [self.root, *self.root.parents] if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"output: {nearest} is not a folder that you can write in.")
        if self.read_manifest() is not None:
            return
        ours = (self.config, self.manifest, self.metrics, self.summary, self.trace, self.model)
        for path in (*ours, *also, self.code, self._trajectories, self._checkpoints):
            if path.exists():
                raise InputError(
                    f"output: {self.root} is not a run folder, and a run would overwrite its "
                    f"{path.name}. Choose another output."
                )

    def rewind(self, step: int) -> None:
        """Discard what an earlier job wrote from `step` on, and whatever it left half written."""
        files.remove(self.summary)
        for folder in (self.root, self._trajectories, self._checkpoints):
            folder.mkdir(exist_ok=True)
            for partial in list(folder.glob(".*.partial")):
                files.remove(partial)
        # A checkpoint holds version `step` itself, so that version's evaluation still stands.
        version = step + 1 if step else 0
        for kind, first in (("step", step), ("dropped", step), ("eval", version)):
            for path in self.archives(kind):
                if step_of(path) >= first:
                    files.remove(path)
        for path in self.checkpoints():
            if step_of(path) > step:
                files.remove(path)
        for path, first in (
            (self.metrics, step),
            (self.schedule, step),
            (self.evaluations, version),
        ):
            if path.exists() or path != self.evaluations:
                kept = (line for line in files.read_lines(path) if line["step"] < first)
                files.write_lines(path, kept)

    def prune_checkpoints(self, keep: int, keep_every: int | None) -> None:
        """The clock's checkpoints push out no other."""
        *older, _ = every = self.checkpoints()
        kept = sorted(every, key=lambda path: not (path / TIMED).exists())[-keep:]
        for path in older:
            if path not in kept and (not keep_every or step_of(path) % keep_every):
                files.remove(path)

    def inherit(self, parent: "RunFolder", step: int) -> None:
        """A branch's curves begin with those of the run that it starts from."""
        files.write_lines(self.metrics, parent.read_metrics()[:step])
