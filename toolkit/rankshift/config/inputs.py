"""The sections that name what a researcher brings: a model, data, rewards and tools."""

import os
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    field_serializer,
    model_validator,
)

from rankshift.config.agents import AgentConfig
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
from rankshift.config.rules import (
    HELD_OUT,
    MODEL,
    PRIVATE,
    SAMPLER,
    SAMPLES,
    TRAINING_SAMPLES,
    FormerDefault,
    Need,
    OnResume,
    Rule,
    Scope,
)

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|parquet|[ct]sv|txt|arrow|gz|bz2|xz|zst|zip)$", re.I)


def _path_or_dataset(name: str) -> str:
    """Make a path absolute. `owner/name` means the hub, unless there is a folder `owner` here."""
    looks_like_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not _DATA_FILE.search(name)
    if looks_like_id and not os.path.exists(name.split("/")[0]):
        return name
    return absolute(name)


_Source = Annotated[Text, AfterValidator(_path_or_dataset)]
Sources = _Source | Annotated[list[_Source], Field(min_length=1)]


def _folder_or_id(name: str) -> str:
    return absolute(name) if name.startswith((".", "~", "/")) or os.path.isdir(name) else name


ModelName = Annotated[Text, AfterValidator(_folder_or_id)]


def _has_splits(sources: str | list[str] | None) -> bool:
    """Whether any of these is a folder or a hub dataset, and not a plain file."""
    if sources is None:
        return False
    names = [sources] if isinstance(sources, str) else sources
    # A path that is not there is left to the reader of the data, who says so.
    return not all(os.path.isfile(name) or _DATA_FILE.search(name) for name in names)


def _is_from_the_hub(name: str) -> bool:
    return not os.path.isabs(name) or os.path.dirname(name).endswith("/snapshots")


_ON_THE_HUB = Need(
    "a hub id as model.name", ("model.name",), lambda c: _is_from_the_hub(c.model.name)
)
_SPLITS = "a folder or a hub dataset as"
_SETS = ("eval.path", "eval.sets")
_OF_THE_SAMPLES = Rule(Scope.TRAINING_SAMPLES, OnResume.FIXED, describes_samples=True)
_A_DATASET = Need(
    f"{_SPLITS} data.path", ("data.path", "data.sets"), lambda c: _has_splits(c.data.path)
)
_ITS_ROWS = Need("a path", (), lambda c: c.data.path)
_ITS_DATASET = Need(f"{_SPLITS} its path", (), lambda c: _has_splits(c.data.path))
_A_HELD_OUT_DATASET = Need(
    f"{_SPLITS} a held-out set",
    _SETS,
    lambda c: any(_has_splits(view.data.path) for view in c.eval_sets.values()),
)
_A_SET = Need("eval.path or eval.sets", _SETS, lambda c: c.eval_sets)
_ROWS = Need(
    "data.path, eval.path or eval.sets",
    ("data.path", *_SETS),
    lambda c: c.data.path or c.eval.path or c.eval.sets,
)
_SETS_AND_STEPS = Need(
    "training, and eval.path or eval.sets",
    (*_SETS, "eval.only"),
    lambda c: _A_SET.is_met(c) and not c.eval.only,
)
_SUPERVISED = Need("train.loss=sft", ("train.loss",), lambda c: c.is_supervised)
_A_FUNCTION = Need("a function: it is not for a reward model", (), lambda own: own.function)
_AN_ENVIRONMENT = Need("tools.environment", ("tools.environment",), lambda c: c.tools.environment)
_TURNS = Need(
    "tools.functions or tools.environment",
    ("tools.functions", "tools.environment"),
    lambda c: c.tools.has_turns,
)


