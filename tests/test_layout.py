"""The source keeps to the layout that docs/architecture.md gives."""

import ast
import re

import jobs
from rankshift.config.engines import SAMPLERS, TRAINERS

SOURCE = jobs.ROOT / "toolkit/rankshift"
FILES = {path.relative_to(SOURCE): path.read_text() for path in SOURCE.rglob("*.py")}
PAGE = (jobs.ROOT / "docs/architecture.md").read_text().partition("## Layout")[2].split("\n## ")[0]
FIRST_COLUMN = re.findall(r"^\| (`.*?) \|", PAGE, re.MULTILINE)
ORDER = re.findall(r"`(\w+)", " ".join(FIRST_COLUMN))

WAYS_IN = ("api.py", "cli.py", "commands/", "slurm/queued.py")
MAKERS = ("config/", "preflight/", "commands/")
# For each function that loads, checks or changes a config: the files that may call it.
CALLERS = {
    "load_config": (*WAYS_IN, "storage/run_folder.py"),
    "load_changed": MAKERS,
    "with_defaults": (*MAKERS, "storage/run_folder.py"),
    # The body of an agent's request is no config.
    "model_validate": (*MAKERS, "agents/dialect.py"),
    # An environment's library has pydantic models of its own.
    "model_copy": (*MAKERS, "environments/"),
    "with_variables": ("preflight/inputs.py", "launch/join.py"),
    "check_run": ("api.py", "commands/sweep.py", "launch/claim.py"),
    "Resume": ("preflight/check.py",),
    # A plan starts no job, and has no folder to resume.
    "check_settings": ("preflight/resume.py", "commands/plan/__init__.py"),
    "check_inputs": ("preflight/check.py",),
    "settle_config": ("preflight/check.py",),
}


def part_of(path):
    return path.parts[0].removesuffix(".py")


def imported(text):
    """Yield the name of each part of rankshift that this source imports."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            continue
        for name in names:
            if name.startswith("rankshift."):
                yield name.split(".")[1]


def called(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            yield node.func.id
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            yield node.func.attr


def test_the_docs_say_what_each_part_is_for():
    assert sorted(ORDER) == sorted(set(map(part_of, FILES)) - {"__init__", "__main__"})


def test_tests_lie_in_folders_that_are_named_after_the_parts():
    folders = {path.parent.name for path in jobs.TESTS.glob("*/test_*.py")}
    assert folders <= set(ORDER)


def test_the_source_has_one_statement_a_line():
    def is_dense(node):
        if isinstance(node, ast.Assign):
            return isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
        return isinstance(node, ast.NamedExpr)

    found = [
        f"{path}:{node.lineno}"
        for path, text in FILES.items()
        for node in ast.walk(ast.parse(text))
        if is_dense(node)
    ]
    assert found == []


def test_imports_run_down_that_list():
    upward = []
    for path, text in FILES.items():
        if part_of(path) in ORDER:
            above = ORDER[: ORDER.index(part_of(path))]
            upward += [f"{path} imports {other}" for other in imported(text) if other in above]
    assert not upward
    assert ORDER.index("engines") < ORDER.index("train")


def test_a_config_is_checked_in_one_place_and_handed_down():
    seen = set()
    strays = []
    for path, text in FILES.items():
        for name in CALLERS.keys() & called(text):
            seen.add(name)
            if not str(path).startswith(CALLERS[name]):
                strays.append(f"{path} calls {name}")
    assert strays == []
    assert seen == set(CALLERS)


def test_only_the_table_of_engines_knows_them_by_name():
    name = "|".join({*SAMPLERS, *TRAINERS})
    test = re.compile(rf"""(==|!=| in|case) [(\[]?"({name})"|"({name})" (==|!=|in) """)
    assert [str(path) for path, text in FILES.items() if test.search(text)] == []
