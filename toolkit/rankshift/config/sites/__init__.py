"""Site profiles: defaults for a config's `slurm` section, one YAML file for each machine."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from rankshift.config import yaml_file
from rankshift.errors import InputError, did_you_mean


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def read(site: str, keys: Collection[str]) -> dict[str, Any]:
    """Read a profile, given a shipped one's name or a file. It may hold only these `keys`."""
    path = shipped().get(site) or Path(site).expanduser()
    if not path.is_file():
        raise InputError(
            f"slurm.site: {site} is neither a file nor one of {', '.join(shipped())}."
            f"{did_you_mean(site, shipped())}"
        )
    profile = yaml_file.read(path)
    for key in profile:
        if key not in keys:
            raise InputError(
                f"{path}: unknown key {key}. A profile holds keys of the slurm section."
                f"{did_you_mean(str(key), keys)}"
            )
    return profile