class ModelConfig(Section):
    name: Annotated[ModelName, MODEL]
    """A Hugging Face hub id, or a folder. A model's own code is never run."""
    revision: Annotated[Text | None, Rule(Scope.JOB, OnResume.BY_EFFECT), _ON_THE_HUB] = None
    """A branch, tag or commit on the hub. A job loads the commit that was found at submission."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], MODEL] = "auto"
    """`float32` or `bfloat16`. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    chat_template: Annotated[AbsolutePath | None, SAMPLES] = None
    """A Jinja file that replaces the model's chat template."""
    chat_template_kwargs: Annotated[dict[str, JsonValue], SAMPLES, PRIVATE] = Field(
        default_factory=dict
    )
    """Given to the chat template, as in `{enable_thinking: false}`."""
    vision_tower: Annotated[
        Literal["auto", "frozen", "trained", "unused"], MODEL, FormerDefault("unused")
    ] = "auto"
    """`frozen` or `trained`, for [images](images.md). `auto` freezes it if the data has any.
    With `unused`, the model sees no image, and `image` is a column like any other."""
    image_processor_kwargs: Annotated[
        dict[str, JsonValue], Rule(Scope.SAMPLING, OnResume.FIXED, describes_samples=True)
    ] = Field(default_factory=dict)
    """Given to the model's image processor, as in `{do_image_splitting: false}`."""

    @property
    def uses_vision_tower(self) -> bool:
        """Ask once the config is settled, when `auto` is left only where the data has no images."""
        return self.vision_tower in ("frozen", "trained")


class RewardConfig(Section):
    function: Function = ""
    model: ModelName | None = None
    weight: float = 1.0
    name: Text | None = None
    args: Annotated[dict[str, JsonValue], _A_FUNCTION, PRIVATE] = Field(default_factory=dict)
    columns: Annotated[dict[str, Text], _A_FUNCTION] = Field(default_factory=dict)
    messages: Annotated[bool, _A_FUNCTION] = False

    @model_validator(mode="before")
    @classmethod
    def _one_kind(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if bool(values.get("function")) == bool(values.get("model")):
            raise ValueError("a reward needs either a function or a model")
        return {key: value for key, value in values.items() if value or key != "function"}


# The tag of a reward's form. It shows in pydantic's errors, and is no part of a key.
FORM = "form: "
_Reward = Annotated[
    Annotated[Function, Tag(FORM + "short")] | Annotated[RewardConfig, Tag(FORM + "long")],
    Discriminator(lambda entry: FORM + ("long" if isinstance(entry, dict | Section) else "short")),
]
Rewards = Annotated[list[_Reward], BeforeValidator(in_a_list)]


class ScoringConfig(Section):
    timeout_seconds: Annotated[Positive, SAMPLER] = 300.0
    """The time limit of one call of the rewards."""
    processes: Annotated[Count | Auto, SAMPLER] = "auto"
    """Reward processes on each rank. `auto` is two for each allowed core, up to 8."""


class ToolsConfig(Section):
    functions: Annotated[list[Function], BeforeValidator(in_a_list), SAMPLES] = Field(
        default_factory=list
    )
    """[Tools](environments.md#tool-calling) that the model may call, as `file.py:function` or
    `module:function`. `python` is a [built-in interpreter](sandbox.md#an-interpreter)."""
    environment: Annotated[Function | None, SAMPLES] = None
    """A class with [one live object for each sample](environments.md), as `file.py:Class`."""
    environment_args: Annotated[dict[str, JsonValue], SAMPLES, _AN_ENVIRONMENT, PRIVATE] = Field(
        default_factory=dict
    )
    """Keywords with which each is built."""
    max_observation_chars: Annotated[Count, SAMPLES, _TURNS] = 2**16
    """What a tool or an environment returns is cut here."""
    max_turn_tokens: Annotated[Count | None, SAMPLES, _TURNS] = None
    """A turn that reaches this many tokens has ended, as if by an EOS."""
    max_turns: Annotated[int | None, Field(ge=2), SAMPLES, _TURNS, FormerDefault(4)] = None
    """The model's turns in a sample. Calls in the last one are not run. By default only
    `rollout.max_new_tokens` limits them."""
    timeout_seconds: Annotated[Positive, SAMPLER, _TURNS] = 30.0
    """The time limit of one call."""
    processes: Annotated[Count, SAMPLER, _TURNS] = 16
    """Calls of `functions` that each rank runs at once."""

    @property
    def has_turns(self) -> bool:
        return bool(self.functions or self.environment)

    @property
    def environment_name(self) -> str | None:
        """The name that the environment's own reward has in the metrics."""
        return self.environment.rpartition(":")[2] if self.environment else None


_Samples = Annotated[int, Field(ge=1, le=2**16)]
_SetName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w-]{0,63}$"), BeforeValidator(as_text)]


