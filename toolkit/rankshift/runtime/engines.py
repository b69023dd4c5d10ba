"""Checks and builds the rollout engine and the training backend that a config names."""

import importlib.metadata
import importlib.util
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.rollout.frozen import Code, Importer
from rankshift.schedule.messages import Team
from rankshift.train.algorithm import Algorithm

if TYPE_CHECKING:
    from rankshift.models.module import Model
    from rankshift.models.weights import Weights
    from rankshift.rollout.engine import RolloutEngine
    from rankshift.train.trainer import Trainer

log = logging.getLogger("rankshift")
_TESTED = {"vllm": "0.32.0", "deepspeed": "0.19.9"}


def versions(config: Config) -> dict[str, str]:
    """The versions of the extras that the run uses. Refuses a run whose extra is missing."""
    found = {}
    for key in ("rollout.engine", "train.backend"):
        if (name := config.get(key)) == "torch":
            continue
        if not importlib.util.find_spec(name):
            raise InputError(
                f"{key} is {name}, which is not installed. In rankshift's folder, run: "
                f"pip install '.[{name}]'"
            )
        found[name] = "unknown"
        # Some builds of vLLM go by another name.
        for distribution in (name, f"{name}-cpu"):
            with suppress(importlib.metadata.PackageNotFoundError):
                found[name] = importlib.metadata.version(distribution)
    return found


def check(config: Config, model: Path) -> None:
    for name, version in versions(config).items():
        if version.split("+")[0] != _TESTED[name]:
            log.warning(
                "%s is at %s, and rankshift is tested with %s.", name, version, _TESTED[name]
            )
    if config.rollout.engine == "vllm":
        from rankshift.rollout import vllm_engine

        vllm_engine.check(model, config.rollout)


def make_engine(
    config: Config, folder: Path, model: "Model", eos_ids: frozenset[int], gpu_share: float
) -> "RolloutEngine":
    """`gpu_share` is what the memory plan leaves to an engine that takes its memory at once."""
    if config.rollout.engine == "vllm":
        from rankshift.rollout.vllm_engine import VllmEngine

        return VllmEngine(folder, model, config.rollout, eos_ids, gpu_share)
    from rankshift.rollout.torch_engine import TorchEngine

    return TorchEngine(model, config.rollout.temperature, eos_ids)


def make_trainer(
    config: Config,
    model: "Model",
    base: "Weights | None",
    code: Code,
    form_group: Callable[[Team | None], None],
) -> "Trainer":
    from rankshift.train.objective import Objective

    objective = Objective(Algorithm.of(config), Importer(code))
    reference = model.reference(base) if base and config.train.kl_coef else None
    if config.train.backend == "deepspeed":
        from rankshift.train.zero3_trainer import Zero3Trainer

        return Zero3Trainer(model, config, objective, reference, form_group)
    from rankshift.train.torch_trainer import TorchTrainer

    return TorchTrainer(model, config, objective, reference)
