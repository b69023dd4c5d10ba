"""Makes a row's prompt, from its prompt column, the template and the system prompt."""

import json
from contextlib import suppress
from typing import Any

import jinja2
import jinja2.meta

from rankshift.config.inputs import DataConfig
from rankshift.data.rows import Row, find_column
from rankshift.errors import InputError, did_you_mean, first_line
from rankshift.samples.task import Message, Prompt

IMAGE_MARK = "<image>"
"""Stands for an image in a prompt's text, as in verl's data."""


class UnfitError(InputError):
    """A prompt is empty or too long, so that `data.drop_unfit` may leave it out."""


class NoColumnError(InputError):
    def __init__(self, name: str, row: Row, hint: str) -> None:
        super().__init__(f'no column "{name}" (found: {", ".join(row):.200}).')
        self.name = name
        self.hint = hint


class PromptMaker:
    def __init__(self, config: DataConfig) -> None:
        self._config = config
        self.key_column = config.prompt_column
        """A column that the data must have, by which a reader finds a header or wrapped rows."""
        self._names: list[str] = []
        """The columns that the template uses."""
        self._template: jinja2.Template | None = None
        source = config.prompt_template
        if source is None:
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
        # Only NaN differs from itself.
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
            return [_without_empty_keys(message) for message in prompt]
        if self._config.chat or needs_chat:
            user = {"role": "user", "content": prompt}
            return [{"role": "system", "content": system}, user] if system else [user]
        return f"{system}\n\n{prompt}" if system else prompt

    def check_columns(self, columns: Row) -> None:
        """Refuse a template that uses a column which no row has. Single rows may lack some."""
        for name in self._names:
            self._column(name, columns)

    def doubt(self, row: Row, prompt: Prompt) -> str | None:
        """A warning, if a chat has no turn left to answer or the template uses an empty cell."""
        is_answered = not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"
        if is_answered and not self._config.continue_final_message:
            return (
                "the assistant speaks last. To go on with its turn, set data.continue_final_message"
            )
        for name in self._names:
            column = find_column(name, row) or ""
            if _is_empty(row.get(column)):
                return f'"{name}" is empty'
        return None

    def _column(self, name: str, row: Row) -> str:
        column = find_column(name, row)
        if column:
            return column
        advice = "" if self._template else f" Set data.prompt_column={next(iter(row))}."
        raise NoColumnError(name, row, did_you_mean(name, row) or advice)

    def _fill(self, row: Row) -> Prompt | None:
        """Fill in the template from a row. In a chat, it rewrites the last message."""
        assert self._template
        columns = {name: find_column(name, row) for name in self._names}
        if not any(columns.values()):
            self.check_columns(row)
        values: Row = {name: row[column] if column else None for name, column in columns.items()}
        if all(map(_is_empty, values.values())):
            return None
        column = self._config.prompt_column
        chat = values[column] if is_chat(values.get(column)) else None
        if chat:
            values[column] = text_of(chat[-1], marks_images=True)
        values = {name: "" if value is None else value for name, value in values.items()}
        try:
            text = self._template.render(values)
        except Exception as error:
            raise InputError(f"data.prompt_template fails: {first_line(error)}.") from None
        if not chat:
            return text
        last = chat[-1] | {"content": text}
        return [*chat[:-1], last]


def _without_empty_keys(message: Message) -> Message:
    # Parquet gives every message the keys of all, and templates ask which are there.
    return {key: value for key, value in message.items() if value is not None or key == "content"}


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(
        isinstance(message, dict)
        and "role" in message
        and message.keys() & {"content", "tool_calls"}
        for message in prompt
    )


def has_parts(message: Message) -> bool:
    """Whether a message's content has the form `[{"type": "text", "text": ...}]`."""
    content = message.get("content")
    if not isinstance(content, list):
        return False
    return all(isinstance(part, dict) and "type" in part for part in content)


def without_half_pairs(text: str) -> str:
    """Put "?" for each half of a UTF-16 pair. JSON can spell one, and no tokenizer takes it."""
    return text.encode(errors="replace").decode()


def is_image_part(part: dict[str, Any]) -> bool:
    return part["type"] in ("image", "image_url")


def text_of(message: Message, marks_images: bool = False) -> Any:
    if not has_parts(message):
        return message.get("content")
    texts = []
    for part in message["content"]:
        if marks_images and is_image_part(part):
            texts.append(IMAGE_MARK)
        elif isinstance(part.get("text"), str):
            texts.append(part["text"])
        else:
            raise InputError(f"a message has a part of type {part['type']!r}. Only text is read.")
    return "".join(texts)


def is_blank(prompt: Any) -> bool:
    if is_chat(prompt):
        return all(is_blank(text_of(message, marks_images=True) or "") for message in prompt)
    return isinstance(prompt, str) and not prompt.strip()


def _is_empty(cell: Any) -> bool:
    return cell is None or is_blank(cell)


def template_settings(row: Row) -> dict[str, Any]:
    """A row's own `tools` and `chat_template_kwargs`. Tables hold them as JSON."""
    tools = row.get("tools")
    settings = row.get("chat_template_kwargs")
    if isinstance(tools, str):
        with suppress(ValueError):
            tools = json.loads(tools)
    if isinstance(settings, str):
        with suppress(ValueError):
            settings = json.loads(settings)
    own = {}
    if isinstance(settings, dict):
        own = {key: value for key, value in settings.items() if value is not None}
    if tools and isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
        own["tools"] = tools
    return own


def token_limit(row: Row) -> int | None:
    """The row's own `max_new_tokens`. Tables hold it as text, and pandas as a float."""
    limit = row.get(find_column("max_new_tokens", row) or "")
    if limit is None or limit == "" or limit != limit:
        return None
    with suppress(ValueError, TypeError, OverflowError):
        number = float(limit)
        if not isinstance(limit, bool) and number == int(number) and number > 0:
            return int(number)
    raise InputError(f'"max_new_tokens" must be a whole number above 0. It is {limit!r:.60}.')
