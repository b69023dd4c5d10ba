"""Whether a config may go on with the run that its folder already holds."""

from pathlib import Path
from typing import Any

from rankshift.config import Config
from rankshift.config.defaults import current_defaults, with_defaults
from rankshift.errors import InputError
from rankshift.models.files import are_the_same
from rankshift.preflight.branch import by_set
from rankshift.preflight.images import with_vision_tower
from rankshift.preflight.settings import check_settings
from rankshift.preflight.splitting import Split
from rankshift.printing import log
from rankshift.storage import attempts, sweep_folder
from rankshift.storage.run_folder import RunFolder

_RESTORE = "Restore it, or choose another output."
_CHANGED = "has changed since the run started"


class Resume:
    """Compares a config with what its output folder holds, which may be nothing."""

    def __init__(self, config: Config) -> None:
        folder = RunFolder(config.output)
        manifest = folder.read_manifest()
        self._folder = folder
        self._summary = folder.read_summary() if manifest else None
        self._manifest: dict[str, Any] = {}
        self.earlier: Config | None = None
        """The config of the run in the folder, if there is one to protect."""
        self.defaults = current_defaults()
        """The defaults that the run began with."""
        # A job that never finished a step has left nothing to protect, so a fix may change all.
        if manifest and (self._summary or folder.own_steps() or folder.checkpoints()):
            self._manifest = manifest
            self.earlier = folder.read_config()
            self.defaults = folder.read_defaults()
        config = with_defaults(config, self.defaults)
        if self.earlier and self.earlier.model.vision_tower == "frozen":
            config = with_vision_tower(config, "frozen")
        self.config = config
        """The config to go on with."""
        self._config = self.config
        """The same config with its steps filled in, as soon as they are known."""
        lacks_steps = config.epochs and not config.steps
        if lacks_steps and self.earlier and self.earlier.epochs == config.epochs:
            self._note_steps(self.earlier.steps)

    @property
    def revision(self) -> str | None:
        """The model's commit that the run began with, wherever the hub's branch has moved since."""
        if self.earlier and self.earlier.model.name == self._config.model.name:
            return self.earlier.model.revision
        return None

    @property
    def earlier_threads(self) -> int | None:
        """The thread count that a reproducible run began with, and must keep."""
        if self.earlier and self._config.reproducible:
            return self._manifest["threads"]
        return None

    @property
    def earlier_gpu_fraction(self) -> float | None:
        """The GPU's share of the update that a reproducible run began with, and must keep."""
        if self.earlier and self._config.reproducible:
            return self._manifest.get("gpu_fraction", 0.0)
        return None

    @property
    def earlier_split(self) -> Split | None:
        """How a reproducible run began to split long samples, which it must keep."""
        if self.earlier and self._config.reproducible:
            return Split.stored_in(self._manifest)
        return None

    def check_settings(self) -> None:
        """Refuse a setting that has no effect, or that a resume may not change."""
        config = self._config
        earlier = self.earlier
        if earlier and earlier.eval.only != config.eval.only:
            kind = "an evaluation" if earlier.eval.only else "a trained run"
            raise InputError(
                f"{config.output} holds {kind}, which eval.only={str(config.eval.only).lower()} "
                "would overwrite. Choose another output."
            )
        check_settings(config, earlier)
        if earlier:
            self._check_parent()
        self._check_effects()

    def is_finished(self) -> bool:
        """Check the settings and the folder, and return whether the folder holds all the steps."""
        self.check_settings()
        return self._holds_all_steps()

    def is_finished_at(self, steps: int) -> bool:
        """Repeat those parts of `is_finished` that need the steps, once the data has given them."""
        self._note_steps(steps)
        self._check_effects()
        return self._holds_all_steps()

    def _note_steps(self, steps: int) -> None:
        self._config = self.config.model_copy(update={"steps": steps})

    def _holds_all_steps(self) -> bool:
        """Whether no step is left. If one is, refuses a folder that the run may not write in."""
        config = self._config
        folder = self._folder
        summary = self._summary
        done = summary["steps"] if summary else folder.saved_steps()
        if self.earlier and 0 < config.steps < done:
            raise InputError(
                f"steps is {config.steps}, and {folder.root} already holds {done}. "
                "Choose another output."
            )
        if summary and summary["steps"] == config.steps and (config.steps or config.eval.only):
            if config.eval.only:
                return True
            damage = folder.damage_to_model()
            # If a job failed to add steps, one with none to make puts the manifest back.
            if not damage and folder.is_finished():
                return True
            if folder.saved_steps() != config.steps:
                if damage:
                    log.warning(f"{damage} No checkpoint is left to write it from.")
                return True
        if sweep_folder.is_sweep(folder.root):
            raise InputError(f"output: {folder.root} holds a sweep. Choose another output.")
        folder.check_writable([folder.adapter] if config.lora.rank else [])
        folder.lock.check_free()
        if self.earlier and config.steps and self._would_start_over(self.earlier):
            raise InputError(
                f"{folder.root} has lost the checkpoint that it would go on from, and going back "
                "would overwrite its results. Restore it, or choose another output."
            )
        return False

    def _would_start_over(self, earlier: Config) -> bool:
        """Whether the run would have to repeat steps that a checkpoint once held."""
        folder = self._folder
        if self._summary:
            return folder.saved_steps() < self._summary["steps"]
        if folder.checkpoints():
            return False
        first = folder.first_step()
        noted = [line.get("checkpoint", 0) for line in attempts.read(folder)]
        noted += [line["steps"] for line in attempts.read(folder) if line["event"] == "stopped"]
        # An update waits for the checkpoint before it.
        noted += [step for step in folder.own_steps() if step % earlier.checkpoint.every == 0]
        has_saved = max(noted, default=0) > first
        return has_saved or folder.model.exists() or folder.has_lost_its_checkpoints()

    def _check_parent(self) -> None:
        asked = self._config.checkpoint.start_from
        recorded = self._folder.start_checkpoint()
        if not asked or (recorded and Path(asked) in (recorded, recorded.parents[1])):
            return
        began = f"from {recorded}" if recorded else "from model.name"
        raise InputError(
            f"{self._config.output} holds a run that started {began}, so checkpoint.start_from "
            "would have no effect. To branch, choose another output."
        )

    def _check_effects(self) -> None:
        """Check the keys that a resume may change only as long as nothing follows from it."""
        config = self._config
        earlier = self.earlier
        if not (earlier and config.steps):
            return
        # It may be named for the first time: Unicode stays Unicode, and release 0.1.0 guessed it.
        if earlier.data.encoding not in (None, config.data.encoding):
            raise InputError(
                f"{config.output} holds a run with data.encoding={earlier.data.encoding}. "
                "A resume cannot change that."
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
        if config.repeats_rollout:
            unit = earlier.rollout.fixed_unit
            self._check_bits("rollout.prompts_per_unit", unit, config.rollout.fixed_unit)
        if config.reproducible and config.ranks.threads != "auto":
            self._check_bits("ranks.threads", self._manifest["threads"], config.ranks.threads)

    def _check_bits(self, key: str, before: int, now: int) -> None:
        if now != before:
            raise InputError(
                f"{self._config.output} holds a reproducible run with {key}={before}, and this "
                f"config makes it {now}. That would change its bits."
            )

    def check_unchanged(self, hashes: dict[str, Any]) -> None:
        """Refuse inputs that differ from those which the run began with, or warn of them."""
        config = self._config
        earlier = self._manifest.get("sha256", {})
        held_out = {earlier.get("eval"), hashes.get("eval")} - {None}
        if len(held_out) > 1:
            log.warning("the held-out prompts have changed. eval.jsonl keeps the earlier results.")
        if earlier and not are_the_same(hashes["model"], earlier["model"]):
            raise InputError(f"{config.model.name} {_CHANGED}. {_RESTORE}")
        for name, sha256 in by_set(earlier.get("data", {})).items():
            if by_set(hashes["data"]).get(name) != sha256:
                path = config.training_sets.get(name, config).data.path
                data = path or "the environment's task set"
                raise InputError(f"{data} {_CHANGED}. {_RESTORE}")
        for name, found in hashes.get("frozen", {}).items():
            if not are_the_same(found, earlier.get("frozen", {}).get(name, found)):
                raise InputError(f"{config.frozen_models[name]} {_CHANGED}. Restore it.")
        code_parts = earlier.keys() & {"rewards", "code"}
        if any(hashes[part] != earlier[part] for part in code_parts):
            change = f"the code of the rewards, tools, loss or advantage {_CHANGED}."
            if config.reproducible:
                raise InputError(f"{change} {_RESTORE}")
            log.warning(change)
