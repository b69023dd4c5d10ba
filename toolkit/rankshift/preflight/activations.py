"""The memory that depends on the data: a micro-batch's, and a decoding batch's.

On a GPU the terms follow Llama's, Mistral's and Qwen's layers tensor by tensor, and the tests hold
them against a counted peak. For other models, and on a CPU, they are rough.
"""

import math

from rankshift.config import Config
from rankshift.device import GPU_PACE
from rankshift.models.shape import PROMPT_TOKENS, Shape
from rankshift.train.packing import MOST_KEYS_A_TOKEN, MOST_MASKED_TOKENS
from rankshift.train.setup import TrainingSetup

# The layers' inputs that are on the GPU at once, while the others wait in host memory.
_INPUTS_IN_FLIGHT = 3
# What a layer of a vision tower keeps of each patch, as a multiple of its width.
_VALUES_A_WIDTH = 24


class Activations:
    """Estimates the peak bytes of training, scoring and decoding."""

    def __init__(self, config: Config, shape: Shape, width: int, chunk: int, on_gpu: bool) -> None:
        """`width` is a weight's bytes, and `chunk` the number of logits that exist at once."""
        self._config = config
        self._shape = shape
        self._width = width
        self._chunk = chunk
        self._is_tuned = on_gpu and shape.is_like_llama
        # A supervised job's own limit follows from its longest row.
        views = [config] if config.is_supervised else config.views.values()
        usual = PROMPT_TOKENS + shape.image_tokens
        self._prompt = max(view.data.max_prompt_tokens or usual for view in views)
        self._has_turns = config.any_set_has_turns
        self._answer = config.rollout.max_new_tokens

    @property
    def longest_sample(self) -> int:
        """The tokens of the longest sample that the config allows, with its prompt."""
        return self._prompt + self._answer

    def pass_tokens(self, setup: TrainingSetup) -> int:
        """Return the most tokens that one rank has in one pass."""
        config = self._config
        rollout = config.rollout
        budget = config.train.micro_batch_tokens
        longest = self.longest_sample
        if setup.max_rank_tokens:
            budget = min(budget, setup.max_rank_tokens)
            longest = min(longest, self._shape.context)
            on_a_rank = math.ceil(longest / setup.most_split_ranks)
            longest = max(on_a_rank, min(longest, setup.max_rank_tokens))
        # A reproducible run never computes two groups in one pass.
        groups = 1 if config.reproducible else rollout.prompts_per_step
        all_tokens = groups * (self._prompt + rollout.samples_per_prompt * self._answer)
        return min(max(budget, longest), all_tokens)

    def of_saved_inputs(self, tokens: int) -> int:
        """Return the bytes of all layers' inputs, which activation checkpointing keeps."""
        return self._shape.layers * self._width * tokens * self._shape.hidden

    def of_training(self, tokens: int, setup: TrainingSetup, between_nodes: float = 0.0) -> float:
        """Estimate the peak of a pass over so many tokens, with the gradients on their way.

        `between_nodes` is the size of a node's sum of a gradient, as a multiple of that gradient.
        """
        shape = self._shape
        width = self._width
        states = width * tokens * shape.hidden
        layer = width * tokens * (self._kept_by_a_layer() + self._kept_by_a_split(setup))
        kept: float
        if setup.activation_checkpointing == "host":
            kept = min(shape.layers, _INPUTS_IN_FLIGHT) * states
        elif setup.activation_checkpointing:
            kept = self.of_saved_inputs(tokens)
        else:
            kept = shape.layers * layer
        if width == 4 and self._is_tuned:
            kept += 4 * tokens * (self._prompt + min(self._answer, MOST_MASKED_TOKENS))

        gradient = width * self._largest_gradient(setup)
        at_the_head = 4 * states + self._at_the_head(tokens, setup)
        recomputed = layer if setup.activation_checkpointing else 0
        widest = width * tokens * max(shape.mlp, shape.experts_per_token * shape.hidden)
        in_a_layer = recomputed + 2 * states + 2 * widest
        of_the_tied_head = 2 * gradient if shape.is_tied else 0
        at_the_embedding: float = gradient + max(self._summing_bytes(setup), of_the_tied_head)
        if setup.shards == 1:
            return max(kept + max(at_the_head, in_a_layer + gradient), at_the_embedding)

        # One block of gradients is being filled. The one before it is being sent and received,
        # and so is the node's sum of the one before that.
        weights = width * shape.in_a_layer
        block = 0 if shape.adapter else weights
        travelling = (2 + 2 * between_nodes) * block
        beside_a_layer = max(block + travelling, (2 + between_nodes) * gradient)
        # FSDP2 begins to gather the next layer before it frees the last one.
        between_layers = weights + block + travelling + 2 * states
        in_a_layer = max(in_a_layer + beside_a_layer, between_layers)
        at_the_embedding = max(at_the_embedding, (2 + between_nodes) * gradient) + travelling
        return max(kept + max(at_the_head, in_a_layer), at_the_embedding)

    def _largest_gradient(self, setup: TrainingSetup) -> int:
        """Count the values of the head's or the embedding's gradient, if it exists by itself."""
        is_in_place = self._width == 4 and setup.shards == 1 and not self._config.reproducible
        if is_in_place or self._shape.adapter:
            return 0
        return self._shape.largest_parameter

    def _summing_bytes(self, setup: TrainingSetup) -> int:
        """Estimate what it takes to add the largest gradient to the sum."""
        if self._config.reproducible:
            return 8 * min(2**24, self._largest_gradient(setup))
        return 0

    def _at_the_head(self, tokens: int, setup: TrainingSetup) -> int:
        """Estimate the peak of the logits and of the head's gradient."""
        gradient = self._width * self._largest_gradient(setup)
        logits = min(self._chunk, tokens * self._shape.vocabulary)
        bytes_per_logit = 4 if self._width == 4 else 4 + self._width
        if self._config.train.entropy_coef:
            bytes_per_logit += 8
        chunks = 2 if logits == self._chunk else 1
        with_logits = bytes_per_logit * logits + chunks * gradient
        if self._shape.is_tied:
            return with_logits
        return max(with_logits, gradient + self._summing_bytes(setup))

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
        # For each of a token's experts there is its input, and its output in two orders.
        routed = 3 * shape.experts_per_token * shape.hidden
        return 4 * shape.hidden + attention + norms + 4 * shape.mlp + routed + lora

    def _kept_by_a_split(self, setup: TrainingSetup) -> int:
        """Count the further values of each token that a layer keeps if a sample is split."""
        if setup.most_split_ranks == 1:
            return 0
        shape = self._shape
        head_size = shape.queries // shape.heads
        # Key heads are repeated until the ranks divide them.
        keys = math.lcm(shape.keys, head_size * setup.most_split_ranks)
        return shape.queries + 2 * keys + 2 * (keys - shape.keys)

    def of_an_image(self) -> float:
        """Estimate the vision tower's peak, in one of its layers."""
        shape = self._shape
        patches = shape.image_tokens * shape.tower_patches
        return self._width * patches * _VALUES_A_WIDTH * shape.tower_hidden

    def of_a_trained_tower(self, tokens: int, setup: TrainingSetup) -> float:
        """Estimate what the tower keeps for the backward pass, of all the images of a pass."""
        config = self._config
        shape = self._shape
        if config.model.vision_tower != "trained":
            return 0
        is_alone = config.reproducible or shape.images_see_both_ways
        prompts = 1 if is_alone else config.rollout.prompts_per_step
        patches = min(tokens, prompts * shape.image_tokens) * shape.tower_patches
        values = 1 if setup.activation_checkpointing else _VALUES_A_WIDTH
        return self._width * patches * shape.tower_layers * values * shape.tower_hidden

    def of_scoring(self) -> float:
        """Estimate the most that a frozen model needs: its largest layer, and a batch's work."""
        config = self._config
        longest = self.longest_sample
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
        if self._has_turns:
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
