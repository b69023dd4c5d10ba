"""Finds what a verifiers environment needs beyond one agent and a sandbox."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.decorators import discover_decorated

from rankshift.environments.verifiers_episode import agent_of
from rankshift.errors import UnsupportedError

_AS_AN_AGENT = (
    "Train it as an agent: agent.function=rankshift.environments.verifiers_harness:harness, with "
    "these settings as agent.args.env."
)
_ABOUT_TOOLS = {"tool_calls", "tool_messages", "ToolMessage", "provider_state"}


def refuse(need: str) -> UnsupportedError:
    return UnsupportedError(f"this verifiers environment needs {need}. That is not supported.")


def check_needs(env: Any, tasks: list[Any]) -> None:
    """Refuse an environment that would not be scored here as the library scores it."""
    agents = agent_config_fields(env.config)
    if len(agents) > 1:
        raise refuse(f"several agents ({', '.join(agents)})")
    if env.taskset.toolsets(env.taskset.config):
        raise refuse("tool servers")
    if any(task.toolsets(task.config) for task in _one_of_each_kind(tasks)):
        raise refuse("tool servers")
    for task in tasks:
        data = task.data
        if data.image or data.agent_user or data.workdir:
            raise refuse("a container with a task's own image, user or folder")
        if "*" not in data.network_allow or data.network_block:
            raise refuse("a container with a network policy")
        if data.skills:
            raise refuse("a harness with skills")


def check_needs_no_harness(env: Any, tasks: list[Any]) -> None:
    """Refuse an environment whose agent must do more than answer in text."""
    name, agent = agent_of(env)
    harness = env.config.agent_harnesses()[name].id
    if harness == "null":
        return
    # `bash` is what the library gives to any task that asks for nothing.
    if agent.harness or harness != "bash":
        raise UnsupportedError(
            f"this verifiers environment needs the harness {harness}. {_AS_AN_AGENT}"
        )
    for task in _one_of_each_kind(tasks):
        causes = [f"{hook.__name__} looks at" for hook in _hooks(task) if _reads_tools(hook)]
        causes += ["container is for"] * task.NEEDS_CONTAINER
        if causes:
            raise UnsupportedError(
                f"this verifiers environment's {causes[0]} the agent's use of tools, and it has "
                f"none here. {_AS_AN_AGENT} Or play without them: set "
                f"tools.environment_args.{name}.harness.id='\"null\"'."
            )


def _one_of_each_kind(tasks: list[Any]) -> list[Any]:
    return list({type(task): task for task in tasks}.values())


def _hooks(task: Any) -> Iterator[Callable[..., Any]]:
    yield from (task.setup, task.finalize)
    for kind in ("reward", "metric", "stop"):
        yield from task.hooks(kind)
    yield from discover_decorated(task, "intercept")


def _reads_tools(hook: Callable[..., Any]) -> bool:
    return any(_ABOUT_TOOLS.intersection(code.co_names) for code in _code_of(hook))


def _code_of(hook: Callable[..., Any]) -> Iterator[CodeType]:
    """Its own code, and that of the functions and comprehensions inside it."""
    waiting = [getattr(inspect.unwrap(hook), "__code__", None)]
    while waiting:
        code = waiting.pop()
        if isinstance(code, CodeType):
            yield code
            waiting += code.co_consts
