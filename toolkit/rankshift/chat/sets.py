"""The chat format of each set, which depends on the set's tools and on how it makes prompts."""

from typing import Any

from rankshift.chat.format import ChatFormat
from rankshift.chat.tokenizer import Tokenizer
from rankshift.config import Config
from rankshift.config.views import PROMPT_KEYS, build_for_sets
from rankshift.models.files import ModelFiles


def formats_of_sets(
    config: Config, model: ModelFiles, tool_schemas: dict[str, list[dict[str, Any]]]
) -> dict[str, ChatFormat]:
    """Return them by the keys of `config.views`, which `tool_schemas` has too."""

    def build(key: str, view: Config) -> ChatFormat:
        return ChatFormat(Tokenizer(model, view, tool_schemas.get(key, ())))

    formats = build_for_sets(config, PROMPT_KEYS, build)
    # An engine has one set of stops, so a token that ends a call in any set ends a turn in all.
    stop_ids = frozenset[int]()
    for key, view in config.views.items():
        own = formats[key]
        stop_ids |= own.stop_ids_with_tools() if view.has_agents else own.stop_ids
    for each in formats.values():
        each.stop_ids = stop_ids
    return formats
