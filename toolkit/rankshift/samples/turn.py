"""One of the model's turns, once it has been read."""

from dataclasses import dataclass, field
from typing import Any

Call = dict[str, Any]
"""As templates take it: `{"type": "function", "function": {"name": ..., "arguments": ...}}`."""


@dataclass
class Turn:
    text: str = ""
    """All of it but the stop token, with the tag that opens its thinking if the prompt has that."""
    thinking: str = ""
    answer: str = ""
    """What is left without the thinking, the calls and the format's own markup."""
    padded_answer: str = ""
    """The same, with the white space that was around it."""
    calls: list[Call] = field(default_factory=list)
    unread_calls: int = 0
    """Calls that are not well formed. Their text stays in the answer."""
    is_still_thinking: bool = False
    """Whether its thinking never ends. It then has neither an answer nor calls."""
    thinking_end: int = 0
    """Where in `text` the thinking is over."""
    thinking_tokens: int = 0
    """The sampled tokens up to there."""
    thinking_tags: tuple[str, ...] = ()
    """The tags that could have marked its thinking."""

    @property
    def message(self) -> dict[str, Any]:
        """In TRL's form, which leaves out the parts that a turn does not have."""
        message: dict[str, Any] = {"role": "assistant", "content": self.answer}
        if self.thinking:
            message["reasoning_content"] = self.thinking
        if self.calls:
            message["tool_calls"] = self.calls
        return message
