"""Refuses a model that cannot work, from its config alone."""

from pathlib import Path

from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig

from rankshift.config import Config
from rankshift.errors import InputError, first_line
from rankshift.models.image_processing import FAMILIES
from rankshift.models.routing import Routing
from rankshift.models.shape import Shape, empty_module


def check_model(folder: Path, config: Config) -> None:
    name = config.model.name
    try:
        settings = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        Shape.read(folder)
    # Each architecture fails in its own way.
    except Exception as error:
        raise InputError(f"model.name: cannot build {name}: {first_line(error)}") from None
    if getattr(settings, "quantization_config", None):
        raise InputError(
            f"model.name: {name} is quantized, and so cannot be trained. Save a copy in bfloat16."
        )
    is_masked = type(settings) in MODEL_FOR_MASKED_LM_MAPPING
    if settings.is_encoder_decoder or (is_masked and not getattr(settings, "is_decoder", False)):
        raise InputError(f"model.name: {name} is no causal language model.")
    if config.train.replay_routing and not Routing(empty_module(folder), True).layers:
        raise InputError(f"train.replay_routing: {name} has no experts whose routing is known.")
    if config.model.uses_vision_tower and settings.model_type not in FAMILIES:
        raise InputError(
            f"model.vision_tower: {name} is a {settings.model_type}, and rankshift can show images "
            "only to SmolVLM, Qwen-VL and Gemma 3."
        )
    shards = 1 if config.train.shards == "auto" else config.train.shards
    if config.model.vision_tower == "trained" and config.train.gathers(shards):
        raise InputError(
            "model.vision_tower: a tower that is trained cannot be sharded, since the ranks' rows "
            "have different numbers of images. Freeze it, or use train.backend=torch with 1 shard."
        )
    if config.lora.rank:
        Shape.of(folder, config)
