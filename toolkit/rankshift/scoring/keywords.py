"""Fills a reward function's keywords from a group's samples and its row, as TRL or verl would."""

from copy import deepcopy
from typing import Any

from rankshift.data.rows import find_column
from rankshift.errors import InputError
from rankshift.usercode.functions import Function

Arguments = dict[str, list[Any]]
"""By keyword, an entry for each sample."""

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
        self._path, self._function, self._columns, self._fixed = path, function, columns, fixed
        # One that takes all in `**kwargs` shows its form by the names that it looks up there.
        forms = {*_TRL_KEYWORDS, "solution_str", "solution_strs"}
        names = set(function.named if forms & set(function.named) else function.asked_for)
        self.is_per_sample = names & forms == {"solution_str"}

    def calls(self, given: Arguments) -> list[dict[str, Any]]:
        """The keywords of one call for the group or, in verl's form, of one for each sample."""
        function, found = self._function, {}
        if self.is_per_sample:
            parts = [name for name in _PARTS if name in function.asked_for]
            wanted = [*_VERL_KEYWORDS.values(), *function.required, *parts]
        else:
            wanted = function.asked_for
            found = {key: values for key, values in given.items() if not key.startswith(ON_REQUEST)}
        for key in [*self._columns, *(key for key in wanted if key not in found)]:
            if values := self._look_up(key, given):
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
        samples = range(len(given["completions"]))
        return [deepcopy({key: values[n] for key, values in found.items()}) for n in samples]

    def _look_up(self, key: str, given: Arguments) -> list[Any] | None:
        if key in self._columns:
            return _column(self._columns[key], given)
        singular, count = _VERL_KEYWORDS.get(key, key), len(given["completions"])
        if found := _column(key, given) or _column(singular, given):
            return found
        if not (self.is_per_sample or key in _VERL_KEYWORDS or key in self._function.required):
            return None
        if singular in _ANSWERS:
            return next(filter(None, (_column(name, given) for name in _ANSWERS)), None)
        if singular == "extra_info":
            return [{} for _ in range(count)]
        return [None] * count if singular == "data_source" else None


def _column(path: str, given: Arguments) -> list[Any] | None:
    """A column in any letter case, or a field of one, as in `reward_model.ground_truth`."""
    if name := find_column(path, given) or find_column(ON_REQUEST + path, given):
        return given[name]
    outer, _, field = path.rpartition(".")
    cells = _column(outer, given) if outer else None
    if cells and all(cell is None or (isinstance(cell, dict) and field in cell) for cell in cells):
        return [cell and cell[field] for cell in cells]
    return None
