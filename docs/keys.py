"""Writes the table of keys in configuration.md from the schema. `make docs` runs it."""

import re
from pathlib import Path

from rankshift.config import Config, dotted_keys, sections, yaml_file

PAGE = Path(__file__).with_name("configuration.md")


def row(key: str) -> str:
    section, _, name = key.rpartition(".")
    field = (sections()[section] if section else Config).model_fields[name]
    if not field.description:
        raise SystemExit(f"{key} needs a docstring under its field.")
    default = "required"
    if not field.is_required():
        value = field.get_default(call_default_factory=True)
        text = (
            f"[{', '.join(map(str, value))}]"
            if isinstance(value, list)
            else yaml_file.dump({"_": value})[3:]
        )
        default = "" if value is None else f"`{text.strip().strip(chr(39))}`"
    return f"| `{key}` | {default} | {' '.join(field.description.split())} |\n"


def page() -> str:
    table = "".join(map(row, dotted_keys()))
    return re.sub(r"(?m)(^\| `.*\n)+", lambda _: table, PAGE.read_text(), count=1)


if __name__ == "__main__":
    PAGE.write_text(page())
