"""The section that says where a model's code runs, and within which limits."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rankshift.config.base import AbsolutePath, Positive, Section, in_a_list
from rankshift.config.rules import SAMPLER, SAMPLES, Need

_APPTAINER = Need(
    "sandbox.runtime=auto or sandbox.runtime=apptainer",
    ("sandbox.runtime",),
    lambda c: c.sandbox.runtime in ("auto", "apptainer"),
)
_A_RUNTIME = Need(
    "a runtime that hides files", ("sandbox.runtime",), lambda c: c.sandbox.runtime != "none"
)


class SandboxConfig(Section):
    runtime: Annotated[Literal["auto", "apptainer", "bubblewrap", "landlock", "none"], SAMPLER] = (
        "auto"
    )
    """What [confines a model's code](sandbox.md). `auto` is the first that works on the compute
    node: `apptainer` if there is an `image`, `bubblewrap`, `landlock`. `none` hides nothing."""
    image: Annotated[AbsolutePath | None, SAMPLES, _APPTAINER] = None
    """An Apptainer image, as a file or a folder."""
    read_only: Annotated[list[AbsolutePath], BeforeValidator(in_a_list), SAMPLER, _A_RUNTIME] = (
        Field(default_factory=list)
    )
    """Files and folders that the code may read, besides the system's programs and the job's
    Python."""
    memory_gib: Annotated[float, Field(ge=1 / 32), SAMPLER] = 2.0
    """What one sandbox's processes and files may take together."""
    max_processes: Annotated[int, Field(ge=1), SAMPLER] = 256
    """Processes and threads in one sandbox."""
    max_output_mib: Annotated[Positive, SAMPLER] = 16.0
    """What one sandbox may print."""
