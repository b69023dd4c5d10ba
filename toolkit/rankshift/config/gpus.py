"""The GPUs that a plan can be made for: those of gpus.yaml, and those of a user's file like it."""

from pathlib import Path

from rankshift.config import yaml_file
from rankshift.config.base import Positive, Section
from rankshift.config.loading import validate
from rankshift.errors import InputError, did_you_mean

SHIPPED = Path(__file__).with_name("gpus.yaml")
# The share of its peak that a GPU is taken to reach where no one has measured it.
_UNMEASURED_SHARE = 0.7


class Gpu(Section):
    """One GPU. A link's speed is that of each direction."""

    tflops: Positive
    """The peak of dense bfloat16 arithmetic."""
    product_tflops: Positive | None = None
    """The best that a matrix product has been measured at."""
    training_speedup: Positive = 1
    """How much faster the products of `device/products.py` are, which some training passes use."""
    memory_gib: Positive
    shares_memory: bool = False
    """Whether that memory is also the host's."""
    memory_gb_per_s: Positive
    host_gb_per_s: Positive
    link_gb_per_s: Positive
    """To the other GPUs of its node."""
    network_gb_per_s: Positive
    """Its share of the node's network."""
    is_cpu: bool = False
    """Whether the figures are those of a rank without a GPU."""

    @property
    def product_flops(self) -> float:
        return 1e12 * (self.product_tflops or _UNMEASURED_SHARE * self.tflops)


def find_gpu(wanted: str) -> Gpu:
    """Look up `NAME` in the shipped file, `FILE:NAME` in another, or a `FILE`'s only GPU."""
    if wanted.endswith((".yaml", ".yml")):
        file = wanted
        name = ""
    else:
        file, _, name = wanted.rpartition(":")
    path = Path(file).expanduser() if file else SHIPPED
    entries = {str(key).lower(): entry for key, entry in yaml_file.read(path).items()}
    if not all(isinstance(entry, dict) for entry in entries.values()):
        raise InputError(f"{path} must give each GPU's keys under its name, as {SHIPPED} does.")
    names = list(entries)
    if not name and len(names) != 1:
        raise InputError(f"{path} has {len(names)} GPUs. Choose one, as in {path}:NAME.")
    name = name.lower() or names[0]
    if name not in entries:
        raise InputError(
            f"there is no GPU {name} among {', '.join(names)}.{did_you_mean(name, names)} "
            "docs/planning.md#gpus shows how to add one."
        )
    try:
        return validate(Gpu, entries[name], ())
    except InputError as error:
        raise InputError(f"{path}, {name}: {error}") from None
