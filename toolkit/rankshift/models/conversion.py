"""Turns a checkpoint's tensors into a module's, one at a time, by transformers' own rules.

Those rules rename tensors, and join or cut some, as they stack a layer's experts.
"""

from copy import deepcopy
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


class Source:
    """The tensors of a checkpoint that make one tensor of the module, or are cut into several."""

    def __init__(self, module: Any, name: str, dtype: torch.dtype, converter: Any) -> None:
        self._module = module
        self._name = name
        self._dtype = dtype
        self._converter = converter
        self._parts: list[tuple[str, str | None, torch.Tensor]] = []

    def add(self, key: str, pattern: str | None, tensor: torch.Tensor) -> None:
        self._parts.append((key, pattern, tensor))

    def names(self) -> list[str]:
        """List what it makes, by the module's names. This reads nothing."""
        return list(self.read("meta")) if self._converter else [self._name]

    def read(self, device: str = "cpu") -> dict[str, torch.Tensor]:
        """Return what it makes. A tensor that needs no change stays mapped from its file."""
        if not self._converter:
            _, _, tensor = self._parts[0]
            return {self._name: tensor.to(device, self._dtype)}
        converter = deepcopy(self._converter)
        for key, pattern, tensor in self._parts:
            converter.add_tensor(self._name, key, pattern, tensor.to(device, self._dtype))
        made = converter.convert(self._name, model=self._module, config=self._module.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def find_sources(module: Any, checkpoint: dict[str, torch.Tensor]) -> dict[str, Source]:
    """Return the source of each tensor of the module that the checkpoint has."""
    rules = get_model_conversion_mapping(module)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    wanted = module.state_dict()
    prefix = module.base_model_prefix
    sources: dict[str, Source] = {}
    # Experts are stacked in this order.
    for key in sorted(checkpoint, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = rename_source_key(key, [], [], prefix, wanted)
        if name not in wanted:
            continue
        if name not in sources:
            converter = by_pattern[pattern] if pattern else None
            sources[name] = Source(module, name, wanted[name].dtype, converter)
        sources[name].add(key, pattern, checkpoint[key])
    return {name: source for source in sources.values() for name in source.names()}
