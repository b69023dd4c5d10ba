"""The manual stays short, its links resolve, and its examples are files that we ship."""

import re
from pathlib import Path

import pytest

import jobs

DOCS = jobs.ROOT / "docs"
PAGES = sorted(DOCS.glob("*.md"))
PROSE = [jobs.ROOT / "README.md", jobs.ROOT / "CHANGELOG.md", *PAGES]
CODE_FOLDERS = ("benchmarks", "env", "examples", "sbatch", "tests", "toolkit")
CODE_SUFFIXES = (".def", ".py", ".sbatch", ".sh", ".yaml")
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def outside_code_blocks(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text())


def code_blocks(page: Path, language: str) -> list[str]:
    return [code for name, code in CODE_BLOCK.findall(page.read_text()) if name == language]


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.*)", outside_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link: str, page: Path) -> bool:
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_manual_has_at_most_24_pages():
    assert len(PAGES) <= 24


def test_the_readme_lists_every_page():
    readme = (jobs.ROOT / "README.md").read_text()
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PROSE, ids=lambda page: page.name)
def test_each_link_of_a_page_resolves(page):
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", outside_code_blocks(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_each_page_that_the_code_names_exists():
    """Comments and messages give a page's path. The config's docstrings link from its page."""
    named = re.compile(r"(?:\bdocs/|\]\()([\w-]+\.md(?:#[\w-]+)?)")
    links = [
        (path, link)
        for folder in CODE_FOLDERS
        for path in (jobs.ROOT / folder).rglob("*")
        if path.suffix in CODE_SUFFIXES
        for link in named.findall(path.read_text())
    ]
    assert links
    origin = DOCS / "configuration.md"
    assert [(path, link) for path, link in links if not resolves(link, origin)] == []


def test_each_example_in_extending_is_part_of_a_shipped_file():
    shipped = [path.read_text() for path in (jobs.ROOT / "examples").rglob("*.py")]
    blocks = code_blocks(DOCS / "extending.md", "python")
    assert blocks
    assert [code for code in blocks if not any(code in text for text in shipped)] == []


@pytest.mark.parametrize("name", ["extending.md", "performance.md"])
def test_the_commands_name_only_files_that_we_ship(name):
    commands = "".join(code_blocks(DOCS / name, "sh"))
    paths = re.findall(r"[\w-]+/[\w/*.-]+\.(?:csv|jsonl|py|sh|yaml)\b", commands)
    assert paths
    assert [path for path in paths if not (jobs.ROOT / path).exists()] == []
