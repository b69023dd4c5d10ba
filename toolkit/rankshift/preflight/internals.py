"""Checks that the installed libraries still have the private names and behaviours that we use.

setup.cfg accepts versions that nobody has tried. A name that one of them lacks would otherwise end
a job with a traceback, after its wait in the queue.
"""

import importlib.metadata
import pkgutil
from collections.abc import Callable, Iterator

from rankshift.config import Config
from rankshift.errors import InputError, first_line

_ALWAYS = (
    "torch:Tensor._version",
    "torch._C._distributed_c10d:Backend.Options._timeout",
    "torch.distributed:ProcessGroupGloo._Options._devices",
    "torch.nn.attention.varlen:varlen_attn",
    "transformers:PreTrainedConfig._attn_implementation",
    "transformers:PreTrainedModel.is_backend_compatible",
    "transformers.modeling_layers:GradientCheckpointingLayer",
    "transformers.pytorch_utils:Conv1D",
    "transformers.utils.chat_parsing:parse_response",
    "submitit:SlurmExecutor._get_job_id_from_submission_command",
    "submitit:SlurmExecutor._make_submission_file_text",
    "submitit:SlurmExecutor._submitit_command_str",
    "submitit.core.utils:DelayedSubmission.load",
    "submitit.core.utils:JobPaths.submitted_pickle",
)
_FOR_TOOLS = ("transformers.utils.chat_template_utils:get_json_schema",)
_FOR_LORA = ("peft.tuners.tuners_utils:BaseTunerLayer.get_base_layer",)
_FOR_ZERO_3 = (
    "deepspeed:zero.Init._convert_to_deepspeed_param",
    "deepspeed:zero.Init._convert_to_zero_parameters",
    "deepspeed:zero.Init.param_id",
    "deepspeed.comm.torch:build_shm_op",
    "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload._register_deepspeed_module",
    "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload.partition_all_parameters",
)


def check(config: Config) -> None:
    """Refuse a library that lacks what this run needs of it.

    This imports torch and transformers, so let the checks that need neither go first.
    """
    for name in _names(config):
        if not _exists(name):
            dotted = name.replace(":", ".")
            raise _refusal(dotted.partition(".")[0], dotted)
    _try("torch", "a torch._fused_adamw_ that divides by its grad_scale", _adamw_is_as_expected)
    if config.lora.rank:
        _try("peft", "the names and the scaling of a LoRA layer", _lora_is_as_expected)


def _names(config: Config) -> Iterator[str]:
    yield from _ALWAYS
    if any(view.tools.has_turns for view in config.views.values()):
        yield from _FOR_TOOLS
    if config.lora.rank:
        yield from _FOR_LORA
    if config.train.traits.extra and _can_import_deepspeed():
        yield from _FOR_ZERO_3


def _can_import_deepspeed() -> bool:
    """Whether DeepSpeed imports, which it may not on a login node. Rank 0 checks again."""
    try:
        importlib.import_module("deepspeed")
    except Exception:
        return False
    return True


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def _try(library: str, what: str, is_as_expected: Callable[[], bool]) -> None:
    try:
        if is_as_expected():
            return
    except (AttributeError, KeyError, RuntimeError, TypeError) as error:
        what = f"{what} ({first_line(error)})"
    raise _refusal(library, what)


def _refusal(library: str, what: str) -> InputError:
    return InputError(
        f"{library} {importlib.metadata.version(library)} lacks {what}, which rankshift needs. "
        "Install a version that docs/development.md lists as tested."
    )


def _adamw_is_as_expected() -> bool:
    import torch

    from rankshift.offload import adamw

    master, first_moment, second_moment = torch.zeros(3, 1, dtype=torch.float32)
    gradient = torch.full((1,), 8, dtype=torch.float32)
    settings = adamw.Settings(1, learning_rate=0.25, weight_decay=0, betas=(0.5, 0.5), shrink=4)
    adamw.update([(master, first_moment, second_moment)], [gradient], settings)
    # A first step moves by the whole rate, and its moment is half of 8 / 4.
    return abs(master.item() + 0.25) < 1e-6 and first_moment.item() == 1


def _lora_is_as_expected() -> bool:
    import peft
    import torch

    settings = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["0"])
    with torch.device("meta"):
        module = torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False))
        layer = peft.inject_adapter_in_model(settings, module)[0]
    names = {name for name, _ in layer.named_parameters()}
    return (
        names == {"base_layer.weight", "lora_A.default.weight", "lora_B.default.weight"}
        and layer.scaling["default"] == 3
        and not layer.fan_in_fan_out
    )
