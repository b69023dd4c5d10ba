"""Loads a verifiers environment, and has the library run one episode. Tested with verifiers 0.4."""

import copy
import functools
import json
from collections.abc import Callable
from itertools import islice
from typing import Any

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from rankshift.errors import UnsupportedError, first_line

_ENDLESS_TASKS = 10_000
_NO_TIME_LIMIT_S = 1e9


def load(config: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Return the environment of this `env` section, and at most its `tasks` first tasks."""
    return _load(json.dumps(config))


@functools.cache
def _load(settings: str) -> tuple[Any, list[Any]]:
    config = json.loads(settings)
    most = config.pop("tasks", None)
    try:
        env = load_environment(resolve_env_config(config))
    except (ValueError, TypeError, AttributeError, ImportError) as error:
        cause = " ".join(str(error).split()) or first_line(error)
        raise UnsupportedError(f"verifiers cannot load it: {cause}") from None
    if most is None and not env.taskset.bounded:
        most = _ENDLESS_TASKS
    tasks = list(islice(env.taskset, most))
    if not tasks:
        raise UnsupportedError("this verifiers environment has no tasks.")
    return env, tasks


def agent_of(env: Any) -> tuple[str, Any]:
    """Return the name and the config of an environment's one agent."""
    return next(iter(agent_config_fields(env.config).items()))


async def run_episode(
    shared: Any, task: Any, client: Any, seat: Callable[[Any], object], traces: list[Any]
) -> Any:
    """Run a task, with the agent as `seat` has changed it. Each trace is listed as it begins."""

    async def setup(agents: Any) -> None:
        agent = getattr(agents, agent_of(env)[0])
        # The time that a sample waits for a rank is not the agent's.
        agent.timeout = agent.timeout.model_copy(update={"rollout": _NO_TIME_LIMIT_S})
        seat(agent)
        await type(env).setup(env, agents)

    env = copy.copy(shared)
    env.setup = setup
    try:
        await env.start()
        return await env.run_episode(task, ModelContext("policy", client), on_trace=traces.append)
    finally:
        await env.stop()


def reward_of(episode: Any, traces: list[Any]) -> float:
    """The library notes a failure and scores 0. Here it raises, so that the sample is lost."""
    if not episode.ok:
        errors = [error for trace in traces for error in trace.errors] + episode.errors
        raise RuntimeError(f"{errors[0].type}: {errors[0].message}")
    trace, *others = episode.traces
    if others:
        raise RuntimeError("its agent has run several times, and an episode has one reward")
    if trace.is_timeout:
        raise RuntimeError(f"verifiers has stopped the episode: {trace.stop_condition}")
    return trace.reward
