"""Builds a Landlock ruleset, with the kernel's own calls. keeper.py puts a process under it."""

import ctypes
import os
import struct
from collections.abc import Iterable
from functools import cache

SCOPES_SIGNALS = 6
"""The version of Landlock's interface from which signals stay within a sandbox."""

_COVERS_TCP = 4
_CREATE_RULESET = 444
_ADD_RULE = 445
_ASK_FOR_VERSION = 1
_PATH_RULE = 1
_PORT_RULE = 2

_EXECUTE = 1 << 0
_WRITE_FILE = 1 << 1
_READ_FILE = 1 << 2
_READ_FOLDER = 1 << 3
_TRUNCATE = 1 << 14
_ALL_OF_FILES = (1 << 15) - 1
_BIND = 1 << 0
_CONNECT = 1 << 1
_ALL_SCOPES = 0b11

_libc = ctypes.CDLL(None, use_errno=True)


def _call(number: int, *arguments: int | bytes | None) -> int:
    wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = _libc.syscall(number, *wide)
    if result < 0:
        raise OSError(f"the kernel refuses Landlock: {os.strerror(ctypes.get_errno())}")
    return result


@cache
def version() -> int:
    return _call(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)


def ruleset(readable: Iterable[str], writable: Iterable[str], port: int | None) -> int:
    """Return the descriptor of a ruleset that allows these paths, this TCP port and no more."""
    if version() < _COVERS_TCP:
        raise OSError(f"the kernel has Landlock {version()}, and {_COVERS_TCP} is needed")
    scopes = _ALL_SCOPES if version() >= SCOPES_SIGNALS else 0
    handled = struct.pack("=QQQ", _ALL_OF_FILES, _BIND | _CONNECT, scopes)
    descriptor = _call(_CREATE_RULESET, handled, len(handled), 0)
    try:
        for path in readable:
            _allow(descriptor, path, _EXECUTE | _READ_FILE | _READ_FOLDER)
        for path in writable:
            _allow(descriptor, path, _ALL_OF_FILES)
        if port:
            _call(_ADD_RULE, descriptor, _PORT_RULE, struct.pack("=QQ", _CONNECT, port), 0)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _allow(descriptor: int, path: str, rights: int) -> None:
    if not os.path.isdir(path):
        rights &= _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
    opened = os.open(path, os.O_PATH)
    try:
        _call(_ADD_RULE, descriptor, _PATH_RULE, struct.pack("=Qi", rights, opened), 0)
    finally:
        os.close(opened)
