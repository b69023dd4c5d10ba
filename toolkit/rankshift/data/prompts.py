"""Makes a row's prompt, from its prompt column, the template and the system prompt."""

import json
from contextlib import suppress
from typing import Any

import jinja2
import jinja2.meta

from rankshift.config.inputs import DataConfig
from rankshift.data.rows import Row, find_column
from rankshift.errors import InputError, did_you_mean, first_line

Message = dict[str, Any]
Prompt = str | list[Message]


class UnfitError(InputError):
    """A prompt is empty or too long, so that `data.drop_unfit` may leave it out."""


class NoColumnError(InputError):
    def __init__(self, name: str, row: Row, hint: str) -> None:
        super().__init__(f'no column "{name}" (found: {", ".join(row):.200}).')
        self.name, self.hint = name, hint


class PromptMaker:
    def __init__(self, config: DataConfig) -> None:
        self._config, self.key_column = config, config.prompt_column
        self._names: list[str] = []
        self._template: jinja2.Template | None = None
        if (source := config.prompt_template) is None:
            return
        jinja = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
        try:
            self._names = sorted(jinja2.meta.find_undeclared_variables(jinja.parse(source)))
            self._template = jinja.from_string(source)
        except jinja2.TemplateError as error:
            raise InputError(f"data.prompt_template is not valid Jinja: {error}.") from None
        if not self._names:
            raise InputError(
                "data.prompt_template uses no column. Write one in two pairs of braces, as in "
                "{{ question }}."
            )
        if self.key_column not in self._names:
            self.key_column = self._names[0]

    def make(self, row: Row) -> Prompt:
        """The prompt as rewards get it. `data.chat` may still make a chat of its text."""
        prompt: Any = self._fill(row) if self._template else row[self._column(self.key_column, row)]
        if prompt in (None, "", []) or prompt != prompt:
            raise UnfitError("the prompt is empty.")
        if not isinstance(prompt, str) and not is_chat(prompt):
            raise InputError(
                f'"{self.key_column}" must hold text, or messages that each have a role and '
                f"content. It holds {prompt!r:.60}."
            )
        system = self._config.system_prompt
        if system and not isinstance(prompt, str) and prompt[0]["role"] != "system":
            return [{"role": "system", "content": system}, *prompt]
        return prompt

    def for_model(self, prompt: Prompt, needs_chat: bool = False) -> Prompt:
        system = self._config.system_prompt
        if not isinstance(prompt, str):
            # Parquet gives every message the keys of all, and templates ask which are there.
            return [{k: v for k, v in m.items() if v is not None or k == "content"} for m in prompt]
        if self._config.chat or needs_chat:
            user = {"role": "user", "content": prompt}
            return [{"role": "system", "content": system}, user] if system else [user]
        return f"{system}\n\n{prompt}" if system else prompt

    def check_columns(self, columns: Row) -> None:
        """Single rows may lack some of the template's columns, but not all rows one of them."""
        for name in self._names:
            self._column(name, columns)

    def doubt(self, row: Row, prompt: Prompt) -> str | None:
        """Says so if a chat has no turn left to answer, or the template uses an empty cell."""
        is_answered = not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"
        if is_answered and not self._config.continue_final_message:
            return (
                "the assistant speaks last. To go on with its turn, set data.continue_final_message"
            )
        empty = (name for name in self._names if _is_empty(row.get(find_column(name, row) or "")))
        return next((f'"{name}" is empty' for name in empty), None)

    def _column(self, name: str, row: Row) -> str:
        if column := find_column(name, row):
            return column
        advice = "" if self._template else f" Set data.prompt_column={next(iter(row))}."
        raise NoColumnError(name, row, did_you_mean(name, row) or advice)

    def _fill(self, row: Row) -> Prompt | None:
        """In a chat, the template rewrites the last message."""
        assert self._template
        columns = {name: find_column(name, row) for name in self._names}
        if not any(columns.values()):
            self.check_columns(row)
        values: Row = {name: column and row[column] for name, column in columns.items()}
        if all(map(_is_empty, values.values())):
            return None
        column = self._config.prompt_column
        if chat := values[column] if is_chat(values.get(column)) else None:
            values[column] = text_of(chat[-1])
        try:
            text = self._template.render({k: "" if v is None else v for k, v in values.items()})
        except Exception as error:
            raise InputError(f"data.prompt_template fails: {first_line(error)}.") from None
        return [*chat[:-1], chat[-1] | {"content": text}] if chat else text


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(
        isinstance(message, dict)
        and "role" in message
        and message.keys() & {"content", "tool_calls"}
        for message in prompt
    )


def has_parts(message: Message) -> bool:
    """Whether its content has the form `[{"type": "text", "text": ...}]`."""
    content = message.get("content")
    return isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)


def text_of(message: Message) -> Any:
    if not has_parts(message):
        return message.get("content")
    for part in message["content"]:
        if not isinstance(part.get("text"), str):
            raise InputError(f"a message has a part of type {part['type']!r}. Only text is read.")
    return "".join(part["text"] for part in message["content"])


def is_blank(prompt: Any) -> bool:
    if is_chat(prompt):
        return all(is_blank(text_of(message) or "") for message in prompt)
    return isinstance(prompt, str) and not prompt.strip()


def _is_empty(cell: Any) -> bool:
    return cell is None or is_blank(cell)


def template_settings(row: Row) -> dict[str, Any]:
    """A row's own `tools` and `chat_template_kwargs`. Tables hold them as JSON."""
    tools, settings = row.get("tools"), row.get("chat_template_kwargs")
    with suppress(ValueError):
        tools = json.loads(tools) if isinstance(tools, str) else tools
    with suppress(ValueError):
        settings = json.loads(settings) if isinstance(settings, str) else settings
    own = {k: v for k, v in settings.items() if v is not None} if isinstance(settings, dict) else {}
    has_schemas = tools and isinstance(tools, list) and all(isinstance(t, dict) for t in tools)
    return own | {"tools": tools} if has_schemas else own


def token_limit(row: Row) -> int | None:
    """The row's own `max_new_tokens`. Tables hold it as text, and pandas as a float."""
    limit = row.get(find_column("max_new_tokens", row) or "")
    if limit is None or limit == "" or limit != limit:
        return None
    with suppress(ValueError, TypeError, OverflowError):
        if not isinstance(limit, bool) and (number := float(limit)) == int(number) > 0:
            return int(number)
    raise InputError(f'"max_new_tokens" must be a whole number above 0. It is {limit!r:.60}.')
