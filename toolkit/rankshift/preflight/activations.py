"""The memory that depends on the data: a micro-batch's, and a decoding batch's.

On a GPU the terms follow Llama's, Mistral's and Qwen's layers tensor by tensor, and the tests hold
them against a counted peak. For other models, and on a CPU, they are rough.
"""

from rankshift.config import Config
from rankshift.device import GPU_PACE
from rankshift.models.shape import PROMPT_TOKENS, Shape
from rankshift.train.packing import MOST_KEYS_A_TOKEN, MOST_MASKED_TOKENS


class Activations:
    """Estimates the peak bytes of training, scoring and decoding."""

    def __init__(self, config: Config, shape: Shape, width: int, chunk: int, on_gpu: bool) -> None:
        """`width` is a weight's bytes, and `chunk` the number of logits that exist at once."""
        self._config = config
        self._shape = shape
        self._width = width
        self._chunk = chunk
        self._is_tuned = on_gpu and shape.is_like_llama
        self._prompt = config.data.max_prompt_tokens or PROMPT_TOKENS
        self._answer = config.rollout.max_new_tokens

    def of_training(self, groups: int) -> float:
        """Estimate the peak of a micro-batch that is cut from so many groups."""
        shape = self._shape
        width = self._width
        train = self._config.train
        answers = groups * self._config.rollout.samples_per_prompt * self._answer
        # A sample is never split.
        limit = max(train.micro_batch_tokens, self._prompt + max(self._answer, self._prompt))
        tokens = min(limit, groups * self._prompt + answers)
        answers = min(answers, max(train.micro_batch_tokens, limit - self._prompt))
        states = width * tokens * shape.hidden
        layer = width * tokens * self._kept_by_a_layer()
        kept = shape.layers * (states if train.activation_checkpointing else layer)
        if width == 4 and self._is_tuned:
            kept += 4 * tokens * (self._prompt + min(self._answer, MOST_MASKED_TOKENS))

        gradient = width * self._largest_gradient()
        at_the_head = 4 * states + self._at_the_head(answers)
        recomputed = layer if train.activation_checkpointing else 0
        in_a_layer = recomputed + gradient + 2 * states + 2 * width * tokens * shape.mlp
        of_the_tied_head = 2 * gradient if shape.is_tied else 0
        at_the_embedding = gradient + max(self._summing_bytes(), of_the_tied_head)
        return max(kept + max(at_the_head, in_a_layer), at_the_embedding)

    def _largest_gradient(self) -> int:
        """Count the values of the head's or the embedding's gradient, if it exists by itself."""
        is_sharded = self._config.train.traits.is_sharded
        is_in_place = self._width == 4 and not (self._config.reproducible or is_sharded)
        if is_in_place or self._shape.adapter:
            return 0
        return self._shape.largest_parameter

    def _summing_bytes(self) -> int:
        """Estimate what it takes to add the largest gradient to the sum."""
        if self._config.train.traits.is_sharded:
            # ZeRO-3 reduces it in fp32.
            return 8 * self._largest_gradient()
        if self._config.reproducible:
            return 8 * min(2**24, self._largest_gradient())
        return 0

    def _at_the_head(self, answer_tokens: int) -> int:
        """Estimate the peak of the logits and of the head's gradient."""
        train = self._config.train
        gradient = self._width * self._largest_gradient()
        logits = min(self._chunk, answer_tokens * self._shape.vocabulary)
        bytes_per_logit = 4 if self._width == 4 else 4 + self._width
        if train.entropy_coef:
            bytes_per_logit += 8
        chunks = 2 if logits == self._chunk else 1
        with_logits = bytes_per_logit * logits + chunks * gradient
        if self._shape.is_tied:
            return with_logits
        copies = 2 if train.traits.is_sharded else 1
        return max(with_logits, copies * gradient + self._summing_bytes())

    def _kept_by_a_layer(self) -> float:
        """Count the values that one layer keeps of each token for the backward pass."""
        shape = self._shape
        lora = 7 * (self._config.lora.rank or 0)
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

    def of_scoring(self) -> float:
        """Estimate the most that a frozen model needs: its largest layer, and a batch's work."""
        config = self._config
        longest = self._prompt + self._answer
        tokens = min(config.train.frozen_batch_tokens, config.rollout.samples_per_prompt * longest)
        tokens = max(tokens, longest)
        peaks = []
        for shape in self._shape.frozen:
            layer = self._width * max(shape.largest_parameter, shape.parameters / shape.layers)
            states = self._width * tokens * (6 * shape.hidden + 3 * shape.mlp)
            logits = (4 + self._width) * min(self._chunk, tokens * shape.vocabulary)
            peaks.append(layer + states + logits)
        return max(peaks)

    def of_decoding(self) -> float:
        """Estimate the `torch` engine's peak: its fullest cache, and a step's needs beside it."""
        shape = self._shape
        width = self._width
        rollout = self._config.rollout
        most = rollout.fixed_unit if self._config.repeats_rollout else rollout.max_groups
        groups = min(most, rollout.groups_at_once)
        rows = groups * rollout.samples_per_prompt
        rows_per_lane = rollout.samples_per_prompt
        longest_input = self._prompt
        if self._config.has_turns:
            # After its first turn each sample has a lane of its own, and is read again.
            rows_per_lane = 1
            longest_input = self._prompt + self._answer
        lanes = rows // rows_per_lane
        entries = lanes * (self._prompt + rows_per_lane * self._answer + GPU_PACE.alignment)
        # A GPU cuts a long lane into parts, and rounds each up.
        entries += entries // 32
        cache = width * entries * shape.cache_values
        repacking = cache / shape.layers + 8 * entries
        masks = entries * rows_per_lane * (3 + width * (1 + shape.queries // shape.keys))
        layer = width * (4 * shape.hidden + 3 * shape.mlp)
        a_step = masks + rows * (layer + shape.vocabulary * (2 * width + 4))
        return cache + max(repacking, a_step, longest_input * layer)
