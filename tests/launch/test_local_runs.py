"""`rankshift run` as a user types it, starting its own ranks."""

import importlib.metadata
import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import jobs
import model_hub
import rankshift
import tiny
from rankshift import console
from rankshift.commands.reproduce import reproduce
from rankshift.models.files import are_the_same
from rankshift.slurm.status import of_run

ODD_SETTINGS = {"temperature": 0.6, "eos_token_id": tiny.EOS_IDS}
IMPORTING_REWARD = """
import importlib

importlib.import_module("iniconfig")

def length(completions, **_):
    import pluggy

    return [float(len(text)) for text in completions]
"""


@pytest.fixture(scope="module")
def pair(make_config, tiny_model, tmp_path_factory):
    """Two runs at once, with MASTER_PORT taken and a reward that prints.

    The second may use only one core, can print only ASCII, and loses its reader as `head` does.
    """
    model = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("models") / "é")
    # transformers loads these settings, and refuses to save them.
    (model / "generation_config.json").write_text(json.dumps(ODD_SETTINGS))
    common = f"model.name={model}", f"rewards={tiny.REWARDS}:chatty"
    reward = tmp_path_factory.mktemp("rewards") / "reward.py"
    reward.write_text(IMPORTING_REWARD)
    two_rewards = f"rewards=[{tiny.REWARDS}:chatty, {reward}:length]"
    configs = [make_config(*common, "ranks.workers=2"), make_config(*common, two_rewards)]
    cramped = ("env", "PYTHONIOENCODING=ascii", "taskset", "-c", min(os.sched_getaffinity(0)))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(taken.getsockname()[1])}
        first, second = (
            jobs.start(*prefix, jobs.RANKSHIFT, "run", jobs.config_file(config), env=env)
            for prefix, config in zip([(), cramped], configs, strict=True)
        )
        with second.stdout:
            head = next((line for line in second.stdout if line.startswith("training")), "")
        return configs, [jobs.finish(first), (second.wait(300), head)]


def test_two_runs_at_once_both_finish(pair):
    configs, ((status, output), _) = pair
    assert status == 0, output
    assert re.findall(r"step (\d)/4  reward", output) == list("1234")
    assert output.endswith(f"results are in {configs[0].output}\n")
    assert [jobs.summary(config)["steps"] for config in configs] == [4, 4]


def test_letters_outside_ascii_reach_the_user(pair):
    (config, _), ((_, output), (_, in_ascii)) = pair
    assert f"training {config.model.name} on" in output
    assert (output.count("答案"), output.count("\\ud83d")) == (4 * 5, 4 * 5)
    assert "/\\xe9 on" in in_ascii


def test_a_rewards_output_is_never_read_as_ours(pair):
    status, output = pair[1][0]
    assert (status, output.count("refused: by a reward")) == (0, 4 * 5)


def test_the_export_keeps_the_generation_settings_that_came_in(pair):
    assert jobs.read(pair[0][0], "model/generation_config.json").items() >= ODD_SETTINGS.items()


def test_a_run_whose_reader_goes_away_ends_well(pair):
    assert pair[1][1][0] == 0


def test_ranks_and_threads_are_sized_from_the_affinity_mask(pair):
    manifest = jobs.read(pair[0][1], "manifest.json")
    assert (manifest["hardware"]["workers"], manifest["threads"]) == (1, 1)


def test_the_manifest_has_the_commit_and_what_a_reward_loads(pair):
    found = jobs.read(pair[0][1], "manifest.json")["versions"]
    for name in ("iniconfig", "pluggy"):
        assert found[name] == importlib.metadata.version(name)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=jobs.ROOT, text=True)
    assert found["rankshift-commit"].removesuffix("-dirty") == head.strip()


def test_the_run_folder_holds_what_the_docs_say(pair):
    config = pair[0][0]
    assert sorted(os.listdir(config.output)) == [
        *("checkpoints", "config.yaml", "logs", "manifest.json", "metrics.jsonl", "model"),
        *("reward-code", "summary.json", "trace.json", "trajectories"),
    ]
    assert rankshift.load_config(f"{config.output}/config.yaml") == config
    assert Path(config.output, "logs/run.log").read_text().count(" reward ") == 4


def test_samples_prints_what_the_metrics_were_made_from(pair):
    config = pair[0][0]
    status, output = jobs.cli("samples", config.output)
    samples = [json.loads(line) for line in output.splitlines()]
    assert (status, len(samples)) == (0, 4 * 5 * 3)
    assert list(samples[0]) == [
        *("step", "row", "sample", "sequence", "policy_version", "prompt_ids", "completion_ids"),
        *("logprobs", "reward", "completion", "token_versions", "prompt", "rewards"),
    ]
    status, text = jobs.cli("samples", config.output, "--step=2", "--text")
    assert (status, text.count("=== step 2,"), text.count("=== step")) == (0, 15, 15)
    assert f"chatty {samples[30]['reward']}\n--- prompt\n{samples[30]['prompt']}\n" in text
    assert tiny.make_tokenizer().decode(samples[30]["prompt_ids"]) == samples[30]["prompt"]
    mean = sum(sample["reward"] for sample in samples[:15]) / 15
    assert jobs.metrics(config)[0]["reward"] == pytest.approx(mean)


