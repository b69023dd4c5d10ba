"""Reads a model's weights. What transformers would fill in at random is refused instead."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rankshift.errors import InputError, first_line
from rankshift.models.files import ModelFiles
from rankshift.models.lora import merged_with


def load_module(files: ModelFiles, classifies: bool = False, **settings: Any) -> Any:
    settings |= {"trust_remote_code": False, "ignore_mismatched_sizes": True}
    try:
        loader: Any = AutoModelForSequenceClassification if classifies else AutoModelForCausalLM
        module, report = loader.from_pretrained(files.folder, output_loading_info=True, **settings)
        for adapter in files.adapters:
            module = merged_with(module, adapter)
    # Each format, quantizer and kind of adapter fails in its own way.
    except Exception as error:
        where = " with ".join(map(str, [files.folder, *files.adapters]))
        raise InputError(f"model.name: cannot load {where}: {first_line(error)}") from None
    mismatched = [entry[0] for entry in report["mismatched_keys"]]
    names = sorted([*report["missing_keys"], *mismatched])
    if names:
        raise InputError(f"model.name: {files.folder} has no {names[0]} that fits its config.json.")
    if getattr(module, "is_quantized", False):
        raise InputError(f"model.name: {files.folder} is quantized, and so cannot be trained.")
    return module.eval()
