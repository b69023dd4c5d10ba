"""Where a run begins: at step 0, or at a checkpoint of another run, and where in the data."""

from pathlib import Path

from rankshift.config import Config, yaml_file
from rankshift.config.defaults import changed_settings
from rankshift.config.rules import OnResume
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
            manifest.get("data_offset", 0),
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
    has_new_data = theirs["sha256"]["data"] != inputs.hashes["data"]
    place = step * theirs["config"]["rollout"]["prompts_per_step"] + theirs.get("data_offset", 0)
    if has_new_data:
        place = 0
    return Origin(str(chosen), step, place - step * config.rollout.prompts_per_step, has_new_data)


def warn_of_new_defaults(config: Config, checkpoint: Path) -> None:
    """Warn where a branch, being a new run, gets another default than its parent had."""
    theirs = RunFolder(parent.place_of(RunFolder(config.output), checkpoint).parents[1])
    defaults = theirs.read_defaults()
    for setting in changed_settings(config, defaults):
        if setting.rule.on_resume is OnResume.FREE:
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

    layout = trained_layout(inputs.model.folder, config)
    Checkpoint(checkpoint).check_fits(layout.describe(), _KEY)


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
