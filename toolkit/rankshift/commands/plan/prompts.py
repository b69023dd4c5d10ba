"""Measures the first rows of a run's data, for a plan that is not told the prompts' length."""

import math
from contextlib import closing
from statistics import mean
from typing import Any, NamedTuple

from rankshift import sandbox
from rankshift.chat.demonstrations import Demonstrations
from rankshift.chat.tokenizer import Tokenizer
from rankshift.config import Config
from rankshift.data.dataset import Dataset, Reader
from rankshift.data.mixture import Mixture
from rankshift.data.prompts import PromptMaker, UnfitError
from rankshift.data.store import Entry
from rankshift.data.supervised import SupervisedPrompts, completion_of
from rankshift.errors import InputError
from rankshift.models.files import locate
from rankshift.preflight.images import image_reader
from rankshift.preflight.own_code import OwnCode

_ROWS = 500
# The sets' shares are averaged over so many steps, spread over the run.
_POINTS = 100
_ADVICE = "To plan without the data and the tokenizer, give --prompt-tokens."


class Prompts(NamedTuple):
    mean_tokens: float
    """Of a prompt or, in supervised training, of a whole row."""
    steps: int
    """The config's, or those that its `epochs` make."""
    image_tokens: int
    """The most that the images of one row take."""


def measure_prompts(config: Config) -> Prompts:
    tokens = {}
    rows = 0
    image_tokens = 0
    for name, view in config.training_sets.items():
        if view.has_environments or view.has_agents or config.rollout.replay_from:
            raise InputError("this run's prompts are not all in its data, so give --prompt-tokens.")
        try:
            tokens[name], data = _measure_set(view)
        except (InputError, UnfitError) as error:
            raise InputError(f"{error} {_ADVICE}") from None
        rows += len(data)
        image_tokens = max(image_tokens, data.image_tokens)
    in_a_step = config.rollout.prompts_per_step
    steps = config.steps or math.ceil((config.epochs or 0) * rows / in_a_step)
    mixture = Mixture(config.set_weights, in_a_step)
    means = []
    for point in range(_POINTS):
        shares = mixture.shares(point * steps // _POINTS)
        means.append(sum(share * tokens[name] for name, share in shares.items()))
    return Prompts(mean(means), steps, image_tokens)


def _tool_schemas(view: Config) -> list[dict[str, Any]]:
    """Describe a set's tools, which its prompts list. That imports the user's code."""
    if not view.tools.functions:
        return []
    with sandbox.configured(view.sandbox), closing(OwnCode(view, {}, runs_here=False)) as own:
        own.check_set()
        return own.tool_schemas


def _measure_set(view: Config) -> tuple[float, Dataset]:
    """Return the mean tokens of a set's first rows, and those rows. `epochs` needs them all."""
    reader = Reader(view.data, True, SupervisedPrompts if view.is_supervised else PromptMaker)
    tokenizer = Tokenizer(
        locate(view.model.name, False, view.model.revision), view, _tool_schemas(view)
    )
    demonstrations = Demonstrations(tokenizer) if view.is_supervised else None

    def length(entry: Entry) -> int:
        if not demonstrations:
            return len(tokenizer.encode(entry.prompt, entry.row))
        completion = completion_of(entry.row, view.data.completion_column)
        contexts = demonstrations.render(entry.prompt, completion, entry.row)
        return sum(len(context.encode(tokenizer)) for context in contexts)

    data = reader.read(most=None if view.epochs else _ROWS, images=image_reader(view, tokenizer))
    lengths = [length(data[index]) for index in range(min(len(data), _ROWS))]
    longest = min(tokenizer.context, view.data.max_prompt_tokens or math.inf)
    return mean([tokens for tokens in lengths if tokens <= longest] or lengths), data
