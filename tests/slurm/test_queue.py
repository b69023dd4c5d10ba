"""What sites' Slurms say and the test cluster does not, played by small scripts on PATH."""

import json
import os
import re
import shlex
import stat
import subprocess
import tempfile
import time
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest

import jobs
from rankshift import InputError, JobError
from rankshift.commands import sweep
from rankshift.slurm import doctor, queue, requeue, restart, status, submit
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


@pytest.mark.parametrize("reason", ["JobHoldMaxRequeue", "BadConstraints"])
def test_a_job_that_is_held_after_its_requeues_is_reported_and_not_waited_for(
    program, make_config, reason
):
    program("squeue", says(f"7|PENDING|1:00||{reason}"))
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


ANSWER = r"""
echo "$*" >> "$0.calls"
[ "$1" != --version ] || exec echo "slurm ${VERSION:-24.05.4}"
tr , '\n' <<<"${1#--nodelist=}" | grep -vxF "${SILENT:-none}"
"""


@pytest.fixture
def fail(program, make_config, tmp_path, monkeypatch):
    """Gives what becomes of a job on three nodes that fails, once it has made so many steps."""
    program("scontrol", '[ "$1" != show ] || tr , "\\n" <<<"$3"')
    program("srun", ANSWER)
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n1,n2,n3")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "3")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    config = make_config(f"output={tmp_path}/run", "steps=9")
    folder = RunFolder(config.output)
    folder.logs.mkdir(parents=True)
    manifest = {
        "format": 1,
        "versions": {"rankshift": "0.1.0"},
        "threads": 1,
        "sha256": {"model": "", "data": ""},
        "hardware": {"nodes": 3, "workers": 3, "device": "cpu"},
        "config": config.model_dump(),
    }
    files.write_json(folder.manifest, manifest)

    def fail(steps, cause, settings="{}", left="1:00:00", held="n1,n2,n3", is_refusal=False):
        program("squeue", says(f"7|RUNNING|{left}|{held}|None"))
        attempts.note_start(folder, workers=3)
        files.write_lines(folder.metrics, [{"step": n, "step_time": 1} for n in range(steps)])
        folder.failure.write_text(cause)
        slurm = make_config(f"slurm={settings}").slurm
        fail.step = restart.decide(folder, slurm, "7", "", is_refusal)
        return fail.step.nodes if fail.step else attempts.read(folder)[-1]["event"]

    fail.folder = folder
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


def test_64_nodes_are_asked_in_one_call(fail, tmp_path, monkeypatch):
    nodes = [f"n{number}" for number in range(64)]
    monkeypatch.setenv("SLURM_JOB_NODELIST", ",".join(nodes))
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "64")
    assert fail(1, "rank 0 on n1 failed: x", held=",".join(nodes)) == nodes
    assert len((tmp_path / "bin/srun.calls").read_text().splitlines()) == 1


def test_a_node_whose_first_answer_is_lost_is_not_taken_for_dead(fail, program):
    program("srun", f'[ -e "$0.calls" ] || SILENT=n2\n{ANSWER}')
    assert fail(1, "rank 0 on n1 failed: x") == ["n1", "n2", "n3"]


@pytest.mark.parametrize(
    ("version", "held", "silent", "overlaps"),
    [
        ("22.05.8", "n1,n2,n3", "", False),
        ("23.02.2", "n1,n2", "", True),
        ("23.02.3", "n1,n2", "", False),
        ("25.11.1", "n1,n2,n3", "n3", True),
    ],
)
def test_a_restart_overlaps_only_a_step_that_slurm_has_not_released(
    fail, monkeypatch, version, held, silent, overlaps
):
    monkeypatch.setenv("VERSION", version)
    monkeypatch.setenv("SILENT", silent)
    fail(1, "rank 0 on n1 failed: x", "{nodes: 3, min_nodes: 2}", held=held)
    assert ("--overlap" in fail.step.as_shell()) == overlaps


def test_requeues_for_lost_nodes_end_when_three_have_saved_nothing(fail, monkeypatch):
    monkeypatch.setenv("SILENT", "n3")
    assert [fail(1, "x") for _ in range(4)] == ["requeued"] * 3 + ["failed"]
    fail.folder.checkpoint(1).mkdir(parents=True)
    assert fail(1, "x") == "requeued"


def test_a_refusal_ends_a_first_start_and_requeues_a_restart(fail, monkeypatch):
    assert fail(1, "data.path is gone", is_refusal=True) == "start"
    monkeypatch.setenv("RANKSHIFT_FULL_SIZE", "3 3")
    assert fail(1, "data.path is gone", is_refusal=True) == "requeued"


