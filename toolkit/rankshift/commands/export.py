"""`rankshift export`: a kept checkpoint as a folder for `from_pretrained`."""

import os
from pathlib import Path

from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.models.files import ModelFiles, are_the_same, locate
from rankshift.slurm.submit import call_on_a_node
from rankshift.storage.run_folder import RunFolder, step_of


def export_step(root: Path, step: int | None, output: Path, submit: bool = False) -> None:
    """Write the checkpoint of `step`, by default the newest, to a new or empty folder."""
    folder = RunFolder.existing(root)
    manifest = folder.read_manifest() or {}
    kept = {step_of(path): path for path in folder.checkpoints()}
    if step is None:
        step = max(kept, default=0)
    if step not in kept:
        listed = ", ".join(map(str, kept)) or "none"
        raise InputError(
            f"{root} has no checkpoint of step {step} (kept: {listed}). "
            "checkpoint.keep_every keeps more."
        )
    output = Path(os.path.realpath(output))
    _check_output(output)
    config = folder.read_config()
    files = locate(config.model.name, revision=config.model.revision)
    if submit:
        call_on_a_node(config, export_step, root.resolve(), step, output)
        return
    if config.lora.rank:
        _check_base(files, manifest["sha256"]["model"], config.model.name)
    _write_model(config, files, kept[step], manifest["hardware"]["device"], output)


def _write_model(
    config: Config, files: ModelFiles, path: Path, trained_on: str, output: Path
) -> None:
    """Export the checkpoint at `path`, in the dtype that the run had on the device `trained_on`."""
    import torch  # it takes seconds to import
    import transformers

    from rankshift.chat.tokenizer import Tokenizer
    from rankshift.device import Device
    from rankshift.models.export import export_to
    from rankshift.models.module import Model
    from rankshift.models.weights import Weights
    from rankshift.storage.checkpoints import Checkpoint

    transformers.logging.disable_progress_bar()
    usual = "float32" if trained_on == "cpu" else "bfloat16"
    dtype = getattr(torch, usual if config.model.dtype == "auto" else config.model.dtype)
    model = Model(files, dtype, Device(), run=config)
    checkpoint = Checkpoint(path)
    checkpoint.check_fits(model.layout.describe(), "model.name")
    flat = torch.empty(model.layout.elements, dtype=dtype)
    checkpoint.read("master", 0, flat)
    model.view(Weights(step_of(path), flat, model.layout))
    export_to(config, model, Tokenizer(files, config).backend, output)


def _check_output(output: Path) -> None:
    """Refuse, before minutes of work, a place that the finished folder could not be renamed to."""
    nearest = next(path for path in output.parents if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"--output: {nearest} is not a folder that you can write in.")
    if not os.path.lexists(output):
        return
    if not output.is_dir() or not os.access(output, os.R_OK) or os.listdir(output):
        raise InputError(f"--output: {output} is not empty. Choose another.")
    if output.is_mount() or output == Path.cwd():
        raise InputError(f"--output: {output} cannot be replaced. Name a new folder inside it.")


def _check_base(files: ModelFiles, trained_on: dict[str, str], name: str) -> None:
    """Refuse another base model, which a LoRA checkpoint would fit if it had the same shape."""
    hashes = {file: digest for file, digest in trained_on.items() if file != "model.chat_template"}
    if not are_the_same(files.sha256(), hashes):
        raise InputError(
            f"model.name: {name} has changed since the adapter was trained on it. Restore it."
        )
