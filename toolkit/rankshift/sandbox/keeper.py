"""A keeper stands outside one sandbox, to start it, watch its limits, and clear it away.

It outlives a rank that is killed, for just long enough to do that. Starting Python would double a
sandbox's cost, so this program forks a keeper for each request that comes to its stdin. It imports
little, and nothing of rankshift.
"""

import ctypes
import marshal
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

RULES = 3
"""The descriptor on which a program starts with its runtime's rules."""

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_SECUREBITS = 28
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_FILTER_MODE = 2
_NO_ROOT = 1
_LANDLOCK_RESTRICT_SELF = 446
_CAPABILITIES_VERSION = 0x20080522
_ADDR_NO_RANDOMIZE = 0x0040000
_KERNELS_LIMITS: dict[int, str] = {signal.SIGXFSZ: "memory", signal.SIGXCPU: "time"}
_FIRST_PAUSE_S = 0.02
_LONGEST_PAUSE_S = 0.25
# An empty file costs an inode, and the time to count it.
_LEAST_FILE_BYTES = 2**14

libc = ctypes.CDLL(None, use_errno=True)


class Orders:
    """Its attributes are those that starting.py has written."""

    argv: list[str]
    variables: dict[str, str]
    filter: bytes
    """With a filter, the rules are a Landlock ruleset, and the keeper applies both."""
    work: str
    writable: list[str]
    own_folder: str
    memory_bytes: int
    threads: int


def checked(result: int) -> None:
    if result < 0:
        raise OSError(os.strerror(ctypes.get_errno()))


def prctl(option: int, *arguments: int) -> None:
    padded = (*arguments, 0, 0, 0)[:4]
    checked(libc.prctl(option, *map(ctypes.c_ulong, padded)))


def restrict(rules: bytes) -> None:
    """Put this process under a Landlock ruleset and a seccomp filter, without root's powers."""
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    if os.getuid() == 0:
        # Root would ask for them again at each program, which also makes addresses random.
        libc.prctl(_PR_SET_SECUREBITS, _NO_ROOT)
    checked(libc.capset((ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION), (ctypes.c_uint32 * 6)()))
    checked(libc.syscall(_LANDLOCK_RESTRICT_SELF, RULES, 0))
    os.close(RULES)
    instructions = ctypes.create_string_buffer(rules, len(rules))
    program = (ctypes.c_size_t * 2)(len(rules) // 8, ctypes.addressof(instructions))
    prctl(_PR_SET_SECCOMP, _FILTER_MODE, ctypes.addressof(program))


def become_the_program(orders: Orders, streams: list[int]) -> None:
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.closerange(len(streams), max(streams) + 1)
    os.setsid()
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Python prints an object's address, and orders sets by it. Both must be the same in each run.
    libc.personality(_ADDR_NO_RANDOMIZE)
    # When the node runs out of memory, the kernel then ends a sandbox and not a rank.
    with open("/proc/self/oom_score_adj", "wb") as file:
        file.write(b"1000")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # Slurm warns every process of a job of its time limit.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.chdir(orders.work)
    if orders.filter:
        restrict(orders.filter)
    os.execve(orders.argv[0], orders.argv, orders.variables)


def read(path: str) -> bytes:
    """Read a file of /proc, which is empty if its process has ended."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def descendants() -> dict[int, int]:
    """Return the number of threads of each process below this one."""
    found = {}
    waiting = [os.getpid()]
    for pid in waiting:
        try:
            threads = os.listdir(f"/proc/{pid}/task")
        except OSError:
            # It has ended, or /proc hides it. In that case it must still be killed.
            threads = []
        found[pid] = len(threads)
        for thread in threads:
            waiting += map(int, read(f"/proc/{pid}/task/{thread}/children").split())
    del found[os.getpid()]
    return found


def memory_of(pid: int) -> int:
    lines = read(f"/proc/{pid}/status").splitlines()
    own = [line for line in lines if line.startswith((b"RssAnon", b"RssShmem", b"VmSwap"))]
    return sum(1024 * int(line.split()[1]) for line in own)


def size_of(folders: list[str]) -> int:
    size = 0
    waiting = list(folders)
    for folder in waiting:
        try:
            for entry in list(os.scandir(folder)):
                size += max(_LEAST_FILE_BYTES, 512 * entry.stat(follow_symlinks=False).st_blocks)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
        except OSError:
            continue
    return size


def passed_limit(orders: Orders) -> str | None:
    processes = descendants()
    if sum(processes.values()) > orders.threads:
        return "processes"
    if sum(map(memory_of, processes)) + size_of(orders.writable) > orders.memory_bytes:
        return "memory"
    return None


def exit_code_of(program: int) -> int | None:
    """Reap whatever has ended. Returns the program's exit code, as a shell's, if it is among it."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == program:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        if not pid:
            return None


def watch(program: int, orders: Orders, line: socket.socket) -> tuple[int, str | None]:
    """Wait until the program ends or must be ended. Returns its exit code, and the limit passed."""
    killed = 128 + signal.SIGKILL
    signals, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    began = time.monotonic()
    next_look = began + _FIRST_PAUSE_S
    while True:
        code = exit_code_of(program)
        if code is not None:
            return code, _KERNELS_LIMITS.get(code - 128)
        pause_s = max(0, next_look - time.monotonic())
        ready, _, _ = select.select([line.fileno(), signals], [], [], pause_s)
        # The rank has hung up, or has died.
        if line.fileno() in ready:
            return killed, None
        if ready:
            os.read(signals, 2**16)
        if time.monotonic() >= next_look:
            limit = passed_limit(orders)
            if limit:
                return killed, limit
            now = time.monotonic()
            next_look = now + min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S + (now - began) / 10)


