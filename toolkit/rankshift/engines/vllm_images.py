"""Gives vLLM a prompt's images as pixel values, with the placeholders where we have put them.

So vLLM expands nothing itself, and it sees just what the trainer sees. Import it only after
`vllm_engine.py`, which sets the variables that vLLM reads at its import.
"""

from typing import Any

import numpy as np
import torch
from transformers import BatchFeature
from vllm.multimodal.inputs import (
    MultiModalFieldConfig,
    MultiModalKwargsItems,
    PlaceholderRange,
)

from rankshift.config.learning import RolloutConfig
from rankshift.engines.engine import Request
from rankshift.errors import InputError
from rankshift.models.vision import Vision
from rankshift.samples.image import ImageFile


def check(vision: Vision, config: RolloutConfig, is_gpu: bool) -> None:
    if config.engine_args.get("speculative_config"):
        raise InputError(
            "rollout.engine_args: with speculative_config, vLLM cannot be kept from sampling an "
            "image's placeholder. Leave it out."
        )
    ours = arguments_for(vision) if vision.is_used else {}
    for name in config.engine_args:
        if name in ours:
            raise InputError(
                f"rollout.engine_args: with images, rankshift sets {name} itself. Leave it out. "
                "model.image_processor_kwargs sets an image's size."
            )
    # Its attention on a CPU would be causal there, and say nothing of it.
    if vision.sees_both_ways and not is_gpu:
        raise InputError(
            "on a CPU, vLLM cannot let an image's tokens attend to later ones, as this model's "
            "must. Use rollout.engine=torch."
        )


def arguments_for(vision: Vision) -> dict[str, Any]:
    """Return the engine's arguments that change when it reads images."""
    return {
        "language_model_only": False,
        "limit_mm_per_prompt": {"video": 0},
        # It runs the model's processor once, to find how much memory the largest image takes.
        "skip_tokenizer_init": False,
        "mm_processor_kwargs": dict(vision.settings),
        "mm_processor_cache_gb": 0,
    }


def prompt_of(request: Request, vision: Vision | None, dtype: torch.dtype) -> dict[str, Any]:
    prompt: dict[str, Any] = {"type": "token", "prompt_token_ids": request.prompt_ids}
    places = vision.places(request.prompt_ids, request.images) if vision and request.images else []
    if not (vision and places):
        return prompt
    images = request.images[: len(places)]
    items = [_item(image, vision, dtype) for image in images]
    return prompt | {
        "type": "multimodal",
        "mm_kwargs": MultiModalKwargsItems({"image": items}),
        # By these vLLM runs its tower once for all samples of a group.
        "mm_hashes": {"image": [image.sha256 for image in images]},
        "mm_placeholders": {"image": list(map(_span, places))},
    }


def _item(image: ImageFile, vision: Vision, dtype: torch.dtype) -> Any:
    tensors = vision.processing.tensors(image)
    grid = tensors.pop("image_grid_thw", None)
    # SmolVLM's tiles come as a batch of one prompt.
    if tensors["pixel_values"].dim() == 5:
        tensors = {name: each[0] for name, each in tensors.items()}
    tensors["pixel_values"] = tensors["pixel_values"].to(dtype)
    size = torch.tensor([len(tensors["pixel_values"])])
    fields = dict.fromkeys(tensors, MultiModalFieldConfig.flat_from_sizes("image", size))
    counts = {"num_patches": size} if grid is None else {"image_grid_thw": grid}
    fields |= dict.fromkeys(counts, MultiModalFieldConfig.batched("image", keep_on_cpu=True))
    (item,) = MultiModalKwargsItems.from_hf_inputs(BatchFeature(tensors | counts), fields)["image"]
    return item


def _span(places: np.ndarray) -> Any:
    """Describe one image's placeholders. SmolVLM has other tokens between its tiles."""
    span = np.arange(places[0], places[-1] + 1)
    is_placeholder = None if len(span) == len(places) else torch.from_numpy(np.isin(span, places))
    return PlaceholderRange(int(span[0]), len(span), is_placeholder)
