"""The one place where a prompt's images become embeddings and positions.

The engine and the trainer both ask `Vision.read` about a prompt, and give the model the keywords
that it makes of the answers. A hook puts the embeddings in as the decoder is called.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rankshift.config import Config
from rankshift.device import upload
from rankshift.errors import JobError
from rankshift.models.image_processing import (
    FAMILIES,
    ImageProcessing,
    decoder_of,
    is_only_multimodal,
)
from rankshift.samples.image import ImageFile, Images

# The host memory in which a rank keeps a frozen tower's latest results.
CACHE_BYTES = 2**28


def tower_names(module: Any, run: Config | None) -> list[str]:
    """Name the modules of the vision tower, or none where the run takes the model as text only."""
    config = module.config
    is_wanted = config.model_type in FAMILIES and run and run.model.uses_vision_tower
    if not (is_wanted or is_only_multimodal(config)):
        return []
    return [f"{module.base_model_prefix}.{name}" for name in FAMILIES[config.model_type].tower]


def frozen_tower(module: Any, run: Config | None) -> list[str]:
    """Name the modules of a tower that is not trained. It is no part of any version."""
    return [] if run and run.model.vision_tower == "trained" else tower_names(module, run)


def parameters_outside(module: Any, names: list[str]) -> dict[str, torch.nn.Parameter]:
    prefixes = tuple(f"{name}." for name in names)
    return {name: each for name, each in module.named_parameters() if not name.startswith(prefixes)}


class Seen(NamedTuple):
    """What a prompt's images mean for the model."""

    places: np.ndarray
    """Where in the prompt the placeholders are."""
    embeddings: Tensor
    """(layers, placeholders, width). Qwen3-VL adds further ones after its first layers."""
    positions: np.ndarray | None
    """(3, tokens), for Qwen-VL, whose positions follow an image's rows and columns."""

    @property
    def shift(self) -> int:
        """By how much the position of a token after the prompt differs from its number."""
        if self.positions is None:
            return 0
        return int(self.positions.max()) + 1 - self.positions.shape[1]


