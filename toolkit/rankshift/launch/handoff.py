"""The private folder through which our own launcher and its rank 0 speak."""

import os
import pickle
from pathlib import Path

from rankshift.errors import InputError, JobError
from rankshift.preflight.check import CheckedRun

OWN_LAUNCH = "RANKSHIFT_OWN_LAUNCH"
"""The variable that names the folder to the ranks."""


class Handoff:
    """Carries the checked run to rank 0, and a refusal or the run's end back to the launcher."""

    def __init__(self, folder: Path) -> None:
        self._run = folder / "run"
        self._refusal = folder / "refusal"
        self._finished = folder / "finished"

    @classmethod
    def from_launcher(cls) -> "Handoff | None":
        """Find the folder of our own launcher. Returns None under `srun` or `mpiexec`."""
        folder = os.environ.get(OWN_LAUNCH)
        return cls(Path(folder)) if folder else None

    def write_run(self, run: CheckedRun) -> None:
        self._run.write_bytes(pickle.dumps(run))

    def read_run(self) -> CheckedRun:
        return pickle.loads(self._run.read_bytes())

    def mark_finished(self) -> None:
        self._finished.touch()

    def is_finished(self) -> bool:
        return self._finished.exists()

    def write_refusal(self, error: InputError | JobError) -> None:
        self._refusal.write_bytes(pickle.dumps(error))

    def raise_refusal(self) -> None:
        """Raise the error that rank 0 has left, if there is one."""
        if self._refusal.exists():
            raise pickle.loads(self._refusal.read_bytes())