def _with_numbered_steps(weight: Any) -> Any:
    """Read a schedule's steps as numbers, since JSON and an override's key spell them as text."""
    if not isinstance(weight, dict):
        return weight
    return {int(step) if str(step).isdecimal() else step: each for step, each in weight.items()}


_Schedule = Annotated[dict[Annotated[int, Field(ge=0)], NotNegative], Field(min_length=1)]
Weight = Annotated[NotNegative | _Schedule, BeforeValidator(_with_numbered_steps)]


def weight_at(weight: Weight, step: int) -> float:
    """A schedule is linear between its steps, and constant before the first and after the last."""
    if not isinstance(weight, dict):
        return weight
    before = max((each for each in weight if each <= step), default=min(weight))
    after = min((each for each in weight if each >= step), default=max(weight))
    if before == after:
        return weight[before]
    return weight[before] + (weight[after] - weight[before]) * (step - before) / (after - before)


def weight_steps(weights: Iterable[Weight]) -> list[int]:
    """List step 0 and the steps that a schedule names. Between them every weight is linear."""
    return sorted({0}.union(*(each for each in weights if isinstance(each, dict))))


class DataSet(Section):
    """What any set may have of its own. What it leaves out comes from the config."""

    path: Sources | None = None
    subset: Annotated[Text | None, _ITS_DATASET] = None
    split: Annotated[Text | None, _ITS_DATASET] = None
    encoding: Annotated[Text | None, _ITS_ROWS] = None
    prompt_column: Annotated[Text | None, _ITS_ROWS] = None
    completion_column: Annotated[Text | None, _SUPERVISED] = None
    prompt_template: Annotated[Text | None, _ITS_ROWS] = None
    system_prompt: Text | None = None
    chat: bool | None = None
    continue_final_message: bool | None = None
    max_prompt_tokens: Count | None = None
    drop_unfit: Annotated[bool | None, _ITS_ROWS] = None
    rewards: Rewards | None = None
    tools: ToolsConfig | None = None
    agent: AgentConfig | None = None

    @field_serializer("tools", "agent")
    def _as_written(self, section: Section | None) -> dict[str, Any] | None:
        """Store only the keys that the set names, so that the others stay the config's."""
        return section.model_dump(exclude_unset=True) if section else None


class TrainingSet(DataSet):
    weight: Weight = 1.0
    shuffle: bool | None = None


