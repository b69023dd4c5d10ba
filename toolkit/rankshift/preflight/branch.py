"""Where a run begins: at step 0, or at a checkpoint of another run, and where in the data."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rankshift.config import Config, yaml_file
from rankshift.config.defaults import changed_settings
from rankshift.config.inputs import TrainingSet
from rankshift.config.rules import OnResume
from rankshift.data.mixture import Mixture
from rankshift.errors import InputError
from rankshift.hub.start import Inputs, Origin
from rankshift.printing import log
from rankshift.storage import parent
from rankshift.storage.run_folder import RunFolder, step_of

_KEY = "checkpoint.start_from"


def find_origin(config: Config, inputs: Inputs, is_resume: bool) -> Origin:
    """Find where the run begins, and refuse a checkpoint that it cannot branch from."""
    folder = RunFolder(config.output)
    if is_resume:
        recorded = folder.start_checkpoint()
        manifest = folder.read_manifest() or {}
        return Origin(
            str(recorded) if recorded else None,
            folder.first_step(),
            by_set(manifest.get("data_offset", 0)),
            manifest.get("has_new_data", False),
        )
    if not config.checkpoint.start_from:
        return Origin()
    chosen = _choose(folder, Path(config.checkpoint.start_from))
    checkpoint = parent.place_of(folder, chosen)
    theirs = RunFolder(checkpoint.parents[1]).read_manifest()
    _check_fits(config, inputs, checkpoint)
    step = step_of(chosen)
    if not theirs:
        return Origin(str(chosen), step)
    _check_same_base(config, inputs, theirs["sha256"]["model"])
    return _in_the_data(config, inputs, Origin(str(chosen), step), theirs)


def by_set(stored: Any) -> dict[str, Any]:
    """Read what a manifest has for each training set. That of `data.path` stands alone there."""
    return stored if isinstance(stored, dict) else {"": stored}


def _in_the_data(config: Config, inputs: Inputs, origin: Origin, theirs: dict[str, Any]) -> Origin:
    """Let each set that the parent also had go on where it was. Any other begins at its start.

    `theirs` is the parent's manifest.
    """
    sets = theirs["config"]["data"].get("sets") or {"": {}}
    weights = {name: TrainingSet.model_validate(own).weight for name, own in sets.items()}
    prompts = theirs["config"]["rollout"]["prompts_per_step"]
    their_counts = Mixture(weights, prompts).before(origin.step)
    their_offsets = by_set(theirs.get("data_offset", 0))
    their_hashes = by_set(theirs["sha256"]["data"])
    our_hashes = by_set(inputs.hashes["data"])
    our_counts = Mixture(config.set_weights, config.rollout.prompts_per_step).before(origin.step)
    offsets = {}
    for name, sha256 in our_hashes.items():
        place = 0
        if their_hashes.get(name) == sha256:
            place = their_counts[name] + their_offsets.get(name, 0)
        offsets[name] = place - our_counts[name]
    has_new_data = (their_hashes, weights) != (our_hashes, config.set_weights)
    return replace(origin, data_offsets=offsets, has_new_data=has_new_data)


def warn_of_new_defaults(config: Config, checkpoint: Path) -> None:
    """Warn where a branch, being a new run, gets another default than its parent had."""
    theirs = RunFolder(parent.place_of(RunFolder(config.output), checkpoint).parents[1])
    defaults = theirs.read_defaults()
    for setting in changed_settings(config, defaults):
        if setting.rule.on_resume is OnResume.FREE:
            continue
        # In a settled config, that means data without images, for which nothing has changed.
        if (setting.key, setting.value) == ("model.vision_tower", "auto"):
            continue
        former = defaults[setting.key]
        if theirs.read_config().get(setting.key) == former:
            log.warning(
                f"the default of {setting.key} is now {yaml_file.as_override(setting.value)}. To "
                f"go on as the parent did, set {setting.key}={yaml_file.as_override(former)}."
            )


def _choose(folder: RunFolder, path: Path) -> Path:
    """Return the checkpoint that `path` names: itself, or the newest of the run in it."""
    is_kept_here = parent.place_of(folder, path) != path
    if is_kept_here or path in RunFolder(path.parent.parent).checkpoints():
        return path
    checkpoints = RunFolder(path).checkpoints()
    if checkpoints:
        return checkpoints[-1]
    raise InputError(f"{_KEY}: {path} is no checkpoint, and no run that has one.")


def _check_fits(config: Config, inputs: Inputs, checkpoint: Path) -> None:
    from rankshift.models.shape import trained_layout  # torch takes seconds to import
    from rankshift.storage.checkpoints import Checkpoint

    def parameters(tower: str) -> list[Any]:
        model = config.model.model_copy(update={"vision_tower": tower})
        with_tower = config.model_copy(update={"model": model})
        return trained_layout(inputs.model.folder, with_tower).describe()

    stored = Checkpoint(checkpoint)
    ours = parameters(config.model.vision_tower)
    if not stored.fits(ours):
        for tower, verb in (("frozen", "leaves out"), ("trained", "includes")):
            if stored.fits(parameters(tower)):
                raise InputError(
                    f"{_KEY}: {checkpoint} {verb} the vision tower. Set "
                    f"model.vision_tower={tower}, or name the parent's export in model.name."
                )
    stored.check_fits(ours, _KEY)


def _check_same_base(config: Config, inputs: Inputs, theirs: dict[str, str]) -> None:
    """Refuse a LoRA checkpoint of another base model, since it holds only the adapter."""
    # A dry run has read no weights.
    if not config.lora.rank or "model" not in inputs.hashes:
        return
    if weights_in(inputs.hashes["model"]) != weights_in(theirs):
        raise InputError(
            f"{_KEY}: its adapter was trained on other weights than those of model.name, "
            f"{config.model.name}. Name the parent's model."
        )


def weights_in(hashes: dict[str, str]) -> dict[str, str]:
    """Keep only the hashes of a model's weight files."""
    return {name: sha for name, sha in hashes.items() if name.endswith((".safetensors", ".bin"))}
