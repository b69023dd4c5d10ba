"""Writes the trained model as `from_pretrained` loads it."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, GenerationConfig
from transformers import PreTrainedTokenizerBase as Tokenizer

from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.models import stacking, untrained
from rankshift.models.files import read_tensors
from rankshift.models.module import Model
from rankshift.models.whole_folder import whole_folder
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder

_INDEX = "model.safetensors.index.json"
# Where an adapter keeps a base that exists nowhere else.
_BASE = "base"
# Left over from an earlier export, these files would be read as a part of the new one.
_STALE = ("model*.safetensors", _INDEX, "adapter_*", "config.json", "generation_config.json", _BASE)


def export(config: Config, model: Model, tokenizer: Tokenizer, to: Path, beside: Path) -> str:
    """Write a run's model, and return the SHA-256 of its tensors. A merged adapter goes `beside`.

    Merging changes the model, which is then of no further use.
    """
    try:
        # An adapter that an earlier job wrote must not be left older than the model.
        if model.adapter and (_is_merged(config) or beside.exists()):
            with whole_folder(beside, replacing=_STALE) as folder:
                _write_adapter(config, model, tokenizer, folder, beside)
        with whole_folder(to, replacing=_STALE) as folder:
            _write_model(config, model, tokenizer, folder, to)
    except JobError as error:
        raise JobError(
            f"{error} The training is saved, and the same command again exports it."
        ) from None
    return _sha256(to)


def export_to(config: Config, model: Model, tokenizer: Tokenizer, output: Path) -> None:
    """Write a folder that is new or empty. An adapter that is merged also goes inside it."""
    with whole_folder(output) as folder:
        if _is_merged(config):
            _write_adapter(config, model, tokenizer, folder / "adapter", output / "adapter")
        _write_model(config, model, tokenizer, folder, output)


def have_trained_the_same(first: RunFolder, second: RunFolder) -> bool:
    """Whether two runs' exports hold the same trained bits, although their forms may differ.

    An adapter is compared as it was before a merge. The second may hold more that came in: other
    tensors, and further rows and columns of an adapter.
    """
    has_adapters = first.adapter.exists() and second.adapter.exists()
    before = read_tensors(first.adapter if has_adapters else first.model)
    after = read_tensors(second.adapter if has_adapters else second.model)
    for name, tensor in before.items():
        if name not in after:
            return False
        corner = tuple(slice(size) for size in tensor.shape)
        same_part = after[name][corner]
        if not torch.equal(tensor.float(), same_part.float()):
            return False
    return bool(before)


def _is_merged(config: Config) -> bool:
    return bool(config.lora.rank) and config.lora.export == "merged"


def _write_model(
    config: Config, model: Model, tokenizer: Tokenizer, folder: Path, final: Path
) -> None:
    if model.adapter and not _is_merged(config):
        _write_adapter(config, model, tokenizer, folder, final)
        return
    if model.adapter:
        model.adapter.merge()
    _write_full_model(config, model, tokenizer, folder)


def _write_adapter(
    config: Config, model: Model, tokenizer: Tokenizer, folder: Path, final: Path
) -> None:
    """Write the adapter to `folder`, which will be renamed to `final`.

    peft reads only one adapter over a base. So those that came in are joined with the new one,
    and where that cannot be done, the model that they make is written as its base.
    """
    assert model.adapter
    came_in = model.files.adapters
    if not came_in:
        model.adapter.save(folder, config.model.name, model.files.commit)
    elif stacking.can_join(came_in, model.module):
        base = files.read_json(came_in[0] / stacking.SETTINGS)["base_model_name_or_path"]
        model.adapter.save(folder, base, model.files.base_commit)
        stacking.join(folder, came_in)
    else:
        model.adapter.save(folder, str(final.absolute() / _BASE), None)
        with model.adapter.taken_out():
            _write_full_model(config, model, tokenizer, folder / _BASE)
    tokenizer.save_pretrained(folder)


def _write_full_model(config: Config, model: Model, tokenizer: Tokenizer, folder: Path) -> None:
    module = model.module
    # transformers loads generation settings that it then refuses to save. They stay as they came.
    settings = module.generation_config
    module.generation_config = GenerationConfig()
    module.save_pretrained(folder)
    module.generation_config = settings
    settings.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)
    _keep_multimodal_config(model.folder, folder, module.dtype)
    untrained.copy_files(model.files, folder, has_new_template=bool(config.model.chat_template))
    rest = untrained.tensors(module, model.folder, read_tensors(folder).keys())
    if rest:
        _add_shard(folder, rest)


def _keep_multimodal_config(source: Path, folder: Path, dtype: torch.dtype) -> None:
    """Restore a multimodal config. Only the text part was loaded, and it saved only its own."""
    original = AutoConfig.from_pretrained(source)
    if original.get_text_config() is original:
        return
    text = (source / "config.json").read_text()
    settings = json.loads(text)
    # Under the dtype that came in, `from_pretrained` could round the training away.
    changed = _with_dtype(settings, str(dtype).removeprefix("torch."))
    if changed != settings:
        text = json.dumps(changed, indent=2)
    (folder / "config.json").write_text(text)


def _with_dtype(settings: Any, dtype: str) -> Any:
    """Return a copy of the settings, with `dtype` wherever they name one."""
    if not isinstance(settings, dict):
        return settings
    changed: dict[str, Any] = {}
    for key, value in settings.items():
        if key in ("dtype", "torch_dtype") and value:
            changed[key] = dtype
        else:
            changed[key] = _with_dtype(value, dtype)
    return changed


def _add_shard(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    # Under that name transformers would read it alone.
    if (folder / "model.safetensors").exists():
        (folder / "model.safetensors").rename(folder / "model-trained.safetensors")
    save_file(tensors, folder / "model-untrained.safetensors", {"format": "pt"})
    places = {}
    size = 0
    for shard in sorted(folder.glob("model*.safetensors")):
        for name, tensor in read_tensors(shard).items():
            places[name] = shard.name
            size += tensor.nbytes
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / _INDEX).write_text(json.dumps(index, indent=2))


def _sha256(folder: Path) -> str:
    digest = hashlib.sha256()
    for name, values in sorted(read_tensors(folder).items()):
        digest.update(name.encode())
        digest.update(values.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