def test_an_empty_record_of_a_failure_gives_one_true_message_everywhere(fail, program):
    folder = fail.folder
    assert [fail(1, "") for _ in range(3)] == [["n1", "n2", "n3"]] * 2 + ["failed"]
    folder.failure.write_text("")
    folder.job_id.write_text("7")
    program("squeue", says("7|FAILED|0:00||NonZeroExitCode"))
    message = f"a rank failed, and could not write why in {folder.failure}"
    found = status.of_run(folder.root)
    assert found.cause.startswith(message)
    assert [failure["cause"] for failure in found.failures] == [message] * 3
    with pytest.raises(JobError) as error:
        submit.wait(SimpleNamespace(output=folder.root, steps=9), "7", print)
    assert message in str(error.value)


def test_the_job_of_a_users_own_script_counts_where_its_lock_cannot_be_seen(
    fail, program, monkeypatch
):
    folder = fail.folder
    with monkeypatch.context() as in_the_job:
        in_the_job.setenv("ENVIRONMENT", "BATCH")
        with folder.lock.hold():
            attempts.note_start(folder, workers=3)
    for word, state in [("RUNNING", "running"), ("PENDING", "queued")]:
        program("squeue", says(f"7|{word}|1:00|n1|None"))
        found = status.of_run(folder.root)
        assert (found.state, found.job) == (state, "7")
        with pytest.raises(InputError, match="job 7 is already queued or running"):
            submit.check_not_queued(folder)
    # The script has gone on to other work.
    program("squeue", says("7|RUNNING|1:00|n1|None"))
    folder.failure.write_text("x")
    assert status.of_run(folder.root).state == "failed"


@pytest.mark.parametrize(
    ("more", "kept"),
    [
        ({}, "CPU_BIND HINT JWT MPI_TYPE NETWORK"),
        ({"SLURM_JOB_ID": "1"}, "HINT JWT MPI_TYPE NETWORK"),
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0"}, "HINT JWT NETWORK"),
    ],
)
def test_a_users_settings_for_slurm_reach_sbatch_and_those_of_an_enclosing_job_do_not(
    program, make_config, tmp_path, monkeypatch, more, kept
):
    for name in ("CPU_BIND", "HINT", "JWT", "MPI_TYPE", "NETWORK", "NTASKS"):
        monkeypatch.setenv(f"SLURM_{name}", "pmix")
    for name, value in more.items():
        monkeypatch.setenv(name, value)
    program("sbatch", f"env > {tmp_path}/seen; echo Submitted batch job 7")
    submission = submit.Submission([make_config()])
    submission.send([None])
    seen = re.findall(r"(?m)^SLURM_(\w+)=pmix", (tmp_path / "seen").read_text())
    assert sorted(seen) == kept.split()
    assert ("--mpi=pmix" in submission.script()) == ("MPI_TYPE" in kept)


@pytest.mark.parametrize("answer", ["echo Submitted batch job 7", "exit 1"])
def test_what_an_array_leaves_is_its_owners_alone_and_so_are_older_files(
    program, make_config, tmp_path, answer
):
    program("sbatch", answer)
    logs = tmp_path / "sweep/logs/slurm"
    logs.mkdir(parents=True)
    logs.chmod(0o755)
    (logs / "1_submitted.pkl").write_text("s3cret")
    configs = [make_config("slurm.env={TOKEN: s3cret}") for _ in range(2)]
    earlier = os.umask(0o022)
    try:
        with suppress(InputError):
            submit.Submission(configs, tmp_path / "sweep").send([None, None])
    finally:
        os.umask(earlier)
    holders = [p for p in logs.iterdir() if not p.is_symlink() and b"s3cret" in p.read_bytes()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in holders] == [0o600] * 4
    assert stat.S_IMODE(logs.stat().st_mode) == 0o700


def test_status_works_for_someone_who_cannot_read_the_jobs_log(program, make_config):
    program("sbatch", "echo Submitted batch job 7")
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o755)
        submit.Submission([make_config(f"output={shared}/run")]).send([None])
        folder = RunFolder(f"{shared}/run")
        folder.job_log.write_text("error: s3cret")
        folder.logs.joinpath("slurm").chmod(0)
        user = os.geteuid()
        # No mode keeps root out.
        os.seteuid(user or 65534)
        try:
            with mock.patch.object(queue, "ask", return_value={"7": queue.Job("7", "FAILED")}):
                found = status.of_run(folder.root)
        finally:
            os.seteuid(user)
    assert found.state == "failed"
    assert "s3cret" not in found.text()


