"""An OpenEnv server, with a session for each sample. Tested with openenv 0.10."""

import asyncio
import json
import random
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

import httpx
from openenv.core.generic_client import GenericEnvClient
from websockets.exceptions import ConnectionClosed

from rankshift.environments.adapter import Adapter, SessionLostError
from rankshift.errors import UnsupportedError

Schema = dict[str, Any]

# A server that starts with the job may take a moment to listen.
_START_SECONDS = 30.0
_NO_TIME_LIMIT_S = 1e9
_TOOL_SERVERS_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")


class _Session(GenericEnvClient):
    async def _ensure_connected(self) -> None:
        """Never connect again. openenv 0.10 would, and play on in a new episode without a word."""


class OpenEnv(Adapter):
    def __init__(
        self,
        url: str,
        action: str | None = None,
        observation: str | None = None,
        columns: list[str] | None = None,
        reset: dict[str, Any] | None = None,
        tasks: int | None = None,
    ) -> None:
        """`action` is the field for the model's text, and `observation` the one that it reads.

        The server's reset gets a `seed`, the keywords in `reset`, and the row's `columns`. `tasks`
        is for a server that takes no seed: an episode plays one of a session's first so many.
        """
        # tools.timeout_seconds is the one time limit of a call.
        self._session = _Session(base_url=url, message_timeout_s=_NO_TIME_LIMIT_S)
        self._url = re.sub("^ws", "http", url if "://" in url else f"http://{url}").rstrip("/")
        self._action = action
        self._observation = observation
        self._columns = columns or []
        self._reset = reset or {}
        self._tasks = tasks
        self._schema: Schema = {}
        self._total = 0.0
        self._is_done = False

    async def reset(self, /, **row: Any) -> str:
        keywords = {"seed": random.getrandbits(31)} | self._reset | self._values_of(row)
        self._schema = await self._read_schema()
        self._action = self._action_field()
        await self._session.connect()
        for _ in range(random.randrange(self._tasks or 1)):
            await self._session.reset(**keywords)
        text = self._text(await self._session.reset(**keywords))
        if self._action or self._has_tools:
            return text
        return f"{text}\n\nAnswer with one JSON object of this schema: {json.dumps(self._schema)}"

    async def __call__(self, text: str) -> str | None:
        if self._has_tools:
            return None
        result = await self._step(self._action_of(text))
        return None if result.done else self._text(result)

    def get_reward(self) -> float:
        return self._total

    async def close(self) -> None:
        await self._session.close()

    def _resets_can_differ(self) -> bool:
        return self._tasks is None

    async def _list_tools(self) -> list[Schema]:
        self._schema = await self._once_started(self._read_schema)
        if not self._has_tools:
            return []
        tools = await self._once_started(self._ask_for_tools)
        return [_as_function(tool) for tool in tools]

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        if not self._has_tools:
            return super()._call_tool(name, arguments)
        if self._is_done:
            raise ValueError("The episode is over.")
        result = await self._step({"type": "call_tool", "tool_name": name, "arguments": arguments})
        error = result.observation.get("error")
        if error:
            raise ValueError(error.get("message", error) if isinstance(error, dict) else error)
        value = result.observation.get("result", result.observation)
        # This is MCP's form, a list of content blocks.
        if isinstance(value, dict) and value.get("content"):
            return value["content"]
        return _as_text(value)

    @property
    def _has_tools(self) -> bool:
        return self._schema.get("title") in _TOOL_SERVERS_ACTIONS

    async def _ask_for_tools(self) -> list[Schema]:
        await self._session.connect()
        try:
            result = await self._session.step({"type": "list_tools"})
        finally:
            await self._session.disconnect()
        return result.observation["tools"]

    async def _read_schema(self) -> Schema:
        """Ask the server what an action looks like."""
        is_local = httpx.URL(self._url).host in ("localhost", "127.0.0.1", "::1")
        # To load the certificates takes longer than the request.
        is_encrypted = self._url.startswith("https")
        async with httpx.AsyncClient(
            trust_env=not is_local, verify=is_encrypted, timeout=_START_SECONDS
        ) as http:
            response = await http.get(f"{self._url}/schema")
        response.raise_for_status()
        return response.json()["action"]

    async def _once_started(self, request: Callable[[], Awaitable[Any]]) -> Any:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            try:
                return await request()
            except (httpx.HTTPError, ConnectionError, RuntimeError) as error:
                if time.monotonic() > deadline:
                    cause = str(error).partition("\n")[0] or type(error).__name__
                    raise UnsupportedError(
                        f"the server at environment_args.url cannot be used: {cause}"
                    ) from None
            await asyncio.sleep(0.5)

    async def _step(self, action: dict[str, Any]) -> Any:
        try:
            result = await self._session.step(action)
        except ConnectionClosed as error:
            raise SessionLostError(f"the server has ended the session: {error}") from None
        self._total += result.reward or 0.0
        self._is_done = result.done
        return result

    def _values_of(self, row: dict[str, Any]) -> dict[str, Any]:
        for name in self._columns:
            if name not in row:
                raise UnsupportedError(
                    f'environment_args.columns names "{name}", and the data has '
                    f"{', '.join(row) or 'no column'}."
                )
        return {name: row[name] for name in self._columns}

    def _action_field(self) -> str | None:
        """The field that the model's text fills. Without one the model writes the whole action."""
        if self._has_tools:
            return None
        fields = [name for name in self._schema.get("properties", {}) if name != "metadata"]
        required = self._schema.get("required", [])
        if self._action is None:
            candidates = required or (["message"] if "message" in fields else fields)
            return candidates[0] if len(candidates) == 1 else None
        takes_any = self._schema.get("additionalProperties") is not False
        if (self._action in fields or takes_any) and set(required) <= {self._action}:
            return self._action
        raise UnsupportedError(
            f"environment_args.action is {self._action}, and the server's action has the fields "
            f"{', '.join(fields)} (required: {', '.join(required) or 'none'}). Leave it out."
        )

    def _action_of(self, text: str) -> dict[str, Any]:
        if self._action is None:
            action = _as_json(text)
            if not isinstance(action, dict):
                raise ValueError(f"the action is no JSON object: {text!r:.200}")
            return action
        field = self._schema.get("properties", {}).get(self._action, {"type": "string"})
        is_text = any(each.get("type") == "string" for each in field.get("anyOf", [field]))
        if is_text and "enum" not in field:
            return {self._action: text}
        return {self._action: _as_json(text)}

    def _text(self, result: Any) -> str:
        seen = result.observation
        if self._observation is None:
            return _as_text(seen)
        if self._observation not in seen:
            raise UnsupportedError(
                f"environment_args.observation is {self._observation}, and the server's "
                f"observation has the fields {', '.join(seen)}."
            )
        return _as_text(seen[self._observation])


def _as_function(tool: Schema) -> Schema:
    function = {"name": tool["name"], "description": tool["description"]}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_json(text: str) -> Any:
    """Parse it, also from a code fence. What is no JSON stays text, for the server to judge."""
    text = text.strip()
    if text.startswith("```") and text.endswith("```"):
        text = text.partition("\n")[2].removesuffix("```").strip()
    try:
        return json.loads(text)
    except ValueError:
        return text
