"""Serves an OpenEnv environment on an open socket: `openenv_servers.py NAME DESCRIPTOR SESSIONS`.

It pings each second and waits one more, where uvicorn's defaults are 20 s each.
"""

import importlib
import random
import re
import socket
import sys
from pathlib import Path

import uvicorn
from fastmcp import FastMCP
from openenv.cli.commands import init
from openenv.core.env_server import Action, Environment, Observation, State
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


def echo():
    """The environment that `openenv init` writes."""
    template = Path(init.__file__).parents[1] / "templates/openenv_env"
    for name in ("models.py", "server/__ENV_NAME___environment.py"):
        text = re.sub("__ENV_(CLASS|TITLE)_NAME__", "Echo", (template / name).read_text())
        Path(name.replace("server/__ENV_NAME__", "echo")).write_text(text)
    sys.path.insert(0, ".")
    module = importlib.import_module("echo_environment")
    return module.EchoEnvironment, module.EchoAction, module.EchoObservation


class Move(Action):
    steps: int


class Jump(Action):
    across: int
    up: int


class Place(Observation):
    place: int


class Walk(Environment):
    """Begins at a place that follows from the seed, and pays for the place that it reaches."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        super().__init__()
        self.rng = random.Random(0)
        self.place = 0

    def reset(self, seed=None):
        self.place = random.Random(seed).randrange(10**6)
        return Place(place=self.place)

    def step(self, action):
        self.place += action.steps if isinstance(action, Move) else action.across * action.up
        return Place(place=self.place, reward=self.place, done=self.place % 10 == 0)


class Seedless(Walk):
    def reset(self):
        self.place = self.rng.randrange(10**6)
        return Place(place=self.place)


class Shop(MCPEnvironment):
    """Offers a tool, and pays one for each call."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("shop")

        @tools.tool
        def price(item: str) -> str:
            """Look up a price."""
            return f"{item} costs {len(item)}"

        super().__init__(tools)

    def reset(self, **_):
        return Observation(metadata={"door": "open"})

    def _step_impl(self, action, **_):
        raise NotImplementedError

    async def step_async(self, action, **keywords):
        observation = await super().step_async(action, **keywords)
        return observation.model_copy(update={"reward": 1.0})


KINDS = {
    "walk": (Walk, Move, Place),
    "jump": (Walk, Jump, Place),
    "seedless": (Seedless, Move, Place),
    "shop": (Shop, CallToolAction, CallToolObservation),
}

if __name__ == "__main__":
    name, descriptor, sessions = sys.argv[1:]
    app = create_app(*(KINDS.get(name) or echo()), max_concurrent_envs=int(sessions))
    config = uvicorn.Config(app, ws_ping_interval=1, ws_ping_timeout=1, log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])