@pytest.mark.parametrize("is_a_link", [False, True])
def test_a_submission_replaces_its_own_link_to_the_log_and_no_file_of_the_users(
    program, make_config, tmp_path, is_a_link
):
    config = make_config()
    folder = RunFolder(config.output)
    for job in (7, 8):
        program("sbatch", f"echo Submitted batch job {job}")
        submit.Submission([config]).send([None])
    assert folder.job_log.readlink().name == "8_0_log.out"
    folder.job_log.unlink()
    if is_a_link:
        folder.job_log.symlink_to(tmp_path / "mine")
    folder.job_log.write_text("mine")
    before = jobs.snapshot(folder.root)
    with pytest.raises(InputError, match=r"slurm\.log"):
        submit.Submission([config]).send([None])
    assert jobs.snapshot(folder.root) == before


def test_a_refusal_of_sbatch_does_not_repeat_an_options_value(program, make_config):
    program("sbatch", "echo sbatch: unrecognized option --key=a-long-s3cret >&2; exit 1")
    config = make_config("slurm.sbatch_options=[--key=a-long-s3cret]")
    with pytest.raises(InputError, match=r"option --key=<slurm\.sbatch_options>"):
        submit.Submission([config]).check()


@pytest.mark.parametrize(("step", "overlaps"), [("4294967290", False), ("0", True)])
def test_doctor_puts_no_value_on_a_command_line_and_overlaps_only_a_shell_that_is_a_step(
    program, make_config, tmp_path, monkeypatch, step, overlaps
):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_STEP_ID", step)
    program("srun", f'echo "$TOKEN" > {tmp_path}/seen')
    with mock.patch.object(subprocess, "run", wraps=subprocess.run) as run:
        list(doctor.examine(make_config("slurm.env={TOKEN: s3cret}")))
    commands = str([call.args for call in run.call_args_list])
    assert (tmp_path / "seen").read_text() == "s3cret\n"
    assert "s3cret" not in commands
    assert ("--overlap" in commands) == overlaps


def test_a_users_own_folder_is_left_alone_by_the_loop_and_by_doctor(fail, make_config, tmp_path):
    config = make_config(f"output={tmp_path}/mine")
    folder = RunFolder(config.output)
    folder.logs.mkdir(parents=True)
    for path in (folder.config, folder.failure, folder.job_log, folder.attempts):
        path.write_text("mine")
    before = jobs.snapshot(folder.root)
    fail(1, "x")
    assert restart.decide(folder, config.slurm, "7", "error: not ours", is_refusal=True) is None
    with pytest.raises(InputError, match="not a run folder"):
        restart.decide(folder, config.slurm, "7", "srun: error: n1: task 0: Killed")
    assert next(doctor.examine(config)).remedy
    assert jobs.snapshot(folder.root) == before


@pytest.mark.parametrize(("steps", "state"), [(9, "finished"), (4, "failed")])
def test_a_job_that_is_killed_as_it_extends_a_finished_run_starts_again(
    fail, program, steps, state
):
    """The job has 9 steps to make, and the summary stays until its model is loaded."""
    folder = fail.folder
    files.write_json(folder.summary, {"steps": steps, "wall_seconds": 7.0})
    assert fail(steps, "x") == ("start" if state == "finished" else ["n1", "n2", "n3"])
    files.remove(folder.failure)
    folder.job_id.write_text("7")
    program("squeue", says("7|TIMEOUT|0:00||TimeLimit"))
    assert status.of_run(folder.root).state == state


@pytest.mark.parametrize("ending", ["finished", "stopped"])
def test_a_job_that_dies_before_it_has_the_folder_starts_again_and_adds_no_hours(
    fail, program, make_config, ending
):
    """The job before it ran for an hour on three ranks, and that was a day ago."""
    folder = fail.folder
    began = time.time() - 25 * 3600
    attempts.note_start(folder, workers=3)
    (start,) = attempts.read(folder)
    files.write_lines(folder.attempts, [start | {"time": began, "working": began}])
    if ending == "finished":
        files.write_json(folder.summary, {"steps": 9})
        os.utime(folder.summary, (began + 3600, began + 3600))
    else:
        attempts.note(folder, "stopped", signal="SIGUSR2", steps=0, time=began + 3600)
        attempts.note(folder, "requeued", cause=None, time=began + 3600)
    folder.log.touch()
    os.utime(folder.log, (began + 3600, began + 3600))
    folder.job_id.write_text("7")
    program("squeue", says("7|RUNNING|1:00:00|n1,n2,n3|None"))
    slurm = make_config().slurm
    steps = [restart.decide(folder, slurm, "7", "srun: error: n1: task 0: Killed") for _ in "abc"]
    assert [step and step.nodes for step in steps] == [["n1", "n2", "n3"]] * 2 + [None]
    program("squeue", says("7|FAILED|0:00||NonZeroExitCode"))
    found = status.of_run(folder.root)
    assert found.state == "failed"
    assert found.device_hours == pytest.approx(3)
    assert [line["lost_seconds"] for line in attempts.read(folder)[-3:]] == [0, 0, 0]
