"""Tiny random models that see, small images, and transformers' own answers about both."""

import io
import json

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Gemma3Processor,
    Idefics3Processor,
    Qwen2VLProcessor,
)

import tiny

# vLLM's attention on a CPU takes no head under 32 values.
_TEXT = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 32}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
_SQUARES = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
_SQUARES |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_GRID = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 64}
_WIDTHS = {"intermediate_size": 32, "out_hidden_size": 64}
_QWEN = {
    "tokens": {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "written": "<|vision_start|><|image_pad|><|vision_end|>",
    "text": _TEXT | {"rope_parameters": _MROPE},
    "processor": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 4,
        "size": {"shortest_edge": 64, "longest_edge": 1024},
    },
}
FAMILIES = {
    "idefics3": {
        "tokens": {
            "image_token": "<image>",
            "fake_image_token": "<fake_token_around_image>",
            "global_image_token": "<global-img>",
            "end_of_utterance_token": "<end_of_utterance>",
        },
        "written": "<image>",
        "text": _TEXT | {"model_type": "llama"},
        "vision": _SQUARES,
        "own": {"scale_factor": 2},
        "processor": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
    },
    "qwen2_vl": _QWEN | {"vision": _GRID | {"embed_dim": 64, "mlp_ratio": 1}},
    "qwen2_5_vl": _QWEN
    | {"vision": _GRID | _WIDTHS | {"window_size": 16, "fullatt_block_indexes": [1]}},
    "qwen3_vl": _QWEN
    | {
        "vision": _GRID | _WIDTHS | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    },
    "gemma3": {
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "written": "<start_of_image>",
        "text": _TEXT
        | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16},
        "vision": _SQUARES | {"vision_use_head": False},
        "own": {"mm_tokens_per_image": 4},
        "processor": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": 16, "width": 16},
        },
    },
}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}{% if part.type == 'image' %}IMAGE"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def save_model(kind, folder, **changes):
    family = FAMILIES[kind]
    tiny.make_tokenizer().save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=family["tokens"])
    if kind == "gemma3":
        # vLLM looks these up.
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", family["written"])
    tokenizer.save_pretrained(folder)
    ids = {f"{name}_id": getattr(tokenizer, f"{name}_id") for name in family["tokens"]}
    if kind == "gemma3":
        ids = {name.replace("_id", "_index"): value for name, value in ids.items()}
    ends = {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": 0}
    text = family["text"] | ends | {"vocab_size": len(tokenizer)}
    if kind == "qwen3_vl":
        # The published ones say so. transformers takes it for granted, and vLLM does not.
        text["rope_parameters"] = _MROPE | {"mrope_interleaved": True}
    own = (
        family.get("own", {}) | changes | ids | ({"pad_token_id": 0} if kind == "idefics3" else {})
    )
    config = AutoConfig.for_model(kind, text_config=text, vision_config=family["vision"], **own)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.1)
    model.generation_config.eos_token_id = tiny.EOS_IDS
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(family["processor"]))
    tokens = {"image_seq_len": 4, "image_seq_length": own.get("mm_tokens_per_image", 4)}
    (folder / "processor_config.json").write_text(json.dumps(tokens))
    return folder


def png(seed, width=24, height=17):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "PNG")
    return content.getvalue()


def save_rows(folder, count=6):
    """Rows with no, one and two images in turn. Returns the file, and each row's own images."""
    images = []
    with (folder / "rows.jsonl").open("w") as file:
        for number in range(count):
            own = [png(10 * number + n, 24 + 9 * n, 17 + 4 * number) for n in range(number % 3)]
            names = [f"{number}-{n}.png" for n in range(len(own))]
            for name, content in zip(names, own, strict=True):
                (folder / name).write_bytes(content)
            print(json.dumps({"prompt": f"Row {number}?", "images": names}), file=file)
            images.append(own)
    return folder / "rows.jsonl", images


class _QwenWithoutVideo(Qwen2VLProcessor):
    """Its video processor alone would need torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        pass


class Reference:
    """transformers' own processor and model."""

    def __init__(self, folder, **settings):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        config = self.model.config
        parts = (
            AutoImageProcessor.from_pretrained(folder, backend="pil", **settings),
            AutoTokenizer.from_pretrained(folder),
        )
        if config.model_type == "idefics3":
            self.processor = Idefics3Processor(*parts, self.model.model.image_seq_len)
        elif config.model_type == "gemma3":
            self.processor = Gemma3Processor(*parts, image_seq_length=config.mm_tokens_per_image)
        else:
            self.processor = _QwenWithoutVideo(*parts)

    def inputs(self, chat, images, for_reply=True):
        tokenizer = self.processor.tokenizer
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=for_reply)
        opened = [[Image.open(io.BytesIO(content)) for content in images]] if images else None
        inputs = self.processor(
            text=[text], images=opened, add_special_tokens=False, return_tensors="pt"
        )
        del inputs["attention_mask"]
        return dict(inputs)

    def ask(self, text, images):
        """The inputs for one message, with its images first."""
        content = [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]
        return self.inputs([{"role": "user", "content": content}], images)

    def logprobs(self, inputs, completion, temperature=1.0):
        ids = torch.tensor([completion])
        longer = {"input_ids": torch.cat([inputs["input_ids"], ids], dim=1)}
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            longer[name] = torch.cat([inputs[name], torch.zeros_like(ids)], dim=1)
        logits = self.model(**inputs | longer, use_cache=False).logits[0, -len(completion) - 1 : -1]
        return (logits / temperature).log_softmax(1).gather(1, ids.t())[:, 0]
