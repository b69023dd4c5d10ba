"""Tells TRL's two forms of supervised rows apart: `messages`, or a `prompt` with a `completion`."""

from rankshift.data.prompts import NoColumnError, PromptMaker, UnfitError, is_chat
from rankshift.data.rows import Row, find_column
from rankshift.errors import InputError, did_you_mean
from rankshift.samples.task import Prompt


def completion_of(row: Row, column: str) -> Prompt | None:
    """Return the row's completion, or None if it has none."""
    completion = row.get(find_column(column, row) or "")
    # Only NaN differs from itself.
    if completion in (None, "", []) or completion != completion:
        return None
    if not isinstance(completion, str) and not is_chat(completion):
        raise InputError(
            f'"{column}" must hold text, or messages that each have a role and content. '
            f"It holds {completion!r:.60}."
        )
    return completion


class SupervisedPrompts(PromptMaker):
    """Where a row has no completion, its prompt is the whole chat."""

    def make(self, row: Row) -> Prompt:
        config = self._config
        column = config.completion_column
        if completion_of(row, column):
            return super().make(row)
        # Many published sets have a `prompt` beside their `messages`, which repeats the first.
        names_no_prompt = config.prompt_column == "prompt" and not config.prompt_template
        messages = row.get(find_column("messages", row) or "")
        if names_no_prompt and messages is not None:
            if not is_chat(messages):
                raise InputError(
                    '"messages" must hold a list of messages that each have a role and content. '
                    f"It holds {messages!r:.60}."
                )
            return super().make({"prompt": messages})
        prompt = super().make(row)
        if find_column(column, row):
            raise UnfitError("the completion is empty.")
        if isinstance(prompt, str):
            advice = " Set data.completion_column, or give each row a chat as messages."
            raise NoColumnError(column, row, did_you_mean(column, row) or advice)
        return prompt

    def doubt(self, row: Row, prompt: Prompt) -> str | None:
        """That the assistant speaks last is no cause for a warning here."""
        return super().doubt(row, "")
