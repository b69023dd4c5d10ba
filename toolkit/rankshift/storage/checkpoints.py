"""Checkpoints: a safetensors file from each rank, and an index. None depends on the rank count.

docs/run-folder.md describes the format.
"""

import json
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rankshift.errors import InputError, JobError
from rankshift.storage import files
from rankshift.storage.run_folder import TIMED, step_of

FORMAT = 1
_INDEX = "checkpoint.json"
RETRY_PAUSES_S = (1, 2, 4, 8)
T = TypeVar("T")


class Position(NamedTuple):
    """How far a run has come."""

    step: int = 0
    passed_over: tuple[int, ...] = ()
    """In `first_done` order, the places that are not trained although later ones are."""
    oldest_version: int = 0


class DamagedCheckpointError(InputError):
    pass


def _patiently(read: Callable[[Path], T], path: Path) -> T:
    """Read a file, and try again a few times if that fails.

    A parallel file system may fail for a moment. That says nothing about the file.
    """
    for pause_s in RETRY_PAUSES_S:
        with suppress(OSError):
            return read(path)
        time.sleep(pause_s)
    try:
        return read(path)
    except OSError as error:
        raise JobError(
            f"cannot read {path}: {error.strerror or error}. If it is lost for good, move "
            f"{path.parent} away, and a run goes on from the checkpoint before it."
        ) from None


def _read_tensor(name: str, shard: Path) -> torch.Tensor:
    with safe_open(shard, "pt") as file:
        return file.get_tensor(name)


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.view(torch.uint8).numpy().data)


def _seal(index: Mapping[str, Any]) -> int:
    """The checksum of an index."""
    return zlib.crc32(json.dumps(index, sort_keys=True).encode())


def write_shard(path: Path, rank: int, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Write one rank's part of the checkpoint at `path`, and return its entries for the index."""
    shard = files.partial_path(path) / f"rank-{rank:05d}.safetensors"
    # The checksums are worked out while the disk is busy.
    with files.writing(shard), ThreadPoolExecutor(1) as thread:
        shard.parent.mkdir(exist_ok=True)
        try:
            save_file(tensors, shard)
        except SafetensorError as error:
            raise JobError(f"cannot write {shard}: {error}.") from error
        synced = thread.submit(files.sync, shard)
        entries = {}
        for name, tensor in tensors.items():
            entries[name] = {"file": shard.name, "crc32": _checksum(tensor)}
        synced.result()
    return entries


def commit(
    path: Path, shards: Sequence[dict[str, Any]], facts: Mapping[str, Any], is_timed: bool
) -> None:
    """Finish a checkpoint whose shards have all been written."""
    tensors: dict[str, Any] = {}
    for shard in shards:
        tensors.update(shard)
    index = {"format": FORMAT, **facts, "tensors": tensors}
    sealed = index | {"crc32": _seal(index)}
    files.write_json(files.partial_path(path) / _INDEX, sealed, indent=None)
    with files.writing(path):
        if is_timed:
            (files.partial_path(path) / TIMED).touch()
        files.commit(path)


class Checkpoint:
    """Reads a checkpoint by place in the flat parameters, so subgroups may be of any size."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.step = step_of(path)
        try:
            facts = json.loads(_patiently(Path.read_bytes, path / _INDEX))
            seal = facts.pop("crc32", None)
            is_whole = facts["step"] == self.step and seal in (None, _seal(facts))
            self._entries = facts["tensors"]
            self._size = facts["subgroup_size"]
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(f"{path / _INDEX} is damaged ({error}).") from None
        self.facts = facts
        files.check_format(path, facts.get("format", 0), FORMAT)
        if not is_whole:
            raise DamagedCheckpointError(f"{path / _INDEX} fails its checksum.")

    @property
    def oldest_version(self) -> int:
        older = (name.split("/")[0] for name in self._entries if name.startswith("version-"))
        return min((int(name.removeprefix("version-")) for name in older), default=self.step)

    def fits(self, parameters: list[Any]) -> bool:
        return json.loads(json.dumps(parameters)) == self.facts["parameters"]

    def check_fits(self, parameters: list[Any], key: str) -> None:
        """Refuse a checkpoint whose parameters are not those that a layout describes."""
        if not self.fits(parameters):
            raise InputError(f"{key}: {self.path} is of a model or an adapter of another shape.")

    def read(self, kind: str, start: int, out: torch.Tensor) -> None:
        """Fill `out` with the masters, a moment or an older version, from element `start` on."""
        stop = start + len(out)
        first_number = start // self._size
        last_number = (stop - 1) // self._size
        for number in range(first_number, last_number + 1):
            values = self._subgroup(f"{kind}/{number}")
            offset = number * self._size
            wanted = values[max(0, start - offset) : stop - offset]
            at = max(0, offset - start)
            out[at : at + len(wanted)] = wanted

    def _subgroup(self, name: str) -> torch.Tensor:
        shard = self.path / self._entries[name]["file"]
        try:
            values = _patiently(partial(_read_tensor, name), shard)
        except SafetensorError as error:
            raise DamagedCheckpointError(f"{shard} is damaged: {error}.") from None
        if _checksum(values) != self._entries[name]["crc32"]:
            raise DamagedCheckpointError(f"{name} in {shard} fails its checksum.")
        return values
