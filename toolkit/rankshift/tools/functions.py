"""Calls the user's tools. That happens only inside helper processes."""

from typing import Any, NamedTuple

from rankshift.errors import InputError, UnsupportedError, first_line
from rankshift.storage.code import Code
from rankshift.tools.observations import readable_text, text_of_result
from rankshift.usercode.functions import find, settle
from rankshift.usercode.helper import Service


class Result(NamedTuple):
    text: str
    has_failed: bool


def failure(cause: str) -> Result:
    """The model reads it in TRL's form, and may try again."""
    return Result(str({"error": cause}), has_failed=True)


def schema_of(name: str, function: Any, key: str) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        schema = get_json_schema(function)
    except Exception as error:
        raise InputError(
            f"{key}: {name} needs type hints, and a docstring with an Args section "
            f"({first_line(error)})."
        ) from None
    schema["function"]["name"] = name
    return schema


def tool_service(paths: list[str], timeout_s: float) -> Service:
    return Service("rankshift.tools.functions:Tools", (paths, timeout_s), ", ".join(paths))


class Tools:
    """What a helper serves."""

    def __init__(self, settings: tuple[list[str], float], code: Code) -> None:
        paths, timeout_s = settings
        self._functions: dict[str, Any] = {}
        for path in paths:
            name = path.rpartition(":")[2]
            if name in self._functions:
                raise InputError(f"tools.functions: two tools are called {name}.")
            if path == "python":
                from rankshift.tools.interpreter import make_python  # which loads the sandbox

                self._functions[name] = make_python(timeout_s)
            else:
                self._functions[name] = find(path, code, "tools.functions").call

    def schemas(self) -> list[dict[str, Any]]:
        return [schema_of(*pair, "tools.functions") for pair in self._functions.items()]

    def call(self, name: str, arguments: dict[str, Any], longest: int) -> Result:
        text, has_failed = self._call(name, arguments)
        return Result(readable_text(text, longest), has_failed)

    def _call(self, name: str, arguments: dict[str, Any]) -> Result:
        if name not in self._functions:
            return failure(f"Tool {name} not found.")
        try:
            (value,) = settle([self._functions[name](**arguments)])
            return Result(text_of_result(value), has_failed=False)
        except UnsupportedError:
            raise
        except (Exception, SystemExit) as error:
            return failure(str(error))
