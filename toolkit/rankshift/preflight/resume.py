"""Whether a config may go on with the run that its folder already holds."""

from typing import Any

from rankshift.config import Config, dotted_keys
from rankshift.config.loading import load_config
from rankshift.errors import InputError
from rankshift.models.files import are_the_same
from rankshift.printing import log
from rankshift.storage.run_folder import RunFolder

# Sections and keys that change nothing that is learned, or that are checked by their effect.
_MAY_CHANGE = {
    *("epochs", "model.revision"),
    *("output", "steps", "ranks", "slurm", "checkpoint", "scoring", "eval", "tracking"),
    *("tools.timeout_seconds", "tools.processes", "lora.export", "offload.residents"),
    "offload.host_sum_fraction",
    *(
        "rollout.engine_args",
        "rollout.tensor_parallel",
        "rollout.max_age",
        "rollout.max_sequences",
        "rollout.prompts_per_unit",
    ),
    *("train.activation_checkpointing", "train.decay_until"),
}
# These change only the rounding, and so are fixed in a reproducible run alone.
_ROUNDING = (
    "train.micro_batch_tokens",
    "rollout.fixed_unit",
    "offload.gpu_fraction",
    "offload.subgroup_size",
)
_RESTORE = "Restore it, or choose another output."
_CHANGED = "has changed since the run started"


class Resume:
    def __init__(self, config: Config) -> None:
        self._config, self._folder = config, (folder := RunFolder(config.output))
        manifest = folder.read_manifest()
        self._summary = folder.read_summary() if manifest else None
        # A job that never finished a step has left nothing to protect, so a fix may change all.
        self._earlier = (
            manifest if manifest and (folder.read_metrics() or folder.checkpoints()) else {}
        )
        stored = self._earlier.get("config", {})
        if not config.steps and config.epochs and stored.get("epochs") == config.epochs:
            self._config = config.model_copy(update={"steps": stored["steps"]})

    @property
    def revision(self) -> str | None:
        model = self._earlier.get("config", {}).get("model", {})
        return model.get("revision") if model.get("name") == self._config.model.name else None

    @property
    def frozen(self) -> dict[str, Any]:
        """The thread count and GPU fraction that a reproducible run started with, and must keep."""
        earlier = self._earlier if self._config.reproducible else {}
        return earlier and {
            "threads": earlier["threads"],
            "fraction": earlier.get("gpu_fraction", 0.0),
        }

    def is_finished(self) -> bool:
        """Whether the folder holds all the steps. Refuses one that the run may not write in."""
        config, folder, summary = self._config, self._folder, self._summary
        if self._earlier and config.steps:
            self._check_settings(load_config(self._earlier["config"]))
            if (done := summary["steps"] if summary else folder.saved_steps()) > config.steps:
                raise InputError(
                    f"steps is {config.steps}, and {folder.root} already holds {done}. "
                    "Choose another output."
                )
        if summary and summary["steps"] == config.steps and (config.steps or config.eval.only):
            if config.eval.only or not (damage := folder.damage_to_model()):
                return True
            if folder.saved_steps() != config.steps:
                log.warning(f"{damage} No checkpoint is left to write it from.")
                return True
        folder.check_writable([folder.evaluations] + [folder.adapter] * bool(config.lora.rank))
        folder.lock.check_free()
        return False

    def _check_settings(self, earlier: Config) -> None:
        config = self._config
        for key in dotted_keys():
            is_free = key in _ROUNDING or {key, key.split(".")[0]} & _MAY_CHANGE
            if not is_free and config.get(key) != earlier.get(key):
                raise InputError(
                    f"{config.output} holds a run with {key}={earlier.get(key)}, and this config "
                    f"has {config.get(key)}. A resume cannot change that. Choose another output."
                )
        if config.warmup_steps != earlier.warmup_steps:
            raise InputError(
                f"{config.output} holds a run with a warm-up of {earlier.warmup_steps} steps, and "
                "train.warmup_ratio would change that. Branch from it with checkpoint.start_from."
            )
        if config.decay_until != earlier.decay_until:
            raise InputError(
                f"{config.output} holds a run whose rate decays until step {earlier.decay_until}, "
                f"and this config would change that. Set train.decay_until={earlier.decay_until}, "
                "or branch from it with checkpoint.start_from."
            )
        fixed = {key: earlier.get(key) for key in _ROUNDING}
        if not config.repeats_rollout:
            del fixed["rollout.fixed_unit"]
        if config.ranks.threads != "auto":
            fixed["ranks.threads"] = self._earlier["threads"]
        for key, value in fixed.items():
            if config.reproducible and config.get(key) != value:
                raise InputError(
                    f"{config.output} holds a reproducible run with "
                    f"{key.replace('fixed_unit', 'prompts_per_unit')}={value}, and this config "
                    f"makes it {config.get(key)}. That would change its bits."
                )

    def check_unchanged(self, hashes: dict[str, Any]) -> None:
        """Refuse other inputs."""
        config, earlier = self._config, self._earlier.get("sha256", {})
        if len({each.get("eval") for each in (earlier, hashes)} - {None}) > 1:
            log.warning("the held-out prompts have changed. eval.jsonl keeps the earlier results.")
        if earlier and not are_the_same(hashes["model"], earlier["model"]):
            raise InputError(f"{config.model.name} {_CHANGED}. {_RESTORE}")
        if earlier and hashes["data"] != earlier["data"]:
            raise InputError(f"{config.data.path} {_CHANGED}. {_RESTORE}")
        for name, found in earlier.get("frozen", {}).items():
            if not are_the_same(hashes["frozen"][name], found):
                raise InputError(f"{config.frozen_models[name]} {_CHANGED}. Restore it.")
        if any(hashes[part] != earlier[part] for part in earlier.keys() & {"rewards", "code"}):
            change = f"the code of the rewards, tools, loss or advantage {_CHANGED}."
            if config.reproducible:
                raise InputError(f"{change} {_RESTORE}")
            log.warning(change)
