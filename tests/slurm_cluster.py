"""A private Slurm of a few nodes on this host's loopback, without accounting."""

import getpass
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={port}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={root}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={root}/state
SlurmctldPidFile={root}/slurmctld.pid
SlurmdSpoolDir={root}/%n
SlurmdPidFile={root}/%n.pid
TmpFS={root}/%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
FirstJobId={first_job}
SlurmdTimeout=6
ReturnToService=2
KillWait=10
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PartitionName=main Nodes=ALL Default=YES State=UP
"""
NODE = "NodeName={} NodeHostname=localhost NodeAddr=127.0.0.1 Port={} CPUs=8 Gres=gpu:2\n"


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {condition}")
        time.sleep(0.2)


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def _free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@contextmanager
def _daemon(root, name, *arguments):
    program = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        raise RuntimeError(f"{name} is missing. On Debian: apt-get install slurm-wlm munge")
    with (root / "daemons.log").open("a") as log:
        process = subprocess.Popen([program, *arguments], stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(30)


def processes_on(node):
    ours = {"SLURM_CONF": os.environ["SLURM_CONF"], "SLURMD_NODENAME": node}.items()
    every = psutil.process_iter(["environ"])
    return [process for process in every if ours <= (process.info["environ"] or {}).items()]


@contextmanager
def running(count=2):
    """Start the cluster, and point SLURM_CONF at it until the block ends. Gives `without`."""
    names = [f"n{number + 1}" for number in range(count)]
    with ExitStack() as stack:
        # A socket's path must be short, which pytest's folders are not.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        for folder in ("state", *names):
            (root / folder).mkdir()
        for gpu in ("gpu0", "gpu1"):
            (root / gpu).symlink_to(os.devnull)
        (root / "gres.conf").write_text(f"Name=gpu File={root}/gpu[0-1]\n")
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        facts = {"user": getpass.getuser(), "first_job": random.SystemRandom().randrange(10**7)}
        port, *ports = _free_ports(count + 1)
        listed = "".join(map(NODE.format, names, ports))
        (root / "slurm.conf").write_text(listed + SETTINGS.format(root=root, port=port, **facts))
        stack.callback(os.environ.update, SLURM_CONF=os.environ["SLURM_CONF"])
        os.environ["SLURM_CONF"] = str(root / "slurm.conf")

        files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge = ["--foreground", "--force", f"--socket={root}/munge.socket", *files]
        stack.enter_context(_daemon(root, "munged", *munge))
        wait_until((root / "munge.socket").exists)
        stack.enter_context(_daemon(root, "slurmctld", "-D"))

        def start_node(name):
            return stack.enter_context(_daemon(root, "slurmd", "-D", "-N", name))

        nodes = {name: start_node(name) for name in names}

        @contextmanager
        def without(name):
            """Kill a node's daemon and all that runs there, as a power cut would."""
            victims = processes_on(name)
            victims += [p.parent() for p in victims if p.parent().name() == "slurmstepd"]
            # None may live to tell of another's death. The kernel wakes a stopped orphan, so
            # children go first.
            victims.sort(key=lambda p: (p.create_time(), p.pid), reverse=True)
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in (*victims, nodes[name]):
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(number)
            try:
                wait_until(lambda: "down" in ask("sinfo", "-h", "-n", name, "-o", "%T"), 90)
                yield
            finally:
                nodes[name] = start_node(name)

        wait_until(lambda: ask("sinfo", "-h", "-o", "%D %t").strip() == f"{count} idle")
        try:
            yield without
        finally:
            for job in ask("squeue", "-h", "-o", "%i").split():
                ask("scancel", job)
            wait_until(lambda: not ask("squeue", "-h"))
