"""Reads and checks every row once, before step 0."""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from rankshift.config.inputs import DataConfig
from rankshift.data import rows
from rankshift.data.images import ImageReader
from rankshift.data.prompts import NoColumnError, PromptMaker, UnfitError, is_blank, token_limit
from rankshift.data.rows import Row, RowError, find_column
from rankshift.data.sources import Source, find_sources
from rankshift.data.store import Entry, Store
from rankshift.errors import InputError
from rankshift.printing import log
from rankshift.samples.task import Prompt

_PlacedRows = Iterator[tuple[Source, int, Row]]

_BLANK = "the prompt has nothing but white space"
_ROWS_SHOWN = 10
_ROWS_SEARCHED = 1000
TASK_COLUMN = "task"
"""The column that holds a task's number, for an environment that has a task set."""


@dataclass(frozen=True)
class Dataset:
    store: Store
    columns: tuple[str, ...]
    sha256: str
    example: Entry
    """The first entry. It is there even where the rows were only checked, and not stored."""
    longest_row: int = 0
    """In tokens, where the rows hold their answers."""
    image_tokens: int = 0
    """The most tokens that the images of one row take."""

    @classmethod
    def of_tasks(cls, keys: list[str] | None) -> "Dataset":
        """Make a stand-in for data: a row for each task of a task set, or else one empty row."""
        rows = [{}] if keys is None else [{TASK_COLUMN: number} for number in range(len(keys))]
        entries = [Entry(number, row, "", None) for number, row in enumerate(rows)]
        store = Store(pickle.dumps(tuple(entry)) for entry in entries)
        sha256 = hashlib.sha256(ascii(keys).encode()).hexdigest()
        return cls(store, tuple(rows[0]), sha256, entries[0])

    @property
    def has_prompts(self) -> bool:
        """Whether the data has prompts. If not, each is empty, and an environment gives it."""
        return self.example.prompt != ""

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: int) -> Entry:
        """An entry, whose row has every column of the data. Those that it lacked are None."""
        entry = self.store[index]
        return entry._replace(row=dict.fromkeys(self.columns) | entry.row)


class _Findings:
    """Counts rows, and lists the first few."""

    def __init__(self) -> None:
        self.count = 0
        self._shown: list[str] = []

    def add(self, place: str, cause: object) -> None:
        self.count += 1
        if len(self._shown) < _ROWS_SHOWN:
            file, _, row = place.rpartition(", ")
            is_named = any(earlier.startswith(f"{file}, ") for earlier in self._shown)
            self._shown.append(f"{row if is_named else place}: {str(cause).rstrip('.')}")

    def __str__(self) -> str:
        more = self.count - len(self._shown)
        shown = "; ".join(self._shown)
        return f"{shown}; and {more:,} more" if more else shown


