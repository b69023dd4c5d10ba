"""What a job is given: its checked inputs, and what rank 0 has settled for everyone."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rankshift.config import Config
from rankshift.data.dataset import Dataset
from rankshift.models.files import ModelFiles
from rankshift.storage.code import Code


@dataclass(frozen=True)
class Inputs:
    """The things that a config names, found and checked."""

    model: ModelFiles
    data: Dataset | None
    """None for a run that trains on another's samples."""
    eval_data: list[Dataset]
    tool_schemas: list[dict[str, Any]]
    code: Code
    hashes: dict[str, Any]
    frozen: dict[str, ModelFiles] = field(default_factory=dict)
    modules: frozenset[str] = frozenset()
    """Those that importing the user's code has loaded."""


@dataclass(frozen=True)
class Origin:
    """Where a run has begun. All but a branch begin at step 0, with the data's first row."""

    checkpoint: str | None = None
    step: int = 0
    data_offset: int = 0
    """A step's first prompt is number `step * prompts_per_step + data_offset` of the order."""
    has_new_data: bool = False


@dataclass(frozen=True)
class Start:
    config: Config
    inputs: Inputs
    origin: Origin
    threads: int | None
    """None lets each rank use its share of the cores."""
    gpu_fraction: float | Literal["auto"]
    smallest_team: int | None
    gpu_share: float
    """What the memory plan leaves to an engine that takes its memory at once."""
    resident_bytes: float
    """What it leaves to a trainer's `auto` residents."""
