"""The adapter for the `datasets` extra, tested with version 5.2."""

from pathlib import Path
from typing import Any

from huggingface_hub import DatasetCard, try_to_load_from_cache

from rankshift.errors import InputError, first_line


def _library(name: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name} is not a file. To read a folder or a hub dataset, run in rankshift's folder: "
            "pip install '.[datasets]'"
        ) from None
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    # Both ask other hosts than the hub, which a site's proxy may leave unanswered.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False
    return datasets


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    return any((folder / name).exists() for name in ("state.json", "dataset_dict.json"))


def load(name: str, subset: str | None, split: str) -> Any:
    """Load a saved dataset or one of the hub. The cache comes first, so a job needs no network."""
    datasets = _library(name)
    try:
        if Path(name).is_absolute():
            saved = datasets.load_from_disk(name)
            return _split_of(name, saved, split) if isinstance(saved, dict) else saved
        # Offline and without a name, the library would take whichever subset its cache has.
        cached = _from_the_cache(datasets, name, subset or _default_subset(name), split)
        return datasets.load_dataset(name, subset, split=split) if cached is None else cached
    except InputError:
        raise
    # The library raises its own errors, the hub client's and the system's.
    except Exception as error:
        raise InputError(
            f"{name} is not a file, and does not load as a dataset ({_gist(error)})"
        ) from None


def _from_the_cache(datasets: Any, name: str, subset: str | None, split: str) -> Any:
    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = True
    try:
        return datasets.load_dataset(name, subset, split=split)
    except Exception:
        return None
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def _default_subset(name: str) -> str:
    """The subset that a dataset's cached card makes its default, or "default" without a card."""
    path = try_to_load_from_cache(name, "README.md", repo_type="dataset")
    card = DatasetCard.load(path).data if isinstance(path, str) else {}
    listed = card.get("configs") or card.get("dataset_info") or [{}]
    if not isinstance(listed, list):
        listed = [listed]
    names = [subset.get("config_name", "default") for subset in listed]
    for subset_name, subset in zip(names, listed, strict=True):
        if subset.get("default") or subset_name == "default":
            return subset_name
    if len(names) > 1:
        raise InputError(
            f"{name} has several subsets. Set data.subset to one of {', '.join(names)}."
        )
    return names[0]


def files_of_split(folder: str, subset: str | None, split: str) -> list[Path]:
    """The files that `load_dataset` would take. It would also guess at their values' types."""
    datasets = _library(folder)
    try:
        splits = datasets.load_dataset_builder(folder, subset).config.data_files
    except Exception as error:
        raise InputError(f"{folder} does not load as a dataset ({_gist(error)})") from None
    return [Path(path) for path in _split_of(folder, splits, split)]


def _split_of(name: str, splits: dict[str, Any], split: str) -> Any:
    if split not in splits:
        raise InputError(f'{name} has no split "{split}" (found: {", ".join(map(str, splits))}).')
    return splits[split]


def _gist(error: Exception) -> str:
    if "Config name is missing" in str(error):
        second_line = str(error).splitlines()[1]
        _, _, subsets = second_line.partition(": ")
        return f"set data.subset to one of {subsets}"
    return first_line(error)
