"""Refuses what is valid YAML, and yet most likely not what its writer meant."""

import re

import yaml

from rankshift.errors import InputError

_PROSE = {"system_prompt", "prompt_template"}
# The values under these keys go to the user's own code, so no schema knows their types.
_UNTYPED = {"args", "environment_args", "chat_template_kwargs"}
# A backslash that is not itself escaped, before a control character's letter or a LaTeX command.
_LATEX = re.compile(
    r"(?<!\\)(?:\\\\)*(\\(?:[abefv][A-Za-z]*|text[a-z]*|right[a-z]*"
    r"|(?:times|theta|tfrac|tan|tau|rho|rangle|rfloor|rceil|neq|nabla)\b))"
)
_YES = ("yes", "on")
_NO = ("no", "off")
_LIKE_A_VERSION = re.compile(r"\d+\.\d+0")
_ANY_COMMENT = re.compile(r" #|[ \t]+#\S")
_ODD_COMMENT = re.compile(r"[ \t]+#\S")


def check(node: yaml.Node | None, origin: str, dotted_key: str) -> None:
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            check(value, origin, f"{dotted_key}.{key.value}".lstrip("."))
    elif isinstance(node, yaml.SequenceNode):
        for entry in node.value:
            check(entry, origin, dotted_key)
    elif isinstance(node, yaml.ScalarNode):
        trap = _trap(node, dotted_key)
        if trap:
            raise InputError(f"{origin}, line {node.start_mark.line + 1}: {trap}")


def _trap(node: yaml.ScalarNode, key: str) -> str | None:
    source = str(node.start_mark.buffer)
    start = node.start_mark.pointer or 0
    end = node.end_mark.pointer or 0
    if node.style == '"':
        command = _LATEX.search(source, start, end)
        if command:
            return (
                f"between double quotes, the {command[1]} of {key} begins with a control "
                "character. Use single quotes."
            )
    if node.style:
        return None
    names = set(key.split("."))
    comment = _ANY_COMMENT if names & _PROSE else _ODD_COMMENT
    if names & (_PROSE | _UNTYPED) and comment.match(source, end):
        return (
            f"{key} would be cut at its #. Put the text in single quotes, or begin a comment "
            "with two spaces, a # and a space."
        )
    meaning = _other_meaning(node.value) if names & _UNTYPED else None
    if meaning:
        return f"{key} is {node.value}. For that text write '{node.value}', and else {meaning}."
    return None


def _other_meaning(text: str) -> str | None:
    if text.lower() in (*_YES, *_NO):
        return "true" if text.lower() in _YES else "false"
    if _LIKE_A_VERSION.fullmatch(text):
        return str(float(text))
    return None