class DataConfig(Section):
    path: Annotated[Sources | None, SAMPLES] = None
    """A file, a glob, a folder or a hub dataset, or a list of them. See [Data](data.md). It is
    required, unless there are `sets` or an [environment](environments.md#without-data) has the
    tasks."""
    sets: Annotated[dict[_SetName, TrainingSet], _OF_THE_SAMPLES] = Field(default_factory=dict)
    """[A mixture](data.md#mixtures) of named sets, in place of `path`. Each has a `weight`, and may
    have its own data keys, `rewards`, `tools` and `agent`."""
    subset: Annotated[Text | None, SAMPLES, _A_DATASET] = None
    """Of a Hugging Face dataset that has several. A held-out set of the same `path` has it too."""
    split: Annotated[Text, TRAINING_SAMPLES, _A_DATASET] = "train"
    """Of a Hugging Face dataset or a folder."""
    encoding: Annotated[Text | None, Rule(Scope.SAMPLING, OnResume.BY_EFFECT), _ROWS] = None
    """Of the text files that are not Unicode, such as `cp1252`. It is never guessed."""
    prompt_column: Annotated[Text, SAMPLES, _ROWS] = "prompt"
    """The column that holds the prompt."""
    completion_column: Annotated[Text, SAMPLES, _SUPERVISED] = "completion"
    """The column that holds what the model is to say after it."""
    prompt_template: Annotated[Text | None, SAMPLES, _ROWS] = None
    """Makes the prompt from a row's columns, as in `Solve {{ question }}`."""
    system_prompt: Annotated[Text | None, SAMPLES] = None
    """Comes before every prompt that has no system message of its own."""
    chat: Annotated[bool, SAMPLES] = False
    """Wrap a text prompt as one user message, and apply the chat template."""
    continue_final_message: Annotated[bool, SAMPLES] = False
    """Where a chat ends with the assistant's message, go on with it in place of a new turn."""
    shuffle: Annotated[bool, TRAINING_SAMPLES] = True
    """Shuffle each pass over the data anew."""
    max_prompt_tokens: Annotated[Count | None, SAMPLES] = None
    """A prompt's limit, where it should be below the model's. In supervised training, a whole
    row's."""
    drop_unfit: Annotated[bool, SAMPLES, _ROWS] = False
    """Leave out empty and over-long prompts, with a warning. Otherwise they are refused."""


class EvalSet(DataSet):
    """A held-out set. What it leaves out comes from `eval`, or else from `data` and `rollout`."""

    max_prompts: Count | None = None
    samples_per_prompt: _Samples | None = None
    temperature: NotNegative | None = None
    top_p: TopP | None = None
    top_k: TopK | None = None
    max_new_tokens: Count | None = None
    pass_reward: Text | None = None
    pass_threshold: float | None = None


class EvalConfig(Section):
    path: Annotated[Sources | None, HELD_OUT] = None
    """Held-out prompts, read with the settings of `data`. Setting it turns
    [evaluation](evaluation.md) on."""
    sets: Annotated[dict[_SetName, EvalSet], HELD_OUT] = Field(default_factory=dict)
    """[Named sets](evaluation.md#several-sets), each with its own metrics and settings."""
    only: Annotated[bool, Rule(Scope.HELD_OUT, OnResume.FIXED)] = False
    """Evaluate `model.name`, and train nothing. `rankshift evaluate` sets it."""
    split: Annotated[Text, HELD_OUT, _A_HELD_OUT_DATASET] = "test"
    """Of a Hugging Face dataset or a folder."""
    every: Annotated[Count, HELD_OUT, _SETS_AND_STEPS] = 50
    """Steps between evaluations. The first and the last version always get one."""
    max_prompts: Annotated[Count | None, HELD_OUT, _A_SET] = None
    """Use only this many, from the start."""
    samples_per_prompt: Annotated[_Samples, HELD_OUT, _A_SET] = 1
    """The largest `k` of pass@k."""
    temperature: Annotated[NotNegative | None, HELD_OUT, _A_SET] = None
    """0 is greedy. By default it is the rollout's, as are the next three."""
    top_p: Annotated[TopP | None, HELD_OUT, _A_SET] = None
    """1 turns it off."""
    top_k: Annotated[TopK | None, HELD_OUT, _A_SET] = None
    """0 turns it off."""
    max_new_tokens: Annotated[Count | None, HELD_OUT, _A_SET] = None
    """A completion's limit."""
    pass_reward: Annotated[Text | None, HELD_OUT, _A_SET] = None
    """The name of the reward that decides whether a sample passes. By default it is the sum."""
    pass_threshold: Annotated[float, HELD_OUT, _A_SET] = 1.0
    """The least score that passes."""
