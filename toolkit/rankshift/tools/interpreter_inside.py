"""Runs the code on stdin as a notebook's cell. It is given to the sandbox's Python, as text."""

import ast
import linecache
import os
import random
import sys
import traceback
from types import ModuleType

NAME = "<code>"


def run_cell(source: str) -> None:
    """Run the code, and show the value of its last line if that is an expression."""
    linecache.cache[NAME] = (len(source), None, source.splitlines(keepends=True), NAME)
    module = ModuleType("__main__")
    sys.modules["__main__"] = module
    statements = ast.parse(source, NAME).body
    last = statements.pop() if statements and isinstance(statements[-1], ast.Expr) else None
    exec(compile(ast.Module(statements, []), NAME, "exec"), vars(module))
    if last:
        exec(compile(ast.Interactive([last]), NAME, "single"), vars(module))


def main() -> None:
    os.dup2(1, 2)
    random.seed(int(sys.argv.pop()))
    try:
        run_cell(sys.stdin.read())
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != NAME:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)


if __name__ == "__main__":
    main()
