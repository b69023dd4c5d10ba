"""The sections that say where and how a job runs."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rankshift.config import base, sites
from rankshift.config.base import Auto, Count, Line, Positive, Section, Text, as_text, in_a_list
from rankshift.config.rules import JOB, PRIVATE, TRAINING_JOB, Need, OnResume, Rule, Scope
from rankshift.errors import InputError

# Fused AdamW keeps its bits only when tensors are cut at multiples of this many elements.
SUBGROUP_ALIGNMENT = 1024
PolicyName = Annotated[
    base.Function, base.built_in_or_own("Class", "elastic", "static", "colocated", "scripted")
]


def _has_enough_nodes(config: Any) -> bool:
    # A batch script of the user's own asks for its nodes itself.
    nodes = max(config.slurm.nodes, int(os.environ.get("SLURM_JOB_NUM_NODES", 0)))
    return (config.slurm.min_nodes or 0) <= nodes


_ROUNDING = Rule(Scope.TRAINING, OnResume.ROUNDING)
_REPRODUCIBLE = Need("reproducible", ("reproducible",), lambda c: c.reproducible)
_STATIC = Need("ranks.policy=static", ("ranks.policy",), lambda c: c.ranks.policy == "static")
_SCRIPTED = Need("ranks.policy=scripted", ("ranks.policy",), lambda c: c.ranks.policy == "scripted")
_WANDB = Need(
    "tracking.report_to=wandb", ("tracking.report_to",), lambda c: "wandb" in c.tracking.report_to
)
_ENOUGH_NODES = Need("at least as many slurm.nodes", ("slurm.nodes",), _has_enough_nodes)
_Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_FromEnv = Annotated[dict[Literal["from_env"], _Variable], Field(min_length=1)]


class OffloadConfig(Section):
    gpu_fraction: Annotated[base.Share | Auto, _ROUNDING] = "auto"
    """The GPU's share of [the update](large-models.md#optimizer-offload), from 0 to 1. `auto` is
    measured; in a reproducible run it is 0.5. Without a GPU the CPU does all."""
    subgroup_size: Annotated[
        Annotated[int, Field(ge=1, le=2**26, multiple_of=SUBGROUP_ALIGNMENT)] | Auto, _ROUNDING
    ] = "auto"
    """Parameters in a subgroup, which is also the largest transfer: a multiple of 1024. `auto` is
    2^20 to 2^24, by the model's size."""
    host_sum_fraction: Annotated[base.Share | Auto, TRAINING_JOB, _REPRODUCIBLE] = "auto"
    """The share of a trainer's gradient sum that stays in host memory. `auto` is
    what the GPU has no room for. It changes no bit."""
    residents: Annotated[Annotated[int, Field(ge=0)] | Auto, TRAINING_JOB] = "auto"
    """Subgroups that a trainer keeps in GPU memory between updates. `auto` is as many as fit beside
    the largest step of the [memory plan](large-models.md#the-memory-plan)."""


class RanksConfig(Section):
    workers: Annotated[Count | Auto, JOB] = "auto"
    """Ranks. `auto` is `per_gpu` for each GPU. Without GPUs it is one for each allowed core (at
    most one for each prompt of a step), and on Slurm one for each node."""
    per_gpu: Annotated[Count, JOB] = 1
    """Ranks that [share a GPU](gpus.md#several-ranks-on-one-gpu), talking over gloo. For trying a
    job out on one GPU."""
    threads: Annotated[Count | Auto, Rule(Scope.JOB, OnResume.BY_EFFECT)] = "auto"
    """CPU threads of each rank. `auto` is its share of the allowed cores; in a reproducible run, 1
    on a CPU and 4 beside a GPU."""
    policy: Annotated[PolicyName, TRAINING_JOB] = "elastic"
    """`elastic`, `static`, `colocated`, `scripted`, or a [class of your
    own](extending.md#a-policy)."""
    trainers: Annotated[int | None, TRAINING_JOB, _STATIC] = None
    """From 1 to `workers - 1`."""
    script: Annotated[list[int] | None, TRAINING_JOB, _SCRIPTED] = None
    """Each step's trainers, from 1 to `workers`. The list repeats."""
    stall_seconds: Annotated[Positive, JOB] = 1800.0
    """End the job when no rank finishes any work for this long."""

    silence_seconds: Annotated[Positive, JOB] = 60.0
    """End the job when a rank's process shows no sign of life for this long."""

    @property
    def named_trainers(self) -> list[int]:
        """The counts of trainers that a `static` or a `scripted` policy has been given."""
        if self.policy == "static" and self.trainers:
            return [self.trainers]
        if self.policy == "scripted" and self.script:
            return self.script
        return []

    def check_split(self, workers: int) -> None:
        """Refuse a policy that cannot run on this many workers."""
        if self.policy == "static":
            if workers == 1:
                raise InputError(
                    "ranks.policy=static needs at least 2 workers, and this job has 1. "
                    "Raise ranks.workers, or use ranks.policy=elastic."
                )
            if self.trainers is None or not 1 <= self.trainers < workers:
                raise InputError(
                    f"ranks.trainers is {'not set' if self.trainers is None else self.trainers}. "
                    f"A static split of {workers} workers needs 1 to {workers - 1} trainers."
                )
        if self.policy == "scripted" and not (
            self.script and all(1 <= trainers <= workers for trainers in self.script)
        ):
            raise InputError(
                f"ranks.script is {'not set' if self.script is None else self.script}. "
                f"It lists each step's trainers, from 1 to the {workers} workers."
            )