def end_all() -> None:
    """Kill every process below this one. An orphan becomes its child, so none gets away."""
    while True:
        for pid in descendants():
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.001)


def remove(folder: str) -> None:
    def succeeds(*argv: str) -> bool:
        silence = [(os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
        return not os.waitpid(os.posix_spawn(argv[0], argv, {}, file_actions=silence), 0)[1]

    if not succeeds("/bin/rm", "-rf", folder):
        succeeds("/bin/chmod", "-R", "u+rwX", folder)
        succeeds("/bin/rm", "-rf", folder)


def is_interrupted(code: int) -> bool:
    """Whether a signal to the whole job may have changed the program's result."""
    # It reaches the job's processes one by one, and the program may have been the first.
    if code - 128 in (signal.SIGTERM, signal.SIGUSR2):
        time.sleep(0.1)
    received = signal.sigpending()
    # Apptainer does not let a program go on ignoring SIGUSR2.
    return signal.SIGTERM in received or (signal.SIGUSR2 in received and code != 0)


def keep(line: socket.socket, streams: list[int]) -> None:
    """Take orders from the line, run their program on these descriptors, and report on the line."""
    orders = Orders()
    vars(orders).update(marshal.load(line.makefile("rb")))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        program = os.fork()
        if not program:
            try:
                become_the_program(orders, streams)
            except (OSError, ValueError) as error:
                print(error, file=sys.stderr, flush=True)
            finally:
                os._exit(1)
        # The two outputs stay open, so that their end tells the rank that all is cleared away.
        os.close(streams[0])
        code, limit = watch(program, orders, line)
    finally:
        end_all()
        remove(orders.own_folder)
    line.sendall(marshal.dumps((code, limit, is_interrupted(code))))


def main() -> None:
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        _, descriptors, _, _ = socket.recv_fds(requests, 1, maxfds=5)
        if not descriptors:
            return
        # Without a keeper the rank finds its line closed, and says so.
        with suppress(OSError):
            if not os.fork():
                try:
                    os.dup2(1, 0)
                    os.set_inheritable(descriptors[0], False)
                    keep(socket.socket(fileno=descriptors[0]), descriptors[1:])
                finally:
                    os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main()
