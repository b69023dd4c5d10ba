"""The run folder: where each file lives, who may write there, and what a resume keeps."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rankshift.config import Config
from rankshift.config.defaults import Defaults, current_defaults, stored_defaults, with_defaults
from rankshift.config.loading import dump_config, load_config
from rankshift.config.private import private_settings, public_values
from rankshift.config.settings import put
from rankshift.errors import InputError, first_line
from rankshift.printing import log
from rankshift.storage import files
from rankshift.storage.lock import FolderLock

FORMAT = 2
ORIGIN = "origin.json"
"""The file in parent/ that names the checkpoint of which that folder is a copy."""
PARTS = "parts"
IMAGES = "images"
"""The folder beside the archives that holds what each of several nodes has written of them."""
TIMED = "timed"
"""An empty file in a checkpoint that only the clock has asked for."""
_IN_A_MANIFEST = (
    "format",
    "versions",
    "threads",
    "sha256.model",
    "sha256.data",
    "hardware.nodes",
    "hardware.workers",
    "hardware.device",
    "config.steps",
    "config.reproducible",
    "config.model.name",
    "config.ranks.policy",
    "config.data",
    "config.rollout",
    "config.offload",
    "config.slurm",
)


def step_of(path: Path) -> int:
    """The number in a name such as step-000012, or eval-000012.maths.h5."""
    _, _, rest = path.name.partition("-")
    number, _, _ = rest.partition(".")
    return int(number)


def _has_key(values: Any, dotted_key: str) -> bool:
    try:
        for name in dotted_key.split("."):
            values = values[name]
    except (KeyError, TypeError):
        return False
    return True


class RunFolder:
    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.config = self.root / "config.yaml"
        self.manifest = self.root / "manifest.json"
        self.private = self.root / "private.json"
        self.parent = self.root / "parent"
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
        self._parts = self._trajectories / PARTS
        self._checkpoints = self.root / "checkpoints"

    @classmethod
    def existing(cls, root: str | Path) -> "RunFolder":
        folder = cls(root)
        if folder.read_manifest() is None:
            raise InputError(f"{root} is not a run folder: it has no manifest.json.")
        return folder

    def archive(self, step: int, kind: str = "step", name: str = "") -> Path:
        """An archive's path. `kind` is step, dropped or eval. `name` is that of a held-out set."""
        suffix = f".{name}.h5" if name else ".h5"
        return self._trajectories / f"{kind}-{step:06d}{suffix}"

    def archives(self, kind: str = "step") -> list[Path]:
        """The archives of a kind, by step, and within a step by name."""
        by_name = sorted(self._trajectories.glob(f"{kind}-[0-9]*.h5"))
        return sorted(by_name, key=step_of)

    def checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:06d}"

    def checkpoints(self) -> list[Path]:
        """The checkpoints, oldest first. The number in a name is how many updates it holds."""
        paths = self._checkpoints.glob("step-*")
        numbered = [path for path in paths if path.name.removeprefix("step-").isdigit()]
        return sorted(numbered, key=step_of)

    def saved_steps(self) -> int:
        return max(map(step_of, self.checkpoints()), default=0)

    def read_job_id(self) -> str | None:
        """The Slurm job that was last submitted for this run, as ID or ID@CLUSTER."""
        return self.job_id.read_text() if self.job_id.exists() else None

    def read_manifest(self) -> dict[str, Any] | None:
        if not self.manifest.exists():
            return None
        manifest = files.read_json(self.manifest)
        if not isinstance(manifest, dict):
            return None
        is_ours = "rankshift" in manifest.get("versions", ()) or self.attempts.exists()
        if not is_ours:
            return None
        files.check_format(self.manifest, manifest.get("format", FORMAT), FORMAT)
        for key in _IN_A_MANIFEST:
            if not _has_key(manifest, key):
                raise InputError(f"{self.manifest} has lost its {key}. Restore it.")
        return manifest

    def write_manifest(self, facts: dict[str, Any], config: Config) -> None:
        """Write the manifest, which is for anyone. The values that it hides go to private files."""
        values = config.model_dump()
        public = public_values(config)
        facts = {"format": FORMAT, "defaults": current_defaults()} | facts
        files.write_json(self.manifest, facts | {"config": public})
        has_secrets = public != values
        if has_secrets:
            hidden = [(setting.path, setting.value) for setting in private_settings(config)]
            files.write_bytes(self.private, json.dumps(hidden).encode(), is_private=True)
        else:
            files.remove(self.private)
        files.write_bytes(self.config, dump_config(config).encode(), is_private=has_secrets)

    def read_config(self) -> Config:
        """The last attempt's config. For anyone but the owner, its private values stay hidden."""
        values = (self.read_manifest() or {})["config"]
        if os.access(self.private, os.R_OK):
            for path, value in files.read_json(self.private):
                put(values, path, value)
        return with_defaults(load_config(values), self.read_defaults())

    def read_defaults(self) -> Defaults:
        """The defaults that the run began with, or today's if the folder holds none."""
        manifest = self.read_manifest()
        return stored_defaults(manifest) if manifest else current_defaults()

    def start_checkpoint(self) -> Path | None:
        """The checkpoint that a branch starts from, at the path that it had at that time."""
        manifest = self.read_manifest()
        if not manifest:
            return None
        start_from = manifest["config"].get("checkpoint", {}).get("start_from")
        if not start_from:
            return None
        if re.fullmatch(r"step-\d+", Path(start_from).name):
            return Path(start_from)
        # In format 1 a resumed branch may name its parent's whole folder.
        first_step = min(map(step_of, self.archives()), default=0)
        return RunFolder(start_from).checkpoint(first_step)

    def first_step(self) -> int:
        """The first step that this run has trained itself. Those before it are its parent's."""
        checkpoint = self.start_checkpoint()
        return step_of(checkpoint) if checkpoint else 0

    def read_summary(self) -> dict[str, Any] | None:
        return files.read_json(self.summary) if self.summary.exists() else None

    def read_final_summary(self) -> dict[str, Any] | None:
        """The summary, unless it is an old one that an attempt with more steps has found here."""
        summary = self.read_summary()
        if summary is None:
            return None
        manifest = self.read_manifest()
        is_old = manifest is not None and summary["steps"] != manifest["config"]["steps"]
        return None if is_old else summary

    def is_finished(self) -> bool:
        return self.read_final_summary() is not None

    def read_metrics(self) -> list[dict[str, Any]]:
        return files.read_lines(self.metrics)

    def own_steps(self) -> list[int]:
        first = self.first_step()
        return [line["step"] for line in self.read_metrics() if line["step"] >= first]

    def read_evaluations(self) -> list[dict[str, Any]]:
        return files.read_lines(self.evaluations)

    def read_spans(self) -> list[dict[str, Any]]:
        try:
            return files.read_json(self.trace)["traceEvents"] if self.trace.exists() else []
        except InputError as error:
            log.warning(f"{error} The timeline so far is lost.")
            return []

    def warn_of_lost_samples(self) -> None:
        archives = [self.archive(step) for step in self.own_steps()]
        lost = [path for path in archives if not path.exists()]
        if lost:
            log.warning(f"{len(lost)} steps' samples are lost. The first missing is {lost[0]}.")

    def damage_to_model(self) -> str | None:
        """A sentence that says what is wrong with `model/`, or None if it is whole."""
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
        if self.failure.exists() and not self.failure.stat().st_size:
            return f"{what_happened}. Its first cause is above, and could not be saved."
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
        ours = [*self._results(), *also]
        if not (self.parent / ORIGIN).exists():
            ours.append(self.parent)
        if not self._has_our_logs():
            ours += [self.log, self.schedule, self.failure, self.attempts, self.job_log]
            ours.append(self.tensorboard)
            lock = self.logs / "lock"
            # Ours is empty, or names a job.
            if lock.exists() and lock.stat().st_size and not self.lock.last_job():
                ours.append(lock)
        for path in ours:
            if os.path.lexists(path):
                raise InputError(
                    f"output: {self.root} is not a run folder, and a run would overwrite its "
                    f"{path.relative_to(self.root)}. Choose another output."
                )

    def _has_our_logs(self) -> bool:
        """Whether rankshift has written logs here.

        A submission, or an attempt that fails early, does so before there is a manifest.
        """
        was_submitted = self.job_id.exists() or any(self.logs.glob("slurm/*_submitted.pkl"))
        return was_submitted or any("event" in line for line in files.read_lines(self.attempts))

    def _results(self) -> list[Path]:
        return [
            self.config,
            self.manifest,
            self.private,
            self.metrics,
            self.evaluations,
            self.summary,
            self.trace,
            self.model,
            self.code,
            self._trajectories,
            self._checkpoints,
        ]

    def has_lost_its_checkpoints(self) -> bool:
        """Whether checkpoints/ is gone, although every attempt makes it before its first step."""
        return bool(self.own_steps()) and not self._checkpoints.exists()

    def rewind(self, step: int) -> None:
        """Discard what an earlier job wrote from `step` on, and whatever it left half written."""
        for folder in (self.root, self._trajectories, self._checkpoints):
            folder.mkdir(exist_ok=True)
        self._remove_partial_files()
        # A checkpoint holds version `step` itself, so that version's evaluation still stands.
        version = step + 1 if step else 0
        later = self._archives_from(step, "step")
        later += self._archives_from(step, "dropped")
        later += self._archives_from(version, "eval")
        damaged = [path for path in self.checkpoints() if step_of(path) > step]
        if damaged:
            self._set_aside(damaged, later)
        files.remove(self.summary)
        for path in later:
            files.remove(path)
        _keep_lines_before(step, self.metrics)
        _keep_lines_before(step, self.schedule)
        if self.evaluations.exists():
            _keep_lines_before(version, self.evaluations)

    def _remove_partial_files(self) -> None:
        partials: list[Path] = []
        for folder in (self._trajectories, self._checkpoints, self._parts):
            partials += folder.glob(".*.partial")
        for result in (*self._results(), self.adapter, self.parent):
            partials += self.root.glob(f".{result.name}.*partial")
        for path in partials:
            files.remove(path)

    def _archives_from(self, first_step: int, kind: str) -> list[Path]:
        """The archives of a kind from this step on, with the nodes' parts of them."""
        paths = self.archives(kind)
        paths += self._parts.glob(f"{kind}-[0-9]*.h5")
        return [path for path in paths if step_of(path) >= first_step]

    def _set_aside(self, checkpoints: list[Path], archives: list[Path]) -> None:
        """Move damaged checkpoints and the results after them to damaged-N/, to be mended there."""
        names = (self.root / f"damaged-{number}" for number in itertools.count(1))
        aside = next(path for path in names if not path.exists())
        with files.writing(aside):
            aside.mkdir()
            for path in filter(Path.exists, (self.metrics, self.evaluations)):
                shutil.copy(path, aside)
            for path in filter(Path.exists, (self.summary, *archives, *checkpoints)):
                folder = aside / PARTS if path.parent == self._parts else aside
                folder.mkdir(exist_ok=True)
                shutil.move(path, folder)
        log.warning(f"what is damaged, and the results that followed it, now lie in {aside}.")

    def prune_checkpoints(self, keep: int, keep_every: int | None) -> None:
        """Keep `keep` checkpoints, and every `keep_every`-th. A timed one pushes out no other."""
        every = self.checkpoints()
        *older, _newest = every
        timed_first = sorted(every, key=lambda path: not (path / TIMED).exists())
        kept = timed_first[-keep:]
        for path in older:
            if path not in kept and (not keep_every or step_of(path) % keep_every):
                files.remove(path)

    def inherit_metrics(self) -> None:
        """Copy the parent's metrics, so that a branch's curves begin with them."""
        files.write_lines(self.metrics, RunFolder(self.parent).read_metrics())


def _keep_lines_before(step: int, path: Path) -> None:
    kept = [line for line in files.read_lines(path) if line["step"] < step]
    files.write_lines(path, kept)