class CheckpointConfig(Section):
    every: Annotated[Count, TRAINING_JOB] = 50
    """Steps between checkpoints. The last step always gets one."""
    every_minutes: Annotated[Positive | None, TRAINING_JOB] = 3.0
    """Also save, [in the background](run-folder.md#checkpoints), when this long has passed
    since the last checkpoint. `null` turns that off."""
    keep: Annotated[Count, TRAINING_JOB] = 2
    """Checkpoints to keep. The newest stays beside them, if only the clock has asked for it."""
    keep_every: Annotated[Count | None, TRAINING_JOB] = None
    """Each step that is a multiple of this gets a checkpoint, which is kept for good."""
    start_from: Annotated[base.AbsolutePath | None, Rule(Scope.TRAINING, OnResume.BY_EFFECT)] = None
    """A run folder or one of its checkpoints, to [branch](run-folder.md#branching) from."""


class TrackingConfig(Section):
    report_to: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(in_a_list), JOB] = (
        Field(default_factory=list)
    )
    """Also send the [metrics](evaluation.md#trackers) to `tensorboard`, `wandb` or both."""
    warn: Annotated[bool, TRAINING_JOB] = True
    """Warn when most samples are cut off, or when no group has variance."""
    wandb_project: Annotated[Text, JOB, _WANDB] = "rankshift"
    """The project in Weights & Biases."""
    wandb_mode: Annotated[Literal["offline", "online"], JOB, _WANDB] = "offline"
    """`online` needs a network on the first compute node."""


