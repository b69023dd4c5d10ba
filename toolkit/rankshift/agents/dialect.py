"""What the endpoint needs to know of an SDK's protocol."""

import json
from typing import Annotated, Any, Protocol, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from rankshift.agents.calls import (
    MOST_STOP_CHARACTERS,
    MOST_STOP_TEXTS,
    Answer,
    ModelCall,
    RefusedError,
)

StopText = Annotated[str, Field(min_length=1, max_length=MOST_STOP_CHARACTERS)]
StopTexts = Annotated[list[StopText], Field(max_length=MOST_STOP_TEXTS)]


class Dialect(Protocol):
    """One request's body. It also writes the answer, in the form that it has asked for."""

    stream: bool

    @classmethod
    def read(cls, body: bytes) -> Self: ...

    @staticmethod
    def error(refusal: RefusedError) -> dict[str, Any]: ...

    def to_call(self) -> ModelCall: ...

    def whole(self, answer: Answer) -> dict[str, Any]: ...

    def events(self, answer: Answer) -> str: ...


class Part(BaseModel):
    """A part of a request. SDKs send back all that an answer had, so other fields are let pass."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_left_out(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None}


class Body(Part):
    """A whole request, whose every field is honoured or refused."""

    model_config = ConfigDict(extra="forbid")

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            # JSON can spell half of a UTF-16 pair, which only Python's own reader takes.
            return cls.model_validate(json.loads(body))
        except ValidationError as error:
            raise RefusedError(_first_cause(error), code="unsupported_parameter") from None
        except (ValueError, RecursionError):
            raise RefusedError("the body is not JSON.") from None


def _first_cause(error: ValidationError) -> str:
    # Of a value that may have several forms, the one that was read furthest is the one meant.
    cause = max(error.errors(), key=lambda each: len(each["loc"]))
    names = [str(name) for name in cause["loc"] if "[" not in str(name)]
    place = ".".join(names) or "the body"
    if cause["type"] == "extra_forbidden":
        return f"{place}: rankshift cannot honour this field. Leave it out."
    return f"{place}: rankshift cannot honour {cause['input']!r:.60}. {cause['msg']}."


def event(data: Any, name: str | None = None) -> str:
    """Write one server-sent event."""
    heading = f"event: {name}\n" if name else ""
    return f"{heading}data: {json.dumps(data)}\n\n"
