"""Runs tests.py as if it stood below the model's code, and prints "passed" if nothing raises."""

from __future__ import annotations

import ast
import builtins
import importlib
import os
import random
import sys
from contextlib import suppress
from types import FunctionType, ModuleType

from remote import Peer, Remote, call

_MODULES = {name: name for name in getattr(sys, "stdlib_module_names", ("math", "re", "sys"))}
_MODULES.update(np="numpy", numpy="numpy", pytest="pytest")


def bound_names(nodes: list[ast.AST]) -> set[str]:
    """Return the names to which the tests give a meaning themselves."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
    return names


def borrowed_names(tree: ast.Module, solution: Remote) -> dict[str, object]:
    """Find what the tests use and do not define. The code cannot replace `abs` or `math` there."""
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    free = used - bound_names(nodes)
    owners = [node.value for node in nodes if isinstance(node, ast.Attribute)]
    modules = {owner.id for owner in owners if isinstance(owner, ast.Name)} & free & set(_MODULES)
    found: dict[str, object] = {name: importlib.import_module(_MODULES[name]) for name in modules}
    wanted = used - modules - set(vars(builtins))
    imports = any(isinstance(node, (ast.Import, ast.ImportFrom)) for node in nodes)
    if not (wanted & free or imports):
        # The task is to write a function that has a built-in's name, such as `sum`.
        wanted = free - modules
    for name in sorted(wanted):
        with suppress(AttributeError):
            found[name] = getattr(solution, name)
    return found


def run_definitions(tests: ModuleType, called: set[str]) -> None:
    """Run the tests that are only defined, as pytest or unittest would find them."""
    for name, value in list(vars(tests).items()):
        if name in called or not isinstance(value, (FunctionType, type)):
            continue
        if value.__module__ != tests.__name__:
            continue
        if isinstance(value, FunctionType) and name.startswith("test"):
            value()
        elif hasattr(value, "failureException"):
            unittest = sys.modules["unittest"]
            suite = unittest.defaultTestLoader.loadTestsFromTestCase(value)
            assert suite.run(unittest.TestResult()).wasSuccessful()
        elif isinstance(value, type) and name.startswith("Test"):
            for method in dir(value):
                if method.startswith("test"):
                    getattr(value(), method)()


def main() -> None:
    verdict = os.dup(1)
    peer = Peer({"call": call})
    solution = peer.ask("load")
    as_module = ModuleType("solution")
    vars(as_module)["__getattr__"] = lambda name: getattr(solution, name)
    vars(as_module).update(__all__=[], __file__="solution.py", __path__=[])
    sys.modules["solution"] = as_module

    with open("tests.py", "rb") as file:
        tree = ast.parse(file.read())
    tests = ModuleType("tests")
    sys.modules["tests"] = tests
    vars(tests).update(borrowed_names(tree, solution))
    random.seed(0)
    exec(compile(tree, "tests.py", "exec"), vars(tests))
    outer = [each for each in tree.body if not isinstance(each, ast.If)]
    nodes = [node for statement in outer for node in ast.walk(statement)]
    run_definitions(tests, {node.id for node in nodes if isinstance(node, ast.Name)})
    os.write(verdict, b"passed")


main()
