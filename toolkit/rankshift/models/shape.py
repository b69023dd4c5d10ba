"""A model's sizes, from its config alone."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from rankshift.config import TEACHER, Config
from rankshift.config.learning import RolloutConfig
from rankshift.device.kernels import is_plain_rms_norm
from rankshift.models.files import ModelFiles
from rankshift.models.image_processing import FAMILIES, auto_class, decoder_of
from rankshift.models.lora import Adapter
from rankshift.models.routing import expert_blocks
from rankshift.models.sharing import why_not_shared
from rankshift.models.vision import frozen_tower, parameters_outside
from rankshift.models.weights import Layout

# Prompts are not tokenised before a run, so estimates take them to be this long.
PROMPT_TOKENS = 256


def empty_module(folder: Path, classifies: bool = False) -> Any:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        return auto_class(config, classifies).from_config(config, trust_remote_code=False)


def trained_layout(folder: Path, config: Config) -> Layout:
    module = empty_module(folder)
    if config.lora.rank:
        with torch.device("meta"):
            Adapter(module, config)
    return Layout(
        (name, parameter)
        for name, parameter in parameters_outside(module, frozen_tower(module, config)).items()
        if parameter.requires_grad or not config.lora.rank
    )


def head_gives_logits(folder: Path) -> bool:
    """Whether the model returns its head's output as it is. Some scale it, or cap it."""
    module = empty_module(folder).eval()
    outputs = []
    head = module.get_output_embeddings()
    if type(head) is not torch.nn.Linear:
        return False
    # The layers have no part in the answer, and experts cannot run without values.
    for layers in list(module.modules()):
        if isinstance(layers, torch.nn.ModuleList):
            del layers[:]
    head.register_forward_hook(lambda _, __, output: outputs.append((output, output._version)))
    try:
        ids = torch.zeros(1, 2, dtype=torch.long, device="meta")
        logits = module(input_ids=ids, attention_mask=None, use_cache=True).logits
    # A model that looks at its values on the way finds none here, and each fails in its own way.
    except Exception:
        return False
    is_heads = any(logits is output and logits._version == version for output, version in outputs)
    return is_heads and logits.shape[:-1] == ids.shape


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _layer_sizes(module: torch.nn.Module, layers: int) -> list[int]:
    """Count each layer's parameters. A model without a list of layers is taken as one layer."""
    for stack in decoder_of(module).modules():
        if isinstance(stack, torch.nn.ModuleList) and len(stack) == layers:
            return [_count(layer) for layer in stack]
    return [_count(module)]


def _tower_sizes(config: Any) -> dict[str, Any]:
    if config.model_type not in FAMILIES:
        return {}
    vision = config.vision_config
    return {
        "tower_layers": getattr(vision, "depth", None) or vision.num_hidden_layers,
        "tower_hidden": getattr(vision, "embed_dim", None) or vision.hidden_size,
        "tower_patches": FAMILIES[config.model_type].patches_a_token(config),
        "images_see_both_ways": FAMILIES[config.model_type].sees_both_ways,
    }


