"""Reads and checks every row once, before step 0."""

import hashlib
import logging
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from rankshift.config.inputs import DataConfig
from rankshift.data import rows
from rankshift.data.prompts import Prompt, PromptMaker, UnfitError, token_limit
from rankshift.data.rows import Row, RowError
from rankshift.data.sources import Source, find_sources
from rankshift.data.store import Entry, Store
from rankshift.errors import InputError

log = logging.getLogger("rankshift")
_UNFIT_SHOWN = 10


@dataclass(frozen=True)
class Dataset:
    store: Store
    columns: tuple[str, ...]
    sha256: str
    example: Entry
    """The first, also where the rows were only checked."""

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: int) -> Entry:
        """Its row has every column of the data. Those that it lacked are None."""
        entry = self.store[index]
        return entry._replace(row=dict.fromkeys(self.columns) | entry.row)


class Reader:
    def __init__(self, config: DataConfig) -> None:
        """Finds the sources, so that a wrong path is refused before anything slow is loaded."""
        self._config, self._maker = config, PromptMaker(config)
        self._sources = find_sources(config)
        self._columns: dict[str, None] = {}
        self._first: Entry | None = None
        self._unfit: list[str] = []
        self._unfit_count = 0

    def read(
        self,
        check: Callable[[Prompt], None] = lambda _: None,
        most: int | None = None,
        keep: bool = True,
    ) -> Dataset:
        """`check` refuses a prompt that the model cannot take. Without `keep`, it only checks."""
        store = Store(islice(self._entries(check), most), keep)
        self._report_unfit()
        if not self._first:
            raise InputError(f"{self._config.path} has no rows to use.")
        hashes = [source.sha256() for source in self._sources]
        joined = hashlib.sha256("".join(hashes).encode()).hexdigest()
        example = self._first._replace(row=self._columns | self._first.row)
        return Dataset(store, tuple(self._columns), joined if hashes[1:] else hashes[0], example)

    def _entries(self, check: Callable[[Prompt], None]) -> Iterator[bytes]:
        for place, (source, number, row) in enumerate(self._rows()):
            try:
                if rows.is_too_deep(row):
                    raise InputError(rows.TOO_DEEP)
                prompt = self._maker.make(row)
                entry = pickle.dumps((place, row, prompt, token_limit(row)))
                if len(entry) > rows.MAX_BYTES and len(pickle.dumps(row)) > rows.MAX_BYTES:
                    raise InputError(rows.TOO_LARGE)
                check(prompt)
            except UnfitError as error:
                self._note_unfit(source.place(number), error)
                continue
            except InputError as error:
                raise InputError(f"{source.place(number)}: {error}") from None
            if not row.keys() <= self._columns.keys():
                self._columns |= dict.fromkeys(row)
            self._first = self._first or Entry(place, row, prompt, None)
            yield entry

    def _rows(self) -> Iterator[tuple[Source, int, Row]]:
        for source in self._sources:
            try:
                for number, row in source.rows(self._maker.key_column):
                    # A row of one empty value is an empty prompt, and is reported as one.
                    if len(row) == 1 or any(value not in (None, "") for value in row.values()):
                        yield source, number, row
            except RowError as error:
                raise InputError(f"{source.place(error.number)}: {error}") from None

    def _note_unfit(self, place: str, error: UnfitError) -> None:
        self._unfit_count += 1
        if len(self._unfit) < _UNFIT_SHOWN:
            file, _, row = place.rpartition(", ")
            is_named = any(earlier.startswith(f"{file}, ") for earlier in self._unfit)
            self._unfit.append(f"{row if is_named else place}: {str(error).rstrip('.')}")

    def _report_unfit(self) -> None:
        if not (count := self._unfit_count):
            return
        more = f"; and {count - len(self._unfit):,} more" * (count > len(self._unfit))
        listed = "; ".join(self._unfit) + more
        if not self._config.drop_unfit:
            raise InputError(f"{listed}. To leave such rows out, set data.drop_unfit=true.")
        log.warning(f"dropped {count:,} row{'s' * (count > 1)}: {listed}.")
