"""A config as a flat list of settings, each with what its key says about itself."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pydantic.fields import FieldInfo

from rankshift.config import Config, dotted_keys, sections
from rankshift.config.base import Section
from rankshift.config.inputs import DataSet
from rankshift.config.rules import FormerDefault, Need, Rule
from rankshift.config.supervised import is_only_for_rl

Path = tuple[str | int, ...]
OF_ANY_SET = ("tools.", "agent.", "rollout.episode")
"""The beginnings of the keys that any set may take up, a held-out one too."""


def field_of(key: str) -> FieldInfo:
    section, _, name = key.rpartition(".")
    schema = sections()[section] if section else Config
    return schema.model_fields[name]


def rule_of(key: str) -> Rule:
    for mark in field_of(key).metadata:
        if isinstance(mark, Rule):
            return mark
    raise TypeError(f"{key} does not say where it counts. Give its field a Rule.")


def need_of(field: FieldInfo) -> Need | None:
    return next((mark for mark in field.metadata if isinstance(mark, Need)), None)


@cache
def former_defaults() -> dict[str, Any]:
    """Return the first default of each key whose default has changed."""
    found = {}
    for key in dotted_keys():
        for mark in field_of(key).metadata:
            if isinstance(mark, FormerDefault):
                found[key] = mark.value
    return found


@dataclass(frozen=True)
class Setting:
    """One key of a config, with its value."""

    path: Path
    """The setting's place in the config's mapping, as ("rewards", 0, "args")."""
    schema_key: str
    """The dotted key that has its rule, such as `rewards`."""
    value: Any
    field: FieldInfo
    rule: Rule
    owners: tuple[Section, ...]
    """What its `Need` tests, of which one must meet it: the sets' views, or a reward."""

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def default(self) -> Any:
        return self.field.get_default(call_default_factory=True)

    @property
    def is_default(self) -> bool:
        return not self.field.is_required() and self.value == self.default

    @property
    def is_former_default(self) -> bool:
        return self.key in former_defaults() and self.value == former_defaults()[self.key]

    @property
    def unmet_need(self) -> Need | None:
        need = need_of(self.field)
        if need and not any(map(need.is_met, self.owners)):
            return need
        return None


def settings_of(config: Config) -> Iterator[Setting]:
    """Yield every setting. Those of a reward or a set follow their list, and share its rule."""
    views = config.views
    trained = tuple(config.training_sets.values()) or (config,)
    for key in dotted_keys():
        path = tuple(key.split("."))
        owners = tuple(views.values()) if key.startswith(OF_ANY_SET) else trained
        setting = Setting(path, key, config.get(key), field_of(key), rule_of(key), owners)
        yield setting
        yield from _settings_inside(setting, views)


def _settings_inside(outer: Setting, views: dict[str, Config]) -> Iterator[Setting]:
    """Yield the settings of each reward or set in a value, or those that a set's section names."""
    inside = []
    for place, entry in _entries(outer.value):
        path = (*outer.path, place)
        owner = _view_at(path, views) if isinstance(entry, DataSet) else entry
        inside += [_inner(outer, path, entry, name, owner) for name, _ in entry]
    if isinstance(outer.value, Section):
        view = _view_at(outer.path, views)
        for name in sorted(outer.value.model_fields_set):
            inside.append(_inner(outer, outer.path, outer.value, name, view))
    for setting in inside:
        yield setting
        yield from _settings_inside(setting, views)


def _view_at(path: Path, views: dict[str, Config]) -> Config:
    """Return the view of the set that a path leads into. An evaluation has none for training."""
    return views.get(".".join(map(str, path[:3]))) or next(iter(views.values()))


def _inner(outer: Setting, path: Path, section: Section, name: str, owner: Section) -> Setting:
    field = type(section).model_fields[name]
    value = getattr(section, name)
    return replace(outer, path=(*path, name), value=value, field=field, owners=(owner,))


def _entries(value: Any) -> list[tuple[str | int, Section]]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return []
    return [(place, entry) for place, entry in value.items() if isinstance(entry, Section)]


def why_idle(setting: Setting, config: Config) -> str | None:
    """Say what keeps a setting from having an effect, as the end of a sentence."""
    if config.eval.only and not setting.rule.scope.counts_in_evaluation:
        return "in an evaluation, which trains nothing"
    if config.is_supervised and is_only_for_rl(setting.path):
        return "under train.loss=sft, which samples nothing"
    need = setting.unmet_need
    if need:
        return f"without {need.text}"
    return None


def put(values: Any, path: Path, value: Any) -> None:
    """Set a value in a config's mapping."""
    for part in path[:-1]:
        values = values[part]
    values[path[-1]] = value


def without_idle_settings(config: Config) -> dict[str, Any]:
    """Return the config's mapping, with a default in place of each value that has no effect."""
    values = config.model_dump()
    # A set's own settings come before the whole list, which may be emptied.
    for setting in reversed(list(settings_of(config))):
        if why_idle(setting, config) and not setting.field.is_required():
            put(values, setting.path, setting.default)
    return values
