"""Writes the table of keys in configuration.md from the schema. `make docs` runs it."""

import re
from pathlib import Path

from rankshift.config import dotted_keys, yaml_file
from rankshift.config.settings import field_of, former_defaults, need_of, rule_of

PAGE = Path(__file__).with_name("configuration.md")
MARK = "<!-- `make docs` writes this table"
SETTING = r"(\w+\.\w+|reproducible)(=\w+)?"


def row(key: str) -> str:
    field = field_of(key)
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
    meaning = " ".join(field.description.split())
    if need := need_of(field):
        meaning += " Needs " + re.sub(SETTING, r"`\g<0>`", need.text) + "."
    if key in former_defaults():
        former = yaml_file.as_override(former_defaults()[key])
        meaning += f" [Older runs](#changed-defaults) keep `{former}`."
    rule = rule_of(key)
    return f"| `{key}` | {default} | {meaning} | {rule.scope.value} | {rule.on_resume.value} |\n"


def page() -> str:
    table = "".join(map(row, dotted_keys()))
    before, mark, after = PAGE.read_text().partition(MARK)
    if not mark:
        raise SystemExit(f"{PAGE} has lost the comment that begins with {MARK}")
    return before + mark + re.sub(r"(?m)(^\| `.*\n)+", lambda _: table, after, count=1)


if __name__ == "__main__":
    PAGE.write_text(page())
