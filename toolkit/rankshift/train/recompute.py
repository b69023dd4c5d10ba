"""Activation checkpointing: each layer is computed again in the backward pass, from its input."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rankshift.device import Device
from rankshift.device.copies import SideCopies
from rankshift.models.module import Model


def layers_of(model: Model) -> list[torch.nn.Module]:
    modules = model.module.modules()
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def recompute_layers(model: Model, mode: bool | Literal["host"]) -> None:
    # transformers' own switch works only in training mode, which turns dropout on.
    if not mode:
        return
    inputs = HostInputs(model.device) if mode == "host" else None
    for layer in layers_of(model):
        layer.forward = partial(_recomputed, inputs, layer.forward)


def _recomputed(
    inputs: "HostInputs | None", forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if inputs is None:
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    with saved_tensors_hooks(inputs.save, inputs.restore):
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)


@dataclass
class _Input:
    """A layer's input. It is on the device, in host memory, or on its way between them."""

    on_device: torch.Tensor | None
    on_host: list[torch.Tensor]
    shape: torch.Size
    earlier: "_Input | None"
    """The input of the layer before, which the backward pass needs next."""
    wait: Callable[[], None]
    """Makes the arithmetic wait for the latest copy."""


class HostInputs:
    """Keeps the layers' inputs in pinned host memory. Each travels while another layer computes."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._copies = SideCopies(device.torch)
        self._latest: _Input | None = None

    def save(self, tensor: torch.Tensor) -> torch.Tensor | _Input:
        values = tensor.detach()
        # With other strides, the layer might be computed again by other kernels.
        if not (values.numel() and values.is_floating_point() and values.is_contiguous()):
            return values
        earlier = self._latest
        if earlier:
            earlier.wait()
            earlier.on_device = None
        # torch rounds pinned memory up to a power of two, and reuses only blocks of one size.
        blocks = values.view(-1).split(self._device.block_elements)
        is_pinned = self._device.is_gpu
        on_host = [torch.empty(len(b), dtype=b.dtype, pin_memory=is_pinned) for b in blocks]
        wait = self._copies.start(on_host, blocks)
        self._latest = _Input(values, on_host, values.shape, earlier, wait)
        return self._latest

    def restore(self, saved: torch.Tensor | _Input) -> torch.Tensor:
        if not isinstance(saved, _Input):
            return saved
        self._latest = None
        values = self._fetch(saved)
        saved.wait()
        if saved.earlier:
            self._fetch(saved.earlier)
        return values

    def _fetch(self, saved: _Input) -> torch.Tensor:
        """Start an input's way back, unless it is on the device. It is valid after its `wait`."""
        if saved.on_device is None:
            dtype = saved.on_host[0].dtype
            saved.on_device = torch.empty(saved.shape, dtype=dtype, device=self._device.torch)
            blocks = saved.on_device.view(-1).split(self._device.block_elements)
            saved.wait = self._copies.start(blocks, saved.on_host)
        return saved.on_device
