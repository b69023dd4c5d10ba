"""The two promises: what was written against a release, or stored by it, goes on working."""

import json
from itertools import groupby
from types import SimpleNamespace

import h5py
import pytest

import jobs
import rankshift
import reference
import released_runs
import tiny
from rankshift import cli
from rankshift.config.settings import former_defaults
from rankshift.report.page import write_report
from rankshift.simulate import forecast
from rankshift.slurm import status
from rankshift.storage.run_folder import RunFolder
from released_runs import FIRST, KINDS, LATEST, SECRET, STEPS

pytestmark = pytest.mark.slurm
RUNS = [(commit, kind) for commit, kinds in KINDS.items() for kind in kinds]
# The changelog names each of these.
FORMER_DEFAULTS = {
    "model.vision_tower='unused'",
    "tools.max_turns=4",
    "rollout.keep_special_tokens=False",
    "train.activation_checkpointing=False",
}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The runs that each release has made, once today's code has gone on with them."""
    if not all(map(released_runs.is_known, KINDS)):
        pytest.skip("this checkout lacks the releases' commits")
    root = tmp_path_factory.mktemp("released")

    def config(commit, name):
        return rankshift.load_config(root / commit / f"{name}.yaml")

    commands, stopped = [], {}
    for commit in KINDS:
        released_runs.main(commit, root / commit)
    for commit, kind in RUNS:
        assert 0 < status.of_run(root / commit / f"{kind}-stopped").saved_step < STEPS
        stopped[commit, kind] = jobs.samples(config(commit, f"{kind}-stopped"))
        commands += [["run", root / commit / f"{kind}-stopped.yaml"]]
    for commit in KINDS:
        commands += [["sweep", "--local", root / commit / "sweep.yaml", "grid={seed: [0, 1, 2]}"]]
    branch = status.of_run(root / LATEST / "branch")
    commands += [["run", root / LATEST / "branch.yaml", f"steps={STEPS + 3}"]]
    tools = root / FIRST / "tools.yaml"
    commands += [["run", tools, f"output={root / 'new'}", "eval=null"]]
    # The resume above has written its manifest anew, and it must still know its defaults.
    commands += [["run", root / FIRST / "tools-stopped.yaml"]]
    start_from = f"checkpoint.start_from={root / FIRST / 'tools'}"
    commands += [["run", tools, f"output={root / 'branch'}", start_from, f"steps={STEPS + 1}"]]
    code, output = jobs.finish(jobs.start_commands(1, commands))
    assert code == 0, output
    return SimpleNamespace(root=root, config=config, stopped=stopped, branch=branch, output=output)


def test_the_runs_have_every_released_format_of_trajectories(old):
    formats = set()
    for commit, kind in RUNS:
        with h5py.File(RunFolder(old.root / commit / kind).archive(0)) as file:
            formats.add(file.attrs["format"])
    assert formats == {1, 2, 3, 4, 5}


@pytest.mark.parametrize(("commit", "kind"), RUNS)
def test_a_stopped_run_keeps_its_samples_and_ends_where_a_plain_loop_does(old, commit, kind):
    config = old.config(commit, f"{kind}-stopped")
    samples, before = jobs.samples(config), old.stopped[commit, kind]
    assert samples[: len(before)] == before != []
    assert len(samples) == STEPS * 3 * 3
    if kind == "experts":
        # A plain loop routes anew. The release's own unbroken run has replayed the routing.
        expected = jobs.saved(old.config(commit, kind), STEPS, "master")
    else:
        last = reference.replay(config, samples)[1][-1]
        expected = {name: p for name, p in last.named_parameters() if p.requires_grad}
    assert reference.distance(jobs.saved(config, STEPS, "master"), expected) < 1e-3


@pytest.mark.parametrize(("commit", "kind"), RUNS)
def test_a_run_is_reported_simulated_and_left_as_it_is(old, commit, kind, tmp_path):
    config = old.config(commit, kind)
    folder = RunFolder(config.output)
    before = jobs.snapshot(folder.root)
    assert rankshift.run(folder.config) == folder.read_summary()
    write_report([folder, RunFolder(f"{folder.root}-stopped")], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert ("Not finished" in page, SECRET in page) == (False, False)
    assert forecast.compare_policies(*forecast.load(folder.root, []), 2)["elastic"].wall_seconds > 0
    sample = jobs.samples(config)[0]
    assert ("tool_mask" in sample) == (kind == "tools")
    assert ("teacher_logprobs" in sample) == (kind == "teacher")
    assert jobs.snapshot(folder.root) == before


def most_turns(samples):
    return max(sum(is_own for is_own, _ in groupby(each["tool_mask"])) for each in samples)


def shows_bos(samples):
    """For each sample in which the model has drawn BOS, whether its text shows that."""
    return {"<s>" in each["completion"] for each in samples if tiny.BOS in each["completion_ids"]}


def test_a_resume_keeps_four_turns_and_strips_special_tokens_and_a_new_run_does_not(old):
    resumed = jobs.samples(old.config(FIRST, "tools-stopped"))[len(old.stopped[FIRST, "tools"]) :]
    assert most_turns(resumed) == 4
    assert shows_bos(resumed) == {False}
    new = jobs.samples(RunFolder(old.root / "new").read_config())
    assert most_turns(new) > 4
    assert shows_bos(new) == {True}


def test_a_branch_gets_the_new_defaults_with_a_warning(old):
    assert RunFolder(old.root / "branch").read_config().tools.max_turns is None
    assert old.output.count("To go on as the parent did, set tools.max_turns=4.") == 1


def test_a_resume_takes_the_secrets_out_of_the_manifest(old):
    whole, resumed = (RunFolder(old.root / LATEST / f"first-done{end}") for end in ("", "-stopped"))
    assert SECRET in whole.manifest.read_text()
    assert SECRET not in resumed.manifest.read_text()
    assert resumed.config.stat().st_mode & 0o077 == 0
    assert resumed.read_config().slurm.env == {"HF_TOKEN": SECRET}


def test_a_branch_that_has_recorded_its_parents_folder_opens_and_goes_on(old):
    assert (old.branch.state, old.branch.step) == ("finished", STEPS + 2)
    assert RunFolder(old.root / LATEST / "branch").own_steps() == [STEPS, STEPS + 1, STEPS + 2]


def test_a_sweep_keeps_its_runs_and_grows(old):
    assert old.output.count("3 runs: 2 finished, 0 under way, 1 to start") == len(KINDS)
    for folder in (old.root / LATEST / "sweep").glob("seed=*"):
        assert not RunFolder(folder).read_config().rollout.keep_special_tokens
    assert "3 of 3" in jobs.cli("report", old.root / LATEST / "sweep")[1]


@pytest.mark.parametrize("commit", KINDS)
def test_every_name_flag_key_and_default_of_a_release_stays(old, commit):
    released = json.loads((old.root / commit / "interface.json").read_text())
    gone = set(released) - set(released_runs.interface(rankshift, cli))
    assert gone == FORMER_DEFAULTS.intersection(released)
    assert {f"{key}={value!r}" for key, value in former_defaults().items()} == FORMER_DEFAULTS
    assert {"submit --wait", "rollout.lag=1", "load_config"} < set(released)
