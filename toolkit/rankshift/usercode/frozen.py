"""The user's own modules as they were at one moment, and an importer that serves them.

A frozen module keeps its `__file__`, so that it still finds the data beside it.
"""

import importlib.machinery
import importlib.util
import linecache
import sys
from pathlib import Path
from types import CodeType
from typing import Any

from rankshift.storage.code import Code, Source


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, content: bytes) -> None:
        super().__init__(name, path)
        self._content = content

    def get_code(self, fullname: str) -> CodeType:
        # Tracebacks must show the lines that ran.
        lines = importlib.util.decode_source(self._content).splitlines(keepends=True)
        linecache.cache[self.path] = (len(self._content), None, lines, self.path)
        return self.source_to_code(self._content, self.path)


class Importer:
    """A finder for `sys.meta_path` that serves the frozen modules in the place of their files."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self._paths = {source.module: path for path, source in code.items()}

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        return self.spec(name, self._paths[name]) if name in self._paths else None

    def spec(self, name: str, path: str) -> importlib.machinery.ModuleSpec | None:
        loader = _Loader(name, path, self.code[path].content) if path in self.code else None
        return importlib.util.spec_from_file_location(name, path, loader=loader)

    def imported(self) -> Code:
        """Return every loaded module that is neither Python's, nor installed, nor rankshift's."""
        elsewhere = (Path(importlib.__file__).parents[1], Path(__file__).parents[1])
        found = {}
        for name, module in list(sys.modules.items()):
            text = str(getattr(module, "__dict__", {}).get("__file__"))
            path = Path(text)
            is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
            is_own = not is_installed and not any(map(path.is_relative_to, elsewhere))
            if text in self.code:
                found[text] = self.code[text]
            elif is_own and path.suffix == ".py" and path.is_absolute() and path.is_file():
                found[text] = Source(name, path.read_bytes())
        return found
