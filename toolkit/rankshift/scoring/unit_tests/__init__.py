"""The reward `unit_tests`, which runs an answer's code in the sandbox."""

import socket
from functools import cache
from pathlib import Path
from typing import Any

from rankshift.samples.turn import Turn
from rankshift.scoring.unit_tests.blocks import last_block, open_block
from rankshift.scoring.unit_tests.forms import Case, Tests, read_tests

# The limit is on CPU time, which a busy node does not change. The clock only ends code that waits.
_CLOCK_FACTOR = 4
_AS_A_SCRIPT = (
    "__import__('random').seed(0); exec(compile(open('main.py', 'rb').read(), 'main.py', 'exec'))"
)


def unit_tests(
    prompts: list[str | list[dict[str, Any]]],
    completion_turns: list[list[Turn]],
    tests: list[Any],
    entry_point: list[Any] | None = None,
    test_setup_code: list[Any] | None = None,
    seconds: int = 5,
) -> list[float | None]:
    """Score 1 when the answer's last block of Python passes all of the row's tests, else 0."""
    try:
        wanted = tests_of(tests, entry_point, test_setup_code)
    except ValueError:
        # Preflight has named the row.
        wanted = None
    if wanted is None:
        return [None] * len(prompts)
    programs = [
        last_block(open_block(prompt) + (turns[-1].padded_answer or turns[-1].answer))
        for prompt, turns in zip(prompts, completion_turns, strict=True)
    ]
    passing = {code for code in set(programs) if code and _passes(code, wanted, seconds)}
    return [float(code in passing) for code in programs]


def tests_of(*columns: list[Any] | None) -> Tests | None:
    """Read a group's tests from its `tests`, `entry_point` and `test_setup_code`."""
    return read_tests(*(column[0] if column else None for column in columns))


def _passes(code: str, tests: Tests, seconds: int) -> bool:
    if isinstance(tests, str):
        return _passes_assertions(code, tests, seconds)
    return all(_passes_case(code, case, seconds) for case in tests)


def _passes_case(code: str, case: Case, seconds: int) -> bool:
    """The program gets the input alone. Its output is compared out here."""
    from rankshift import sandbox  # which a run without this reward does not need

    result = sandbox.current().run(
        ["python3", "-c", _AS_A_SCRIPT],
        files={"main.py": code},
        stdin=case.input,
        timeout_seconds=_CLOCK_FACTOR * seconds,
        cpu_seconds=seconds,
    )
    has_ended_well = result.exit_code == 0 and not result.limit
    return has_ended_well and _lines(result.stdout) == _lines(case.output)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().lstrip("\r\n").split("\n")]


def _passes_assertions(code: str, assertions: str, seconds: int) -> bool:
    """The code and the tests each get a sandbox. Only calls and their values pass between them."""
    from rankshift import sandbox

    def start(program: str, files: dict[str, str], line: socket.socket) -> sandbox.Running:
        files |= {name: _source(name) for name in (program, "remote.py")}
        with line:
            return sandbox.current().start(
                ["python3", "-B", program], files=files, stdin=line, cpu_seconds=seconds
            )

    to_the_tests, to_the_code = socket.socketpair()
    solution = start("serve_solution.py", {"solution.py": code}, to_the_tests)
    try:
        checker = start("run_tests.py", {"tests.py": assertions}, to_the_code)
        verdict = checker.wait(_CLOCK_FACTOR * seconds)
    finally:
        solution.kill()
        ending = solution.wait()
    if verdict.is_interrupted or ending.is_interrupted:
        return _passes_assertions(code, assertions, seconds)
    return verdict.stdout == "passed" and not ending.limit


@cache
def _source(name: str) -> str:
    return (Path(__file__).parent / "inside" / name).read_text()
