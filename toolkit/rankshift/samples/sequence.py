"""The tokens of one context, as named arrays of equal length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

IDS = "ids"
LOGPROBS = "logprobs"
"""Under the weights that sampled the token, and 0 for a token that was given."""
TRAINED = "trained"
"""True for a token that the model has sampled. Without this column, that is all of them."""
VERSION = "version"
"""Of the weights that sampled the token. Without this column, that is its group's version."""
EXPERTS = "experts"
"""The experts that predicted the token, as models/routing.py packs them."""
TEACHER_LOGPROBS = "teacher_logprobs"
"""A teacher's log-probability of a sampled token, and 0 for any other."""


@dataclass
class TokenSequence:
    tokens: dict[str, np.ndarray]
    """By column. Any further column is stored with the others, under its name."""
    ended: bool = False
    """Of a turn that an engine returns: whether its last token is a stop token."""

    @classmethod
    def given(cls, ids: ArrayLike) -> "TokenSequence":
        """Tokens that the model reads and is not trained on, such as a prompt's."""
        array = np.asarray(ids, np.int32)
        logprobs = np.zeros(len(array), np.float32)
        return cls({IDS: array, LOGPROBS: logprobs, TRAINED: np.zeros(len(array), bool)})

    @classmethod
    def sampled(cls, ids: ArrayLike, logprobs: ArrayLike, ended: bool = False) -> "TokenSequence":
        return cls(
            {IDS: np.asarray(ids, np.int32), LOGPROBS: np.asarray(logprobs, np.float32)}, ended
        )

    @classmethod
    def join(cls, parts: Sequence["TokenSequence"]) -> "TokenSequence":
        """A column that only some parts have is filled with zeros in the others."""
        if not parts:
            return cls.given([])
        types = {name: values.dtype for part in parts for name, values in part.tokens.items()}
        tokens = {
            name: np.concatenate([part.column(name, dtype) for part in parts])
            for name, dtype in types.items()
        }
        return cls(tokens, parts[-1].ended)

    @classmethod
    def closed(cls, parts: Sequence["TokenSequence"]) -> "TokenSequence":
        """Join a context's parts. A given token gets the version of a sampled one beside it."""
        sequence = cls.join(parts)
        if sequence.trained_tokens:
            versions = sequence.tokens[VERSION]
            versions[: sequence.prompt_length] = versions[sequence.prompt_length]
            sequence.tokens[VERSION] = np.maximum.accumulate(versions)
        return sequence

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, span: slice) -> "TokenSequence":
        return TokenSequence({name: values[span] for name, values in self.tokens.items()})

    @property
    def ids(self) -> np.ndarray:
        return self.tokens[IDS]

    @property
    def logprobs(self) -> np.ndarray:
        return self.tokens[LOGPROBS]

    @property
    def trained(self) -> np.ndarray:
        return self.column(TRAINED, np.dtype(bool))

    @property
    def experts(self) -> list[bytes]:
        """Empty for a token whose experts are not known."""
        return self.column(EXPERTS, np.dtype("S1")).tolist()

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.trained))

    @property
    def prompt_length(self) -> int:
        """The tokens before the first that was sampled."""
        return int(self.trained.argmax()) if self.trained_tokens else len(self)

    def column(self, name: str, dtype: np.dtype) -> np.ndarray:
        """A column, or what stands for it where the sequence has none."""
        if name in self.tokens:
            return self.tokens[name]
        return np.ones(len(self), dtype) if name == TRAINED else np.zeros(len(self), dtype)

    def of_trained(self, name: str) -> np.ndarray:
        """A column's values at the tokens that were sampled."""
        return self.tokens[name][self.trained]

    def stretches(self) -> Iterator[tuple[bool, list[int]]]:
        """The ids, cut where they change between sampled and given, each with which it is."""
        trained = self.trained
        changes = np.flatnonzero(trained[1:] != trained[:-1]) + 1
        for start, ids in zip([0, *changes], np.split(self.ids, changes), strict=True):
            if len(ids):
                yield bool(trained[start]), ids.tolist()
