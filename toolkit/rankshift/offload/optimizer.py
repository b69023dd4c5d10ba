"""AdamW with its state in host memory, for any torch training loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from rankshift.offload.accelerator import accelerator_for
from rankshift.offload.adamw import Settings
from rankshift.offload.performance import Traffic
from rankshift.offload.pipeline import Task
from rankshift.offload.subgroups import MOMENTS, SubgroupState, auto_size, cut, states_of
from rankshift.offload.updater import Fraction, Residents, Updater

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def _flat(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """Flatten `tensor` in the order of the parameter's memory, which may be channels last."""
    if not parameter.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=parameter.stride, reverse=True))
    return tensor.reshape(-1)


@dataclass(slots=True)
class _Adopted:
    subgroups: list[SubgroupState]
    on_device: bool
    has_master: bool
    version: int | None = None
    """The parameter's count of in-place changes when its master last agreed with it."""

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("master", *MOMENTS) if self.has_master else MOMENTS


class InterleavedAdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with fp32 state in pinned host memory, updated on CPU and GPU at once.

    `gpu_fraction` is the GPU's share of the update, `residents` the number of subgroups that stay
    in its memory, and `subgroup_size` their largest size. docs/large-models.md has the details.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        gpu_fraction: Fraction = "auto",
        residents: Residents = "auto",
        subgroup_size: int | None = None,
    ) -> None:
        for name, value in {"lr": lr, "eps": eps, "weight_decay": weight_decay}.items():
            if not value >= 0:
                raise ValueError(f"{name} is {value}, and must not be negative.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas is {betas}. Give two numbers from 0 to below 1.")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)
        parameters = self._parameters()
        device = next((p.device for p in parameters if not p.is_cpu), torch.device("cpu"))
        if subgroup_size is None:
            subgroup_size = auto_size(sum(p.numel() for p in parameters))
        self._updater = Updater(accelerator_for(device), subgroup_size, gpu_fraction, residents)
        self._adopted: dict[torch.Tensor, _Adopted] = {}
        self._adopt([p for p in parameters if p.requires_grad])

    @property
    def gpu_fraction(self) -> float:
        """The share of the parameters that the GPU updated in the last step."""
        return self._updater.gpu_share

    def swap_out(self) -> None:
        """Free the GPU memory of the resident subgroups, and bring `state` up to date."""
        self._updater.swap_out()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        active = [(g, p) for g in self.param_groups for p in g["params"] if p.grad is not None]
        if any(p.grad.is_sparse for _, p in active):
            raise ValueError("InterleavedAdamW does not take sparse gradients.")
        self._adopt([p for _, p in active if p not in self._adopted])
        tasks: list[Task] = []
        for group, parameter in active:
            if parameter.numel():
                tasks.extend(self._tasks(group, parameter))
        # Parameters that live on the CPU are updated there.
        movable = [task for task in tasks if task.gradient_on_device]
        if movable:
            traffic = Traffic("device", 0, max(task.gradient.itemsize for task in movable))
            self._updater.place([task.state for task in movable], traffic)
        self._updater.run(tasks)
        return loss

    def state_dict(self) -> dict[str, Any]:
        self._updater.write_back()
        for parameter in self._adopted:
            self._follow(parameter)
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state that this class, or `torch.optim.AdamW`, has saved."""
        groups = state_dict["param_groups"]
        if any(group.get("amsgrad") or group.get("maximize") for group in groups):
            raise ValueError("InterleavedAdamW has neither amsgrad nor maximize.")
        numbers = (number for group in groups for number in group["params"])
        saved = {
            parameter: state_dict["state"][number]
            for number, parameter in zip(numbers, self._parameters(), strict=False)
            if state_dict["state"].get(number)
        }
        if any(state["exp_avg"].shape != p.shape for p, state in saved.items()):
            raise ValueError("the saved state is of parameters with other shapes.")
        self.swap_out()
        # torch would move the state to each parameter's device, and round it to its dtype.
        own = self.state
        super().load_state_dict(state_dict | {"state": {}})
        self.state = own
        self._adopt([parameter for parameter in saved if parameter not in self._adopted])
        for parameter, adopted in self._adopted.items():
            state = self.state[parameter]
            values = saved.get(parameter, {})
            state["step"] = int(values.get("step", 0))
            adopted.version = None
            for name in MOMENTS:
                state[name].copy_(values.get(name, torch.zeros(())))
            if adopted.has_master:
                state["master"].copy_(values.get("master", parameter.data))

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _adopt(self, parameters: list[torch.Tensor]) -> None:
        """Give these parameters their state, in one arena."""
        if not parameters:
            return
        adopted = [self._check(parameter) for parameter in parameters]
        sizes = []
        for parameter, new in zip(parameters, adopted, strict=True):
            sizes += [parameter.numel()] * len(new.state_names)
        blocks = iter(self._updater.memory.arena(sizes))
        count = sum(len(earlier.subgroups) for earlier in self._adopted.values())
        for parameter, new in zip(parameters, adopted, strict=True):
            flat = {name: next(blocks) for name in new.state_names}
            state: dict[str, Any] = {"step": 0}
            for name, tensor in flat.items():
                state[name] = tensor.as_strided(parameter.shape, parameter.stride())
            self.state[parameter] = state
            self._adopted[parameter] = new
            master = flat.get("master", _flat(parameter.data, parameter))
            moments = [flat[name] for name in MOMENTS]
            new.subgroups = states_of([master, *moments], self._updater.size, count)
            count += len(new.subgroups)

    def _check(self, parameter: torch.Tensor) -> _Adopted:
        """Refuse a parameter that cannot be updated, or return its record, with no state yet."""
        accelerator = self._updater.accelerator
        on_device = bool(accelerator and accelerator.holds(parameter))
        if parameter.dtype not in _DTYPES or not (on_device or parameter.is_cpu):
            raise ValueError(
                f"a parameter is {parameter.dtype} on {parameter.device}. InterleavedAdamW "
                "takes float32, bfloat16 and float16, on the CPU and on one GPU."
            )
        if _flat(parameter.data, parameter).data_ptr() != parameter.data_ptr():
            raise ValueError("a parameter has gaps in memory. Make it contiguous.")
        has_master = on_device or parameter.dtype != torch.float32
        return _Adopted([], on_device, has_master)

    def _follow(self, parameter: torch.Tensor) -> None:
        """Take over weights that someone else has set, as `model.load_state_dict` does."""
        adopted = self._adopted[parameter]
        if not adopted.has_master or adopted.version == parameter._version:
            return
        self.swap_out()
        weights = cut(_flat(parameter.data, parameter), self._updater.size)
        for state, part in zip(adopted.subgroups, map(torch.Tensor.cpu, weights), strict=True):
            # A master that still rounds to its weight keeps its further digits.
            torch.where(state.master.to(part.dtype) == part, state.master, part, out=state.master)
        adopted.version = parameter._version if self.state[parameter]["step"] else None

    def _tasks(self, group: dict[str, Any], parameter: Any) -> Iterator[Task]:
        adopted = self._adopted[parameter]
        state = self.state[parameter]
        size = self._updater.size
        state["step"] += 1
        self._follow(parameter)
        settings = Settings.of(group, state["step"])
        gradients = cut(_flat(parameter.grad.data, parameter), size)
        weights = cut(_flat(parameter.data, parameter), size)
        for subgroup, gradient, part in zip(adopted.subgroups, gradients, weights, strict=True):
            if adopted.on_device:
                yield Task(subgroup, settings, gradient, True, device_weights=part)
            elif adopted.has_master:
                yield Task(subgroup, settings, gradient, host_weights=part)
            else:
                # `parameter.data` may be another tensor by now.
                subgroup.master = part
                yield Task(subgroup, settings, gradient)
