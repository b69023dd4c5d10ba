"""Lets the tests call the model's code in another sandbox, over a socket that is their stdin.

Plain data is copied, so it is the tests' own Python that compares it. Any other object stays where
it is, and the other side gets a `Remote`, which equals nothing else.
"""

from __future__ import annotations

import builtins
import importlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress

# Importing `typing` would add a tenth to each test's time.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# For each type that is copied: the arguments that build a value again.
_COPIED: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.tuple": lambda value: [list(value)],
    "builtins.set": lambda value: [list(value)],
    "builtins.frozenset": lambda value: [list(value)],
    "collections.deque": lambda value: [list(value)],
    "builtins.dict": lambda value: [[list(item) for item in value.items()]],
    "builtins.bytes": lambda value: [value.decode("latin-1"), "latin-1"],
    "builtins.bytearray": lambda value: [bytes(value)],
    "builtins.complex": lambda value: [value.real, value.imag],
    "builtins.range": lambda value: [value.start, value.stop, value.step],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": lambda value: [str(value)],
    "datetime.date": lambda value: [value.year, value.month, value.day],
    "datetime.time": lambda value: [value.hour, value.minute, value.second, value.microsecond],
    "datetime.datetime": lambda value: [*value.timetuple()[:6], value.microsecond, value.tzinfo],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "datetime.timezone": lambda value: [value.utcoffset(None)],
}
_TYPES = {kind.__name__: kind for kind in (bool, dict, float, int, list, set, str, tuple)}


def call(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Also return the arguments, which the function may have changed in place."""
    return function(*arguments, **keywords), arguments


class Remote:
    """An object of the other side's."""

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self).update(_remote_peer=peer, _remote_number=number)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        result, changed = self._remote_peer.ask("call", self, arguments, keywords)
        for ours, theirs in zip(arguments, changed):  # noqa: B905 (an image's Python may be 3.9)
            if isinstance(ours, list):
                ours[:] = theirs
            elif isinstance(ours, (dict, set)):
                ours.clear()
                ours.update(theirs)
        return result

    def __getattr__(self, name: str) -> Any:
        return self._remote_peer.ask("getattr", self, name)


def _forwarded(operation: str) -> Callable[..., Any]:
    return lambda self, *arguments: self._remote_peer.ask(operation, self, *arguments)


# No comparison and no arithmetic is among these: `x == 5` and `x - 5` would tell it the answer.
FORWARDED = ("setattr", "getitem", "setitem", "iter", "next", "len", "bool", "str", "repr")
for _operation in FORWARDED:
    setattr(Remote, f"__{_operation}__", _forwarded(_operation))


class Peer:
    """One end of the socket. It does only these `operations` for the other end."""

    def __init__(self, operations: dict[str, Callable[..., Any]]) -> None:
        self._operations = operations
        self._incoming = os.fdopen(os.dup(0))
        self._outgoing = os.fdopen(os.dup(0), "w")
        self._lent: dict[int, Any] = {}
        self._borrowed: dict[int, Remote] = {}
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nothing, stream)
        if hasattr(sys, "set_int_max_str_digits"):
            sys.set_int_max_str_digits(0)

    def ask(self, operation: str, *arguments: Any) -> Any:
        self._send(operation, arguments)
        return self.serve()

    def serve(self) -> Any:
        """Do what the other end asks, until it sends an answer. Returns that, or raises it."""
        while True:
            kind, content = self._receive()
            if kind == "value":
                return content
            if kind == "error":
                raise _error(*content)
            try:
                value = self._operations[kind](*content)
            except Exception as error:
                names = [each.__name__ for each in type(error).__mro__]
                self._send("error", (names, str(error)))
            else:
                self._send("value", value)

    def _send(self, kind: str, content: Any) -> None:
        line = json.dumps([kind, self._encode(content)])
        try:
            print(line, file=self._outgoing, flush=True)
        except OSError:
            os._exit(1)

    def _receive(self) -> tuple[str, Any]:
        try:
            kind, content = json.loads(self._incoming.readline())
            return kind, self._decode(content)
        except Exception:
            # A test that expects an error must not take the other side's death for one.
            os._exit(1)

    def _encode(self, value: Any) -> Any:
        if value is None or isinstance(value, (str, int, float)):
            return value
        if isinstance(value, Remote):
            return ["yours", value._remote_number]
        if isinstance(value, type) and value in _TYPES.values():
            return ["type", value.__name__]
        if isinstance(value, list):
            return ["list", [self._encode(each) for each in value]]
        for base in type(value).__mro__:
            kind = f"{base.__module__}.{base.__name__}"
            if kind in _COPIED:
                return [kind, [self._encode(each) for each in _COPIED[kind](value)]]
        if type(value).__module__ == "numpy" and hasattr(value, "ndim"):
            plain = self._encode(value.tolist())
            return ["array", plain] if value.ndim else plain
        self._lent[id(value)] = value
        return ["mine", id(value)]

    def _decode(self, encoded: Any) -> Any:
        if not isinstance(encoded, list):
            return encoded
        kind, content = encoded
        if kind == "yours":
            return self._lent[content]
        if kind == "mine":
            return self._borrowed.setdefault(content, Remote(self, content))
        if kind == "type":
            return _TYPES[content]
        if kind == "array":
            return importlib.import_module("numpy").array(self._decode(content))
        parts = [self._decode(each) for each in content]
        if kind == "list":
            return parts
        if kind not in _COPIED:
            raise TypeError(f"{kind} is not copied")
        module, _, name = kind.partition(".")
        return getattr(importlib.import_module(module), name)(*parts)


def _error(names: list[str], message: str) -> Exception:
    """Make the nearest built-in error. It is never SystemExit, whatever the other side says."""
    for name in names:
        kind = getattr(builtins, name, None)
        if isinstance(kind, type) and issubclass(kind, Exception):
            with suppress(TypeError):
                return kind(message)
    return Exception(message)
