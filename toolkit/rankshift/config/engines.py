"""What each engine can do. Other files ask this table, and never look at an engine's name."""

from typing import NamedTuple


class Engine(NamedTuple):
    """The traits of a rollout engine or of a training backend."""

    adapter: str
    """The class that is a `RolloutEngine`, or the function that holds a trainer's weights."""
    extra: str | None = None
    """The library that it needs. A rollout engine with one has its own weights and kernels."""
    versions: str = ""
    """The library's versions against which the adapter has been read, as pip writes a range."""
    check: str | None = None
    """A function of the model's folder and the `rollout` section, which refuses what cannot run."""
    reserves_memory: bool = False
    """Whether it takes its share of a GPU at once, and sizes its own cache, by `engine_args`."""
    splits_layers: bool = False
    """Whether several ranks can hold it between them."""
    fixes_long_rope: bool = False
    """Whether it chooses between LongRoPE's two rotations once, by its context's length."""
    keeps_streams: bool = False
    """Whether a sample that it preempts keeps its stream of random numbers."""
    host_gib: float = 0.0
    """An estimate of the host memory that its library takes."""
    gpu_gib: float = 0.0
    """An estimate of the GPU memory that it keeps even while it sleeps."""


SAMPLERS = {
    "torch": Engine("rankshift.engines.torch_engine:TorchEngine", keeps_streams=True),
    "vllm": Engine(
        "rankshift.engines.vllm_engine:VllmEngine",
        extra="vllm",
        versions=">=0.26,<0.37",
        check="rankshift.engines.vllm_preflight:check",
        reserves_memory=True,
        splits_layers=True,
        fixes_long_rope=True,
        host_gib=0.5,
        gpu_gib=2.0,
    ),
}
TRAINERS = {
    "torch": Engine("rankshift.train.fsdp2:hold"),
    "deepspeed": Engine(
        "rankshift.train.zero3:hold",
        extra="deepspeed",
        versions=">=0.19.9,<0.21",
        host_gib=0.1,
    ),
}