@dataclass(frozen=True)
class Shape:
    parameters: int
    largest_parameter: int
    layers: int
    hidden: int
    mlp: int
    vocabulary: int
    context: int
    queries: int
    keys: int
    """The values of one token's queries, and of its keys, in one layer."""
    is_like_llama: bool
    norms_heads: bool
    is_tied: bool
    heads: int
    """The attention heads of the queries."""
    in_a_layer: int
    """The parameters of the largest layer."""
    outside_layers: int
    """The parameters that no layer has: the embedding, the head and the last norm."""
    why_not_packed: str | None
    """What keeps the model off the packed path, as far as its config tells."""
    experts_per_token: int = 0
    routes: int = 0
    """The experts that one token goes to, over all layers."""
    adapter: int = 0
    """Parameters that LoRA adds. They are then all that is trained."""
    frozen: tuple["Shape", ...] = ()
    """The run's teacher and reward models."""
    frozen_tower: int = 0
    """The parameters of a vision tower that is not trained. No other count includes them."""
    image_tokens: int = 0
    """The most tokens that the images of one prompt take."""
    tower_layers: int = 0
    tower_hidden: int = 0
    tower_patches: int = 0
    """The patches that the vision tower reads for each of an image's tokens."""
    images_see_both_ways: bool = False
    """Whether an image's tokens attend to later ones. Each prompt then has a pass of its own."""

    @classmethod
    def of(
        cls,
        folder: Path,
        config: Config,
        frozen: dict[str, ModelFiles] | None = None,
        image_tokens: int = 0,
    ) -> "Shape":
        others = (cls.read(each.folder, key != TEACHER) for key, each in (frozen or {}).items())
        adapter = trained_layout(folder, config).elements if config.lora.rank else 0
        shape = replace(cls.read(folder), adapter=adapter, frozen=tuple(others))
        return shape._with_tower(folder, config, image_tokens) if shape.tower_layers else shape

    def _with_tower(self, folder: Path, config: Config, image_tokens: int) -> "Shape":
        module = empty_module(folder)
        names = frozen_tower(module, config)
        tower = sum(_count(module.get_submodule(name)) for name in names)
        return replace(
            self,
            parameters=Layout(parameters_outside(module, names).items()).elements,
            outside_layers=self.outside_layers - tower,
            frozen_tower=tower,
            image_tokens=image_tokens,
            why_not_packed="its prompts have images" if image_tokens else self.why_not_packed,
        )

    @classmethod
    @functools.cache
    def read(cls, folder: Path, classifies: bool = False) -> "Shape":
        module = empty_module(folder, classifies)
        text = module.config.get_text_config()

        def size(name: str, default: int) -> int:
            value = getattr(text, name, None)
            return value if isinstance(value, int) else default

        blocks = expert_blocks(module).values()
        mlp = size("intermediate_size", 0)
        if blocks:
            mlp = size("moe_intermediate_size", mlp) * size("num_experts_per_tok", 1)
        layers = size("num_hidden_layers", 1)
        hidden = size("hidden_size", 1)
        heads = size("num_attention_heads", 1)
        head_size = size("head_dim", hidden // heads)
        in_layers = _layer_sizes(module, layers)
        return cls(
            parameters=Layout(module.named_parameters()).elements,
            largest_parameter=max(parameter.numel() for parameter in module.parameters()),
            layers=layers,
            hidden=hidden,
            mlp=mlp or 4 * hidden,
            vocabulary=size("vocab_size", 1),
            context=size("max_position_embeddings", 2048),
            queries=heads * head_size,
            keys=size("num_key_value_heads", heads) * head_size,
            is_like_llama=any(map(is_plain_rms_norm, module.modules())),
            norms_heads=any(name.endswith(".q_norm") for name, _ in module.named_modules()),
            is_tied=bool(getattr(module.config, "tie_word_embeddings", False)),
            heads=heads,
            in_a_layer=max(in_layers),
            outside_layers=_count(module) - sum(in_layers),
            why_not_packed=why_not_shared(module.config),
            experts_per_token=size("num_experts_per_tok", 1) if blocks else 0,
            routes=len(blocks) * size("num_experts_per_tok", 1),
            **_tower_sizes(module.config),
        )

    @property
    def multiplied_in_a_layer(self) -> int:
        """The parameters by which a layer like Llama's multiplies one token."""
        return self.hidden * (2 * self.queries + 2 * self.keys + 3 * self.mlp)

    @property
    def cache_values(self) -> int:
        """How many values one token adds to the KV cache, over all layers."""
        return 2 * self.layers * self.keys

    def cpu_cache_bytes(self, width: int, rollout: RolloutConfig) -> int:
        """Size vLLM's cache on a CPU. It wants room for one sequence of full length at least."""
        longest = rollout.max_model_len or self.context
        # Each sample fills its last block of 128 tokens only in part.
        tokens = 128 * min(rollout.max_sequences, 64)
        groups = min(rollout.max_groups, rollout.groups_at_once)
        tokens += groups * (PROMPT_TOKENS + rollout.samples_per_prompt * rollout.max_new_tokens)
        return width * self.cache_values * max(tokens, longest + 256)
