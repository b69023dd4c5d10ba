"""The memory plan: the training setup that suits a machine, its bytes, and whether they fit.

Only the exact parts can get a run refused. The estimates, which are marked ~, cause a warning.
"""

from collections.abc import Iterator

from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.host import gib
from rankshift.models.shape import Shape
from rankshift.preflight import live_processes
from rankshift.preflight.memory_parts import WAITING, Machine, MemoryParts, Parts, exact, total
from rankshift.preflight.setup_choice import choose_setup
from rankshift.preflight.splitting import Split
from rankshift.printing import log

# A checkpoint that needs a faster file system than this may not fit the time-limit warning.
_WRITE_BYTES_PER_S = 1e9
_USUAL_TO_LOWER = "train.micro_batch_tokens or rollout.max_sequences"


def checkpoint_bytes(config: Config, shape: Shape, width: int) -> int:
    """Count the master weights and two moments in fp32, and the versions still sampled from."""
    return (shape.adapter or shape.parameters) * (12 + width * (config.versions_kept - 1))


def _check(
    place: str, parts: Parts, limit: float | None, remedy: str, lower: str = _USUAL_TO_LOWER
) -> Iterator[str]:
    """Refuse exact parts over the limit, naming `remedy`. Doubt estimates, naming `lower`."""
    if not limit:
        return
    least = exact(parts)
    if least > limit:
        raise InputError(f"{place} needs at least {gib(least)}, and has {gib(limit)}. {remedy}.")
    most = total(parts)
    if most > limit:
        yield f"{place} may need {gib(most)}, and has {gib(limit)}. If it runs out, lower {lower}."


class MemoryPlan(MemoryParts):
    """The parts of the training setup that is chosen for a machine, and the checks of them."""

    def __init__(
        self,
        config: Config,
        shape: Shape,
        machine: Machine,
        environments: int = 0,
        kept_split: Split | None = None,
    ) -> None:
        """`kept_split` is how an earlier run, whose bits this one must have, split long samples."""
        setup = choose_setup(config, shape, machine, environments, kept_split)
        super().__init__(config, shape, machine, setup, environments)

    def lines(self) -> list[str]:
        """Describe the plan, with a line for each place."""
        places = {}
        if self._machine.has_gpus:
            places["trainer GPU"] = self.trainer
        if self._machine.has_gpus and self.sampler:
            places["rollout GPU"] = self.sampler
        places["host, each node"] = self.host
        lines = [f"memory plan in GiB, for {self._shape.parameters / 1e6:,.0f}M parameters"]
        for place, parts in places.items():
            terms = " + ".join(f"{name} {size / 2**30:.1f}" for name, size in parts.items())
            lines.append(f"  {place}: {total(parts) / 2**30:.1f} = {terms}")
        if not self._config.eval.only:
            lines.append(f"  training: {self._describe_setup()}")
        return lines

    def _describe_setup(self) -> str:
        setup = self.setup
        checkpointing = str(setup.activation_checkpointing).lower()
        text = f"shards {setup.shards}, activation_checkpointing {checkpointing}"
        if setup.max_rank_tokens:
            text += f", max_rank_tokens {setup.max_rank_tokens}"
        if setup.host_sum_fraction:
            text += f", host_sum_fraction {setup.host_sum_fraction:.2f}"
        if not setup.may_leave_in_mid_step:
            text += ". The host has no room for the sum of a cell that leaves in mid-step."
        return text

    def check(self) -> None:
        """Refuse what cannot fit, and warn of what may not."""
        for doubt in self.doubts():
            log.warning(doubt)

    def doubts(self) -> list[str]:
        """Refuse what cannot fit, and return a sentence on each thing that may not."""
        return [*self._check_gpus(), *self._check_nodes()]

    def _check_gpus(self) -> Iterator[str]:
        sharers = self._config.ranks.per_gpu
        gpu_bytes = self._machine.gpu_bytes
        limit = gpu_bytes / sharers if gpu_bytes else None
        part = f" (one of {sharers} parts, by ranks.per_gpu)" if sharers > 1 else ""
        remedy = "Use rollout.engine=vllm with a larger rollout.tensor_parallel"
        lower = "gpu_memory_utilization" if self._reserves else _USUAL_TO_LOWER
        yield from _check(f"a rollout GPU{part}", self.sampler, limit, remedy, lower)
        if not self._config.eval.only:
            is_auto = self._config.train.shards == "auto"
            remedy = "Use more trainers" if is_auto else "Raise train.shards"
            lower = "train.micro_batch_tokens"
            if self._config.train.activation_checkpointing not in ("auto", "host"):
                lower += ", or set train.activation_checkpointing=auto"
            yield from _check(f"a trainer's GPU{part}", self.trainer, limit, remedy, lower)

    def _check_nodes(self) -> Iterator[str]:
        machine = self._machine
        remedy = "Use more nodes or memory, or a lower rollout.lag"
        if self._environments:
            remedy = f"Use more nodes or memory, or {live_processes.REMEDY}"
        yield from _check("each node", self.host, machine.host_bytes, remedy)
        one_memory = "each node, whose host and GPUs share one memory,"
        yield from _check(one_memory, self._host_and_gpus(), machine.unified_bytes, remedy)
        shared = {WAITING: self.host[WAITING]}
        # A rank that has a node to itself keeps the weights in its own memory.
        if machine.workers > machine.nodes:
            shared["weights"] = self.host["weight store"]
        remedy = "Enlarge it, or lower rollout.lag"
        lower = "rollout.lag or rollout.prompts_per_step"
        yield from _check("/dev/shm", shared, machine.shared_bytes, remedy, lower)

    @property
    def saving_seconds(self) -> float:
        """How long a slow file system takes to write a checkpoint."""
        return checkpoint_bytes(self._config, self._shape, self._width) / _WRITE_BYTES_PER_S

    def check_warning(self, seconds: int) -> None:
        """Warn when a checkpoint may take longer than Slurm's warning leaves."""
        if self.saving_seconds > seconds:
            size = checkpoint_bytes(self._config, self._shape, self._width)
            log.warning(
                f"a checkpoint has {size / 1e9:.0f} GB, and must be written in the {seconds} s "
                f"before the time limit. Unless the file system takes {size / seconds / 1e9:.1f} "
                "GB/s, raise slurm.warning_seconds."
            )

    def _host_and_gpus(self) -> Parts:
        """Add the GPUs to the parts of a node, with all its ranks in the larger role."""
        roles = [self.sampler] if self._config.eval.only else [self.sampler, self.trainer]
        certain = max(map(exact, roles))
        estimated = max(map(total, roles)) - certain
        ranks = self._machine.ranks_per_node
        return self.host | {"GPUs": ranks * certain, "GPUs~": ranks * estimated}
