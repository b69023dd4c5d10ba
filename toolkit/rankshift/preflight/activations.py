"""The memory that depends on the data: a micro-batch's, and a decoding batch's.

On a GPU the terms follow Llama's, Mistral's and Qwen's layers tensor by tensor, and the tests hold
them against a counted peak. For other models, and on a CPU, they are rough.
"""

from rankshift.config import Config
from rankshift.device import GPU_PACE
from rankshift.models.shape import PROMPT_TOKENS, Shape
from rankshift.train.packing import MOST_KEYS_A_TOKEN, MOST_MASKED_TOKENS


class Activations:
    def __init__(self, config: Config, shape: Shape, width: int, chunk: int, on_gpu: bool) -> None:
        """`width` is a weight's bytes, and `chunk` the number of logits that exist at once."""
        self._config, self._shape, self._width, self._chunk = config, shape, width, chunk
        self._is_tuned = on_gpu and shape.is_like_llama
        self._prompt = config.data.max_prompt_tokens or PROMPT_TOKENS
        self._answer = config.rollout.max_new_tokens

    def of_training(self, groups: int) -> float:
        """The peak of a micro-batch, from a unit of so many groups."""
        shape, width, train = self._shape, self._width, self._config.train
        answers = groups * self._config.rollout.samples_per_prompt * self._answer
        # A sample is never split.
        limit = max(train.micro_batch_tokens, self._prompt + max(self._answer, self._prompt))
        tokens = min(limit, groups * self._prompt + answers)
        answers = min(answers, max(train.micro_batch_tokens, limit - self._prompt))
        states, layer = width * tokens * shape.hidden, width * tokens * self._kept_by_a_layer()
        kept = shape.layers * (states if train.activation_checkpointing else layer)
        if width == 4 and self._is_tuned:
            kept += 4 * tokens * (self._prompt + min(self._answer, MOST_MASKED_TOKENS))

        # The largest gradient is the head's or the embedding's. ZeRO-3 reduces it in fp32.
        is_sharded = train.traits.is_sharded
        is_in_place = width == 4 and not (self._config.reproducible or is_sharded)
        largest = 0 if is_in_place or shape.adapter else shape.largest_parameter
        summing = 8 * (
            largest if is_sharded else min(2**24, largest) * bool(self._config.reproducible)
        )
        logits = min(self._chunk, answers * shape.vocabulary)
        chunks = 1 + (logits == self._chunk)
        at_the_head = 4 * states + max(
            (4 + width % 4 + 8 * bool(train.entropy_coef)) * logits + chunks * width * largest,
            0 if shape.is_tied else (1 + is_sharded) * width * largest + summing,
        )
        in_a_layer = layer * train.activation_checkpointing + width * largest + 2 * states
        in_a_layer += 2 * width * tokens * shape.mlp
        at_the_embedding = width * largest + max(summing, 2 * width * largest * shape.is_tied)
        return max(kept + max(at_the_head, in_a_layer), at_the_embedding)

    def _kept_by_a_layer(self) -> float:
        """Values for each token."""
        shape, lora = self._shape, 7 * (self._config.lora.rank or 0)
        if not self._is_tuned:
            return 12 * shape.hidden + 4 * shape.mlp + lora
        # Each completion attends to a copy of its prompt's keys and values.
        copies = 1 + self._prompt / self._answer
        if self._width == 2:
            attention = 2 * shape.queries + 2 * shape.keys * min(copies, MOST_KEYS_A_TOKEN)
        else:
            is_masked = self._answer <= MOST_MASKED_TOKENS
            attention = shape.queries * (2 + 2 * copies + (1 if is_masked else 2 * copies))
        norms = shape.queries + shape.keys if shape.norms_heads else 0
        return 4 * shape.hidden + attention + norms + 4 * shape.mlp + lora

    def of_judging(self) -> float:
        """The most that a frozen model needs: its largest layer, and its work on a batch."""
        config, longest = self._config, self._prompt + self._answer
        tokens = min(config.train.frozen_batch_tokens, config.rollout.samples_per_prompt * longest)
        tokens = max(tokens, longest)
        return max(
            self._width * max(each.largest_parameter, each.parameters / each.layers)
            + self._width * tokens * (6 * each.hidden + 3 * each.mlp)
            + (4 + self._width) * min(self._chunk, tokens * each.vocabulary)
            for each in self._shape.frozen
        )

    def of_decoding(self) -> float:
        """The `torch` engine's peak: its fullest cache, and what a step needs beside it."""
        shape, width, rollout = self._shape, self._width, self._config.rollout
        most = rollout.fixed_unit if self._config.repeats_rollout else rollout.max_groups
        groups = min(most, rollout.groups_at_once)
        rows, seats = groups * rollout.samples_per_prompt, rollout.samples_per_prompt
        longest_input = self._prompt
        if self._config.has_turns:
            # After its first turn each sample has a lane of its own, and is read again.
            seats, longest_input = 1, self._prompt + self._answer
        entries = rows // seats * (self._prompt + seats * self._answer + GPU_PACE.alignment)
        # A GPU cuts a long lane into parts, and rounds each up.
        entries += entries // 32
        cache = width * entries * shape.cache_values
        repacking = cache / shape.layers + 8 * entries
        masks = entries * seats * (3 + width * (1 + shape.queries // shape.keys))
        layer = width * (4 * shape.hidden + 3 * shape.mlp)
        a_step = masks + rows * (layer + shape.vocabulary * (2 * width + 4))
        return cache + max(repacking, a_step, longest_input * layer)
