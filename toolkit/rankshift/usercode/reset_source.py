"""Reads from the source of a class's `reset` whether it may depend on earlier resets."""

import ast
import inspect
import textwrap
from contextlib import suppress


class ResetSource:
    """What `reset` and the methods that it uses change. That only gives cause for a trial."""

    def __init__(self, kind: type) -> None:
        self.advanced: set[str] = set()
        """What it counts up, iterates over or pops from, as written: `self.index`."""
        self.assigned: set[str] = set()
        self._kind = kind
        self._methods_read: set[str] = set()
        self._globals: set[str] = set()
        self._read_method("reset")

    @property
    def fresh_attributes(self) -> list[str]:
        """The attributes that `reset` sets and does not advance.

        They can hold a task that its text hides.
        """
        names = sorted(self.assigned - self.advanced)
        return [name.removeprefix("self.") for name in names if name.startswith("self.")]

    def _read_method(self, name: str) -> None:
        if name in self._methods_read:
            return
        self._methods_read.add(name)
        for kind in self._kind.__mro__:
            method = vars(kind).get(name)
            if not inspect.isfunction(method):
                continue
            with suppress(OSError, SyntaxError):
                for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                    self._read(node)
            # It may call its base's by `super()` or by the base's name.
            if name not in method.__code__.co_names:
                return

    def _read(self, node: ast.AST) -> None:
        match node:
            case ast.Global(names):
                self._globals.update(names)
            case ast.AugAssign(target):
                self._note_change(target)
            case ast.Assign([target], value):
                if ast.unparse(target) in map(ast.unparse, ast.walk(value)):
                    self._note_change(target)
            case ast.Call(ast.Name("next"), [ast.Name() | ast.Attribute() as source, *_]):
                self.advanced.add(ast.unparse(source))
            case ast.Attribute(source, "pop" | "popleft"):
                self.advanced.add(ast.unparse(source))
            case ast.Attribute(ast.Name("self"), _, ast.Store()):
                self.assigned.add(ast.unparse(node))
            case ast.Attribute(ast.Name("self"), name):
                self._read_method(name)

    def _note_change(self, target: ast.expr) -> None:
        is_local = isinstance(target, ast.Name) and target.id not in self._globals
        if not is_local:
            self.advanced.add(ast.unparse(target))
