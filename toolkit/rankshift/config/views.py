"""Each training and held-out set sees the config in its own way. That copy is the set's view.

Whatever reads a set's rows, plays its episodes or scores them is given its view, and knows
nothing of sets.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from rankshift.config.base import Section
from rankshift.config.inputs import DataSet, EvalSet

if TYPE_CHECKING:
    from rankshift.config import Config

T = TypeVar("T")

PLAYERS = (
    "tools.functions",
    "tools.environment",
    "rollout.episode",
    "agent.function",
    "agent.command",
)
"""The keys that choose the kind of episode. A set that names one takes none from the config."""
PROMPT_KEYS = (
    "tools",
    "agent",
    "rollout.episode",
    "data.system_prompt",
    "data.chat",
    "data.continue_final_message",
    "data.max_prompt_tokens",
)
"""The keys of a view on which the form of its prompts depends."""
TASK_KEYS = (*PROMPT_KEYS, "rewards")
"""The keys of a view on which its episodes and their scores depend."""


def set_key(name: str, is_held_out: bool) -> str:
    """Return the key of the config that defines a set. The set of a `path` has no name."""
    section = "eval" if is_held_out else "data"
    return f"{section}.sets.{name}" if name else f"{section}.path"


def training_views(config: "Config") -> dict[str, "Config"]:
    if config.eval.only:
        return {}
    if not config.data.sets:
        return {"": config}
    return {name: _view(config, own, {}, ("data",)) for name, own in config.data.sets.items()}


def held_out_views(config: "Config") -> dict[str, "Config"]:
    sets = dict(config.eval.sets)
    names_data = config.data.path or config.data.sets or sets
    # An evaluation that names no data takes the environment's or the agent's tasks.
    may_have_tasks = config.tools.environment or config.agent.function
    if config.eval.path or (config.eval.only and may_have_tasks and not names_data):
        sets = {"": EvalSet.model_construct(path=config.eval.path)} | sets
    views = {}
    for name, own in sets.items():
        shared = config.eval.model_dump(exclude_none=True, exclude={"sets"})
        if own.path != config.data.path:
            shared["subset"] = None
        views[name] = _view(config, own, shared, ("data", "rollout", "eval"))
    return views


def _view(
    config: "Config", own: DataSet, shared: dict[str, Any], sections: tuple[str, ...]
) -> "Config":
    """Make a copy in which a set's values replace those of the same names in these sections."""
    values = shared | {name: value for name, value in own if value is not None}
    values["path"] = own.path
    if own.prompt_column:
        values.setdefault("prompt_template", None)
    changes: dict[str, Any] = {"data.sets": {}}
    for section in sections:
        names = values.keys() & vars(getattr(config, section)).keys()
        changes |= {f"{section}.{name}": values[name] for name in names}
    for name, value in own:
        if isinstance(value, Section):
            changes |= {f"{name}.{key}": getattr(value, key) for key in value.model_fields_set}
    if own.rewards is not None:
        changes["rewards"] = own.rewards
    if changes.keys() & PLAYERS:
        changes = _without_players(config) | changes
    return _changed(config, changes)


def _without_players(config: "Config") -> dict[str, Any]:
    """Return the changes that take the config's own tools, environment or agent away."""
    changes: dict[str, Any] = dict.fromkeys(PLAYERS) | {"tools.functions": [], "agent.command": []}
    if config.tools.environment:
        changes["tools.environment_args"] = {}
    if config.agent.function:
        changes["agent.args"] = {}
    return changes


def _changed(config: "Config", changes: dict[str, Any]) -> "Config":
    update: dict[str, Any] = {}
    for key, value in changes.items():
        section, _, name = key.partition(".")
        if name:
            owner = update.get(section, getattr(config, section))
            value = owner.model_copy(update={name: value})
        update[section] = value
    return config.model_copy(update=update)


def build_for_sets(
    config: "Config", keys: Iterable[str], build: Callable[[str, "Config"], T]
) -> dict[str, T]:
    """Build a part for each set, by the set's key. Sets that agree on `keys` share one.

    `build` gets a set's key, and the run's config with that set's values for `keys`.
    """
    seen: list[dict[str, Any]] = []
    built: list[T] = []
    parts = {}
    for key, view in config.views.items():
        values = {name: view.get(name) for name in keys}
        if values not in seen:
            seen.append(values)
            built.append(build(key, _changed(config, values)))
        parts[key] = built[seen.index(values)]
    return parts
