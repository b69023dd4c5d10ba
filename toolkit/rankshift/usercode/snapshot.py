"""What is left of an environment when its episode has ended, for a reward in another process."""

import pickle
from contextlib import suppress
from typing import Any, NamedTuple

from rankshift.storage.code import Code
from rankshift.usercode.functions import find


class Snapshot(NamedTuple):
    path: str
    kind: bytes
    attributes: dict[str, bytes]

    @classmethod
    def of(cls, own: Any, path: str) -> "Snapshot":
        """Copy those of an environment's attributes that can be pickled."""
        state: Any = object.__getstate__(own)
        # An object with slots has them in a second dict.
        parts = state if isinstance(state, tuple) else [state]
        attributes = {}
        for part in parts:
            for name, value in (part or {}).items():
                # A connection or a lock cannot leave its process, and each says so in its own way.
                with suppress(Exception):
                    attributes[name] = pickle.dumps(value)
        kind = b""
        with suppress(Exception):
            kind = pickle.dumps(type(own))
        return cls(path, kind, attributes)

    def restore(self, code: Code) -> Any:
        """Build an object of the environment's class with these attributes, without `__init__`."""
        find(self.path, code, "tools.environment")
        kind = pickle.loads(self.kind) if self.kind else object
        # The object itself has been closed already.
        own: Any = object.__new__(type(kind.__name__, (kind,), {"__del__": lambda _: None}))
        for name, value in self.attributes.items():
            object.__setattr__(own, name, pickle.loads(value))
        return own
