"""A run keeps the defaults that it began with, also when a later release has changed them.

To change a default, give its key a `FormerDefault`. Each run and sweep stores what the defaults of
those keys were as it began. One that has stored none for a key began before that key's change.
"""

from typing import Any

from rankshift.config import Config
from rankshift.config.loading import load_changed, written_values
from rankshift.config.settings import Setting, field_of, former_defaults, settings_of, why_idle

Defaults = dict[str, Any]
"""A default for each key that has had more than one, by its dotted name."""


def current_defaults() -> Defaults:
    return {key: field_of(key).get_default(call_default_factory=True) for key in former_defaults()}


def stored_defaults(stored: dict[str, Any]) -> Defaults:
    """Read the defaults of a run or a sweep from the contents of manifest.json or sweep.json."""
    recorded = stored.get("defaults", {})
    return {key: recorded.get(key, former) for key, former in former_defaults().items()}


def changed_settings(config: Config, defaults: Defaults) -> list[Setting]:
    """List the settings that are left out, have an effect, and differ under these defaults."""
    found = []
    for setting in settings_of(config):
        if setting.key not in defaults or setting.value == defaults[setting.key]:
            continue
        if config.leaves_out(setting.key) and not why_idle(setting, config):
            found.append(setting)
    return found


def with_defaults(config: Config, defaults: Defaults) -> Config:
    """Return the config as it reads under these defaults. What its author has written stays."""
    changes = [(each.key, defaults[each.key]) for each in changed_settings(config, defaults)]
    if not changes:
        return config
    return load_changed(written_values(config), changes)
