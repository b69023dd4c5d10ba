"""What an adapter for another library's environments can do beyond TRL's protocol."""

from typing import Any, NamedTuple


class SessionLostError(ConnectionError):
    """The episode's state is gone. So even in a tool the sample is lost, and the model not told."""


class TurnReport(NamedTuple):
    """What an environment is told of one turn of the model."""

    number: int
    content: str
    reasoning_content: str | None = None
    is_cut_off: bool = False
    context_tokens: int = 0
    tokens: int = 0


class Adapter:
    """Its methods have private names, since every public one would be a tool. They may be async."""

    @classmethod
    def _load_tasks(cls, **arguments: Any) -> list[str] | None:
        """Return a key for each task, if it has a task set. All episodes share what this loads."""
        return None

    def _resets_can_differ(self) -> bool:
        """Whether one object's resets could go through a list of tasks that is kept elsewhere."""
        return False

    def _list_tools(self) -> Any:
        """Return the JSON schemas of the tools that are no methods of the class."""
        return []

    def _call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        """Run a tool that is no method of the class."""
        raise LookupError(f"Tool {name} not found.")

    def _note_turn(self, turn: TurnReport) -> None:
        """Comes before `__call__`, and before `get_reward` for a last turn that got no answer."""

    def _end_trial(self) -> Any:
        """End an episode that has only been reset, and raise UnsupportedError if there is cause."""


class AgentWithTasks:
    """An `agent.function` that has a task set. It is called with a task's number as `task`."""

    def load_tasks(self, **arguments: Any) -> list[str]:
        """Return a key for each task. All episodes share what this loads."""
        raise NotImplementedError
