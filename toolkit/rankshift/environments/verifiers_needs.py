"""Finds what a verifiers environment needs beyond one agent that answers in text."""

import dis
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.decorators import discover_decorated

from rankshift.errors import UnsupportedError

_ABOUT_TOOLS = {"tool_calls", "tool_messages", "ToolMessage", "provider_state"}


def refuse(need: str) -> UnsupportedError:
    return UnsupportedError(
        f"this verifiers environment needs {need}. Only one agent that answers in text, in one "
        "conversation, can be trained."
    )


def refuse_runtime(user: str, agent: str) -> UnsupportedError:
    return UnsupportedError(
        f"{user} of this verifiers environment uses the runtime, which is a sandbox by default, "
        "and there is none. If it runs no code that the model wrote, let it use this machine: set "
        f"tools.environment_args.{agent}.runtime.type=subprocess."
    )


def may_use_this_machine(agent: Any) -> bool:
    return agent.runtime.type == "subprocess"


def check_needs(env: Any, tasks: list[Any]) -> None:
    """Refuse an environment that would not be scored here as the library scores it."""
    agents = agent_config_fields(env.config)
    if len(agents) > 1:
        raise refuse(f"several agents ({', '.join(agents)})")
    ((name, agent),) = agents.items()
    harness = env.config.agent_harnesses()[name].id
    # `bash` is what the library gives to any task that asks for nothing.
    if harness != "null" and (agent.harness or harness != "bash"):
        raise refuse(f"the harness {harness}")
    if env.taskset.toolsets(env.taskset.config):
        raise refuse("tool servers")
    for task in tasks:
        _check_data(task)
    for task in {type(task): task for task in tasks}.values():
        if task.toolsets(task.config):
            raise refuse("tool servers")
        for hook in _hooks(task):
            if _reads_tools(hook) and harness != "null":
                raise UnsupportedError(
                    f"the method {hook.__name__} of this verifiers environment looks at the "
                    "agent's use of tools, and it has none here. To play without them, set "
                    f"tools.environment_args.{name}.harness.id='\"null\"'."
                )
            if _uses_runtime(hook) and not may_use_this_machine(agent):
                raise refuse_runtime(f"the method {hook.__name__}", name)


def _check_data(task: Any) -> None:
    data = task.data
    limits_network = "*" not in data.network_allow or data.network_block
    if task.NEEDS_CONTAINER or data.image or data.agent_user or limits_network:
        raise refuse("a container")
    if data.skills:
        raise refuse("a harness with skills")


def _hooks(task: Any) -> Iterator[Callable[..., Any]]:
    yield from (task.setup, task.finalize)
    for kind in ("reward", "metric", "stop"):
        yield from task.hooks(kind)
    yield from discover_decorated(task, "intercept")


def _uses_runtime(hook: Callable[..., Any]) -> bool:
    """Whether it reads its parameter `runtime`. Many only have it from the base's signature."""
    if "runtime" not in inspect.signature(hook).parameters:
        return False
    for code in _code_of(hook):
        for instruction in dis.get_instructions(code):
            # From Python 3.13 on, one instruction may load two variables.
            value = instruction.argval
            names = value if isinstance(value, tuple) else (value,)
            if instruction.opname != "LOAD_CONST" and "runtime" in names:
                return True
    return False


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
