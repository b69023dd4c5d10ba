"""What every section of a config is made of."""

import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from rankshift.errors import did_you_mean


def as_text(value: Any) -> Any:
    """Turn an integer or a path into text, since YAML reads `output: 2027` as a number."""
    return str(value) if type(value) is int or isinstance(value, os.PathLike) else value


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"{text!r} goes into a job script, and must be one line of text")
    return text


def _in_a_fixed_place(name: str) -> str:
    source, _, function = name.rpartition(":")
    return f"{absolute(source)}:{function}" if source.endswith(".py") else name


def built_in_or_own(form: str, *names: str) -> AfterValidator:
    """Make a validator for a `Function` that is one of these names, or a `form` of the user's."""

    def check(name: str) -> str:
        if name not in names and ":" not in name:
            raise ValueError(
                f"{name} is not built in ({', '.join(names)}).{did_you_mean(name, names)} "
                f"Name your own as file.py:{form} or module:{form}"
            )
        return name

    return AfterValidator(check)


def in_a_list(value: Any) -> Any:
    """Wrap a single entry in a list."""
    return [value] if isinstance(value, str | dict) else value


Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=0)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(as_text)]
Line = Annotated[Text, AfterValidator(_one_line)]
AbsolutePath = Annotated[Text, AfterValidator(absolute)]
Function = Annotated[Text, AfterValidator(_in_a_fixed_place)]
"""A built-in name, `file.py:function` or `module:function`."""


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
