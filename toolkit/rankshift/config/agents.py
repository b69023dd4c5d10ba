"""The section that names a user's own agent."""

from typing import Annotated

from pydantic import Field, JsonValue

from rankshift.config.base import Count, Function, Positive, Section
from rankshift.config.rules import PRIVATE, SAMPLER, SAMPLES, Need

_ALONE = Need(
    "a config free of tools and of rollout.episode",
    ("tools.functions", "tools.environment", "rollout.episode"),
    lambda c: not (c.tools.has_turns or c.rollout.episode),
)
_A_FUNCTION = Need("agent.function", ("agent.function",), lambda c: c.agent.function)
_AN_AGENT = Need("agent.function", ("agent.function",), lambda c: c.agent.is_given)


class AgentConfig(Section):
    function: Annotated[Function | None, SAMPLES, _ALONE] = None
    """[An agent](agents.md) that is called once for each episode, as `file.py:function`."""
    args: Annotated[dict[str, JsonValue], SAMPLES, _A_FUNCTION, PRIVATE] = Field(
        default_factory=dict
    )
    """Further keywords for it."""
    max_calls: Annotated[Count, SAMPLES, _AN_AGENT] = 256
    """An agent that calls the model more often loses its episode."""
    timeout_seconds: Annotated[Positive, SAMPLER, _AN_AGENT] = 600.0
    """So does one that goes this long with no call under way."""

    @property
    def is_given(self) -> bool:
        return bool(self.function)
