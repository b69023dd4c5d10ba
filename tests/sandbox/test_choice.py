"""Which runtime a job gets, and how its settings reach the user's code."""

import errno
import os
import sys
import venv
from subprocess import check_output

import pytest

import rankshift
import sandboxes
from rankshift import InputError, sandbox
from rankshift.config.sandbox import SandboxConfig
from rankshift.preflight.inputs import check_inputs
from rankshift.sandbox import Sandbox, landlock
from rankshift.slurm import doctor


@pytest.fixture
def no_namespaces(tmp_path, monkeypatch):
    """A bwrap that fails as it does where a site has turned network namespaces off."""
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho bwrap: No space left on device >&2\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    sandbox._sandbox_of.cache_clear()


@pytest.fixture
def no_runtime(no_namespaces, monkeypatch):
    def version():
        raise OSError(os.strerror(errno.ENOSYS))

    monkeypatch.setattr(landlock, "version", version)


def test_auto_takes_the_first_that_works_and_says_if_the_image_is_left_out(
    no_namespaces, tmp_path, warnings
):
    sandboxes.maker("landlock", tmp_path)
    chosen = Sandbox(SandboxConfig(image=str(tmp_path)))
    chosen.check()
    assert chosen.runtime == "landlock"
    assert "without sandbox.image" in warnings[0]


@pytest.mark.parametrize("is_in_own_code", [False, True])
def test_with_no_runtime_a_job_is_refused_before_it_has_a_folder(
    no_runtime, make_config, tmp_path, is_in_own_code
):
    (tmp_path / "own.py").write_text("import rankshift.sandbox\ndef score(completions): pass")
    own = f"rewards=[{tmp_path}/own.py:score]"
    config = make_config(own if is_in_own_code else "sandbox.memory_gib=1")
    causes = r"bubblewrap: bwrap: No space left on device\. landlock: Function not implemented\."
    with pytest.raises(InputError, match=causes + ".* sandbox.runtime=none"):
        rankshift.run(config)
    assert not os.path.exists(config.output)


def test_a_job_that_needs_none_or_asks_for_none_or_starts_elsewhere_is_not_refused(
    no_runtime, make_config
):
    assert check_inputs(make_config()).data
    assert check_inputs(make_config("sandbox.memory_gib=1"), keep_rows=False).data
    unconfined = Sandbox(SandboxConfig(runtime="none"))
    assert unconfined.run(["ls", __file__], timeout_seconds=120).exit_code == 0


def test_doctor_fails_for_a_missing_runtime_only_where_it_is_needed():
    facts = [{"sandbox": "landlock", "sandbox_error": None}]
    assert "landlock" in doctor._sandbox(facts, is_needed=True).text
    facts.append({"sandbox": None, "sandbox_error": "none starts on n2. Install bubblewrap."})
    assert doctor._sandbox(facts, is_needed=True)[1:] == (
        "none starts on n2",
        "Install bubblewrap.",
    )
    assert not doctor._sandbox(facts, is_needed=False).remedy


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image": "/no/such.sif"}, "sandbox.image: there is no /no/such.sif"),
        ({"read_only": "/no/such"}, "sandbox.read_only: there is no /no/such"),
        ({"runtime": "apptainer"}, "it needs sandbox.image"),
    ],
)
def test_a_setting_that_cannot_work_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        Sandbox(SandboxConfig(**settings)).check()


@pytest.mark.parametrize(
    ("argv", "files"), [("ls -l", {}), ([], {}), (["ls"], {"../a": ""}), (["ls"], {"/tmp/a": ""})]
)
def test_a_wrong_call_is_an_error(argv, files):
    with pytest.raises(ValueError, match="must be"):
        rankshift.sandbox.run(argv, files=files)


@pytest.mark.parametrize("runtime", ["bubblewrap", "landlock"])
def test_a_virtual_environment_shows_its_packages_and_not_the_folder_that_it_is(runtime, tmp_path):
    sandboxes.maker(runtime, tmp_path)
    venv.create(tmp_path, symlinks=True)
    (tmp_path / "answers.txt").touch()
    (next(tmp_path.glob("lib/*/site-packages")) / "installed.py").write_text("print('found')")
    code = f"import installed; open('{tmp_path}/answers.txt')"
    job = f"import rankshift; print(rankshift.sandbox.run(['python', '-c', {code!r}], "
    job += "timeout_seconds=120))"
    with sandbox.configured(SandboxConfig(runtime=runtime)):
        variables = os.environ | {"PYTHONPATH": ":".join(sys.path)}
    printed = check_output([tmp_path / "bin/python", "-c", job], env=variables, text=True)
    assert "exit_code=1, stdout='found\\n'" in printed
    assert ("PermissionError" if runtime == "landlock" else "FileNotFoundError") in printed


def test_an_agent_without_a_task_set_needs_data(make_config, tmp_path):
    (tmp_path / "own.py").write_text("def agent(): pass")
    with pytest.raises(InputError, match=r"data\.path is required, since agent\.function"):
        check_inputs(
            make_config(f"agent.function={tmp_path}/own.py:agent", "data=null", model="tools")
        )
