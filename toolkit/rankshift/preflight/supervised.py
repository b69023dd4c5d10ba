"""Checks each row of a supervised run, and sizes its job by the longest."""

import math
from typing import TYPE_CHECKING

from rankshift.config import Config
from rankshift.data.prompts import UnfitError
from rankshift.data.rows import Row
from rankshift.data.store import Entry
from rankshift.data.supervised import completion_of
from rankshift.hub.start import Inputs
from rankshift.samples.task import Prompt

if TYPE_CHECKING:
    from rankshift.chat.tokenizer import Tokenizer  # transformers takes seconds to import


class RowCheck:
    """Its two methods are for `Reader.read`, which calls one after the other on each row."""

    def __init__(self, tokenizer: "Tokenizer", view: Config) -> None:
        from rankshift.chat.demonstrations import Demonstrations

        self.longest = 0
        """The tokens of the longest context so far."""
        self._tokenizer = tokenizer
        self._rows = Demonstrations(tokenizer)
        self._column = view.data.completion_column
        self._limit = min(tokenizer.context, view.data.max_prompt_tokens or tokenizer.context)
        self._doubt: str | None = None

    def check(self, prompt: Prompt, row: Row) -> None:
        """Refuse a row that has nothing to train, or is too long."""
        self._tokenizer.check_lacks_no_image(prompt, row)
        completion = completion_of(row, self._column)
        contexts = self._rows.render(prompt, completion, row)
        self._doubt = self._rows.doubt(completion or prompt, contexts)
        # A text that cannot be the longest need not be tokenized.
        unsure = [c for c in contexts if not self._tokenizer.surely_fits(c.text, self.longest)]
        length = max((len(context.encode(self._tokenizer)) for context in unsure), default=0)
        if length > self._limit:
            is_the_models = self._limit == self._tokenizer.context
            whose = "the model" if is_the_models else "data.max_prompt_tokens"
            raise UnfitError(f"the row has {length} tokens, and {whose} takes {self._limit}.")
        self.longest = max(self.longest, length)

    def doubt(self, entry: Entry) -> str | None:
        return self._doubt


def as_job(config: Config, inputs: Inputs) -> Config:
    """Return the config that a job is planned and run by. The run folder keeps the user's."""
    if not config.is_supervised:
        return config
    longest = max(data.longest_row for data in (*inputs.data.values(), *inputs.eval_data))
    return for_rows_up_to(config, longest)


def for_rows_up_to(config: Config, longest: int) -> Config:
    """Return a supervised job's config: a group is one row, and no older version is kept.

    The longest row is planned as half prompt and half answer, which takes the most memory.
    """
    half = math.ceil(longest / 2)
    rollout = {"samples_per_prompt": 1, "lag": 0, "max_new_tokens": half}
    return config.model_copy(
        update={
            "rollout": config.rollout.model_copy(update=rollout),
            "data": config.data.model_copy(update={"max_prompt_tokens": half}),
        }
    )
