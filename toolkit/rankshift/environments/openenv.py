"""An OpenEnv server, with a session for each sample. Tested with openenv 0.10."""

import json
from typing import Any

from openenv.core.generic_client import GenericEnvClient


class OpenEnv:
    def __init__(
        self,
        url: str,
        action: str = "message",
        observation: str | None = None,
        columns: list[str] | None = None,
    ) -> None:
        """`action` is the field for the model's text, and `observation` the one that it reads.

        The row's `columns` go to the server's reset.
        """
        self._client = GenericEnvClient(base_url=url)
        self._action, self._observation, self._columns = action, observation, columns or []
        self._rewards: list[float | None] = []

    async def reset(self, /, **row: Any) -> str:
        await self._client.connect()
        return self._text(await self._client.reset(**{name: row[name] for name in self._columns}))

    async def __call__(self, text: str) -> str | None:
        result = await self._client.step({self._action: text})
        self._rewards.append(result.reward)
        return None if result.done else self._text(result)

    def get_reward(self) -> float:
        return sum(filter(None, self._rewards))

    async def close(self) -> None:
        await self._client.close()

    def _text(self, result: Any) -> str:
        seen = result.observation[self._observation] if self._observation else result.observation
        return seen if isinstance(seen, str) else json.dumps(seen, ensure_ascii=False)
