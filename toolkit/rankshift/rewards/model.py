"""A sequence-classification model as a reward. It reads a sample as it would in TRL."""

from collections.abc import Iterator, Sequence
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from rankshift.config import Config
from rankshift.errors import InputError, first_line
from rankshift.models.files import ModelFiles
from rankshift.models.module import Model
from rankshift.rewards.scoring import as_chat


class Reader:
    def __init__(self, files: ModelFiles, config: Config) -> None:
        try:
            shape = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
            self.backend: Any = AutoTokenizer.from_pretrained(
                files.tokenizer, trust_remote_code=False
            )
        except Exception as error:
            raise InputError(f"cannot load {files.folder}: {first_line(error)}") from None
        if not (kinds := shape.architectures or ["?"])[0].endswith("ForSequenceClassification"):
            raise InputError(f"{files.folder} is a {kinds[0]}, and no sequence classifier.")
        self._folder, self._template_kwargs = files.folder, config.model.chat_template_kwargs
        self.pad = self.backend.pad_token_id
        self.pad = self.backend.eos_token_id if self.pad is None else self.pad
        context = getattr(shape.get_text_config(), "max_position_embeddings", None) or 2**31
        # RoBERTa keeps two positions for itself, and only its tokenizer knows.
        self._context = min(context, self.backend.model_max_length) if context < 1024 else context

    def encode(self, prompt: Any, completion: Any) -> list[int] | None:
        """None for a text that it cannot read whole."""
        if isinstance(completion, str):
            text = prompt + completion
        elif self.backend.chat_template:
            chat, kwargs = as_chat(prompt) + completion, self._template_kwargs
            text = self.backend.apply_chat_template(chat, **kwargs | {"tokenize": False})
        else:
            raise InputError(f"the reward model {self._folder} has no template to read chats by.")
        ids = self.backend.encode(text, add_special_tokens=False, verbose=False)
        return ids if 0 < len(ids) <= self._context else None


def scores_by(
    model: Model, reader: Reader, exchanges: Sequence[tuple[Any, Any] | None], budget: int
) -> list[float | None]:
    # A decoder's score is read at the last token that is not padding.
    model.module.config.get_text_config().pad_token_id = reader.pad
    texts = [exchange and reader.encode(*exchange) for exchange in exchanges]
    found = iter(
        [
            s
            for rows in _batches(list(filter(None, texts)), budget)
            for s in _run(model, rows, reader.pad)
        ]
    )
    return [next(found) if ids else None for ids in texts]


def _batches(texts: list[Any], budget: int) -> Iterator[list[list[int]]]:
    size = max(1, budget // max(map(len, texts), default=1))
    return (texts[start : start + size] for start in range(0, len(texts), size))


def _run(model: Model, rows: list[list[int]], pad: int) -> list[float]:
    gaps = [max(map(len, rows)) - len(row) for row in rows]
    ids = model.tensor([row + [pad] * gap for row, gap in zip(rows, gaps, strict=True)])
    mask = model.tensor([[1] * len(row) + [0] * gap for row, gap in zip(rows, gaps, strict=True)])
    return model.module(input_ids=ids, attention_mask=mask).logits[:, 0].float().tolist()
