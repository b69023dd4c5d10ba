"""What code in a sandbox cannot do, under each runtime. Each target is the test's own."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

import sandboxes
from rankshift.sandbox import Endpoint, landlock
from rankshift.sandbox.session import Session, SessionEndedError
from sandboxes import marked, python, until

# Prints the attempts, among its arguments, that have raised no error.
ATTEMPTS = """
import os, sys
from socket import *
for attempt in sys.argv[1:]:
    try:
        exec(attempt)
        print(attempt)
    except OSError:
        pass
"""
# Leaves a grandchild in a session of its own, which has the mark on its command line.
WITH_A_STRAY = """
import os, sys, time
ready, started = os.pipe()
if not os.fork():
    os.setsid()
    if not os.fork():
        os.execv("/bin/sh", ["sh", "-c", "sleep 300; :", os.environ["MARK"]])
    os._exit(0)
os.close(started)
os.read(ready, 1)
print("left", flush=True)
time.sleep(int(sys.argv[1]))
"""


@pytest.fixture(scope="module", params=sandboxes.RUNTIMES)
def make(request, tmp_path_factory):
    return sandboxes.maker(request.param, tmp_path_factory.mktemp("image"))


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """The folder in which sandboxes make theirs."""
    (tmp_path / "folders").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "folders"))
    return tmp_path / "folders"


def succeeding(sandbox, attempts, **options):
    result = python(sandbox, ATTEMPTS, *attempts, **options)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_a_program_gets_its_files_its_input_and_the_jobs_packages(make, folders):
    files = {
        "main.py": "import sys, yaml\nprint(yaml.safe_load(input()), open('a/b').read())\n"
        "open('new', 'w').close()\nsys.exit('é')",
        "a/b": b"bytes",
    }
    result = make().run([sys.executable, "main.py"], files=files, stdin="[1]", timeout_seconds=120)
    assert (result.stdout, result.stderr) == ("[1] bytes\n", "é\n")
    assert (result.exit_code, result.limit) == (1, None)
    assert make().run(["no-such-program"], timeout_seconds=120).exit_code == 127
    assert not list(folders.iterdir())


def test_it_cannot_read_or_change_the_files_outside(make, tmp_path):
    hidden, shown = tmp_path / "hidden" / "key", tmp_path / "shown" / "notes"
    for path in (hidden, shown):
        path.parent.mkdir()
        path.write_text("text")
    before = [(path.stat().st_mode, path.stat().st_mtime) for path in (hidden, shown)]
    attempts = [f"open('{hidden}')", f"os.listdir('{hidden.parent}')"]
    attempts.append(f"os.symlink('{hidden}', 'link'); open('link')")
    for path in (hidden, shown):
        attempts += [f"open('{path}', 'a')", f"open('{path}.new', 'w')", f"os.remove('{path}')"]
        attempts += [f"os.chmod('{path}', 0)", f"os.utime('{path}', (0, 0))"]
        attempts += [f"os.truncate('{path}', 0)", f"os.link('{path}', 'hard')"]
    allowed = [f"open('{shown}').read()", "open(os.environ['TMPDIR'] + '/own', 'w')"]
    assert succeeding(make(), attempts + allowed, read_only=[shown.parent]) == allowed
    assert [(path.stat().st_mode, path.stat().st_mtime) for path in (hidden, shown)] == before


def test_it_sees_only_the_variables_that_it_is_given(make, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "outside")
    monkeypatch.setenv("HF_TOKEN", "outside")
    code = "import os, json; print(json.dumps(dict(os.environ)))"
    result = python(make(), code, variables={"GIVEN": "a, $(b) 'c'"})
    assert json.loads(result.stdout)["GIVEN"] == "a, $(b) 'c'"
    assert "outside" not in result.stdout


def test_it_cannot_reach_another_process(make):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        attempts = [f"open('/proc/{other.pid}/environ')", f"os.kill({other.pid}, 0)"]
        attempts.append(f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)")
        attempts.append(f"os.sched_setaffinity({other.pid}, os.sched_getaffinity(0))")
        assert succeeding(make(), attempts) == []


def test_a_landlock_that_does_not_cover_signals_lets_none_be_sent(tmp_path, monkeypatch):
    sandbox = sandboxes.maker("landlock", tmp_path)()
    monkeypatch.setattr(landlock, "version", lambda: 4)
    assert succeeding(sandbox, [f"os.kill({os.getpid()}, 0)", "pass"]) == ["pass"]


def test_a_session_keeps_its_files_and_processes_until_it_passes_a_limit(make):
    mark = uuid.uuid4().hex

    async def use():
        session = Session(make(memory_gib=1 / 8, max_processes=8, max_output_mib=1 / 8), None)
        await session.run(
            ["sh", "-c", "cat > kept; sh -c 'sleep 300; :' $A &"], {"A": mark}, b"\xff"
        )
        assert await session.run(["cat", "kept"], {}) == (0, b"\xff", b"")
        until(lambda: marked(mark))
        with pytest.raises(SessionEndedError, match="limit of memory"):
            await session.run([sys.executable, "-S", "-c", PAST_A_LIMIT[1][1]], {})
        await session.close()

    asyncio.run(use())
    assert not marked(mark)


def listening(stack, family, address, kind=socket.SOCK_STREAM):
    server = stack.enter_context(socket.socket(family, kind))
    server.bind(address)
    if kind == socket.SOCK_STREAM:
        server.listen()
    return server


def echo(server):
    try:
        client, _ = server.accept()
    except OSError:
        return
    with client:
        client.sendall(b"".join(iter(lambda: client.recv(2**16), b"")))


@pytest.mark.parametrize("has_endpoint", [False, True])
def test_it_reaches_no_server_but_its_endpoint(make, tmp_path, has_endpoint):
    with ExitStack() as stack:
        tcp = listening(stack, socket.AF_INET, ("127.0.0.1", 0))
        udp = listening(stack, socket.AF_INET, ("127.0.0.1", 0), socket.SOCK_DGRAM)
        named = listening(stack, socket.AF_UNIX, str(tmp_path / "s"))
        datagrams = listening(stack, socket.AF_UNIX, str(tmp_path / "d"), socket.SOCK_DGRAM)
        abstract = listening(stack, socket.AF_UNIX, f"\0{uuid.uuid4()}")
        others = (tcp, udp, named, datagrams, abstract)
        attempts = [
            f"socket().connect({tcp.getsockname()})",
            f"socket().sendto(b'a', MSG_FASTOPEN, {tcp.getsockname()})",
            f"s = socket(type=SOCK_DGRAM); s.connect({udp.getsockname()}); s.send(b'a'); "
            "s.settimeout(5); s.recv(1)",
            f"socket(AF_UNIX).connect({named.getsockname()!r})",
            f"socket(AF_UNIX).connect({abstract.getsockname()!r})",
            f"socketpair(type=SOCK_DGRAM)[0].sendto(b'a', {datagrams.getsockname()!r})",
        ]
        allowed = ["import asyncio; asyncio.run(asyncio.sleep(0))"]
        endpoint = None
        if has_endpoint:
            by_port = listening(stack, socket.AF_INET, ("127.0.0.1", 0))
            by_path = listening(stack, socket.AF_UNIX, str(tmp_path / "e"))
            endpoint = Endpoint(by_port.getsockname()[1], by_path.getsockname())
            for server in (by_port, by_path):
                threading.Thread(target=echo, args=[server]).start()
                stack.callback(server.shutdown, socket.SHUT_RD)
            allowed.append(
                f"s = create_connection({by_port.getsockname()}); s.sendall(bytes(10**6)); "
                "s.shutdown(SHUT_WR); assert s.makefile('rb').read() == bytes(10**6)"
            )
        assert succeeding(make(), attempts + allowed, endpoint=endpoint) == allowed
        for server in others:
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept() if server.type == socket.SOCK_STREAM else server.recv(1)


def test_nothing_outlives_its_end_its_time_or_a_kill(make, folders):
    variables = {"MARK": uuid.uuid4().hex}
    ended = python(make(), WITH_A_STRAY, 0, variables=variables)
    assert (ended.stdout, ended.exit_code, ended.limit) == ("left\n", 0, None)
    assert not marked(variables["MARK"])
    argv = [sys.executable, "-S", "-c", WITH_A_STRAY, "300"]

    running = make().start(argv, variables=variables)
    until(lambda: marked(variables["MARK"]))
    assert running.wait(0.1).limit == "time"
    assert not marked(variables["MARK"])

    running = make().start(argv, variables=variables)
    with ThreadPoolExecutor() as threads:
        result = threads.submit(running.wait, None)
        until(lambda: marked(variables["MARK"]))
        running.kill()
        assert not marked(variables["MARK"])
    assert (result.result().exit_code, result.result().limit) == (137, None)
    assert not list(folders.iterdir())


def test_it_dies_with_a_rank_that_is_killed_and_not_with_a_thread(make, folders):
    mark = uuid.uuid4().hex
    rank = f"""
