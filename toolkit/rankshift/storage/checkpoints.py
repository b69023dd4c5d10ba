"""Checkpoints: a safetensors file from each rank, and an index. None depends on the rank count.

docs/run-folder.md describes the format.
"""

import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from rankshift.errors import InputError, JobError
from rankshift.storage import files

FORMAT = 1
_INDEX = "checkpoint.json"


class Position(NamedTuple):
    """How far a run has come in its data."""

    step: int = 0
    passed_over: tuple[int, ...] = ()
    """In `first_done` order, the places that are not trained although later ones are."""


class DamagedCheckpointError(Exception):
    pass


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.view(torch.uint8).numpy().data)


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
        entries = {name: {"file": shard.name, "crc32": _checksum(t)} for name, t in tensors.items()}
        synced.result()
    return entries


def commit(path: Path, shards: Sequence[dict[str, Any]], facts: Mapping[str, Any]) -> None:
    """Finish a checkpoint whose shards have all been written."""
    tensors = {name: entry for shard in shards for name, entry in shard.items()}
    index = {"format": FORMAT, **facts, "tensors": tensors}
    files.write_json(files.partial_path(path) / _INDEX, index, indent=None)
    with files.writing(path):
        files.commit(path)


def read_into(path: Path, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Fill `tensors` by name, and return the facts that were saved beside them."""
    try:
        index = files.read_json(path / _INDEX)
    except InputError as error:
        raise DamagedCheckpointError(error) from None
    files.check_format(path, index["format"], FORMAT)
    entries = index.pop("tensors")
    for name, tensor in tensors.items():
        shard = path / entries[name]["file"]
        try:
            with safe_open(shard, "pt") as file:
                tensor.copy_(file.get_tensor(name))
        except (OSError, SafetensorError) as error:
            raise DamagedCheckpointError(f"cannot read {shard}: {error}.") from None
        if _checksum(tensor) != entries[name]["crc32"]:
            raise DamagedCheckpointError(f"{name} in {shard} fails its checksum.")
    return index
