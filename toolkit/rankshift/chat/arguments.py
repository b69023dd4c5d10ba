"""Reads the arguments of a tool call. Each reader takes linear time, and raises for bad text."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

UNREADABLE = (ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError)
"""What Python's readers of JSON and of Python raise for a text that a model can write."""

# Python reads JSON that is too deep for pickle, which carries a call to its tool.
_MOST_LEVELS = 100
_JSON_WORDS = {"true": True, "false": False, "null": None}
_GEMMA_QUOTE = '<|"|>'
_BARE_KEY = re.compile(r"(?<=[{,])\s*+([^\s{}\[\],:\"][^{}\[\],:\"]*+):")


class Untyped(str):
    """A value that was written without quotes. Only its tool's schema says whether it is text."""


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument stands between tags, as in `<parameter=city>Paris</parameter>`."""

    opening: str
    """A pattern with the group `key`. Where it has `is_text`, that marks a string."""
    closing: str
    padding: str = ""
    """What the format puts on each side of a value. Any other white space is the value's own."""

    def __call__(self, text: str) -> dict[str, Any]:
        opening = re.compile(r"\s*+" + self.opening)
        arguments: dict[str, Any] = {}
        position = 0
        while True:
            found = opening.match(text, position)
            if not found:
                break
            end = text.index(self.closing, found.end())
            value = text[found.end() : end].removeprefix(self.padding).removesuffix(self.padding)
            if re.search(self.opening, value):
                raise ValueError("an argument is not closed before the next one")
            arguments[found["key"]] = value if found.groupdict().get("is_text") else Untyped(value)
            position = end + len(self.closing)
        if text[position:].strip():
            raise ValueError("there is text that belongs to no argument")
        return arguments


def read_gemma(text: str) -> Any:
    """Read Gemma 4's JSON, which has bare keys, and a token of its own for a quotation mark."""
    pieces = text.split(_GEMMA_QUOTE)
    if len(pieces) % 2 == 0:
        raise ValueError("a string has no end")
    pieces[0::2] = [_BARE_KEY.sub(r'"\1":', piece) for piece in pieces[0::2]]
    pieces[1::2] = [json.dumps(piece) for piece in pieces[1::2]]
    return json.loads("".join(pieces))


def read_python_calls(text: str) -> Iterator[dict[str, Any] | None]:
    """Read calls with keywords, one on each line or in a list. Nothing is evaluated."""
    for statement in ast.parse(text.strip()).body:
        node = statement.value if isinstance(statement, ast.Expr) else statement
        calls = node.elts if isinstance(node, ast.List) else [node]
        for each in calls:
            try:
                yield _python_call(each)
            except UNREADABLE:
                yield None


def _python_call(node: ast.AST) -> dict[str, Any]:
    if not isinstance(node, ast.Call) or node.args:
        raise ValueError("it is no call with keywords only")
    if not all(keyword.arg for keyword in node.keywords):
        raise ValueError("it unpacks a mapping")
    arguments = {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    return {"name": ast.unparse(node.func), "arguments": arguments}


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _literal(node: ast.expr) -> Any:
    """Read a value in Python's spelling or in JSON's. It must be one that JSON can hold."""
    value = ast.literal_eval(_JsonWords().visit(node))
    return json.loads(json.dumps(value))


def is_too_deep(value: Any, levels: int = _MOST_LEVELS) -> bool:
    """Whether lists and mappings are nested in a value to more than so many levels."""
    if not isinstance(value, list | dict):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_too_deep(child, levels - 1) for child in children)


def with_types(arguments: dict[str, Any], tool: dict[str, Any]) -> dict[str, Any]:
    """Give each untyped value the type that this tool's JSON schema asks for."""
    properties = tool.get("parameters", {}).get("properties", {})
    typed = dict(arguments)
    for key, value in arguments.items():
        if isinstance(value, Untyped):
            typed[key] = _with_type(str(value), properties.get(key, {}))
    return typed


def _types_in(schema: Any) -> set[str]:
    """Return the types that a JSON schema allows.

    transformers writes `str | None` with `nullable`, and pydantic with `anyOf`.
    """
    if not isinstance(schema, dict):
        return set()
    given = schema.get("type", [])
    types = {given} if isinstance(given, str) else set(given)
    if schema.get("nullable"):
        types.add("null")
    for choice in schema.get("anyOf") or schema.get("oneOf") or ():
        types |= _types_in(choice)
    return types


def _with_type(text: str, schema: Any) -> Any:
    types = _types_in(schema)
    if types - {"null"} == {"string"}:
        is_none = "null" in types and text in ("None", "null")
        return None if is_none else text
    with suppress(*UNREADABLE):
        return json.loads(text)
    with suppress(*UNREADABLE):
        return _literal(ast.parse(text.strip(), mode="eval").body)
    return text
