"""Runs tests.py as if it stood below the model's code, and prints "passed" if nothing raises."""

from __future__ import annotations

import ast
import builtins
import importlib
import os
import random
import sys
from contextlib import suppress
from types import CoroutineType, FunctionType, ModuleType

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


def names_in(statements: list[ast.stmt]) -> set[str]:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def run_definitions(tests: ModuleType, tree: ast.Module) -> bool:
    """Run the tests that are only defined, as pytest or unittest would. Says if there were any."""
    named = names_in(tree.body)
    called = names_in([each for each in tree.body if isinstance(each, (ast.Expr, ast.Assert))])
    has_run = False
    for name, value in list(vars(tests).items()):
        if not isinstance(value, (FunctionType, type)) or value.__module__ != tests.__name__:
            continue
        if isinstance(value, FunctionType):
            is_helper = name in named and value.__code__.co_argcount > 0
            if not name.startswith("test") or name in called or is_helper:
                continue
            finish(value())
        elif hasattr(value, "failureException"):
            # Also where the tests have run it themselves: a runner raises nothing on a failure.
            unittest = sys.modules["unittest"]
            suite = unittest.defaultTestLoader.loadTestsFromTestCase(value)
            assert suite.run(unittest.TestResult()).wasSuccessful()
        elif name.startswith("Test") and name not in called:
            methods = [method for method in dir(value) if method.startswith("test")]
            if not methods:
                continue
            for method in methods:
                finish(getattr(value(), method)())
        else:
            continue
        has_run = True
    return has_run


def finish(result: object) -> None:
    """Run an `async` test, which its call has only begun."""
    if isinstance(result, CoroutineType):
        importlib.import_module("asyncio").run(result)


def is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in names_in([ast.Expr(statement.test)])


def is_unittest_main(statement: ast.stmt) -> bool:
    """Whether it is the call that would look for tests in this file, and then exit."""
    return isinstance(statement, ast.Expr) and ast.unparse(statement).startswith("unittest.main(")


def execute(statements: list[ast.stmt], tests: ModuleType) -> None:
    exec(compile(ast.Module(statements, []), "tests.py", "exec"), vars(tests))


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
    execute([each for each in tree.body if not is_unittest_main(each)], tests)
    # Beside defined tests, `if __name__ == "__main__"` only starts them. Else it holds the tests.
    if not run_definitions(tests, tree):
        tests.__name__ = "__main__"
        execute([each for each in tree.body if is_main_block(each)], tests)
    os.write(verdict, b"passed")


main()
