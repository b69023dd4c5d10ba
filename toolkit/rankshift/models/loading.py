"""Builds a model's module without its weights, and reads those one parameter at a time.

So no rank has a copy of its own, and what a rank reads can go straight to the node's store.
What transformers would fill in at random is refused instead.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.nn import Parameter
from transformers import AutoConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from rankshift.errors import InputError, first_line
from rankshift.models import lora, stacking
from rankshift.models.conversion import Source, find_sources
from rankshift.models.files import ModelFiles, read_checkpoint
from rankshift.models.image_processing import auto_class


@dataclass
class _Unread:
    """A parameter whose values are still in the files."""

    name: str
    source: Source
    blank: torch.Tensor
    """What the parameter holds meanwhile: one NaN, which is repeated to its shape."""
    merges: list[Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=list)
    """Each adds one adapter to the values."""


class Pretrained:
    """A module whose parameters are blank, and the way to the values that they came with."""

    def __init__(self, files: ModelFiles, dtype: torch.dtype, classifies: bool = False) -> None:
        self._unread: dict[Parameter, _Unread] = {}
        self._last_read: dict[Parameter, torch.Tensor] = {}
        try:
            self.module = _on_the_meta_device(files, dtype, classifies)
            named = getattr(self.module.config, "transformers_weights", None)
            sources = find_sources(self.module, read_checkpoint(files.folder, named))
            _tie_equal_copies(self.module, sources)
            _compute_what_is_not_saved(self.module)
            self._leave_the_meta_device(sources)
            self._add_adapters(files, classifies)
        except InputError:
            raise
        # Each format, quantizer and kind of adapter fails in its own way.
        except Exception as error:
            where = " with ".join(map(str, [files.folder, *files.adapters]))
            raise InputError(f"model.name: cannot load {where}: {first_line(error)}") from None
        self.module.eval()

    def read(self, parameter: Parameter) -> torch.Tensor:
        """Return a parameter's values: from the files if it is blank, and otherwise its own."""
        if not self._is_blank(parameter):
            return parameter.detach()
        # A large parameter is asked for many times in a row, a subgroup at a time.
        if parameter not in self._last_read:
            self._last_read.clear()
            unread = self._unread[parameter]
            values = unread.source.read()[unread.name]
            for merge in unread.merges:
                values = merge(values)
            self._last_read[parameter] = values.contiguous()
        return self._last_read[parameter]

    def finish(self) -> None:
        """Give each parameter that is still blank its values, and let go of the files."""
        self._fill(list(self._unread))
        self._unread.clear()
        self._last_read.clear()

    @contextmanager
    def layer_by_layer(self) -> Iterator[None]:
        """Within the block the module can compute, as each layer is read for its call."""
        with ExitStack() as stack:
            stack.callback(self._last_read.clear)
            for layer, parameters in layers(self.module):
                blank = list(filter(self._is_blank, parameters))
                stack.enter_context(layer.register_forward_pre_hook(partial(self._fill, blank)))
                empty = partial(self._empty, blank)
                stack.enter_context(layer.register_forward_hook(empty, always_call=True))
            yield

    def _is_blank(self, parameter: Parameter) -> bool:
        unread = self._unread.get(parameter)
        return unread is not None and parameter.data_ptr() == unread.blank.data_ptr()

    def _fill(self, parameters: list[Parameter], *_: Any) -> None:
        for parameter in filter(self._is_blank, parameters):
            parameter.data = self.read(parameter)

    def _empty(self, parameters: list[Parameter], *_: Any) -> None:
        for parameter in parameters:
            parameter.data = self._unread[parameter].blank

    def _leave_the_meta_device(self, sources: dict[str, Source]) -> None:
        """Read the saved buffers, and make the saved parameters blank."""
        tensors = _tensors(self.module)
        # Of a tied tensor's names, the checkpoint may have only one.
        saved_as = {tensor: name for name, tensor in tensors.items() if name in sources}
        replacements: dict[torch.Tensor, torch.Tensor] = {}
        for tensor, name in saved_as.items():
            if isinstance(tensor, Parameter) and tensor.is_floating_point():
                blank = torch.tensor(torch.nan, dtype=tensor.dtype).expand(tensor.shape)
                parameter = Parameter(blank, tensor.requires_grad)
                self._unread[parameter] = _Unread(name, sources[name], blank)
                replacements[tensor] = parameter
            else:
                replacements[tensor] = _like(tensor, sources[name].read()[name])
        _replace(self.module, replacements)
        for name, tensor in _tensors(self.module).items():
            if tensor.is_meta:
                raise LookupError(f"{name} is in none of its files of weights")

    def _add_adapters(self, files: ModelFiles, classifies: bool) -> None:
        """Have plain LoRA merged as each parameter is read. Any other kind needs all of them."""
        for adapter in files.adapters:
            if self._unread and not classifies and stacking.can_join([adapter], self.module):
                for parameter, merge in lora.merges(self.module, adapter):
                    self._unread[parameter].merges.append(merge)
            else:
                self.finish()
                self.module = lora.merged_with(self.module, adapter)


