"""Finds the teacher and the reward models, and refuses one that could not do its part."""

from typing import Any

from rankshift.config import TEACHER, Config
from rankshift.errors import InputError
from rankshift.models.files import ModelFiles, locate


def find_frozen(
    config: Config, student: ModelFiles, tokenizer: Any, with_weights: bool
) -> dict[str, ModelFiles]:
    """Return the files of each model in `Config.frozen_models`, once it is found fit."""
    found = {}
    for key, name in config.frozen_models.items():
        try:
            files = locate(name, with_weights)
            if key == TEACHER:
                _check_teacher(config, files, student, tokenizer)
            else:
                for view in config.views.values():
                    if any(each.model == name for each in view.named_rewards.values()):
                        _check_reward_model(view, files)
        except InputError as error:
            cause = str(error).removeprefix("model.name: ")
            raise InputError(f"{key if key == TEACHER else 'rewards'}: {cause}") from None
        found[key] = files
    return found


def _check_teacher(config: Config, files: ModelFiles, student: ModelFiles, ours: Any) -> None:
    from rankshift.chat.tokenizer import Tokenizer
    from rankshift.models.shape import Shape  # torch takes seconds to import

    theirs = Tokenizer(files, config)
    name = config.train.teacher
    vocabulary = theirs.backend.get_vocab()
    for token, number in sorted(ours.backend.get_vocab().items()):
        if vocabulary.get(token) != number:
            raise InputError(
                f"{name} has another vocabulary: {token!r} is token {number} of the model, and "
                f"{vocabulary.get(token, 'none')} of the teacher."
            )
    # Rows beyond the last token are padding, of which each model may have its own number.
    needed = min(max(ours.backend.get_vocab().values()) + 1, Shape.read(student.folder).vocabulary)
    rows = Shape.read(files.folder).vocabulary
    if rows < needed:
        raise InputError(f"{name} has {rows} embeddings, and the model has {needed} tokens.")
    if theirs.context < ours.context:
        # Its positions would run out in the middle of a run.
        views = config.views.values()
        longest = max(view.data.max_prompt_tokens or ours.context for view in views)
        is_open = any(view.makes_own_prompts for view in views)
        if is_open or longest + config.rollout.max_new_tokens > theirs.context:
            raise InputError(
                f"{name} reads only {theirs.context} tokens. Keep data.max_prompt_tokens and "
                "rollout.max_new_tokens together under that."
            )


def _check_reward_model(config: Config, files: ModelFiles) -> None:
    from rankshift.scoring.reward_model import Reader, UnreadableError

    reader = Reader(files, config)
    if config.has_turns and not reader.backend.chat_template:
        raise InputError(f"{files.folder} has no chat template, which turns need.")
    try:
        reader.encode("Hello.", "Hello.")
    except UnreadableError as error:
        raise InputError(f"{files.folder} cannot read even a short sample: {error}") from None
