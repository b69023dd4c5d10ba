"""`rankshift evaluate`: a job without steps, in which version 0 meets the held-out sets."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rankshift.config import yaml_file
from rankshift.config.base import absolute
from rankshift.config.defaults import with_defaults
from rankshift.config.loading import load_config
from rankshift.errors import InputError
from rankshift.storage import new_folder
from rankshift.storage.run_folder import RunFolder


def evaluate(path: Path, overrides: list[str], run: Callable[..., object]) -> dict[str, Any] | None:
    """Evaluate the config's model. Returns the line of eval.jsonl, on the first rank.

    `run` takes a config and its code, and returns when the job has ended.
    """
    named = {override.partition("=")[0] for override in overrides}
    if "data.path" in named:
        raise InputError("data.path has no effect in an evaluation. Set eval.path.")
    values = {"output": "runs/model"} | yaml_file.read(path)
    config = load_config(values, [*overrides, "eval.only=true"])
    # The score should compare with those in the eval.jsonl of the run that the file describes.
    described = values["output"] if "output" in named else config.output
    config = with_defaults(config, RunFolder(absolute(str(described))).read_defaults())
    with ExitStack() as stack:
        if "output" not in named:
            output = stack.enter_context(new_folder.beside(Path(config.output), "evaluation"))
            config = config.model_copy(update={"output": str(output)})
        folder = RunFolder(config.output)
        if new_folder.is_first_rank() and (folder.summary.exists() or folder.read_metrics()):
            raise InputError(f"output: {config.output} already holds a run. Choose another output.")
        run(config, {})
    return folder.read_evaluations()[-1] if new_folder.is_first_rank() else None
