"""Compares chats by what they say, since a client writes the model's turns anew.

It may leave the reasoning out, strip the text, and write a call's arguments in another order.
"""

import hashlib
import json
from typing import Any

from rankshift.samples.task import Message


def digest(*values: Any) -> bytes:
    text = json.dumps(_with_plain_numbers(values), sort_keys=True)
    return hashlib.sha256(text.encode()).digest()


def extended(before: bytes, message: Message) -> bytes:
    """Return a chat's digest, from that of all but its last message."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    text = message["content"].strip() if message["role"] == "assistant" else message["content"]
    return digest(before.hex(), message["role"], text, calls)


def _with_plain_numbers(value: Any) -> Any:
    """JavaScript writes 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _with_plain_numbers(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_plain_numbers(each) for each in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value
