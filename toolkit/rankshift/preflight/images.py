"""Decides whether a run shows its model images, and refuses what cannot work with them."""

from typing import Any

from rankshift.config import Config
from rankshift.data.images import ImageReader
from rankshift.errors import InputError
from rankshift.hub.start import Inputs
from rankshift.preflight import replay


def image_reader(config: Config, tokenizer: Any) -> ImageReader | None:
    """Make the reader for one set of rows. Without one, `image` is a column like any other."""
    if config.model.vision_tower == "unused":
        return None
    why_not = ""
    if not tokenizer.takes_images:
        why_not = "rankshift can show images only to SmolVLM, Qwen-VL and Gemma 3"
    elif config.agent.is_given:
        why_not = "an agent's calls can have only text"
    return ImageReader(lambda image: tokenizer.image_processing.tokens(image), why_not)


def with_vision_tower(config: Config, tower: str) -> Config:
    """Put `tower` in the place of `auto`. Any other value stays."""
    if config.model.vision_tower != "auto":
        return config
    model = config.model.model_copy(update={"vision_tower": tower})
    return config.model_copy(update={"model": model})


def settle_vision_tower(config: Config, inputs: Inputs) -> Config:
    """Make `auto` a frozen tower if the data has images. A replay does as its source did."""
    if config.rollout.replay_from:
        of_source = replay.source_of(config).read_config().model
        if of_source.uses_vision_tower:
            config = with_vision_tower(config, of_source.vision_tower)
    if not inputs.image_tokens:
        if config.model.image_processor_kwargs and not config.model.uses_vision_tower:
            raise InputError("model.image_processor_kwargs has no effect: the data has no images.")
        return config
    _refuse_what_reads_only_text(config, inputs)
    return with_vision_tower(config, "frozen")


def check_resume_trains_the_same(config: Config, inputs: Inputs, earlier: Config | None) -> None:
    """Refuse a resume whose new held-out images would take the tower out of the checkpoints.

    In a run without images, Gemma 3's tower is among the trained parameters.
    """
    if not earlier or earlier.model.vision_tower == config.model.vision_tower:
        return
    from rankshift.models.shape import trained_layout  # torch takes seconds to import

    folder = inputs.model.folder
    if trained_layout(folder, config).describe() != trained_layout(folder, earlier).describe():
        raise InputError(
            f"{config.output} holds a run that began without images, and with this model a resume "
            "cannot add any. Use rankshift evaluate for the held-out set that has them."
        )


def _refuse_what_reads_only_text(config: Config, inputs: Inputs) -> None:
    if config.model.vision_tower == "unused":
        raise InputError("model.vision_tower is unused, and the stored prompts have images.")
    if config.rollout.replay_from:
        return
    datasets = [*inputs.data.values(), *inputs.eval_data]
    for view, data in zip(config.views.values(), datasets, strict=True):
        models = [view.train.teacher, *(each.model for each in view.named_rewards.values())]
        name = next(filter(None, models), None)
        if name and data.image_tokens:
            raise InputError(
                f"the data has images, which a teacher or a reward model would not see ({name}). "
                "Leave it out. A reward function gets the images, and can call a model itself."
            )
