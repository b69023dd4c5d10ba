"""A verifiers environment with its own harness, as an agent. Tested with verifiers 0.4.

The harness runs in the sandbox and calls the library's server, which keeps the trace and runs the
hooks. That server passes each call on to our endpoint.
"""

import asyncio
import tempfile
from contextlib import suppress
from typing import Any

from aiohttp import web
from verifiers.v1.clients import EvalClient, EvalClientConfig
from verifiers.v1.errors import ProviderError
from verifiers.v1.utils.loaders import load_harness

from rankshift import sandbox
from rankshift.environments.adapter import AgentWithTasks
from rankshift.environments.verifiers_agent import Server
from rankshift.environments.verifiers_episode import agent_of, load, reward_of, run_episode
from rankshift.environments.verifiers_needs import check_needs
from rankshift.environments.verifiers_runtime import Sandboxes
from rankshift.errors import UnsupportedError, first_line


class _Client(EvalClient):
    """Ends a trace whose tokens are used up, so that it is scored and not lost."""

    def __init__(self, config: EvalClientConfig, api_key: str, traces: list[Any]) -> None:
        super().__init__(config)
        self.api_key = api_key
        self._traces = traces

    async def _request(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return await super()._request(*arguments, **keywords)
        except ProviderError as error:
            if "prompt is too long" in str(error) and self._traces[-1].num_turns:
                self._traces[-1].stop("max_total_tokens")
            raise


class _Harness(AgentWithTasks):
    def load_tasks(self, env: Any = None, **_: Any) -> list[str]:
        if not isinstance(env, dict):
            raise UnsupportedError("set agent.args.env to the `env` section of verifiers.")
        shared, tasks = load(env)
        check_needs(shared, tasks)
        name, agent = agent_of(shared)
        if agent.runtime.type == "subprocess":
            raise UnsupportedError(
                f"a harness always runs in the sandbox. Leave out agent.args.env.{name}.runtime."
            )
        # A login node needs no sandbox, and preflight refuses a compute node that has none.
        with suppress(sandbox.SandboxError):
            sandbox.current().check()
            asyncio.run(_try_out(load_harness(shared.config.agent_harnesses()[name])))
        return [task.key for task in tasks]

    async def __call__(
        self, base_url: str, api_key: str, task: int | str, env: dict[str, Any]
    ) -> float:
        shared, tasks = load(env)
        traces: list[Any] = []
        config = EvalClientConfig(base_url=base_url, api_key_var="")
        sandboxes = Sandboxes()

        def seat(agent: Any) -> None:
            agent.interception = server
            sandboxes.serve(agent)

        # A socket's path may have only 107 bytes, which a site's TMPDIR can use up.
        with tempfile.TemporaryDirectory(prefix="rankshift-endpoint-", dir="/tmp") as folder:
            async with Server(_Client(config, api_key, traces)) as server:
                await web.UnixSite(server.runner, f"{folder}/socket").start()
                sandboxes.endpoint = (server.port, f"{folder}/socket")
                try:
                    chosen = tasks[int(float(task))]
                    episode = await run_episode(shared, chosen, config, seat, traces)
                finally:
                    await sandboxes.close()
        if sandboxes.refusal:
            raise sandboxes.refusal
        return reward_of(episode, traces)


async def _try_out(harness: Any) -> None:
    """Refuse a harness that cannot be set up, as one that downloads its program cannot."""
    sandboxes = Sandboxes()
    try:
        await harness.setup(sandboxes.new())
    except Exception as error:
        raise sandboxes.refusal or UnsupportedError(
            f"the harness {harness.config.id} cannot be set up in the sandbox, which has no "
            f"network: {first_line(error):.300}"
        ) from None
    finally:
        await sandboxes.close()


harness = _Harness()
