"""Turns each mistake in a config into one message, which names its key."""

import re
from typing import get_origin

from pydantic import ValidationError

from rankshift.config import dotted_keys, sections
from rankshift.config.agents import AgentConfig
from rankshift.config.base import Section
from rankshift.config.inputs import FORM, EvalSet, RewardConfig, ToolsConfig, TrainingSet
from rankshift.config.private import PRIVATE_NAMES
from rankshift.errors import did_you_mean

_SHOULD_BE = "Input should be "
# What may stand at a place in a config that is no section of it.
_ENTRIES: dict[str, tuple[str, type[Section]]] = {
    r"data\.sets\.[^.]+": ("A set", TrainingSet),
    r"eval\.sets\.[^.]+": ("A set", EvalSet),
    r"(\w+\.sets\.[^.]+\.)?rewards\.\d+": ("A reward", RewardConfig),
    r"\w+\.sets\.[^.]+\.tools": ("The section", ToolsConfig),
    r"\w+\.sets\.[^.]+\.agent": ("The section", AgentConfig),
}


def unknown_key(schema: type[Section], key: str) -> str:
    """Say that a key is unknown, and which one may be meant."""
    keys = dotted_keys(schema)
    if key in keys and "." in key:
        section, name = key.split(".")
        return f"unknown key {key}. In a file, write {name} inside the section {section}."
    # A right name in the wrong section is the likelier mistake.
    moved = [known for known in keys if known.split(".")[-1] == key.split(".")[-1]]
    hint = f" Did you mean {moved[0]}?" if moved else did_you_mean(key, [*keys, *sections(schema)])
    return f"unknown key {key}.{hint or ' The docs list the keys.'}"


def explain(schema: type[Section], error: ValidationError) -> str:
    """Describe the first of the problems that pydantic has found."""
    # A misspelt key also makes the right one missing, so unknown keys come first.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first = problems[0]
    key = _key_at(schema, first["loc"])
    match first["type"]:
        case "extra_forbidden":
            for place, (noun, entry) in _ENTRIES.items():
                if re.fullmatch(place, key.rpartition(".")[0]):
                    return f"unknown key {key}. {noun} has {', '.join(entry.model_fields)}."
            return unknown_key(schema, key)
        case "missing":
            return f"{key} is required."
        case "value_error":
            return f"{key}: {first['ctx']['error']}.".removeprefix(": ")
        case "model_type" if key in sections(schema):
            section = sections(schema)[key]
            return f"{key} is a section, with the keys {', '.join(section.model_fields)}."
    # A union gives one problem for each of its types.
    allowed = []
    for problem in problems:
        text = problem["msg"].removeprefix(_SHOULD_BE)
        if _key_at(schema, problem["loc"]) == key and text not in allowed:
            allowed.append(text)
    verb = "It should be " if first["msg"].startswith(_SHOULD_BE) else ""
    shown = f"{first['input']!r:.80}"
    if PRIVATE_NAMES.intersection(first["loc"]):
        shown = "not valid"
    return f"{key} is {shown}. {verb}{' or '.join(allowed)}."


def _key_at(schema: type[Section], location: tuple[int | str, ...]) -> str:
    """Turn one of pydantic's locations into a dotted key, without the names of a union's types."""
    parts = [part for part in location if not str(part).startswith(FORM)]
    if parts[1:2] == ["sets"] and len(parts) > 3:
        own = ".".join(map(str, parts[:3]))
        return f"{own}.{_key_at(schema, tuple(parts[3:]))}"
    if parts[1:2] == ["sets"] or (len(parts) > 2 and isinstance(parts[1], int)):
        depth = 3
    elif parts and _has_keys(schema, str(parts[0])):
        depth = 2
    else:
        depth = 1
    return ".".join(map(str, parts[:depth]))


def _has_keys(schema: type[Section], name: str) -> bool:
    field = schema.model_fields.get(name)
    if field is None:
        return False
    return name in sections(schema) or get_origin(field.annotation) is dict
