"""`rankshift export`: a kept checkpoint as a folder for `from_pretrained`."""

import os
from pathlib import Path

from rankshift.config.loading import load_config
from rankshift.errors import InputError
from rankshift.models.files import locate
from rankshift.slurm.submit import call_on_a_node
from rankshift.storage.run_folder import RunFolder, step_of


def export_step(root: Path, step: int | None, output: Path, submit: bool = False) -> None:
    manifest = (folder := RunFolder.existing(root)).read_manifest() or {}
    kept = {step_of(path): path for path in folder.checkpoints()}
    if (step := max(kept, default=0) if step is None else step) not in kept:
        listed = ", ".join(map(str, kept)) or "none"
        raise InputError(
            f"{root} has no checkpoint of step {step} (kept: {listed}). "
            "checkpoint.keep_every keeps more."
        )
    if output.is_file() or (output.is_dir() and os.listdir(output)):
        raise InputError(f"--output: {output} is not empty. Choose another.")
    config = load_config(manifest["config"])
    files = locate(config.model.name, revision=config.model.revision)
    if submit:
        return call_on_a_node(config, export_step, root.resolve(), step, output.resolve())

    import torch  # it takes seconds to import

    from rankshift.device import Device
    from rankshift.models.export import export
    from rankshift.models.module import Model
    from rankshift.models.tokenizer import Tokenizer
    from rankshift.models.weights import Weights
    from rankshift.storage.checkpoints import Checkpoint

    usual = "float32" if manifest["hardware"]["device"] == "cpu" else "bfloat16"
    dtype = getattr(torch, usual if config.model.dtype == "auto" else config.model.dtype)
    model = Model(files, dtype, Device(), run=config)
    (checkpoint := Checkpoint(kept[step])).check_fits(model.layout.describe(), "model.name")
    checkpoint.read("master", 0, flat := torch.empty(model.layout.elements, dtype=dtype))
    model.view(Weights(step, flat, model.layout))
    output.parent.mkdir(parents=True, exist_ok=True)
    export(config, model, Tokenizer(files, config), output.resolve(), None)
