"""Settings that take free values, any of which may be a token or a password.

What others may read gets their names only. `{from_env: NAME}` keeps a value out of every file.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from typing import Any

from rankshift import printing
from rankshift.config import Config, sections
from rankshift.config.base import Section
from rankshift.config.inputs import RewardConfig
from rankshift.config.rules import PRIVATE
from rankshift.config.settings import Setting, put, settings_of
from rankshift.errors import InputError

HIDDEN = "(hidden)"
_OPTION = re.compile(r"--[a-z][a-z-]*(=|$)")


def _private_names() -> set[str]:
    schemas: list[type[Section]] = [*sections().values(), RewardConfig]
    names = set()
    for schema in schemas:
        for name, field in schema.model_fields.items():
            if PRIVATE in field.metadata:
                names.add(name)
    return names


PRIVATE_NAMES = _private_names()
"""The last part of each private key, such as `env`."""


def private_settings(config: Config) -> list[Setting]:
    return [setting for setting in settings_of(config) if PRIVATE in setting.field.metadata]


def public_values(config: Config) -> dict[str, Any]:
    """Return the config's mapping for a manifest, report or tracker. It still loads as a config."""
    values = config.model_dump()
    for setting in private_settings(config):
        put(values, setting.path, names_only(setting.value))
    return values


def names_only(values: dict[str, Any] | list[str]) -> Any:
    if isinstance(values, list):
        return [_option_name(word) for word in values]
    return {name: value if _is_no_secret(value) else HIDDEN for name, value in values.items()}


def label(dotted_key: str, value: Any) -> Any:
    """Make a value of a sweep's grid fit for a folder's name and a table.

    Text inside a private setting gives way to a short hash. A key that names one entry, such as
    `tools.environment_args.game`, is what the sweep compares, and so keeps its values.
    """
    if dotted_key.rpartition(".")[2] in PRIVATE_NAMES:
        return _with_text_hashed(value)
    if isinstance(value, dict):
        return {name: label(str(name), each) for name, each in value.items()}
    if isinstance(value, list):
        return [label(dotted_key, each) for each in value]
    return value


def _with_text_hashed(value: Any) -> Any:
    if isinstance(value, dict) and not _variable_of(value):
        return {name: _with_text_hashed(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_text_hashed(each) for each in value]
    if isinstance(value, str):
        return f"(hidden {hashlib.sha256(value.encode()).hexdigest()[:8]})"
    return value


def _is_no_secret(value: Any) -> bool:
    return value is None or isinstance(value, bool) or _variable_of(value) is not None


def _option_name(word: str) -> str:
    option = _OPTION.match(word)
    if not option:
        return HIDDEN
    return option[0] + HIDDEN if option[1] else word


def _variable_of(value: Any) -> str | None:
    if isinstance(value, dict) and value.keys() == {"from_env"}:
        return str(value["from_env"])
    return None


def with_variables(config: Config) -> Config:
    """Fill in each `{from_env: NAME}`. A job works with the result, and never stores it.

    A task takes those of slurm.env itself, and a replay runs nothing that could use one.
    """
    keep_secrets(config)
    # A job will have the variables of slurm.env, although the process that submits it does not.
    variables = dict(os.environ)
    for name, value in config.slurm.env.items():
        variables[name] = value if isinstance(value, str) else os.getenv(value["from_env"], "")
    values = config.model_dump()
    for setting in private_settings(config):
        if setting.key != "slurm.env" and not config.rollout.replay_from:
            put(values, setting.path, _filled(setting.key, setting.value, variables))
    if values == config.model_dump():
        return config
    return Config.model_validate(values)


def keep_secrets(config: Config) -> None:
    """Leave the private values out of this process's warnings and errors from now on."""
    for setting in private_settings(config):
        for key, text in _texts(setting.key, setting.value):
            printing.keep_secret(key, text)


def _filled(key: str, value: Any, variables: dict[str, str]) -> Any:
    name = _variable_of(value)
    if name:
        if name not in variables:
            raise InputError(f"{key} comes from the variable {name}, which is not set. Export it.")
        return variables[name]
    if isinstance(value, dict):
        return {name: _filled(f"{key}.{name}", each, variables) for name, each in value.items()}
    if isinstance(value, list):
        return [_filled(key, each, variables) for each in value]
    return value


def _texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield each piece of text inside a private value, with the key that it stands under."""
    variable = _variable_of(value)
    if variable:
        yield key, os.environ.get(variable, "")
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from _texts(f"{key}.{name}", each)
    elif isinstance(value, list):
        for each in value:
            yield from _texts(key, each)
    elif isinstance(value, str):
        option = _OPTION.match(value)
        yield key, value[option.end() :] if option else value
