"""The transformers module that a rank's engines compute with, or take their names from."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from rankshift.config import Config
from rankshift.device import Device, upload
from rankshift.errors import JobError
from rankshift.models.files import ModelFiles
from rankshift.models.loading import Pretrained
from rankshift.models.long_rope import switch_length
from rankshift.models.lora import Adapter, plain_name
from rankshift.models.routing import Routing
from rankshift.models.shape import head_gives_logits
from rankshift.models.sharing import Attention, packed, try_sharing
from rankshift.models.vision import Seen, Vision, parameters_outside, tower_names
from rankshift.models.weights import Layout, Weights, fingerprint
from rankshift.samples.image import Images


class Model:
    """A module with dropout off. Once loaded, its parameters are views of one flat tensor.

    Under LoRA `parameters`, `layout` and every version are the adapter's alone. The model's own
    weights are then a second flat tensor, the base.
    """

    def __init__(
        self,
        files: ModelFiles,
        dtype: torch.dtype,
        device: Device,
        serves_both_roles: bool = True,
        run: Config | None = None,
        classifies: bool = False,
    ) -> None:
        """Build the module, with blank parameters. `run` is the run that trains it, if one does."""
        self.device = device
        self._serves_both_roles = serves_both_roles
        self.files = files
        self.folder = files.folder
        lora = run if run and run.lora.rank else None
        self.pretrained = Pretrained(files, dtype, classifies)
        self.module = self.pretrained.module
        has_tower = not classifies and tower_names(self.module, run)
        self.vision = Vision(self.module, self.folder, run, device.torch) if has_tower else None
        self.why_padded = "it is a classifier" if classifies else self._try_sharing()
        self.shares_prompts = not self.why_padded
        if self.shares_prompts:
            device.tune(self.module)
        if classifies:
            self.head_gives_logits = False
        else:
            self.head_gives_logits = self.shares_prompts or head_gives_logits(self.folder)
        self.rope_switch = switch_length(self.module, run.rollout if run else None)
        self.module.routing = Routing(self.module, bool(run and run.train.replay_routing))
        self.adapter = Adapter(self.module, lora) if lora else None
        named = parameters_outside(self.module, self.vision.frozen_names if self.vision else [])
        self.parameters: dict[str, torch.nn.Parameter] = {}
        self.frozen: dict[str, torch.nn.Parameter] = {}
        for name, parameter in named.items():
            if lora and not parameter.requires_grad:
                self.frozen[plain_name(name)] = parameter
            else:
                self.parameters[name] = parameter
        self.layout = Layout(self.parameters.items())
        self.base_layout = Layout(self.frozen.items()) if lora else self.layout
        self.base: Weights | None = None
        self.head = self.module.get_output_embeddings()
        self._flat: torch.Tensor | None = None
        self._loaded: Weights | None = None
        self.device_weights: torch.Tensor | None = None
        """The flat weights, where the device has a copy of its own."""

    def _try_sharing(self) -> str | None:
        if self.vision and self.vision.sees_both_ways:
            return "an image's tokens attend to later ones"
        with self.pretrained.layer_by_layer():
            return try_sharing(self.module)

    def read_pretrained(self, span: slice, out: torch.Tensor, base: bool = False) -> None:
        """Copy a slice of version 0, or of the base. Call it before any weights are given."""
        layout = self.base_layout if base else self.layout
        parameters = self.frozen if base and self.adapter else self.parameters
        for name, (place, _) in layout.places.items():
            start = max(span.start, place.start)
            stop = min(span.stop, place.stop)
            if start < stop:
                in_out = slice(start - span.start, stop - span.start)
                in_parameter = slice(start - place.start, stop - place.start)
                out[in_out] = self.pretrained.read(parameters[name]).reshape(-1)[in_parameter]

    def rest_on(self, base: Weights) -> None:
        """Under LoRA, take the model's own weights from here, and not from its files."""
        self.base = base if self.adapter else None
        self._place_base(torch.device("cpu"))

    def _place_base(self, device: torch.device) -> None:
        if self.base:
            for name, view in self.base_layout.views(self.base.flat.to(device)):
                self.frozen[name].data = view

    def reference(self, base: Weights) -> Weights:
        """Return the weights with which this model computes what it did before the run."""
        if not self.adapter:
            return base
        return Weights(base.version, base.flat.new_zeros(self.layout.elements), self.layout)

    def whole(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield this version's parameters one at a time, with any adapter merged in."""
        if self.vision:
            yield from self.vision.frozen_parameters()
        if not (self.adapter and self.base):
            yield from weights.layout.views(weights.flat)
            return
        adapter = dict(weights.layout.views(weights.flat))
        for name, view in self.base_layout.views(self.base.flat):
            yield name, self.adapter.merged(name, view, adapter, self.device.torch)

    def load(self, weights: Weights) -> None:
        """Compute with these weights, on the device."""
        if not self._loaded or weights.version != self._loaded.version:
            previous = self._flat
            self._flat = self.device.device_copy(weights.flat, previous)
            if self._flat is not previous:
                self._point_at(self._flat)
            if previous is None:
                self._place_base(self.device.torch)
                self.module.to(self.device.torch)
            is_copy = self._flat.data_ptr() != weights.flat.data_ptr()
            self.device_weights = self._flat if is_copy else None
            self._loaded = weights
        if self.fingerprint() != fingerprint(weights.flat):
            raise JobError(f"the weights on the device are not those of version {weights.version}.")

    def prefetch(self, weights: Weights, missing: Sequence[slice]) -> None:
        """Start the copies that complete a version whose other parts are in `device_weights`."""
        assert self.device_weights is not None
        for span in missing:
            self.device_weights[span].copy_(weights.flat[span], non_blocking=True)
        self._loaded = weights

    def view(self, weights: Weights) -> None:
        """Hold these weights where they lie, in host memory, and none on the device."""
        self._point_at(weights.flat)
        self._place_base(torch.device("cpu"))
        self._forget_loaded_weights()

    def _forget_loaded_weights(self) -> None:
        self._flat = None
        self.device_weights = None
        self._loaded = None

    def release(self) -> None:
        """Give up device memory as the rank changes role. Weights that both roles use stay."""
        if self._loaded and not self._serves_both_roles:
            self.view(self._loaded)
        if self.vision and not self._serves_both_roles:
            self.vision.release()
        self.device.release_cached_memory()

    def replica(self, weights: Weights) -> "Model":
        """Make a second module to shard or to load on its own. It starts as views of the store."""
        twin = copy.copy(self)
        views = self.layout.views(weights.flat)
        twin.parameters = {name: torch.nn.Parameter(view) for name, view in views}
        copies = {id(self.parameters[name]): new for name, new in twin.parameters.items()}
        if self.base:
            base = self.base_layout.views(self.base.flat)
            twin.frozen = {name: torch.nn.Parameter(view, False) for name, view in base}
            copies |= {id(self.frozen[name]): new for name, new in twin.frozen.items()}
        # A frozen tower is shared, and stays outside of whatever shards the second module.
        tower = self.vision.frozen if self.vision else []
        left_out = {id(part): torch.nn.Identity() for part in tower}
        twin.module = copy.deepcopy(self.module, {**copies, **left_out})
        if self.vision and not tower:
            twin.vision = self.vision.of_a_copy(twin.module)
        twin._forget_loaded_weights()
        twin._serves_both_roles = False
        twin.head = twin.module.get_output_embeddings()
        return twin

    def _point_at(self, flat: torch.Tensor) -> None:
        for name, view in self.layout.views(flat):
            self.parameters[name].data = view
        self.pretrained.finish()

    @property
    def routing(self) -> Routing:
        # It lies on the module, so that a replica gets its own.
        return self.module.routing

    @property
    def version(self) -> int:
        assert self._loaded
        return self._loaded.version

    def fingerprint(self) -> int:
        assert self._flat is not None
        return fingerprint(self._flat)

    def tensor(self, values: Any, dtype: torch.dtype = torch.long) -> torch.Tensor:
        return upload(values, dtype, self.device.torch)

    @property
    def has_flash(self) -> bool:
        """Whether its packed sequences can take the flash kernel."""
        config = self.module.config.get_text_config()
        size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
        size = size or config.hidden_size // config.num_attention_heads
        return self.device.has_flash(self.module.dtype, size)

    def hidden_states(
        self, ids: torch.Tensor, positions: torch.Tensor, packing: Attention, **images: Any
    ) -> Any:
        """Compute the head's input for a packed sequence. The model must share prompts."""
        return packed(self.module, ids, positions, packing, **images)

    def sees(self, ids: Sequence[int] | np.ndarray, images: Images) -> Seen | None:
        """Run a prompt's images through the vision tower, if it has any."""
        return self.vision.read(ids, images) if self.vision and images else None

    def shown(self, prompts: Sequence[tuple[int, Seen | None]], positions: Any) -> dict[str, Any]:
        """Return the keywords with which the module sees images. See `Vision.keywords`."""
        if not (self.vision and any(seen for _, seen in prompts)):
            return {}
        return self.vision.keywords(prompts, np.asarray(positions))

    def shown_in_rows(self, seen: Seen | None, rows: int, length: int) -> dict[str, Any]:
        """Return those keywords for a batch whose rows all begin with one prompt."""
        if not seen:
            return {}
        prompts = [(row * length, seen) for row in range(rows)]
        return self.shown(prompts, np.tile(np.arange(length), (rows, 1)))

    @property
    def never_sampled(self) -> list[int]:
        """The ids of the placeholders. No token of the model's own may be taken for an image."""
        return self.vision.never_sampled if self.vision else []
