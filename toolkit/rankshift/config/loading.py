"""Reads a config from YAML and overrides."""

import copy
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_origin

from pydantic import ValidationError

from rankshift.config import Config, dotted_keys, mistakes, sections, yaml_file
from rankshift.config.base import Section
from rankshift.config.settings import OF_ANY_SET, Setting, former_defaults, settings_of
from rankshift.config.supervised import is_only_for_rl
from rankshift.errors import InputError

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
Schema = TypeVar("Schema", bound=Section)
Changes = dict[str, list[int]]
"""For each key, the places in a list of changes at which it is set."""
# A change that sets the first key of a pair takes the base's second one away.
_ALTERNATIVES = (
    ("steps", "epochs"),
    ("epochs", "steps"),
    ("data.path", "data.sets"),
    ("data.sets", "data.path"),
)


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Build a config from a YAML file, a mapping or another config, and `key=value` overrides."""
    if isinstance(source, Config):
        values = written_values(source)
    elif isinstance(source, Mapping):
        values = dict(source)
    else:
        values = yaml_file.read(Path(source))
    return load_changed(values, [_read_override(Config, override) for override in overrides])


def written_values(config: Config) -> dict[str, Any]:
    """Return a config's mapping, without what a site's profile or an older run may yet fill in."""
    values = config.model_dump() | {"slurm": config.slurm.model_dump(exclude_unset=True)}
    for key in filter(config.leaves_out, former_defaults()):
        _delete_key(values, key)
    return values


def load_changed(base: dict[str, Any], new_values: Iterable[tuple[str, Any]]) -> Config:
    """Build a config from a mapping and its changes: overrides, or the values of a sweep's cell.

    A change that turns something off takes the base's settings for that thing along. So
    `rollout.engine=torch` also ends the file's `rollout.engine_args`.
    """
    changed = copy.deepcopy(base)
    changes: Changes = {}
    for number, (key, value) in enumerate(new_values):
        set_key(changed, key, copy.deepcopy(value))
        for name in _keys_in(key, value):
            changes.setdefault(name, []).append(number)
    for one, other in _ALTERNATIVES:
        if one in changes and other not in changes and _is_set(changed, one):
            _delete_key(changed, other)
    while True:
        config = validate(Config, changed, ())
        ended = [each.key for each in settings_of(config) if _is_ended(each, config, changes)]
        if not ended:
            return config
        for key in ended:
            _delete_key(changed, key)
            # As the last change of all, it may in turn end others.
            changes.setdefault(key, []).append(sys.maxsize)


def _keys_in(dotted_key: str, value: Any) -> list[str]:
    """List the config's own keys that a change names, without what lies inside their values."""
    if dotted_key in sections() and isinstance(value, dict):
        return [f"{dotted_key}.{name}" for name in value]
    return [".".join(dotted_key.split(".")[:2])]


def _is_ended(setting: Setting, config: Config, changes: Changes) -> bool:
    """Whether the changes have turned off the thing that this setting is for."""
    if setting.is_default or setting.field.is_required() or setting.key != setting.schema_key:
        return False
    need = setting.unmet_need
    switches = list(need.switches) if need else []
    if need and setting.key.startswith(OF_ANY_SET):
        switches += ["data.sets", "eval.sets"]
    if config.eval.only and not setting.rule.scope.counts_in_evaluation:
        switches.append("eval.only")
    if config.is_supervised and setting.key == setting.schema_key and is_only_for_rl(setting.path):
        switches.append("train.loss")
    switched = [changes[switch] for switch in switches if switch in changes]
    if setting.key not in changes:
        return bool(switched)
    # One that a change has set ends only with a switch that was set by then, and again later.
    set_at = changes[setting.key][-1]
    return any(numbers[0] <= set_at < numbers[-1] for numbers in switched)


def validate(schema: type[Schema], values: dict[str, Any], overrides: Iterable[str]) -> Schema:
    """Apply the overrides to `values` in place, and build the schema from them."""
    for override in overrides:
        key, value = _read_override(schema, override)
        set_key(values, key, value)
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise InputError(mistakes.explain(schema, error)) from None


def dump_config(config: Config) -> str:
    return yaml_file.dump(config.model_dump())


def _read_override(schema: type[Section], override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f'"{override}" is not an override. Write key=value, as in steps=10.')
    check_key(schema, key)
    return key, yaml_file.parse_value(text, key)


def check_key(schema: type[Section], key: str) -> None:
    if key in dotted_keys(schema) or key in sections(schema):
        return
    section, _, inner = key.partition(".")
    if section in sections(schema):
        field = sections(schema)[section].model_fields.get(inner.partition(".")[0])
        # A mapping has keys of the user's choice.
        if field and get_origin(field.annotation) is dict:
            return
    raise InputError(mistakes.unknown_key(schema, key))


def set_key(values: dict[str, Any], dotted_key: str, value: Any) -> None:
    """Set a key in a config's mapping. A mapping is merged into the one that is there."""
    *outer, key = dotted_key.split(".")
    for name in outer:
        values[name] = dict(values[name]) if isinstance(values.get(name), dict) else {}
        values = values[name]
    is_merge = isinstance(value, dict) and isinstance(values.get(key), dict)
    values[key] = values[key] | value if is_merge else value


def _is_set(values: dict[str, Any], dotted_key: str) -> bool:
    section, _, name = dotted_key.rpartition(".")
    owner = values[section] if section else values
    return isinstance(owner, dict) and bool(owner.get(name))


def _delete_key(values: dict[str, Any], dotted_key: str) -> None:
    section, _, name = dotted_key.rpartition(".")
    owner = values[section] if section else values
    owner.pop(name, None)
