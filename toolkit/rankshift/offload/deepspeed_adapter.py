"""Gives a DeepSpeed ZeRO-3 engine with optimizer offload the interleaved update.

DeepSpeed keeps its own `step`, with the overflow check, the norm and the timers, and its own
checkpoints. We replace only the three methods that it calls for each of its subgroups in turn, and
move the tensors of its optimizer's state into our arena.
"""

import importlib.metadata
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from packaging.specifiers import SpecifierSet

from rankshift.errors import InputError
from rankshift.offload.accelerator import accelerator_for
from rankshift.offload.adamw import Settings
from rankshift.offload.performance import Traffic
from rankshift.offload.pipeline import Task
from rankshift.offload.subgroups import MOMENTS, SubgroupState, auto_size, cut, states_of
from rankshift.offload.updater import Fraction, Residents, Updater

# Another version may go past the methods that we replace without any error, as 0.20 would have.
TESTED_VERSIONS = ">=0.19.9,<0.21"
# Every way in which DeepSpeed reads or sets the state outside a step.
_STATE_USERS = (
    "state_dict",
    "load_state_dict",
    "refresh_fp32_params",
    "_get_fp32_opt_state_partition",
)


def interleave_deepspeed(
    engine: Any,
    *,
    gpu_fraction: Fraction = "auto",
    residents: Residents = "auto",
    subgroup_size: int | None = None,
    allow_untested_version: bool = False,
) -> None:
    """Give the engine from `deepspeed.initialize` the interleaved update. Call it on each rank."""
    version = importlib.metadata.version("deepspeed")
    is_tested = SpecifierSet(TESTED_VERSIONS).contains(version, prereleases=True)
    if not is_tested and not allow_untested_version:
        raise InputError(
            f"DeepSpeed {version} is installed, and the adapter is tested with "
            f"deepspeed{TESTED_VERSIONS}. Install that, or pass allow_untested_version=True."
        )
    zero = getattr(engine, "optimizer", None)
    problem = _unsupported(zero)
    if problem:
        raise InputError(f"interleave_deepspeed {problem}.")
    assert zero is not None
    size = subgroup_size or auto_size(sum(map(len, zero.fp32_partitioned_groups_flat)))
    accelerator = accelerator_for(engine.device)
    updater = Updater(
        accelerator, size, gpu_fraction, residents, together=torch.distributed.barrier
    )
    adapter = _Adapter(zero, updater)
    zero.unscale_and_clip_grads = adapter.update_all
    zero._optimizer_step = lambda _: None
    zero._reassign_or_swap_out_partitioned_parameters = lambda _: None
    # With a factor from here, DeepSpeed 0.20 would go past those three, and step its own CPU Adam.
    zero._grad_scale_for_cpu_adam = lambda *_: None
    for name in _STATE_USERS:
        setattr(zero, name, adapter.on_the_host(getattr(zero, name)))


def _unsupported(zero: Any) -> str | None:
    if type(zero).__name__ != "DeepSpeedZeroOptimizer_Stage3":
        return 'needs an engine with an optimizer and "zero_optimization": {"stage": 3}'
    if "_optimizer_step" in vars(zero):
        return "has already been called for this engine"
    if not zero.offload_optimizer or zero.swap_optimizer or zero.partial_offload != 1:
        return 'needs "offload_optimizer": {"device": "cpu"}, without a "ratio"'
    if zero.zenflow or zero.torch_autocast_gradscaler or zero.params_in_nvme_and_cpu:
        return "does not work with ZenFlow, fp16 under torch_autocast, or parameters on NVMe"
    if zero.master_weights_and_grads_dtype != torch.float32:
        return "needs fp32 master weights"
    inner = zero.optimizer
    if not isinstance(inner, torch.optim.Adam) and type(inner).__name__ != "DeepSpeedCPUAdam":
        return f"replaces AdamW, and this engine has {type(inner).__name__}"
    for group in inner.param_groups:
        if group.get("amsgrad") or group.get("maximize") or not group.get("bias_correction", True):
            return "replaces plain AdamW: no amsgrad or maximize, and with bias_correction"
        is_decoupled = group.get("decoupled_weight_decay") or getattr(inner, "adam_w_mode", False)
        if group["weight_decay"] and not is_decoupled:
            return "replaces AdamW, and this Adam adds its weight decay to the gradient"
    return None


class _Adapter:
    def __init__(self, zero: Any, updater: Updater) -> None:
        self._zero = zero
        self._updater = updater
        masters = zero.fp32_partitioned_groups_flat
        sizes = []
        for master in masters:
            sizes += [len(master)] * 3
        blocks = iter(updater.memory.arena(sizes))
        self._moments: list[list[torch.Tensor]] = []
        self._subgroups: list[list[SubgroupState]] = []
        for master in masters:
            master.data = next(blocks).copy_(master.data)
            moments = [next(blocks), next(blocks)]
            self._moments.append(moments)
            count = sum(map(len, self._subgroups))
            self._subgroups.append(states_of([master.data, *moments], updater.size, count))
        self._adopt_state()

    def on_the_host(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method of DeepSpeed's, so that it finds the whole state in host memory."""

        @wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            self._updater.swap_out()
            result = method(*args, **kwargs)
            self._adopt_state()
            return result

        return wrapped

    def update_all(self, group_number: int, scaled_norm: torch.Tensor) -> None:
        """Update every group when DeepSpeed asks for its first one."""
        zero = self._zero
        updater = self._updater
        if group_number:
            return
        shrink = float(zero.loss_scale)
        if zero.clip_grad > 0:
            shrink *= max(1.0, (float(scaled_norm) / shrink + 1e-6) / zero.clip_grad)
        tasks = []
        for number, master in enumerate(zero.fp32_partitioned_groups_flat):
            state = zero.optimizer.state[master]
            state["step"] += 1
            group = zero.optimizer.param_groups[zero.sub_group_to_group_id[number]]
            settings = Settings.of(group, int(state["step"]), shrink)
            weights = zero.fp16_partitioned_groups_flat[number].data
            on_device = bool(updater.accelerator and updater.accelerator.holds(weights))
            gradients = cut(master.grad, updater.size)
            parts = cut(weights, updater.size)
            subgroups = self._subgroups[number]
            for subgroup, gradient, part in zip(subgroups, gradients, parts, strict=True):
                if on_device:
                    tasks.append(Task(subgroup, settings, gradient, device_weights=part))
                else:
                    tasks.append(Task(subgroup, settings, gradient, host_weights=part))
        if on_device:
            traffic = Traffic("host", device_weight_bytes=weights.itemsize)
        else:
            traffic = Traffic("host", host_weight_bytes=weights.itemsize)
        updater.place([task.state for task in tasks], traffic)
        updater.run(tasks)

    def _adopt_state(self) -> None:
        """Have the optimizer's moments, be they new or just loaded, live in the arena."""
        inner = self._zero.optimizer
        masters = self._zero.fp32_partitioned_groups_flat
        for master, moments in zip(masters, self._moments, strict=True):
            state = inner.state[master]
            state.setdefault("step", torch.zeros(()) if isinstance(inner, torch.optim.Adam) else 0)
            for name, moment in zip(MOMENTS, moments, strict=True):
                if state.get(name) is not moment:
                    state[name] = moment.copy_(state.get(name, torch.zeros(())))
