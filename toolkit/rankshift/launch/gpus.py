"""Whether each rank has a GPU, and which nodes are at fault where some have none."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rankshift.config import Config
from rankshift.errors import InputError, first_line
from rankshift.printing import log
from rankshift.processes import batch_job_id, is_started_again
from rankshift.storage import attempts
from rankshift.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from rankshift.device import Device

_MISSING_ON = "GPUs are missing on "


def identify(device: "Device") -> str | None:
    """Name the rank's GPU, if it has one that answers."""
    # A GPU that has dropped off its bus may still be counted, and then raises.
    try:
        return device.identity
    except RuntimeError as error:
        log.warning("%s does not answer: %s", device.torch, first_line(error))
        return None


def check(config: Config, nodes: Sequence[str], gpus: Sequence[str | None]) -> None:
    """Refuse ranks that lack a GPU or crowd one. `nodes` and `gpus` have an entry for each rank."""
    had_gpus = _has_had_gpus(RunFolder(config.output))
    if not (any(gpus) or had_gpus):
        return
    users = Counter(gpus)
    short = {
        node
        for node, gpu in zip(nodes, gpus, strict=True)
        if gpu is None or users[gpu] > config.ranks.per_gpu
    }
    if not short:
        return
    counts = f"the launcher started {len(gpus)} ranks, and they see {len(set(gpus) - {None})} GPUs"
    # A wrong request leaves every node short, and does so from the first start.
    if had_gpus or short != set(nodes):
        raise InputError(
            f"{_MISSING_ON}{','.join(sorted(short))}: {counts}. Tell the site, and leave out "
            "what is broken with sbatch's --exclude."
        )
    raise InputError(
        f"{counts}. Start one task for each GPU, or let them share with ranks.per_gpu."
    )


def _has_had_gpus(folder: RunFolder) -> bool:
    """Whether an earlier attempt of this very job ran on GPUs."""
    if not is_started_again() or folder.lock.last_job() != batch_job_id():
        return False
    start = attempts.last_start(folder)
    return bool(start and start.get("gpus"))


def bad_nodes(cause: str) -> list[str]:
    """List the nodes that a refusal of `check` names."""
    found = re.search(rf"{_MISSING_ON}(\S+):", cause)
    return found[1].split(",") if found else []
