"""The prompt file: checked once, then read a row at a time, in an order fixed by the seed."""

import codecs
import hashlib
import json
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rankshift.config import DataConfig
from rankshift.errors import InputError, JobError, did_you_mean

Row = dict[str, Any]
Prompt = str | list[dict[str, Any]]


@dataclass(frozen=True)
class PromptIndex:
    """Where each row starts in the file. Ranks hold this, and not the rows."""

    offsets: "array[int]"
    columns: tuple[str, ...]
    sha256: str


def index_prompts(
    config: DataConfig, check_prompt: Callable[[Prompt], None] | None = None
) -> PromptIndex:
    """Check every row. `check_prompt` raises InputError for one that the model cannot take."""
    offsets, digest = array("q"), hashlib.sha256()
    columns: dict[str, None] = {}
    try:
        with open(config.path, "rb") as file:
            for number, line in enumerate(file, start=1):
                digest.update(line)
                text = line.removeprefix(codecs.BOM_UTF8)
                if not text.strip():
                    continue
                try:
                    row = _parse(text, config.prompt_column)
                    if check_prompt:
                        check_prompt(row[config.prompt_column])
                except InputError as error:
                    raise InputError(f"{config.path}, line {number}: {error}") from None
                offsets.append(file.tell() - len(text))
                columns |= dict.fromkeys(row)
    except OSError as error:
        raise InputError(f"data.path: cannot read {config.path}: {error.strerror}.") from None
    if not offsets:
        raise InputError(f"data.path: {config.path} has no rows.")
    return PromptIndex(offsets, tuple(columns), digest.hexdigest())


def _parse(line: bytes, column: str) -> Row:
    try:
        row = json.loads(line.decode())
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text. The data must be JSONL in UTF-8.") from None
    except ValueError as error:
        reason = getattr(error, "msg", error)
        raise InputError(f"not JSON ({reason}). Each line must be one JSON object.") from None
    if not isinstance(row, dict):
        raise InputError("not a JSON object. Each line must be one, with a key for each column.")
    if column not in row:
        hint = did_you_mean(column, row) or f" Set data.prompt_column={next(iter(row), 'NAME')}."
        raise InputError(f'no column "{column}" (found: {", ".join(row)}).{hint}')
    if not row[column] or not (isinstance(row[column], str) or _is_chat(row[column])):
        raise InputError(
            f'"{column}" must hold text, or messages that each have a role and content. '
            f"It holds {json.dumps(row[column]):.60}."
        )
    limit = row.get("max_new_tokens")
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InputError(f'"max_new_tokens" must be a whole number above 0. It is {limit!r:.60}.')
    return row


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(
        isinstance(message, dict) and {"role", "content"} <= message.keys() for message in prompt
    )


class Prompts:
    """The endless sequence of rows that a run trains on."""

    def __init__(self, config: DataConfig, index: PromptIndex, seed: int) -> None:
        self._config, self._index, self._seed = config, index, seed
        # Held open, so that replacing the file does not change a live run.
        self._file = Path(config.path).open("rb")  # noqa: SIM115
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def row_at(self, place: int) -> int:
        """The row that comes `place`-th in the run. Each pass over the data is shuffled anew."""
        rows = len(self._index.offsets)
        epoch, within = divmod(place, rows)
        if not self._config.shuffle:
            return within
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self._seed, epoch]).permutation(rows)
        return int(self._order[within])

    def read(self, row: int) -> Row:
        """A row with every column of the file. Those that it lacks are None."""
        self._file.seek(self._index.offsets[row])
        try:
            values = _parse(self._file.readline(), self._config.prompt_column)
        except InputError:
            raise JobError(f"{self._config.path} was changed while the job was running.") from None
        return dict.fromkeys(self._index.columns) | values

    def close(self) -> None:
        self._file.close()
