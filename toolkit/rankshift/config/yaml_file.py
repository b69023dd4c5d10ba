"""YAML as people mean it, with limits on what a file can make us hold."""

import itertools
import math
import re
from pathlib import Path
from typing import Any

import yaml

from rankshift.config import yaml_traps
from rankshift.errors import InputError

_MAX_BYTES = 2**20
_MAX_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?(0|[1-9][\d_]*)$")
_FLOAT = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)$")


def _without_numbers_and_dates(rules: list[Any]) -> list[Any]:
    return [rule for rule in rules if not rule[0].endswith((":int", ":float", ":timestamp"))]


class _Loader(yaml.SafeLoader):
    """Reads `2e-5` as a number, and `12:00:00`, `007` and dates as text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: _without_numbers_and_dates(rules)
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                problem = f"{key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Writes YAML, and also quotes the text that only `_Loader` would take for a number."""

    # Any other control character is written by its number, which no one mistakes for LaTeX.
    ESCAPE_REPLACEMENTS = {"\n": "n", '"': '"', "\\": "\\"}  # type: ignore[misc]  # noqa: RUF012


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(_TAG + "int", _INTEGER, list("-+0123456789"))
    _side.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def dump(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def as_override(value: Any) -> str:
    """Write a value on one line, as it would stand after `key=`."""
    in_a_list = yaml.dump(
        [value], Dumper=_Dumper, default_flow_style=True, allow_unicode=True, width=math.inf
    )
    return " ".join(in_a_list.split())[1:-1]


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if len(text) > _MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, which no config is. Is it the right file?")
    values = parse(text, str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys and values, one `key: value` a line.")
    return values


def parse_value(text: str, dotted_key: str) -> Any:
    """Parse an override's value. On a command line, `#` begins no comment."""
    if "#" in text and not text.lstrip().startswith(("'", '"', "[", "{")):
        return text
    return parse(text, f"the value of {dotted_key}", dotted_key)


def parse(text: str | bytes, origin: str, dotted_key: str = "") -> Any:
    try:
        # Aliases are still shared at this stage, so nothing large has been built yet.
        tree = yaml.compose(text, _Loader)
        if _values_in(tree, {}) > _MAX_VALUES:
            raise InputError(f"{origin} expands to over {_MAX_VALUES:,} values.")
        yaml_traps.check(tree, origin, dotted_key)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Put text with backslashes in single quotes." if "escape" in str(error) else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not a text file in UTF-8.") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply, or contains itself.") from None


def _values_in(node: yaml.Node | None, known: dict[int, int]) -> int:
    """Count the values that a node has once its aliases are expanded."""
    if not isinstance(node, yaml.CollectionNode):
        return 1
    if id(node) not in known:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = list(itertools.chain.from_iterable(node.value))
        known[id(node)] = 1 + sum(_values_in(child, known) for child in children)
    return known[id(node)]