class Reader:
    def __init__(
        self, config: DataConfig, needs_prompts: bool = True, maker: type[PromptMaker] = PromptMaker
    ) -> None:
        """Finds the sources, so that a wrong path is refused before anything slow is loaded."""
        self._config = config
        self._maker = maker(config)
        self._needs_prompts = needs_prompts
        self._sources = find_sources(config)
        self._columns: dict[str, None] = {}
        self._first: Entry | None = None
        self._images: ImageReader | None = None
        self._unfit = _Findings()
        self._blank = _Findings()
        self._doubts = _Findings()

    def read(
        self,
        check: Callable[[Prompt, Row], None] = lambda *_: None,
        doubt: Callable[[Entry], str | None] = lambda _: None,
        most: int | None = None,
        keep: bool = True,
        images: ImageReader | None = None,
    ) -> Dataset:
        """Read and check the rows, up to `most` of them.

        `check` may refuse a prompt, and `doubt` warn of a row. `keep` stores the rows.
        """
        self._images = images
        store = Store(islice(self._entries(check, doubt), most), keep)
        self._report()
        if not self._first:
            raise InputError(f"{self._config.path} has no rows to use.")
        try:
            self._maker.check_columns(self._columns)
        except NoColumnError as error:
            raise InputError(f"data.prompt_template: {error}{error.hint}") from None
        hashes = [source.sha256() for source in self._sources]
        hashes += images.hashes() if images else []
        if len(hashes) > 1:
            sha256 = hashlib.sha256("".join(hashes).encode()).hexdigest()
        else:
            sha256 = hashes[0]
        example = self._first._replace(row=self._columns | self._first.row)
        image_tokens = images.most_tokens if images else 0
        return Dataset(store, tuple(self._columns), sha256, example, image_tokens=image_tokens)

    def _entries(
        self, check: Callable[[Prompt, Row], None], doubt: Callable[[Entry], str | None]
    ) -> Iterator[bytes]:
        rest, has_prompts = self._look_for_prompts(self._rows())
        for place, (source, number, row) in enumerate(rest):
            try:
                if self._images:
                    row = self._images.with_files(row, source.folder)
                prompt = self._maker.make(row) if has_prompts else self._no_prompt(row)
                entry = Entry(place, row, prompt, token_limit(row))
                pickled = pickle.dumps(tuple(entry))
                rows.check_limits(row, pickled)
                if has_prompts and is_blank(prompt):
                    if self._config.drop_unfit:
                        raise UnfitError(_BLANK)
                    self._blank.add(source.place(number), _BLANK)
                check(prompt, row)
                if self._images:
                    self._images.note(row)
                cause = self._maker.doubt(row, prompt) or doubt(entry)
            except RecursionError:
                raise InputError(f"{source.place(number)}: {rows.TOO_DEEP}") from None
            except UnfitError as error:
                self._unfit.add(source.place(number), error)
                continue
            except NoColumnError as error:
                later = islice(rest, _ROWS_SEARCHED)
                others = (find_column(error.name, other) for _, _, other in later)
                hint = " Other rows have it." if self._first or any(others) else error.hint
                raise InputError(f"{source.place(number)}: {error}{hint}") from None
            except InputError as error:
                raise InputError(f"{source.place(number)}: {error}") from None
            if cause:
                self._doubts.add(source.place(number), cause)
            if not row.keys() <= self._columns.keys():
                self._columns |= dict.fromkeys(row)
            self._first = self._first or entry
            yield pickled

    def _look_for_prompts(self, found: _PlacedRows) -> tuple[_PlacedRows, bool]:
        """Return the same rows, and whether to make prompts of them.

        Prompts are made where they are needed, a setting names them, or the first row has one.
        """
        config = self._config
        if self._needs_prompts or config.prompt_template or config.prompt_column != "prompt":
            return found, True
        first = list(islice(found, 1))
        has_prompts = any(find_column("prompt", row) for _, _, row in first)
        return chain(first, found), has_prompts

    def _no_prompt(self, row: Row) -> str:
        if find_column("prompt", row):
            raise InputError('it has a column "prompt", and the first row has none.')
        return ""

    def _rows(self) -> _PlacedRows:
        for source in self._sources:
            earlier = dict(self._columns)
            try:
                for number, row in source.rows(self._maker.key_column):
                    if earlier and not row.keys() <= earlier.keys():
                        row = _spelt_as(earlier, row)
                    # A row of one empty value is an empty prompt, and is reported as one.
                    if any(row.values()) or len(row) == 1 or 0 in row.values():
                        yield source, number, row
            except RowError as error:
                raise InputError(f"{source.place(error.number)}: {error}") from None

    def _report(self) -> None:
        advice = "To leave such rows out, set data.drop_unfit=true."
        if self._unfit.count and not self._config.drop_unfit:
            raise InputError(f"{self._unfit}. {advice}")
        if self._unfit.count:
            noun = "rows" if self._unfit.count > 1 else "row"
            log.warning(f"dropped {self._unfit.count:,} {noun}: {self._unfit}.")
        if self._blank.count:
            log.warning(f"{self._blank}. {advice}")
        if self._doubts.count:
            log.warning(f"{self._doubts}.")


def _spelt_as(columns: Row, row: Row) -> Row:
    """Rename a later file's columns to the letter case that an earlier file has given them."""
    renamed = {find_column(name, columns) or name: value for name, value in row.items()}
    return renamed if len(renamed) == len(row) else row
