"""Filters of system calls, for what a runtime leaves open. The system's libseccomp builds them."""

import ctypes
import errno
import fcntl
import socket
import tempfile
from functools import cache
from typing import NamedTuple

_ALLOW = 0x7FFF0000
_REFUSE = 0x00050000 | errno.EPERM
_DIFFERS = 1
_EXCEEDS = 6
_HAS_BITS = 7
_INT = 0xFFFFFFFF
_SOCKET_TYPE = 0xF
_F_SETOWN_EX = 15
_FIOSETOWN = 0x8901
_SIOCSPGRP = 0x8902
# An older libseccomp lacks these names. Their numbers are the same on every processor.
_NUMBERS = {
    "pidfd_send_signal": 424,
    "io_uring_setup": 425,
    "fchmodat2": 452,
    "setxattrat": 463,
    "removexattrat": 466,
    "file_setattr": 469,
}

_KEYRINGS = "add_key keyctl request_key"
_FILE_ATTRIBUTES = (
    "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes futimesat "
    "setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat "
    "file_setattr"
)
_SHARED_OBJECTS = (
    "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl "
    "mq_open mq_unlink"
)
_SIGNALS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal"
_OF_A_PROCESS = "prlimit64 sched_setaffinity sched_setattr sched_setparam sched_setscheduler"


class _Test(NamedTuple):
    """A condition on one of a call's arguments, as libseccomp's `scmp_arg_cmp`."""

    argument: int
    comparison: int
    first: int
    second: int = 0


class _CTest(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("comparison", ctypes.c_int),
        ("first", ctypes.c_uint64),
        ("second", ctypes.c_uint64),
    )


_Rule = tuple[str, _Test | None]
"""Names of calls, and the condition under which they are refused. With none they always are."""


@cache
def for_namespaces() -> bytes:
    """No namespace hides the user's keyrings, in which Kerberos keeps its tickets."""
    return _compile([(_KEYRINGS, None)])


@cache
def for_landlock(allows_tcp: bool, allows_signals: bool) -> bytes:
    """Refuse what Landlock does not cover, by which code could reach the rest of the host."""
    rules: list[_Rule] = [
        (f"{_KEYRINGS} {_FILE_ATTRIBUTES} {_SHARED_OBJECTS}", None),
        # A ring makes calls that no filter sees, and `listen` takes a port without `bind`.
        ("io_uring_setup listen setpriority ioprio_set", None),
        ("utimensat", _Test(1, _DIFFERS, 0)),
        (_OF_A_PROCESS, _Test(0, _DIFFERS, 0)),
        # One of a pair of datagram sockets can send to any named socket. A raw one is the same.
        ("socketpair", _Test(1, _HAS_BITS, socket.SOCK_DGRAM, socket.SOCK_DGRAM)),
    ]
    rules += _all_but_tcp() if allows_tcp else [("socket", None)]
    if not allows_signals:
        rules.append((_SIGNALS, None))
        for command in (fcntl.F_SETOWN, _F_SETOWN_EX):
            rules.append(("fcntl", _Test(1, _HAS_BITS, _INT, command)))
        for command in (_FIOSETOWN, _SIOCSPGRP):
            rules.append(("ioctl", _Test(1, _HAS_BITS, _INT, command)))
    return _compile(rules)


def _all_but_tcp() -> list[_Rule]:
    """Leave only the sockets whose ports Landlock checks. Munge's, for one, is a Unix socket."""
    rules: list[_Rule] = [("socket", _Test(0, _DIFFERS, socket.AF_INET))]
    for kind in range(_SOCKET_TYPE + 1):
        if kind != socket.SOCK_STREAM:
            rules.append(("socket", _Test(1, _HAS_BITS, _SOCKET_TYPE, kind)))
    rules.append(("socket", _Test(2, _EXCEEDS, socket.IPPROTO_TCP)))
    # TCP Fast Open connects without `connect`.
    fast = socket.MSG_FASTOPEN
    rules.append(("sendto sendmmsg", _Test(3, _HAS_BITS, fast, fast)))
    rules.append(("sendmsg", _Test(2, _HAS_BITS, fast, fast)))
    return rules


def _compile(rules: list[_Rule]) -> bytes:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    for names, test in rules:
        tests = [_CTest(*test)] if test else []
        array = (_CTest * len(tests))(*tests)
        for name in names.split():
            number = _NUMBERS.get(name) or library.seccomp_syscall_resolve_name(name.encode())
            if library.seccomp_rule_add_array(context, _REFUSE, number, len(tests), array):
                raise OSError(f"libseccomp takes no rule for {name}")
    with tempfile.TemporaryFile() as file:
        if library.seccomp_export_bpf(context, file.fileno()):
            raise OSError("libseccomp cannot write its filter")
        library.seccomp_release(context)
        file.seek(0)
        return file.read()
