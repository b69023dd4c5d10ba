"""The section that names a user's own agent."""

import os
import shlex
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from rankshift.config.base import Count, Function, Positive, Section, Text, absolute
from rankshift.config.rules import PRIVATE, SAMPLER, SAMPLES, Need

_ALONE = Need(
    "a config free of tools and of rollout.episode",
    ("tools.functions", "tools.environment", "rollout.episode"),
    lambda c: not (c.tools.has_turns or c.rollout.episode),
)
_A_FUNCTION = Need("agent.function", ("agent.function",), lambda c: c.agent.function)
_AN_AGENT = Need(
    "agent.function or agent.command",
    ("agent.function", "agent.command"),
    lambda c: c.agent.is_given,
)


def _as_words(command: Any) -> Any:
    return shlex.split(command) if isinstance(command, str) else command


def _absolute_if_a_file(word: str) -> str:
    return absolute(word) if os.path.isfile(absolute(word)) else word


_Command = Annotated[
    list[Annotated[Text, AfterValidator(_absolute_if_a_file)]], BeforeValidator(_as_words)
]


class AgentConfig(Section):
    function: Annotated[Function | None, SAMPLES, _ALONE] = None
    """[An agent](agents.md) that is called once for each episode, as `file.py:function`."""
    command: Annotated[_Command, SAMPLES, _ALONE] = Field(default_factory=list)
    """[A program](agents.md#a-command) in its place, which runs in the sandbox."""
    args: Annotated[dict[str, JsonValue], SAMPLES, _A_FUNCTION, PRIVATE] = Field(
        default_factory=dict
    )
    """Further keywords for the function."""
    max_calls: Annotated[Count, SAMPLES, _AN_AGENT] = 256
    """An agent that calls the model more often loses its episode."""
    timeout_seconds: Annotated[Positive, SAMPLER, _AN_AGENT] = 600.0
    """So does one that goes this long with no call under way."""

    @property
    def is_given(self) -> bool:
        return bool(self.function or self.command)

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if self.function and self.command:
            raise ValueError("give either a function or a command")
        return self