def shared_modes(process):
    """Of each file in /dev/shm that it has mapped. Only root can see that of an unlinked one."""
    for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
        span, *_, path = line.split(maxsplit=5)
        if not path.startswith("/dev/shm/"):
            continue
        if os.geteuid() == 0:
            yield Path(f"/proc/{process.pid}/map_files", span).stat().st_mode & 0o777
        elif path.endswith("(deleted)"):
            yield "unlinked"
        else:
            yield Path(path).stat().st_mode & 0o777


@pytest.mark.long
def test_a_live_run_listens_on_loopback_only_and_ctrl_c_saves_and_leaves_nothing(make_config):
    config = make_config("steps=100000", "ranks.workers=2")
    env = {"RANKSHIFT_TEST_RUN": config.output, "UCX_NET_DEVICES": "all"}
    process = jobs.start(jobs.RANKSHIFT, "run", jobs.config_file(config), env=env)
    try:
        assert any(line.startswith("step 2/") for line in process.stdout)
        sockets = [
            each for member in jobs.processes_of(config) for each in member.net_connections()
        ]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        modes = [mode for member in jobs.processes_of(config) for mode in shared_modes(member)]
        assert modes
        assert set(modes) <= {0o600, "unlinked"}
    finally:
        process.send_signal(signal.SIGINT)
    status, output = jobs.finish(process, timeout=30)
    assert (status, "Traceback" in output) == (130, False)
    assert f"with {len(jobs.metrics(config))} steps saved" in output
    assert jobs.cli("status", config.output)[1].startswith("state           stopped\n")
    time.sleep(0.5)
    assert not jobs.processes_of(config)


def test_an_old_summary_does_not_pass_for_that_of_a_job_that_was_killed(pair, tmp_path):
    """MPICH's launcher gives status 0 if every rank ends by a signal."""
    finished = pair[0][0]
    output = shutil.copytree(finished.output, tmp_path / "run")
    longer = [f"output={output}", f"steps={finished.steps + 1}", "ranks.workers=1"]
    config = rankshift.load_config(finished, longer)
    process = jobs.start(jobs.RANKSHIFT, "run", jobs.config_file(config))
    launchers = []
    while not (launchers and launchers[0].children()):
        assert process.poll() is None
        time.sleep(0.05)
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(process.pid).children()
            launchers = [each for each in children if each.name().startswith("mpiexec")]
    launchers[0].children()[0].kill()
    status, printed = jobs.finish(process)
    assert status == rankshift.JobError.exit_status, printed
    assert "may have been killed" in printed
    assert jobs.summary(config) == jobs.summary(finished)


def test_a_run_whose_extension_was_killed_while_loading_is_unfinished_and_can_go_back(
    pair, tmp_path
):
    finished = pair[0][0]
    output = shutil.copytree(finished.output, tmp_path / "run")
    same = rankshift.load_config(finished, [f"output={output}", "ranks.workers=1"])
    longer = rankshift.load_config(same, [f"steps={same.steps + 1}"])
    jobs.finish(jobs.start_ranks(1, [longer], "rankshift.worker.job:Job._load_models=kill"))
    assert jobs.summary(longer) == jobs.summary(finished)
    assert of_run(output).state == "failed"
    with pytest.raises(rankshift.InputError, match="has not finished"):
        reproduce(output, [], False, print)

    assert rankshift.run(same)["weights_sha256"] == jobs.summary(finished)["weights_sha256"]
    found = of_run(output)
    assert (found.state, found.steps, len(found.failures)) == ("finished", same.steps, 1)


def test_a_terminal_gets_one_live_line(monkeypatch):
    reader, writer = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(writer, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", terminal)
        with console.display() as show:
            for line in ("step 1/2  reward 0.1", "[bold] a note", "step 2/2  reward 0.9"):
                show(line)
    shown = ""
    with suppress(OSError):
        while chunk := os.read(reader, 4096):
            shown += chunk.decode()
    os.close(reader)
    assert "[bold] a note\r\n" in shown
    assert "step 2/2  reward 0.9" in shown
    assert "reward 0.1\r\n" not in shown


def test_a_model_comes_from_a_mirror_that_lists_no_tree_and_lacks_trainers_logs(
    tiny_model, tmp_path
):
    files = {path.name: path.read_bytes() for path in tiny_model().iterdir()}
    code = "from rankshift.models.files import locate; print(locate('someone/words').folder)"
    unused = {"pytorch_model.bin": b"", "onnx/config.json": b"", "all_results.json": None}
    with model_hub.serving(files | unused) as (url, asked):
        env = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path)}
        status, output = jobs.finish(jobs.start(sys.executable, "-c", code, env=env))
    assert status == 0, output
    assert {path.name: path.read_bytes() for path in Path(output.split()[-1]).iterdir()} == files
    assert not [path for path in asked if "/tree/" in path]


def test_a_model_is_the_same_with_or_without_trainers_logs():
    hashes = {"config.json": "1", "model.safetensors": "2"}
    assert are_the_same(hashes, hashes | {"trainer_state.json": "3", "eval_results.json": "4"})
    assert not are_the_same(hashes, hashes | {"generation_config.json": "3"})
    assert not are_the_same(hashes, hashes | {"config.json": "3"})