class Vision:
    """A model's vision tower, with its family's way to prepare an image."""

    def __init__(self, module: Any, folder: Path, run: Config | None, device: torch.device) -> None:
        config = module.config
        self._base = module.base_model
        self._folder = folder
        self.is_used = bool(run and run.model.uses_vision_tower)
        """Whether the run has images. Some models have a tower even in a run that has none."""
        self.settings = run.model.image_processor_kwargs if run else {}
        self._device = device
        self._family = FAMILIES[config.model_type]
        self.frozen_names = frozen_tower(module, run)
        self.frozen = [module.get_submodule(name) for name in self.frozen_names]
        for part in self.frozen:
            part.requires_grad_(False)
        self._cache: OrderedDict[tuple[str, bool], Tensor] = OrderedDict()
        self.sees_both_ways = self._family.sees_both_ways
        self.placeholder_id: int = config.image_token_id
        ids = (self.placeholder_id, getattr(config, "video_token_id", None))
        vocabulary = config.get_text_config().vocab_size
        self.never_sampled = [each for each in ids if each is not None and each < vocabulary]
        decoder_of(module).register_forward_pre_hook(_put_in, with_kwargs=True)

    @cached_property
    def processing(self) -> ImageProcessing:
        return self._family(self._folder, self._base.config, self.settings)

    def places(self, ids: Sequence[int] | np.ndarray, images: Images) -> list[np.ndarray]:
        """Find each image's placeholders. A context may show only its row's first few images."""
        places = np.flatnonzero(np.asarray(ids) == self.placeholder_id)
        if not len(places):
            return []
        ends = list(accumulate(self.processing.tokens(image) for image in images))
        if len(places) not in ends:
            raise JobError(
                f"a context has {len(places)} placeholders for images, and its row's images take "
                f"{ends[-1]}. It must show each of them once, in their order."
            )
        return np.split(places, ends[: ends.index(len(places))])

    def read(self, ids: Sequence[int] | np.ndarray, images: Images) -> Seen | None:
        places = self.places(ids, images)
        if not places:
            return None
        images = images[: len(places)]
        embeddings = torch.cat([self._embeddings(image) for image in images], dim=1)
        return Seen(np.concatenate(places), embeddings, self._positions(ids, images))

    def keywords(
        self, prompts: Sequence[tuple[int, Seen | None]], positions: np.ndarray
    ) -> dict[str, Any]:
        """Return what the model must be called with, to see the images of a batch's prompts.

        `positions` are those of the batch as if it were text, with a row for each of its rows.
        Each prompt comes with its start, counted over all rows. The tokens that go on from a
        prompt are those up to the next one's start.
        """
        ends = [*(start for start, _ in prompts[1:]), positions.size]
        spans = [(at, end, seen) for (at, seen), end in zip(prompts, ends, strict=True) if seen]
        places = np.concatenate([start + seen.places for start, _, seen in spans])
        embeddings = torch.cat([seen.embeddings for _, _, seen in spans], dim=1)
        on_device = partial(upload, dtype=torch.long, device=self._device)
        keywords: dict[str, Any] = {"image_embeddings": (on_device(places), embeddings)}
        axes = np.tile(positions.ravel(), (3, 1))
        for start, end, seen in spans:
            if seen.positions is not None:
                axes[:, start:end] += seen.shift
                axes[:, start : start + seen.positions.shape[1]] = seen.positions
        if spans[0][2].positions is not None:
            keywords["position_ids"] = on_device(axes.reshape(3, *positions.shape))
        if self.sees_both_ways:
            is_image = np.isin(np.arange(positions.size), places).reshape(positions.shape)
            keywords["token_type_ids"] = on_device(is_image.astype(np.int64))
        return keywords

    def frozen_parameters(self) -> Iterator[tuple[str, Tensor]]:
        for name, part in zip(self.frozen_names, self.frozen, strict=True):
            yield from ((path, each.data) for path, each in part.named_parameters(name))

    def of_a_copy(self, module: Any) -> "Vision":
        """Return the same for a deep copy of the module, which has a tower of its own."""
        twin = copy.copy(self)
        twin._base = module.base_model
        return twin

    def release(self) -> None:
        """Take a frozen tower off the device. It comes back when it is needed."""
        for part in self.frozen:
            part.cpu()

    def _embeddings(self, image: ImageFile) -> Tensor:
        if not self.frozen:
            return self._through_the_tower(image)
        # A trainer that must repeat its bits cannot take what an engine's kernels have made.
        key = (image.sha256, torch.are_deterministic_algorithms_enabled())
        if key not in self._cache:
            for part in self.frozen:
                part.to(self._device)
            with torch.no_grad():
                self._cache[key] = self._through_the_tower(image).cpu()
        self._cache.move_to_end(key)
        found = self._cache[key]
        while sum(each.nbytes for each in self._cache.values()) > CACHE_BYTES:
            self._cache.popitem(last=False)
        return found.to(self._device)

    def _through_the_tower(self, image: ImageFile) -> Tensor:
        """Each image goes alone, so that its bits depend on no other."""
        dtype = self._base.get_submodule(self._family.tower[0]).dtype
        inputs = {
            name: each.to(self._device, dtype if each.is_floating_point() else each.dtype)
            for name, each in self.processing.tensors(image).items()
        }
        output = self._base.get_image_features(**inputs, return_dict=True)
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        # Families and versions differ in whether these are tensors or lists of them.
        embeddings = torch.stack([torch.cat(list(layer)).flatten(0, -2) for layer in layers])
        if embeddings.shape[1] != self.processing.tokens(image):
            raise JobError(
                f"the vision tower makes {embeddings.shape[1]} tokens of an image, and its prompt "
                f"has {self.processing.tokens(image)}. Check model.image_processor_kwargs."
            )
        return embeddings

    def _positions(self, ids: Sequence[int] | np.ndarray, images: Images) -> np.ndarray | None:
        grids = [self.processing.grid(image) for image in images]
        if None in grids:
            return None
        row = torch.as_tensor(np.asarray(ids, np.int64))[None]
        positions, _ = self._base.get_rope_index(
            row,
            mm_token_type_ids=(row == self.placeholder_id).int(),
            image_grid_thw=torch.tensor(grids),
        )
        return positions[:, 0].numpy()


def _put_in(_: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Replace the placeholders' embeddings, as the decoder is about to read them."""
    if "image_embeddings" not in keywords:
        return None
    places, embeddings = keywords.pop("image_embeddings")
    text = keywords["inputs_embeds"]
    first, *later = embeddings.to(text.dtype)
    keywords["inputs_embeds"] = text.flatten(0, 1).index_copy(0, places, first).view_as(text)
    if later:
        is_image = text.new_zeros(text.shape[:2].numel(), dtype=torch.bool).index_fill_(
            0, places, 1
        )
        keywords["visual_pos_masks"] = is_image.view(text.shape[:2])
        keywords["deepstack_visual_embeds"] = later
    return arguments, keywords