import sys, threading, time
from rankshift.sandbox import Sandbox, SandboxConfig
sandbox = Sandbox(SandboxConfig(**{make().settings.model_dump()}))
argv = [sys.executable, "-S", "-c", {WITH_A_STRAY!r}, "300"]
kept = []
start = lambda: kept.append(sandbox.start(argv, variables=dict(MARK="{mark}")))
threading.Thread(target=start).start()
time.sleep(300)
"""
    variables = os.environ | {"TMPDIR": str(folders)}
    with subprocess.Popen([sys.executable, "-c", rank], env=variables) as process:
        try:
            until(lambda: marked(mark) and psutil.Process(process.pid).num_threads() == 1)
        finally:
            process.kill()
    until(lambda: not marked(mark) and not list(folders.iterdir()))


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGTERM])
def test_a_signal_to_every_process_of_a_job_is_not_the_programs_fault(make, number):
    mark = uuid.uuid4().hex
    argv = ["sh", "-c", 'sh -c "read line && echo done" $MARK']
    before = set(psutil.Process().children(recursive=True))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        running = make().start(argv, stdin=theirs, variables={"MARK": mark})
        until(lambda: marked(mark))
        for process in set(psutil.Process().children(recursive=True)) - before:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        ours.sendall(b"go on\n")
        result = running.wait(120)
    goes_on = number == signal.SIGUSR2 and make().runtime != "apptainer"
    assert result.stdout == "done\n" if goes_on else result.is_interrupted


HOLD = "\nimport time; time.sleep(300)"
PAST_A_LIMIT = [
    ("output", "print('a' * 2**18)"),
    ("memory", "import os; os.fork(); os.fork(); held = b'a' * 40 * 2**20" + HOLD),
    ("memory", "for name in 'abcd': open(name, 'wb').write(b'a' * 40 * 2**20)" + HOLD),
    ("processes", "import subprocess as s; [s.Popen(['sleep', '300']) for _ in range(60)]" + HOLD),
]


@pytest.mark.parametrize(("limit", "code"), PAST_A_LIMIT)
def test_passing_a_limit_ends_only_that_program(make, limit, code):
    small = make(memory_gib=1 / 8, max_processes=8, max_output_mib=1 / 8)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        neighbour = small.start(["cat"], stdin=theirs)
        result = python(small, code)
        ours.sendall(b"alive")
    assert (result.limit, neighbour.wait(120).stdout) == (limit, "alive")
    assert len(result.stdout) <= 2**17


def test_one_process_is_refused_more_memory_than_the_limit(make):
    small = make(memory_gib=1 / 8, max_processes=8, max_output_mib=1 / 8)
    assert "MemoryError" in python(small, "bytearray(2**28)").stderr


def test_two_runs_print_the_same_addresses_and_orders(make):
    code = "print(object(), set('abcdefgh'))"
    assert python(make(), code) == python(make(), code)
