"""Reads a config from YAML and overrides, and turns each mistake into one message."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_origin

from pydantic import ValidationError

from rankshift.config import FORM, Config, dotted_keys, sections, yaml_file
from rankshift.config.base import Section
from rankshift.config.inputs import EvalSet, RewardConfig
from rankshift.errors import InputError, did_you_mean

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
Schema = TypeVar("Schema", bound=Section)

# Settings that are mappings with keys of the user's choice.
_OPEN_KEYS = ("model.chat_template_kwargs.", "rollout.engine_args.", "slurm.env.", "eval.sets.")


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Build a config from a YAML file, a mapping or another config, and `key=value` overrides."""
    if isinstance(source, Config):
        # What was left at its default stays open to a site's profile.
        values = source.model_dump() | {"slurm": source.slurm.model_dump(exclude_unset=True)}
    elif isinstance(source, Mapping):
        values = copy.deepcopy(dict(source))
    else:
        values = yaml_file.read(Path(source))
    return validate(Config, values, overrides)


def validate(schema: type[Schema], values: dict[str, Any], overrides: Iterable[str]) -> Schema:
    for override in overrides:
        _apply(schema, override, values)
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise InputError(_explain(schema, error)) from None


def dump_config(config: Config) -> str:
    return yaml_file.dump(config.model_dump())


def _apply(schema: type[Section], override: str, values: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f'"{override}" is not an override. Write key=value, as in steps=10.')
    check_key(schema, key)
    set_key(values, key, yaml_file.parse(text, f"the value of {key}"))


def check_key(schema: type[Section], key: str) -> None:
    known = key.startswith(_OPEN_KEYS) and ".".join(key.split(".")[:2]) in dotted_keys(schema)
    if not known and key not in dotted_keys(schema) and key not in sections(schema):
        raise InputError(_unknown(schema, key))


def set_key(values: dict[str, Any], dotted_key: str, value: Any) -> None:
    """A mapping is merged into the one that is there."""
    *outer, key = dotted_key.split(".")
    for name in outer:
        values[name] = dict(values[name]) if isinstance(values.get(name), dict) else {}
        values = values[name]
    is_merge = isinstance(value, dict) and isinstance(values.get(key), dict)
    values[key] = values[key] | value if is_merge else value


def _unknown(schema: type[Section], key: str) -> str:
    keys = dotted_keys(schema)
    if key in keys and "." in key:
        section, name = key.split(".")
        return f"unknown key {key}. In a file, write {name} inside the section {section}."
    # A right name in the wrong section is the likelier mistake.
    moved = [known for known in keys if known.split(".")[-1] == key.split(".")[-1]]
    hint = f" Did you mean {moved[0]}?" if moved else did_you_mean(key, [*keys, *sections(schema)])
    return f"unknown key {key}.{hint or ' The docs list the keys.'}"


def _explain(schema: type[Section], error: ValidationError) -> str:
    def key_of(location: tuple[int | str, ...]) -> str:
        location = tuple(part for part in location if not str(part).startswith(FORM))
        is_in_list = len(location) > 2 and isinstance(location[1], int)
        field = schema.model_fields.get(str(location[0])) if location else None
        has_keys = field and (
            location[0] in sections(schema) or get_origin(field.annotation) is dict
        )
        depth = 4 if location[:2] == ("eval", "sets") else 3 if is_in_list else 1 + bool(has_keys)
        return ".".join(map(str, location[:depth]))

    # A misspelt key also makes the right one missing, so unknown keys come first.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first, key = problems[0], key_of(problems[0]["loc"])
    match first["type"]:
        case "extra_forbidden" if key.startswith("rewards."):
            return f"unknown key {key}. A reward has {', '.join(RewardConfig.model_fields)}."
        case "extra_forbidden" if key.startswith("eval.sets."):
            return f"unknown key {key}. A set has {', '.join(EvalSet.model_fields)}."
        case "extra_forbidden":
            return _unknown(schema, key)
        case "missing":
            return f"{key} is required."
        case "value_error":
            return f"{key}: {first['ctx']['error']}.".removeprefix(": ")
        case "model_type" if section := sections(schema).get(key):
            return f"{key} is a section, with the keys {', '.join(section.model_fields)}."
    allowed = [
        p["msg"].removeprefix("Input should be ") for p in problems if key_of(p["loc"]) == key
    ]
    verb = "It should be " if first["msg"].startswith("Input should be ") else ""
    return f"{key} is {first['input']!r:.80}. {verb}{' or '.join(dict.fromkeys(allowed))}."
