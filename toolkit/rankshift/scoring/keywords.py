"""Fills a reward function's keywords from a group's samples and its row, as TRL or verl would."""

from copy import deepcopy
from typing import Any

from rankshift.data.rows import find_column
from rankshift.errors import InputError
from rankshift.usercode.functions import Function

Arguments = dict[str, list[Any]]
"""For each keyword, a list with an entry for each sample."""

# Marks what a function gets only if it asks for it, so that its `**kwargs` hold only columns.
ON_REQUEST = "on request: "
_TRL_KEYWORDS = ("prompts", "completions", "completion_ids")
_PARTS = ("completion_thinking", "completion_answer")
# verl's keywords, by the names that its batch manager has for them.
_VERL_KEYWORDS = {
    "solution_strs": "solution_str",
    "data_sources": "data_source",
    "ground_truths": "ground_truth",
    "extra_infos": "extra_info",
}
# Where the expected answer is, in TRL's layouts and in verl's.
_ANSWERS = ("ground_truth", "reward_model.ground_truth", "answer", "solution")


class Keywords:
    def __init__(
        self, path: str, function: Function, columns: dict[str, str], fixed: set[str]
    ) -> None:
        """`columns` is the user's own choice for some keywords. Those in `fixed` need no column."""
        self._path = path
        self._function = function
        self._columns = columns
        self._fixed = fixed
        # One that takes all in `**kwargs` shows its form by the names that it looks up there.
        forms = {*_TRL_KEYWORDS, "solution_str", "solution_strs"}
        names = set(function.named if forms & set(function.named) else function.asked_for)
        self.is_per_sample = names & forms == {"solution_str"}

    def calls(self, given: Arguments) -> list[dict[str, Any]]:
        """Return the keywords of one call for the group or, in verl's form, of one a sample."""
        function = self._function
        found = {}
        if self.is_per_sample:
            parts = [name for name in _PARTS if name in function.asked_for]
            wanted = [*_VERL_KEYWORDS.values(), *function.required, *parts]
        else:
            wanted = function.asked_for
            found = {key: values for key, values in given.items() if not key.startswith(ON_REQUEST)}
        missing = [key for key in wanted if key not in found]
        for key in [*self._columns, *missing]:
            values = self._look_up(key, given)
            if values:
                found[key] = values
            elif key in self._columns or (key in function.required and key not in self._fixed):
                known = [name for name in given if not name.startswith(ON_REQUEST)]
                raise InputError(
                    f'rewards: {self._path} needs a column "{self._columns.get(key, key)}", or '
                    f"that key in its args. It can be given: {', '.join(known)}."
                )
        found = function.accepted(found)
        if not self.is_per_sample:
            return [found]
        calls = []
        for number in range(len(given["completions"])):
            calls.append(deepcopy({key: values[number] for key, values in found.items()}))
        return calls

    def _look_up(self, key: str, given: Arguments) -> list[Any] | None:
        """Return a keyword's value for each sample, or None if nothing can fill it."""
        if key in self._columns:
            return _column(self._columns[key], given)
        singular = _VERL_KEYWORDS.get(key, key)
        count = len(given["completions"])
        found = _column(key, given) or _column(singular, given)
        if found:
            return found
        if not (self.is_per_sample or key in _VERL_KEYWORDS or key in self._function.required):
            return None
        if singular in _ANSWERS:
            return next(filter(None, (_column(name, given) for name in _ANSWERS)), None)
        if singular == "extra_info":
            return [{} for _ in range(count)]
        return [None] * count if singular == "data_source" else None


def _column(path: str, given: Arguments) -> list[Any] | None:
    """Find a column in any letter case, or a field of one, as in `reward_model.ground_truth`."""
    name = find_column(path, given) or find_column(ON_REQUEST + path, given)
    if name:
        return given[name]
    outer, _, field = path.rpartition(".")
    cells = _column(outer, given) if outer else None
    if cells and all(cell is None or (isinstance(cell, dict) and field in cell) for cell in cells):
        return [None if cell is None else cell[field] for cell in cells]
    return None
