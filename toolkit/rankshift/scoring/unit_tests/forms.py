"""Reads a row's tests, in the forms that published data sets have."""

import ast
import json
from contextlib import suppress
from typing import Any, NamedTuple

# APPS and TACO often put a result in a list. JSON has no tuples, and only text as keys.
_CALLS = """
import json, solution
owner = solution.Solution() if hasattr(solution, "Solution") else solution
for arguments, expected in json.loads({cases!r}):
    result = json.loads(json.dumps(getattr(owner, {name!r})(*arguments)))
    assert expected in (result, [result])
"""


class Case(NamedTuple):
    input: str
    output: str


Tests = str | list[Case]
"""Python that raises if the code is wrong, or what a program must print for each input."""


def read_tests(tests: Any, entry_point: Any = None, setup: Any = None) -> Tests | None:
    """Returns None for a row without tests, and raises ValueError for tests of no known form."""
    if isinstance(tests, str):
        with suppress(ValueError):
            tests = json.loads(tests) if tests.strip() else None
    if tests is None or tests == []:
        return None
    if isinstance(tests, dict) and _are_lists_of_one_length(tests, "inputs", "outputs"):
        pairs = zip(tests["inputs"], tests["outputs"], strict=True)
        name = tests.get("fn_name")
        return read_tests([{"input": a, "output": b, "fn_name": name} for a, b in pairs])
    entries = tests if isinstance(tests, list) else [tests]
    if all(isinstance(entry, str) for entry in entries):
        return _assertions("\n".join([setup or "", *entries]), entry_point)
    if all(isinstance(entry, dict) and {"input", "output"} <= entry.keys() for entry in entries):
        return _cases(entries)
    raise ValueError("its tests are neither Python nor a list of {input, output}")


def _are_lists_of_one_length(tests: dict[str, Any], *keys: str) -> bool:
    lists = [tests.get(key) for key in keys]
    lengths = {len(each) if isinstance(each, list) else None for each in lists}
    return len(lengths) == 1 and None not in lengths


def _assertions(text: str, entry_point: Any) -> str:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"its tests are not valid Python ({error})") from None
    others = [each for each in tree.body if getattr(each, "name", "") != "check"]
    has_check = any(
        isinstance(each, ast.FunctionDef) and each.name == "check" for each in tree.body
    )
    nodes = [node for statement in others for node in ast.walk(statement)]
    calls_it = any(isinstance(each, ast.Name) and each.id == "check" for each in nodes)
    if has_check and not calls_it:
        if not entry_point:
            raise ValueError("its tests never call their check(), and it has no entry_point")
        return _assertions(f"{text}\ncheck({entry_point})\n", None)
    if not any(isinstance(each, ast.Assert | ast.Call | ast.Raise) for each in ast.walk(tree)):
        raise ValueError("its tests assert nothing")
    if not any(map(_is_run, tree.body)):
        raise ValueError("its tests call none of their functions, and name none test_*")
    return text


def _is_run(statement: ast.stmt) -> bool:
    """Whether it checks something as it stands, or defines a test that is found by its name."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return statement.name.startswith("test")
    if isinstance(statement, ast.ClassDef):
        return any(map(_is_run, statement.body))
    return any(isinstance(each, ast.Assert | ast.Call | ast.Raise) for each in ast.walk(statement))


def _cases(entries: list[dict[str, Any]]) -> Tests:
    name = entries[0].get("fn_name")
    if name and all(isinstance(entry["input"], list) for entry in entries):
        cases = json.dumps([[entry["input"], entry["output"]] for entry in entries])
        return _CALLS.format(cases=cases, name=name)
    if name or entries[0].get("testtype") == "functional":
        raise ValueError("its tests call a function, and lack its fn_name or a list of arguments")
    return [Case(_as_text(entry["input"]), _as_text(entry["output"])) for entry in entries]


def _as_text(value: Any) -> str:
    """A list is a text's lines."""
    if isinstance(value, list):
        return "".join(f"{line}\n" for line in value)
    return "" if value is None else str(value)