def layers(module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, list[Parameter]]]:
    """Yield each module whose parameters are needed together, with those parameters."""
    # A layer may use a child's weights without calling the child.
    is_whole = isinstance(module, GradientCheckpointingLayer)
    parameters = list(module.parameters(recurse=is_whole))
    if parameters:
        yield module, parameters
    if not is_whole:
        for child in module.children():
            yield from layers(child)


def _on_the_meta_device(files: ModelFiles, dtype: torch.dtype, classifies: bool) -> Any:
    """Have transformers load the model without values, which checks all names and shapes."""
    config = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
    module, report = auto_class(config, classifies).from_pretrained(
        files.folder,
        dtype=dtype,
        device_map="meta",
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        trust_remote_code=False,
        # 5.27 would look for kernels on the hub, and refuses the meta device for that.
        use_kernels=False,
    )
    mismatched = [entry[0] for entry in report["mismatched_keys"]]
    names = sorted([*report["missing_keys"], *mismatched])
    if names:
        raise InputError(f"model.name: {files.folder} has no {names[0]} that fits its config.json.")
    if getattr(module, "is_quantized", False):
        raise InputError(f"model.name: {files.folder} is quantized, and so cannot be trained.")
    return module


def _tie_equal_copies(module: Any, sources: dict[str, Source]) -> None:
    """Where both of two tied tensors are saved, transformers ties them only if they are equal."""
    tensors = _tensors(module)
    replacements = {}
    for pair in module.all_tied_weights_keys.items():
        if all(name in sources for name in pair):
            for name in pair:
                replacements[tensors[name]] = _like(tensors[name], sources[name].read()[name])
    if not replacements:
        return
    _replace(module, replacements)
    module.tie_weights(missing_keys=set(), recompute_mapping=False)
    _replace(module, {new: old for old, new in replacements.items()})


def _compute_what_is_not_saved(module: Any) -> None:
    """Give values to what follows from the config, such as the frequencies of the rotation."""
    # transformers marks what it has loaded, and its initialisation leaves that alone.
    replacements = {
        tensor: _like(tensor, torch.empty_like(tensor, device="cpu"))
        for tensor in _tensors(module).values()
        if tensor.is_meta and not getattr(tensor, "_is_hf_initialized", False)
    }
    _replace(module, replacements)
    for layer in module.modules():
        layer._is_hf_initialized = False
    module.initialize_weights()


def _tensors(module: Any) -> dict[str, torch.Tensor]:
    """Return the parameters and the buffers. A tied one comes under each of its names."""
    parameters = module.named_parameters(remove_duplicate=False)
    buffers = module.named_buffers(remove_duplicate=False)
    return dict(chain(parameters, buffers))


def _like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return the values as a parameter, if the tensor is one."""
    return Parameter(values, tensor.requires_grad) if isinstance(tensor, Parameter) else values


def _replace(module: Any, replacements: dict[torch.Tensor, torch.Tensor]) -> None:
    """Put other tensors in the place of some. A tensor itself cannot leave the meta device."""
    for name, tensor in _tensors(module).items():
        if tensor in replacements:
            owner, _, own_name = name.rpartition(".")
            setattr(module.get_submodule(owner), own_name, replacements[tensor])
