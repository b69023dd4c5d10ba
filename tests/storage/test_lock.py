"""One job at a time in a run folder, as other processes see it."""

import errno
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from unittest import mock

import pytest

from rankshift import InputError
from rankshift.storage import lock
from rankshift.storage.run_folder import RunFolder

HOLD = """
import fcntl, sys
file = open(sys.argv[1], "a")
getattr(fcntl, sys.argv[2])(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
print("held", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVIRONMENT", "BATCH")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    folder = RunFolder(tmp_path)
    folder.logs.mkdir()
    return folder


@contextmanager
def another_process(folder, call="lockf"):
    """Gives the process if it has got the lock."""
    command = [sys.executable, "-c", HOLD, folder.logs / "lock", call]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        yield process if process.stdout.readline() else None


def test_the_lock_is_a_posix_lock_that_names_its_job_and_outlasts_a_look_by_its_holder(folder):
    with folder.lock.hold():
        same = RunFolder(folder.logs / "..").lock
        assert same.is_held()
        assert same.last_job() == "7"
        with another_process(folder) as holder:
            assert holder is None
    assert (folder.logs / "lock").read_text() == "7"
    with another_process(folder) as holder:
        assert holder


@pytest.mark.parametrize("call", ["lockf", "flock"])
def test_another_jobs_lock_is_refused_at_once_also_in_a_restart(folder, monkeypatch, call):
    monkeypatch.setenv("RANKSHIFT_FULL_SIZE", "1 1")
    (folder.logs / "lock").write_text("6")
    with (
        another_process(folder, call),
        pytest.raises(InputError, match=r"another job \(6\) is running"),
        folder.lock.hold(),
    ):
        pass
    assert (folder.logs / "lock").read_text() == "6"


@pytest.mark.parametrize("again", [("RANKSHIFT_FULL_SIZE", "1 1"), ("SLURM_RESTART_COUNT", "1")])
def test_a_job_that_starts_again_waits_a_while_for_its_dead_ranks_lock(folder, monkeypatch, again):
    (folder.logs / "lock").write_text("7")
    with another_process(folder) as holder:
        with pytest.raises(InputError, match="another job"):
            folder.lock.check_free()
        monkeypatch.setenv(*again)
        with monkeypatch.context() as impatient:
            impatient.setattr(lock, "PATIENCE_S", 0.1)
            with pytest.raises(InputError, match="last attempt still holds"):
                folder.lock.check_free()
        began = time.monotonic()
        threading.Timer(0.5, holder.kill).start()
        with folder.lock.hold():
            assert time.monotonic() - began > 0.5


def test_a_disk_without_locks_gets_a_warning_and_still_names_the_job(folder, warnings):
    no_locks = OSError(errno.ENOSYS, "no locks")
    with mock.patch("fcntl.lockf", side_effect=no_locks), folder.lock.hold():
        assert "allows no locks" in warnings[0]
    assert folder.lock.last_job() == "7"
