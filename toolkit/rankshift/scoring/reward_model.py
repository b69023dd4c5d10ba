"""A sequence-classification model as a reward. It reads a sample as such models are trained to."""

import math
from collections.abc import Iterator
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from rankshift.chat.control_tokens import ControlTokens
from rankshift.config import Config
from rankshift.data.prompts import PromptMaker, has_parts, text_of
from rankshift.errors import InputError, JobError, first_line
from rankshift.models.files import ModelFiles
from rankshift.models.module import Model
from rankshift.samples.group import Group
from rankshift.samples.sample import Transcript
from rankshift.samples.task import Message, Prompt

Encoding = dict[str, list[int]]
"""A text's `input_ids`, with whatever else the tokenizer gives the model."""


class UnreadableError(InputError):
    """A reward model cannot read a sample whole."""


class Reader:
    """Turns a sample into a reward model's input."""

    def __init__(self, files: ModelFiles, config: Config) -> None:
        try:
            shape = AutoConfig.from_pretrained(files.folder, trust_remote_code=False)
            self.backend: Any = AutoTokenizer.from_pretrained(
                files.tokenizer, trust_remote_code=False
            )
        except Exception as error:
            raise InputError(f"cannot load {files.folder}: {first_line(error)}") from None
        kind = (shape.architectures or ["?"])[0]
        if not kind.endswith("ForSequenceClassification"):
            raise InputError(f"{files.folder} is a {kind}, and no sequence classifier.")
        self._control_tokens = ControlTokens(self.backend)
        self._maker = PromptMaker(config.data)
        self._continues = config.data.continue_final_message
        self._is_encoder = bool(self.backend.cls_token and self.backend.sep_token)
        # An encoder with one output scores an answer to a question. One with classes sorts a text.
        self._reads_pairs = self._is_encoder and shape.num_labels == 1
        shape = shape.get_text_config()
        # A decoder's score is read at the last token that is not this one.
        pads = getattr(shape, "pad_token_id", None), self.backend.pad_token_id
        known = (pad for pad in pads if pad is not None and pad >= 0)
        self.pad: int = next(known, self.backend.eos_token_id)
        context = getattr(shape, "max_position_embeddings", None) or 2**31
        # RoBERTa keeps two positions for itself, and only its tokenizer knows.
        self._context = min(context, self.backend.model_max_length) if context < 1024 else context

    def encode(self, prompt: Prompt, completion: str | list[Message]) -> Encoding:
        """Tokenize a sample. Raises UnreadableError if the model cannot read it whole."""
        has_template = bool(self.backend.chat_template)
        prompt = self._maker.for_model(prompt, needs_chat=has_template or self._reads_pairs)
        if isinstance(completion, str):
            completion = [{"role": "assistant", "content": completion}]
        if isinstance(prompt, str):
            encoding = self._of_text(prompt + _joined(completion))
        elif has_template:
            # A sample must not be able to end its own turn, and go on as the user.
            escape = self._control_tokens.escape
            completion = [each | {"content": escape(each["content"])} for each in completion]
            encoding = self._of_chat(self._whole_chat(prompt, completion))
        elif self._reads_pairs:
            encoding = self._tokenize(_joined(prompt), _joined(completion))
        else:
            encoding = self._of_text(_joined(self._whole_chat(prompt, completion)))
        length = len(encoding["input_ids"])
        if not 0 < length <= self._context:
            raise UnreadableError(f"it has {length} tokens, and the model reads {self._context}.")
        return encoding

    def _whole_chat(self, prompt: list[Message], completion: list[Message]) -> list[Message]:
        """Join a prompt and its completion, with a turn that the prompt has begun in one piece."""
        chat = [m | {"content": text_of(m)} if has_parts(m) else m for m in prompt]
        if not (self._continues and chat[-1]["role"] == "assistant"):
            return chat + completion
        content = (chat[-1].get("content") or "") + completion[0]["content"]
        return [*chat[:-1], completion[0] | {"content": content}, *completion[1:]]

    def _of_chat(self, chat: list[Message]) -> Encoding:
        try:
            text = self.backend.apply_chat_template(chat, tokenize=False)
        # A template is a program, and can raise anything.
        except Exception as error:
            raise UnreadableError(f"its chat template says: {first_line(error)}") from None
        ids = self._control_tokens.encode(text)
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}

    def _of_text(self, text: str) -> Encoding:
        """Tokenize a plain text.

        TRL's RewardTrainer ends a decoder's text with an EOS. An encoder has its separator.
        """
        end = "" if self._is_encoder else self.backend.eos_token or ""
        return self._tokenize(text + end)

    def _tokenize(self, *texts: str) -> Encoding:
        # A decoder such as GPT-2 would add an embedding for each token's type.
        types = None if self._is_encoder else False
        settings = {"return_attention_mask": True, "return_token_type_ids": types}
        return dict(self.backend(*texts, **settings, verbose=False))


def _joined(messages: list[Message]) -> str:
    return "\n\n".join(text_of(message) or "" for message in messages)


class RewardModel:
    """The scorer that runs one reward model over a group."""

    def __init__(self, name: str, model: Model, files: ModelFiles, config: Config) -> None:
        self._name = name
        self._model = model
        self._reader = Reader(files, config)
        self._weight = config.named_rewards[name].weight
        self._budget = config.train.frozen_batch_tokens
        model.module.config.get_text_config().pad_token_id = self._reader.pad

    def __call__(self, group: Group) -> None:
        """Add the model's score to each sample. One that the model cannot read is lost."""
        encodings: dict[int, Encoding] = {}
        unanswered = []
        for number, sample in enumerate(group.samples):
            if sample.lost or not sample.transcript:
                continue
            said = sample.transcript.said
            if not said or said[-1].is_still_thinking:
                unanswered.append(number)
                continue
            try:
                encodings[number] = self._encode(sample.transcript)
            except UnreadableError as error:
                sample.lose(f"the reward model {self._name} cannot read it: {error}")
        logits: list[float] = []
        for batch in self._batches(list(encodings.values())):
            logits += self._run(batch)
        if not all(map(math.isfinite, logits)):
            raise JobError(f"the reward model {self._name} gave a score that is not finite.")
        found = dict(zip(encodings, logits, strict=True))
        if logits:
            # A reward model may think well of silence, and never answering must not pay.
            found |= dict.fromkeys(unanswered, min(logits))
        for number, sample in enumerate(group.samples):
            sample.add_score(self._name, found.get(number), self._weight)

    def _encode(self, transcript: Transcript) -> Encoding:
        """Tokenize a sample without its thinking, since the model scores only the answers."""
        messages = [dict(message) for message in transcript.messages]
        for message in messages:
            message.pop("reasoning_content", None)
        return self._reader.encode(transcript.prompt, messages)

    def _batches(self, encodings: list[Encoding]) -> Iterator[list[Encoding]]:
        longest = max((len(each["input_ids"]) for each in encodings), default=1)
        size = max(1, self._budget // longest)
        return (encodings[start : start + size] for start in range(0, len(encodings), size))

    def _run(self, batch: list[Encoding]) -> list[float]:
        longest = max(len(each["input_ids"]) for each in batch)
        inputs = {}
        for key in batch[0]:
            filler = self._reader.pad if key == "input_ids" else 0
            rows = [each[key] + [filler] * (longest - len(each[key])) for each in batch]
            inputs[key] = self._model.tensor(rows)
        return self._model.module(**inputs).logits[:, 0].float().tolist()
