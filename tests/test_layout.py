"""The source keeps to the layout that docs/architecture.md gives."""

import ast
import re

import jobs
from rankshift.config.engines import SAMPLERS, TRAINERS

SOURCE = jobs.ROOT / "toolkit/rankshift"
FILES = {path.relative_to(SOURCE): path.read_text() for path in SOURCE.rglob("*.py")}
PAGE = (jobs.ROOT / "docs/architecture.md").read_text().partition("## Layout")[2].split("\n## ")[0]
ORDER = [
    name
    for row in re.findall(r"^\| (`.*?) \|", PAGE, re.MULTILINE)
    for name in re.findall(r"`(\w+)", row)
]


def part_of(path):
    return path.parts[0].removesuffix(".py")


def imported(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rankshift"):
            yield from node.module.split(".")[1:2] or (alias.name for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (a.name.split(".")[1] for a in node.names if a.name.startswith("rankshift."))


def test_the_docs_say_what_each_part_is_for():
    assert sorted(ORDER) == sorted(set(map(part_of, FILES)) - {"__init__", "__main__"})


def test_imports_run_down_that_list():
    upward = [
        f"{path} imports {other}"
        for path, text in FILES.items()
        for other in imported(text)
        if part_of(path) in ORDER and other in ORDER[: ORDER.index(part_of(path))]
    ]
    assert not upward
    assert ORDER.index("engines") < ORDER.index("train")


def test_only_the_table_of_engines_knows_them_by_name():
    name = "|".join({*SAMPLERS, *TRAINERS})
    test = re.compile(rf"""(==|!=| in|case) [(\[]?"({name})"|"({name})" (==|!=|in) """)
    assert [str(path) for path, text in FILES.items() if test.search(text)] == []