class SlurmConfig(Section):
    site: Annotated[Line | None, JOB] = None
    """A [site profile](cluster.md#sites), by name or as a file. It fills the keys of this section
    that you leave out."""
    nodes: Annotated[Count, JOB] = 1
    """Nodes to ask for."""
    gpus_per_node: Annotated[int, Field(ge=0), JOB] = 4
    """Each GPU gets `ranks.per_gpu` ranks. With 0, `ranks.workers` CPU ranks share the nodes."""
    time: Annotated[Text, JOB] = "02:00:00"
    """The time limit, in any of Slurm's forms."""
    cpus_per_task: Annotated[Count | Auto, JOB] = "auto"
    """`auto` is `ranks.threads` if that is set, else 4 with GPUs and 1 without."""
    partition: Annotated[Line | None, JOB] = None
    """Given to `sbatch`."""
    account: Annotated[Line | None, JOB] = None
    """Given to `sbatch`."""
    qos: Annotated[Line | None, JOB] = None
    """Given to `sbatch`."""
    constraint: Annotated[Line | None, JOB] = None
    """Given to `sbatch`."""
    mem: Annotated[Line | None, JOB] = None
    """Memory on each node, such as `200G`. `submit` checks the memory plan against it."""
    gpu: Annotated[Line | None, JOB] = None
    """The [GPU](planning.md#gpus) that `rankshift plan` plans for, such as `h100`. To ask Slurm for
    one, use `constraint` or `partition`."""
    gpu_memory_gib: Annotated[Positive | None, JOB] = None
    """One GPU's memory, so that `submit` can check the [memory
    plan](large-models.md#the-memory-plan)."""
    gpu_request: Annotated[Literal["gpus-per-node", "gres", "none"], JOB] = "gpus-per-node"
    """How `sbatch` is asked for GPUs: `gpus-per-node`, `gres`, or `none` where nodes come whole."""
    mpi: Annotated[Line, JOB] = "auto"
    """The value of `srun --mpi`. See [MPI](cluster.md#mpi)."""
    warning_seconds: Annotated[int, Field(ge=1, le=65535), JOB] = 300
    """How long before its time limit a job saves and requeues. At most a quarter of `slurm.time` is
    used."""
    retries: Annotated[int, Field(ge=0), JOB] = 3
    """How often a job is requeued when [restarts](cluster.md#failures) have not helped. 0 also
    turns those off."""
    min_nodes: Annotated[Count | None, JOB, _ENOUGH_NODES] = None
    """[Go on inside the allocation](cluster.md#failures) while this many nodes are left. By default
    all."""
    modules: Annotated[list[Line], JOB] = Field(default_factory=list)
    """Loaded in the job, in order."""
    env: Annotated[dict[str, Annotated[str, BeforeValidator(as_text)] | _FromEnv], JOB, PRIVATE] = (
        Field(default_factory=dict)
    )
    """Variables to export in the job. Values stay text: `$HOME` is not expanded. `{from_env: NAME}`
    takes [another variable's](#secrets)."""
    sbatch_options: Annotated[list[Line], JOB, PRIVATE] = Field(default_factory=list)
    """More options, each as `--name` or `--name=value`."""
    srun_options: Annotated[list[Line], JOB, PRIVATE] = Field(default_factory=list)
    """More options for `srun`."""
    wrapper: Annotated[list[Line], JOB, PRIVATE] = Field(default_factory=list)
    """The words that come before Python in each task, such as `[apptainer, exec, --nv,
    rankshift.sif]`."""
    python: Annotated[Line | None, JOB] = None
    """The tasks' Python, where that is not the one that submits."""

    @model_validator(mode="before")
    @classmethod
    def _fill_from_the_site(cls, values: Any) -> Any:
        site = values.get("site") if isinstance(values, dict) else None
        # A stored config has every key that a job reads, so it does not need the profile's file.
        if not isinstance(site, str) or values.keys() >= cls.model_fields.keys() - {"gpu"}:
            return values
        profile = sites.read(site, cls.model_fields)
        site_env = profile.get("env", {})
        own_env = values.get("env", {})
        merged = profile | values
        if isinstance(site_env, dict) and isinstance(own_env, dict):
            merged["env"] = site_env | own_env
        return merged

    @field_validator("env")
    @classmethod
    def _shell_names(cls, env: dict[str, Any]) -> dict[str, Any]:
        for name in env:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"{name!r} is not a variable's name")
        return env

    @field_validator("sbatch_options")
    @classmethod
    def _long_options(cls, options: list[str]) -> list[str]:
        for option in options:
            if not re.fullmatch(r"--[a-z][a-z-]*(=.+)?", option):
                raise ValueError(f"write {option} in its long form, as --name or --name=value")
        return options

    @property
    def time_seconds(self) -> int:
        """The time limit in seconds, where 0 means that there is none."""
        days, _, clock = self.time.rpartition("-")
        parts = list(map(int, clock.split(":")))
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
        return 86400 * int(days or 0) + seconds

    @property
    def warning_delay(self) -> int:
        """The seconds before the time limit at which Slurm warns the job."""
        # A warning as long as the job would come before its first step.
        quarter = self.time_seconds // 4
        return min(self.warning_seconds, quarter) if quarter else self.warning_seconds

    @property
    def mem_bytes(self) -> int | None:
        """The bytes that Slurm reads `mem` as, if known. To Slurm, 0 means all of a node's."""
        found = re.fullmatch(r"(\d+)([KMGT]?)B?", (self.mem or "").upper())
        if not found or int(found[1]) == 0:
            return None
        unit = found[2] or "M"
        return int(found[1]) * 1024 ** (1 + "KMGT".index(unit))

    @field_validator("time")
    @classmethod
    def _slurm_time(cls, time: str) -> str:
        if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
            raise ValueError(f"{time} is not a Slurm time. Write it as 02:00:00 or 1-12:00:00")
        return time
