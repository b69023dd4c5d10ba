"""Fits a config to a job that has fewer ranks than the config names."""

import os
from typing import Any

from rankshift.config import Config
from rankshift.config.job import RanksConfig
from rankshift.config.learning import RolloutConfig, TrainConfig
from rankshift.errors import InputError
from rankshift.processes import FULL_SIZE, launched_tasks
from rankshift.storage.run_folder import RunFolder


def for_remaining_ranks(config: Config) -> Config:
    """After a restart on fewer nodes, scale a split that names its trainers in proportion."""
    full_size = os.environ.get(FULL_SIZE)
    if not full_size:
        return config
    ranks_before = int(full_size.split()[1])
    ranks_now = launched_tasks() or 1
    if ranks_now == ranks_before:
        return config
    ranks = config.ranks
    if ranks_now < config.cell_size():
        raise InputError(
            f"{ranks_now} of {ranks_before} ranks are left, and a cell has {config.cell_size()}. "
            "Raise slurm.min_nodes, or set train.shards=auto."
        )
    manifest = RunFolder(config.output).read_manifest() or {}
    cell = min(config.cell_size(auto_shards=manifest.get("shards", 1)), ranks_now)

    def scaled(trainers: int) -> int:
        cells = trainers * ranks_now // ranks_before // cell
        return max(1, cells) * cell

    changes: dict[str, Any] = {"workers": "auto"}
    if ranks.trainers:
        changes["trainers"] = scaled(ranks.trainers)
    if ranks.script:
        changes["script"] = [scaled(trainers) for trainers in ranks.script]
    if ranks.policy == "static" and ranks_now == cell:
        # One cell cannot be split.
        changes["policy"] = "elastic"
        changes["trainers"] = None
    return config.model_copy(update={"ranks": ranks.model_copy(update=changes)})


def for_one_task(config: Config) -> Config:
    """Shrink a run's request to one task with at most one GPU, for a job that trains nothing."""
    gpus = min(1, config.slurm.gpus_per_node)
    slurm = config.slurm.model_copy(update={"nodes": 1, "min_nodes": None, "gpus_per_node": gpus})
    defaults = {"ranks": RanksConfig(), "rollout": RolloutConfig(), "train": TrainConfig()}
    return config.model_copy(update={"slurm": slurm, **defaults})
