"""What a plan knows of a run: its model's sizes, its lengths, its steps, and what it leaves out."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from rankshift.commands.plan.prompts import measure_prompts
from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.models.files import ModelFiles, locate_config
from rankshift.models.shape import Shape
from rankshift.preflight.images import with_vision_tower
from rankshift.preflight.model import check_model
from rankshift.simulate.load import USUAL_SPREAD, Load

_STEPS_WITHOUT_DATA = 100
_MOST_SPREAD = 3
_KNOWN_ENGINE_ARGS = {"max_model_len", "gpu_memory_utilization"}


@dataclass(frozen=True)
class Inputs:
    config: Config
    folder: Path
    shape: Shape
    load: Load
    steps: int
    are_steps_known: bool


def find_inputs(
    config: Config, answer_tokens: float, prompt_tokens: float | None, spread: float | None
) -> Inputs:
    """Read the model's config and, unless `prompt_tokens` is given, the data."""
    steps = config.steps
    if prompt_tokens is None:
        prompt_tokens, steps, image_tokens = measure_prompts(config)
        if config.is_supervised:
            if answer_tokens > math.ceil(prompt_tokens):
                raise InputError(
                    f"--answer-tokens is {answer_tokens:g}, and a whole row of the data has "
                    f"{prompt_tokens:.0f} tokens on average. Give the part that is trained."
                )
            prompt_tokens = max(1, prompt_tokens - answer_tokens)
        if image_tokens:
            config = with_vision_tower(config, "frozen")
    elif 1 <= prompt_tokens < math.inf:
        # The images may be all of a prompt.
        image_tokens = round(prompt_tokens) if config.model.uses_vision_tower else 0
    else:
        raise InputError(f"--prompt-tokens is {prompt_tokens:g}, and must be at least 1.")
    folder, shape = find_shape(config, image_tokens)
    planned_steps = steps or _STEPS_WITHOUT_DATA
    load = _load(config, shape, prompt_tokens, answer_tokens, spread)
    if config.is_supervised:
        load = replace(load, limit=load.longest_of(planned_steps * config.rollout.prompts_per_step))
    return Inputs(config, folder, shape, load, planned_steps, bool(steps))


def find_shape(config: Config, image_tokens: int) -> tuple[Path, Shape]:
    """Return the model's folder, and its sizes with those of the run's frozen models."""
    folder = locate_config(config.model.name, config.model.revision).folder
    check_model(folder, config)
    frozen: dict[str, ModelFiles] = {}
    for key, name in config.frozen_models.items():
        try:
            frozen[key] = locate_config(name)
        except InputError as error:
            raise InputError(f"{key}: {str(error).removeprefix('model.name: ')}") from None
    return folder, Shape.of(folder, config, frozen, image_tokens)


def _load(
    config: Config, shape: Shape, prompt_tokens: float, answer_tokens: float, spread: float | None
) -> Load:
    rollout = config.rollout
    context = min(shape.context, rollout.max_model_len or shape.context)
    most_prompt = min(context - 1, config.data.max_prompt_tokens or context)
    if prompt_tokens > most_prompt:
        raise InputError(
            f"the mean prompt has {prompt_tokens:g} tokens, over the limit of {most_prompt}."
        )
    limits = {"the model's context": context - round(prompt_tokens)}
    if not config.is_supervised:
        limits["rollout.max_new_tokens"] = rollout.max_new_tokens
    elif config.data.max_prompt_tokens:
        limits["data.max_prompt_tokens"] = config.data.max_prompt_tokens - round(prompt_tokens)
    cause = min(limits, key=limits.__getitem__)
    limit = limits[cause]
    if not 1 <= answer_tokens <= limit:
        raise InputError(
            f"--answer-tokens is {answer_tokens:g}, and by {cause} an answer has 1 to {limit}."
        )
    if rollout.ignore_eos and not config.any_set_has_turns and answer_tokens != limit:
        raise InputError(f"under rollout.ignore_eos every answer has {limit} tokens, so give that.")
    if spread is None:
        spread = USUAL_SPREAD
    if not 0 <= spread <= _MOST_SPREAD:
        raise InputError(
            f"--spread is {spread:g}. It is the standard deviation of the logarithm of an answer's "
            f"length, from 0 to {_MOST_SPREAD}, and usually under 1."
        )
    return Load(round(prompt_tokens), answer_tokens, spread, limit)


def left_out(config: Config, shape: Shape) -> list[str]:
    """Name each part of this run whose time a plan does not count."""
    sets = config.training_sets.values()
    is_float32 = config.model.dtype == "float32" and config.slurm.gpus_per_node
    may_have_images = shape.tower_layers and config.model.vision_tower == "auto"
    engine_args = sorted(config.rollout.engine_args.keys() - _KNOWN_ENGINE_ARGS)
    parts = {
        "held-out evaluation": config.eval_sets,
        "the time of reward functions": any(view.reward_functions for view in sets),
        "the groups that dynamic sampling draws again": config.rollout.drop_flat_groups,
        "the waits for tools, environments and agents, and all that is read between turns": any(
            view.has_turns for view in sets
        ),
        "that the sets' lengths differ": len(sets) > 1,
        "the vision tower's time": shape.image_tokens,
        "images, which need model.vision_tower=frozen or the data": may_have_images,
        f"the effect of vLLM's {', '.join(engine_args)}": engine_args,
        "that a branch has fewer steps to go": config.checkpoint.start_from,
        "that ranks share a GPU, which slows each": config.ranks.per_gpu > 1,
        "that a GPU is far slower in float32": is_float32,
    }
    return [name for name, is_there in parts.items() if is_there]
