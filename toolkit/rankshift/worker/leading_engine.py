"""An engine on its first rank, which has its other ranks make the same calls."""

from typing import Any

from rankshift.comm.cell import Cell
from rankshift.comm.messages import EngineCall, Message
from rankshift.engines.engine import Progress, Request


class LeadingEngine:
    """The others make each call that changes the batch. Each loads and sleeps with its role."""

    def __init__(self, engine: Any, cell: Cell) -> None:
        self._engine = engine
        self._cell = cell

    def add(self, request: Request) -> None:
        self._together("add", request)

    def step(self) -> Progress:
        return self._together("step")

    def take_back(self) -> Any:
        return self._together("take_back")

    def _together(self, method: str, *arguments: Any) -> Any:
        self._cell.tell(Message(EngineCall(method, arguments)))
        return getattr(self._engine, method)(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)
