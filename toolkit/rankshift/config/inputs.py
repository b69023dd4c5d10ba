"""The sections that name what a researcher brings: a model, data, rewards and tools."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from rankshift.config.base import (
    AbsolutePath,
    Auto,
    Count,
    Function,
    NotNegative,
    Positive,
    Section,
    Text,
    TopK,
    TopP,
    absolute,
    as_text,
    in_a_list,
)

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|parquet|[ct]sv|txt|arrow|gz|bz2|xz|zst|zip)$", re.I)


def _path_or_dataset(name: str) -> str:
    """`owner/name` stays as it is, and means the hub, unless there is a folder `owner` here."""
    looks_like_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not _DATA_FILE.search(name)
    return name if looks_like_id and not os.path.exists(name.split("/")[0]) else absolute(name)


_Source = Annotated[Text, AfterValidator(_path_or_dataset)]
Sources = _Source | Annotated[list[_Source], Field(min_length=1)]


def _folder_or_id(name: str) -> str:
    return absolute(name) if name.startswith((".", "~", "/")) or os.path.isdir(name) else name


ModelName = Annotated[Text, AfterValidator(_folder_or_id)]


class ModelConfig(Section):
    name: ModelName
    """A Hugging Face hub id, or a folder. A model's own code is never run."""
    revision: Text | None = None
    """A branch, tag or commit on the hub. A job loads the commit that was found at submission."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`float32` or `bfloat16`. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    chat_template: AbsolutePath | None = None
    """A Jinja file that replaces the model's chat template."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Given to the chat template, as in `{enable_thinking: false}`."""


class DataConfig(Section):
    path: Sources
    """A file, a glob, a folder or a hub dataset, or a list of them. See [Data](data.md)."""
    subset: Text | None = None
    """Of a Hugging Face dataset that has several."""
    split: Text = "train"
    """Of a Hugging Face dataset or a folder."""
    encoding: Text | None = None
    """Of the text files that are not Unicode. By default it is detected, with a warning."""
    prompt_column: Text = "prompt"
    """The column that holds the prompt."""
    prompt_template: Text | None = None
    """Makes the prompt from a row's columns, as in `Solve {{ question }}`."""
    system_prompt: Text | None = None
    """Comes before every prompt that has no system message of its own."""
    chat: bool = False
    """Wrap a text prompt as one user message, and apply the chat template."""
    continue_final_message: bool = False
    """Where a chat ends with the assistant's message, go on with it in place of a new turn."""
    shuffle: bool = True
    """Shuffle each pass over the data anew."""
    max_prompt_tokens: Count | None = None
    """A prompt's limit, where it should be below the model's."""
    drop_unfit: bool = False
    """Leave out empty and over-long prompts, with a warning. Otherwise they are refused."""


class RewardConfig(Section):
    function: Function = ""
    model: ModelName | None = None
    weight: float = 1.0
    name: Text | None = None
    args: dict[str, JsonValue] = Field(default_factory=dict)
    columns: dict[str, Text] = Field(default_factory=dict)
    messages: bool = False

    @model_validator(mode="before")
    @classmethod
    def _one_kind(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if bool(values.get("function")) == bool(values.get("model")):
            raise ValueError("a reward needs either a function or a model")
        return {key: value for key, value in values.items() if value or key != "function"}


class ScoringConfig(Section):
    timeout_seconds: Positive = 300.0
    """The time limit of one call of the rewards."""
    processes: Count | Auto = "auto"
    """Reward processes on each rank. `auto` is two for each allowed core, up to 8."""


class ToolsConfig(Section):
    functions: Annotated[list[Function], BeforeValidator(in_a_list)] = Field(default_factory=list)
    """[Tools](tools.md) that the model may call, as `file.py:function` or `module:function`."""
    environment: Function | None = None
    """A class with [one live object for each sample](environments.md), as `file.py:Class`."""
    environment_args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keywords with which each is built."""
    max_observation_chars: Count = 2**16
    """What an environment returns is cut here."""
    max_turn_tokens: Count | None = None
    """A turn that reaches this many tokens has ended, as if by an EOS."""
    max_turns: Annotated[int, Field(ge=2)] = 4
    """The model's turns in a sample. Calls in the last one are not run."""
    timeout_seconds: Positive = 30.0
    """The time limit of one call."""
    processes: Count = 16
    """Calls of `functions` that each rank runs at once."""

    @property
    def has_turns(self) -> bool:
        return bool(self.functions or self.environment)

    @property
    def environment_name(self) -> str | None:
        """Of its own reward, in the metrics."""
        return self.environment and self.environment.rpartition(":")[2]


_Samples = Annotated[int, Field(ge=1, le=2**16)]
_SetName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w-]{0,63}$"), BeforeValidator(as_text)]


class EvalSet(Section):
    """What it leaves out comes from the `eval` section, or else from `data` and `rollout`."""

    path: Sources
    subset: Text | None = None
    split: Text | None = None
    prompt_column: Text | None = None
    prompt_template: Text | None = None
    max_prompts: Count | None = None
    samples_per_prompt: _Samples | None = None
    temperature: NotNegative | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    max_new_tokens: Count | None = None
    pass_reward: Text | None = None
    pass_threshold: float | None = None


class EvalConfig(Section):
    path: Sources | None = None
    """Held-out prompts, read with the settings of `data`. Setting it turns
    [evaluation](evaluation.md) on."""
    sets: dict[_SetName, EvalSet] = Field(default_factory=dict)
    """[Named sets](evaluation.md#several-sets), each with its own metrics and settings."""
    only: bool = False
    """Evaluate `model.name`, and train nothing. `rankshift evaluate` sets it."""
    split: Text = "test"
    """Of a Hugging Face dataset or a folder."""
    every: Count = 50
    """Steps between evaluations. The first and the last version always get one."""
    max_prompts: Count | None = None
    """Use only this many, from the start."""
    samples_per_prompt: _Samples = 1
    """The largest `k` of pass@k."""
    temperature: NotNegative | None = None
    """0 is greedy. By default it is the rollout's, as are the next three."""
    top_p: TopP | None = None
    """1 turns it off."""
    top_k: TopK | None = None
    """0 turns it off."""
    max_new_tokens: Count | None = None
    """A completion's limit."""
    pass_reward: Text | None = None
    """The name of the reward that decides whether a sample passes. By default it is the sum."""
    pass_threshold: float = 1.0
    """The least score that passes."""
