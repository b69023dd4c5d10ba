"""What sites' Slurms say and the test cluster does not, played by small scripts on PATH."""

import json
import os
import shlex

import pytest

import jobs
from rankshift import JobError, sweep
from rankshift.slurm import queue, requeue, restart, status, submit
from rankshift.storage import attempts, files
from rankshift.storage.run_folder import RunFolder


@pytest.fixture
def program(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    def write(name, text):
        (path := tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{text}\n")
        path.chmod(0o755)

    write("squeue", "")
    write("sacct", "")
    write("srun", "")
    return write


def says(*lines):
    return f"printf '%s\\n' {shlex.join(lines)}"


def test_a_users_defaults_hide_no_job_and_another_cluster_is_asked(program, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    is_asked = '[ -z "$SQUEUE_PARTITION" ] && [[ $* = *--clusters=far* ]]'
    program("squeue", f"{is_asked} && {says('CLUSTER: far', '7|RUNNING|1:00|n1|None')}; true")
    assert (queue.state("7@far"), queue.state("7")) == ("RUNNING", "FORGOTTEN")


def test_array_tasks_that_were_cancelled_together_are_each_cancelled(program):
    program("sacct", says("12_2|COMPLETED", "12_[3-9,11%4]|CANCELLED by 1000"))
    found = queue.ask(["12_2", "12_3", "12_9", "12_10", "12_11"]).values()
    cancelled = [job.id for job in found if job.state == "CANCELLED"]
    assert cancelled == ["12_3", "12_9", "12_11"]


def test_a_job_that_is_held_after_its_requeues_is_reported_and_not_waited_for(program, make_config):
    program("squeue", says("7|PENDING|1:00||JobHoldMaxRequeue"))
    (folder := RunFolder((config := make_config()).output)).logs.mkdir(parents=True)
    folder.job_id.write_text("7")
    with pytest.raises(JobError, match="scontrol release 7"):
        submit.wait(config, "7", print)
    assert "scontrol release 7" in status.of_run(folder.root).text()


def test_a_job_that_may_not_be_requeued_has_stopped(program, tmp_path, warnings):
    program("squeue", says("7|RUNNING|1:00|n1|None"))
    program("scontrol", "echo Requested operation is presently disabled >&2; exit 1")
    (folder := RunFolder(tmp_path)).logs.mkdir()
    folder.job_id.write_text("7")
    attempts.note(folder, "stopped", signal="SIGUSR2", steps=1)
    requeue.now(folder, "7", "requeued")
    assert "presently disabled). Submit the same config again" in warnings[0]
    program("squeue", says("7|FAILED|0:00||NonZeroExitCode"))
    assert status.of_run(tmp_path).state == "stopped"


def test_the_config_wins_over_the_shells_sbatch_variables(
    program, make_config, tmp_path, monkeypatch
):
    for name in ("ACCOUNT", "EXPORT", "TIMELIMIT", "RESERVATION"):
        monkeypatch.setenv(f"SBATCH_{name}", "NONE")
    seen = tmp_path / "seen"
    program("sbatch", f"env | grep ^SBATCH_ > {seen}; echo Submitted batch job 7 on cluster far")
    config = make_config("slurm={account: mine, sbatch_options: [--clusters=far]}")
    submit.Submission([config]).send([None])
    assert seen.read_text() == "SBATCH_RESERVATION=NONE\n"
    assert RunFolder(config.output).read_job_id() == "7@far"


def test_a_sweep_that_is_larger_than_the_site_allows_goes_in_parts(
    program, make_config, tmp_path, warnings
):
    """The site takes 3 jobs at a time, and none is left in the queue at the second call."""
    program(
        "sbatch",
        f"""[ "$1" = --test-only ] && exit
        last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
        total=$(( $(cat {tmp_path}/queued) + ${{last:-0}} + 1 ))
        [ $total -le 3 ] || {{ echo "sbatch: error: AssocMaxSubmitJobLimit" >&2; exit 1; }}
        echo $total > {tmp_path}/queued; echo Submitted batch job $total""",
    )
    values = {"base": jobs.config_file(make_config()), "output": f"{tmp_path}/out"}
    (file := tmp_path / "sweep.yaml").write_text(
        json.dumps(values | {"grid": {"seed": [*range(5)]}})
    )
    (tmp_path / "queued").write_text("0")
    sweep.run(file, [], False, None)
    assert "2 runs are left" in warnings[-1]
    ids = [path.read_text() for path in tmp_path.glob("out/*/logs/slurm-job-id")]
    program("squeue", says(*(f"{job}|PENDING|1:00||Priority" for job in ids)))
    (tmp_path / "queued").write_text("0")
    sweep.run(file, [], False, None)
    assert (len(ids), len([*tmp_path.glob("out/*/logs/slurm-job-id")])) == (3, 5)


@pytest.fixture
def fail(program, make_config, tmp_path, monkeypatch):
    """Gives what becomes of a job on three nodes that fails, once it has made so many steps."""
    program("scontrol", '[ "$1" = requeue ] || tr , "\\n" <<<"$3"')
    program("srun", "echo up")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n1,n2,n3")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "3")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (folder := RunFolder(tmp_path)).logs.mkdir()

    def fail(steps, cause, settings="{}", left="1:00:00"):
        program("squeue", says(f"7|RUNNING|{left}|n1,n2,n3|None"))
        attempts.note_start(folder, workers=3)
        files.write_lines(folder.metrics, [{"step": n, "step_time": 1} for n in range(steps)])
        folder.failure.write_text(cause)
        nodes = restart.decide(folder, make_config(f"slurm={settings}").slurm, "7", "")
        return nodes or attempts.read(folder)[-1]["event"]

    return fail


@pytest.mark.parametrize(("least", "left"), [(2, ["n1", "n3"]), (3, ["n1", "n2", "n3"])])
def test_a_node_that_fails_twice_is_left_out_if_it_can_be_spared(fail, least, left):
    cause, settings = "rank 1 on n2 failed: ECC error", f"{{nodes: 3, min_nodes: {least}}}"
    assert [fail(steps, cause, settings) for steps in (1, 2)] == [["n1", "n2", "n3"], left]


def test_one_error_at_three_steps_goes_on_and_three_times_at_one_step_stops(fail):
    endings = [fail(n, f"rank {r} on n1 failed: at 0x{r}f") for r, n in enumerate([1, 2, 3, 3, 3])]
    assert endings == [["n1", "n2", "n3"]] * 4 + ["failed"]


@pytest.mark.parametrize(
    ("settings", "left", "event"),
    [("{retries: 0}", "1:00:00", "failed"), ("{}", "2:00", "requeued")],
)
def test_there_is_no_restart_without_retries_or_after_the_warning(fail, settings, left, event):
    assert fail(1, "rank 0 on n1 failed: x", settings, left) == event
