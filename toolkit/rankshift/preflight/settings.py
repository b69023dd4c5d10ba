"""The one check that each setting is obeyed or refused, by what its key says about itself."""

from functools import reduce
from operator import getitem
from typing import Any

from rankshift.config import Config, yaml_file
from rankshift.config.private import HIDDEN, private_settings, public_values
from rankshift.config.rules import OnResume, Scope
from rankshift.config.settings import Setting, settings_of, why_idle, without_idle_settings
from rankshift.errors import InputError
from rankshift.preflight import replay


def check_settings(config: Config, earlier: Config | None) -> None:
    """Refuse a setting that would not be obeyed. `earlier` is the config of the run to resume."""
    if earlier:
        _check_resume(
            replay.without_sampler_settings(config), replay.without_sampler_settings(earlier)
        )
    elif config.rollout.replay_from:
        _check_replay(config)
    else:
        for setting in settings_of(config):
            _check_has_effect(setting, config)
    if not config.rollout.replay_from:
        _check_none_is_hidden(config)


class _Comparison:
    """Compares a config with a stored run's, whose private values may be hidden from this user."""

    def __init__(self, config: Config, stored: Config) -> None:
        self._ours = config.model_dump()
        self._ours_in_public = public_values(config)
        self._theirs = stored.model_dump()
        self._theirs_in_public = public_values(stored)

    def is_same(self, setting: Setting) -> bool:
        theirs = _value(self._theirs, setting)
        return theirs in (_value(self._ours, setting), _value(self._ours_in_public, setting))

    def describe(self, setting: Setting) -> str:
        ours = yaml_file.as_override(_value(self._ours_in_public, setting))
        theirs = yaml_file.as_override(_value(self._theirs_in_public, setting))
        if ours == theirs:
            return f"with other values in {setting.key}"
        return f"with {setting.key}={theirs}, and this config has {ours}"


def _value(values: dict[str, Any], setting: Setting) -> Any:
    """Look up a setting's value. For a key inside a reward or a set, that is the whole list."""
    return reduce(getitem, setting.schema_key.split("."), values)


def _check_has_effect(setting: Setting, config: Config) -> None:
    # The config.yaml of an older run names every key, with the defaults of its time.
    if setting.is_default or setting.is_former_default or setting.field.is_required():
        return
    reason = why_idle(setting, config)
    if reason:
        raise InputError(f"{setting.key} has no effect {reason}. Leave it out.")


def _check_resume(config: Config, earlier: Config) -> None:
    comparison = _Comparison(config, earlier)
    # A released version took settings that have no effect. Such a run may keep or drop them.
    tidied = _Comparison(config, Config.model_validate(without_idle_settings(earlier)))
    for setting in settings_of(config):
        if comparison.is_same(setting) or tidied.is_same(setting):
            continue
        rule = setting.rule
        held = f"{config.output} holds a run {comparison.describe(setting)}."
        if rule.on_resume is OnResume.FIXED or (config.eval.only and rule.scope is Scope.HELD_OUT):
            raise InputError(f"{held} A resume cannot change that. Choose another output.")
        if rule.on_resume is OnResume.ROUNDING and config.reproducible:
            raise InputError(f"{held} That would change its bits.")
        if config.rollout.replay_from and not (rule.scope.counts_in_replay or setting.is_default):
            raise InputError(_no_sampling(setting))
        _check_has_effect(setting, config)


def _check_replay(config: Config) -> None:
    source = replay.source_of(config)
    if config.is_supervised or source.read_config().is_supervised:
        raise InputError("rollout.replay_from: a run under train.loss=sft has no replay.")
    comparison = _Comparison(config, source.read_config())
    for setting in settings_of(config):
        rule = setting.rule
        if rule.scope.counts_in_replay or config.eval.only:
            _check_has_effect(setting, config)
        elif setting.is_default and not rule.describes_samples:
            continue
        elif rule.scope is Scope.HELD_OUT:
            raise InputError(f"{_no_sampling(setting)} The override eval=null does that.")
        elif not comparison.is_same(setting):
            raise InputError(
                f"{source.root} was sampled {comparison.describe(setting)}. A replay takes the "
                "samples and their scores as they are, so set the same."
            )


def _no_sampling(setting: Setting) -> str:
    return f"{setting.key} has no effect in a replay, which samples nothing. Leave it out."


def _check_none_is_hidden(config: Config) -> None:
    for setting in private_settings(config):
        values = setting.value.values() if isinstance(setting.value, dict) else setting.value
        if any(str(value).endswith(HIDDEN) for value in values):
            raise InputError(
                f"{setting.key} has a value that only the run's owner can read. Give your own."
            )
