"""What each family makes of an image before its model sees it: placeholders, and pixel values."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from rankshift.errors import InputError, did_you_mean, first_line
from rankshift.samples.image import ImageFile


class ImageProcessing(ABC):
    """One family's way. transformers' whole processors need torchvision, and so are not used."""

    tower: tuple[str, ...]
    """The children of the base model that turn pixel values into embeddings."""
    decoder = "language_model"
    """The child that reads the embeddings."""
    tower_inputs: tuple[str, ...] = ("pixel_values",)
    marker: str
    """What the chat template writes for an image."""
    placeholder: str
    """The token in whose place the model reads one of an image's embeddings."""
    sees_both_ways = False
    """Whether an image's tokens also attend to those of it that come later."""

    def __init__(self, folder: Path, config: Any, settings: dict[str, Any]) -> None:
        """`config` is the model's, and `settings` change those of its image processor."""
        from transformers import AutoImageProcessor

        self._config = config
        try:
            # With torchvision it would resize in another way, and so give other bits.
            self._processor = AutoImageProcessor.from_pretrained(
                folder, backend="pil", trust_remote_code=False, **settings
            )
        except Exception as error:
            raise InputError(
                f"model.name: cannot load the image processor of {folder}: {first_line(error)}"
            ) from None
        known = list(self._processor.valid_kwargs.__annotations__)
        for name in settings:
            if name not in known:
                raise InputError(
                    f"model.image_processor_kwargs: this model's has no {name}."
                    f"{did_you_mean(name, known)}"
                )
        if not settings:
            return
        # The processor takes any value, and fails only at its first image.
        try:
            self._try_an_image()
        except (TypeError, ValueError, KeyError, AttributeError, ZeroDivisionError) as error:
            raise InputError(
                f"model.image_processor_kwargs: the processor cannot work with {settings}: "
                f"{first_line(error)}"
            ) from None

    def _try_an_image(self) -> None:
        """Raise unless an image of an odd size gives the tower patches for each placeholder."""
        from PIL import Image

        picture = Image.new("RGB", (131, 75))
        placeholders = self.tokens(ImageFile("", picture.width, picture.height, b""))
        values = self._processor([picture], return_tensors="np")["pixel_values"].size
        tower = self._config.vision_config
        patch_values = 3 * tower.patch_size**2 * getattr(tower, "temporal_patch_size", 1)
        if values != placeholders * self.patches_a_token(self._config) * patch_values:
            raise ValueError("its images would not have the size that the vision tower reads.")

    @staticmethod
    @abstractmethod
    def patches_a_token(config: Any) -> int:
        """Count the patches that the tower joins into one token."""

    @abstractmethod
    def text(self, image: ImageFile) -> str:
        """Return what takes the place of the marker. It follows from the image's size alone."""

    def tokens(self, image: ImageFile) -> int:
        return self.text(image).count(self.placeholder)

    def tensors(self, image: ImageFile) -> dict[str, Any]:
        """Return the vision tower's arguments for one image."""
        processed = self._processor([image.open()], return_tensors="pt")
        return {name: processed[name] for name in self.tower_inputs if name in processed}

    def grid(self, image: ImageFile) -> tuple[int, int, int] | None:
        """Return the frames, rows and columns of its patches, where positions follow them."""
        return None


def _patches(config: Any) -> int:
    """Count the patches of a tower that reads squares of one size."""
    return (config.vision_config.image_size // config.vision_config.patch_size) ** 2


class _SmolVlm(ImageProcessing):
    tower = ("vision_model", "connector")
    decoder = "text_model"
    tower_inputs = ("pixel_values", "pixel_attention_mask")
    marker = "<image>"
    placeholder = "<image>"

    @staticmethod
    def patches_a_token(config: Any) -> int:
        return config.scale_factor**2

    def text(self, image: ImageFile) -> str:
        from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

        _, rows, columns = self._processor.get_number_of_image_patches(
            image.height, image.width, {}
        )
        tile = _patches(self._config) // self.patches_a_token(self._config)
        return get_image_prompt_string(
            rows, columns, tile, "<fake_token_around_image>", self.placeholder, "<global-img>"
        )


class _QwenVl(ImageProcessing):
    tower = ("visual",)
    tower_inputs = ("pixel_values", "image_grid_thw")
    marker = "<|image_pad|>"
    placeholder = "<|image_pad|>"

    @staticmethod
    def patches_a_token(config: Any) -> int:
        return config.vision_config.spatial_merge_size**2

    def text(self, image: ImageFile) -> str:
        _, rows, columns = self.grid(image)
        return self.placeholder * (rows * columns // self._processor.merge_size**2)

    def grid(self, image: ImageFile) -> tuple[int, int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        processor = self._processor
        patch = processor.patch_size
        limits = (processor.size["shortest_edge"], processor.size["longest_edge"])
        try:
            height, width = smart_resize(
                image.height, image.width, patch * processor.merge_size, *limits
            )
        except ValueError as error:
            raise InputError(f"the model does not take an image: {error}.") from None
        return 1, height // patch, width // patch


class _Gemma3(ImageProcessing):
    tower = ("vision_tower", "multi_modal_projector")
    marker = "<start_of_image>"
    placeholder = "<image_soft_token>"
    sees_both_ways = True

    @staticmethod
    def patches_a_token(config: Any) -> int:
        return _patches(config) // config.mm_tokens_per_image

    def text(self, image: ImageFile) -> str:
        if self._processor.do_pan_and_scan:
            raise InputError("Gemma 3's do_pan_and_scan is not supported. Turn it off.")
        placeholders = self.placeholder * self._config.mm_tokens_per_image
        return f"\n\n{self.marker}{placeholders}<end_of_image>\n\n"


FAMILIES: dict[str, type[ImageProcessing]] = {
    "idefics3": _SmolVlm,
    "smolvlm": _SmolVlm,
    "qwen2_vl": _QwenVl,
    "qwen2_5_vl": _QwenVl,
    "qwen3_vl": _QwenVl,
    "qwen3_vl_moe": _QwenVl,
    "gemma3": _Gemma3,
}
"""By `model_type`."""


def is_only_multimodal(config: Any) -> bool:
    """Whether transformers has this model with its vision tower alone, and not as a causal one."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return config.model_type in FAMILIES and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING


def auto_class(config: Any, classifies: bool = False) -> Any:
    """Return the class of transformers that builds a model of this config."""
    import transformers

    if classifies:
        return transformers.AutoModelForSequenceClassification
    if is_only_multimodal(config):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def decoder_of(module: Any) -> Any:
    """Return the part of a module that has its decoder's layers, and none of a tower's."""
    family = FAMILIES.get(module.config.model_type)
    return getattr(module.base_model, family.decoder) if family else module
