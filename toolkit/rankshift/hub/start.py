"""What a job is given: its checked inputs, and what rank 0 has settled for everyone."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rankshift.config import Config
from rankshift.data.dataset import Dataset
from rankshift.models.files import ModelFiles
from rankshift.storage.code import Code
from rankshift.train.setup import TrainingSetup


@dataclass(frozen=True)
class Inputs:
    """The things that a config names, found and checked."""

    model: ModelFiles
    data: dict[str, Dataset]
    """Each training set's rows, by its name. A replay and an evaluation have none."""
    eval_data: list[Dataset]
    tool_schemas: dict[str, list[dict[str, Any]]]
    """By the keys of `Config.views`."""
    code: Code
    hashes: dict[str, Any]
    frozen: dict[str, ModelFiles] = field(default_factory=dict)
    """The teacher and the reward models, by their names in `Config.frozen_models`."""
    modules: frozenset[str] = frozenset()
    """The modules that importing the user's code has loaded."""
    image_tokens: int = 0
    """The most tokens that the images of one prompt take. It is 0 where none has any."""


@dataclass(frozen=True)
class Origin:
    """Where a run has begun. All but a branch begin at step 0, with the data's first row."""

    checkpoint: str | None = None
    step: int = 0
    data_offsets: dict[str, int] = field(default_factory=dict)
    """For each training set: what a branch adds to its own count, to go on in the set's order."""
    has_new_data: bool = False


@dataclass(frozen=True)
class Start:
    """What rank 0 tells every rank once the run is checked and its folder is claimed."""

    config: Config
    inputs: Inputs
    origin: Origin
    threads: int | None
    """The CPU threads of each rank. None lets it use its share of the cores."""
    gpu_fraction: float | Literal["auto"]
    """The GPU's share of the update."""
    training: TrainingSetup
    gpu_share: float
    """The share of a GPU that the memory plan leaves to an engine which reserves it at once."""
    resident_bytes: float
    """The GPU memory that the memory plan leaves to a trainer's `auto` residents."""
