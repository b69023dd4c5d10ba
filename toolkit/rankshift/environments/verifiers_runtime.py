"""The sandbox, as the runtime of a verifiers task or harness. Tested with verifiers 0.4."""

import hashlib
import re
import tomllib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from packaging.requirements import Requirement
from verifiers.v1.errors import SandboxError
from verifiers.v1.runtimes import ApptainerConfig, ApptainerRuntimeInfo, ProgramResult, Runtime

from rankshift.errors import UnsupportedError

if TYPE_CHECKING:
    from rankshift.sandbox.session import Output, Session

_WRITE = 'mkdir -p -- "$(dirname -- "$1")" && cat > "$1"'
_IN_THE_BACKGROUND = 'log=$1; shift; "$@" > "$log" 2>&1 &'
# Stores a script, prints its path, and then prints each package that is not installed.
_PREPARE = """
import importlib.metadata, os, sys
path = os.path.join(os.environ["TMPDIR"], sys.argv[1])
with open(path, "wb") as file:
    file.write(sys.stdin.buffer.read())
print(path)
for name in sys.argv[2:]:
    if not list(importlib.metadata.distributions(name=name)):
        print(name)
"""


class Sandboxes:
    """The runtimes of one episode. Each starts its sandbox at its first command."""

    def __init__(self) -> None:
        self.endpoint: tuple[int, str] | None = None
        """The port and the Unix socket of the server that a harness calls."""
        self.refusal: UnsupportedError | None = None
        """Why no episode can work. It is kept here, since the library swallows a hook's errors."""
        self._runtimes: list[SandboxRuntime] = []

    def new(self) -> "SandboxRuntime":
        self._runtimes.append(SandboxRuntime(self))
        return self._runtimes[-1]

    def serve(self, agent: Any) -> None:
        """Give an agent these in place of the runtime of its config."""
        runtime = self.new()
        agent.runtime_config = runtime.config
        agent.run = partial(agent.run, runtime=runtime)
        agent.interaction = partial(agent.interaction, runtime=runtime)
        agent.provision = self._provision

    async def close(self) -> None:
        for runtime in self._runtimes:
            await runtime.teardown()

    @asynccontextmanager
    async def _provision(self, task: Any = None) -> AsyncIterator["SandboxRuntime"]:
        runtime = self.new()
        runtime.env = dict(task.runtime_env()) if task else {}
        try:
            yield runtime
        finally:
            await runtime.stop()


class SandboxRuntime(Runtime):
    def __init__(self, owner: Sandboxes) -> None:
        super().__init__()
        # The library knows only its own kinds, and this one is a container on the same host.
        self.config = ApptainerConfig()
        self.info = ApptainerRuntimeInfo()
        self._owner = owner
        self._session: Session | None = None
        self._scripts: dict[bytes, list[str]] = {}

    async def start(self) -> None:
        """Most tasks run no command, and they must work on a node that has no sandbox."""

    async def alive(self) -> bool:
        return not self._session or await super().alive()

    async def teardown(self) -> None:
        if self._session:
            await self._session.close()

    async def run(self, argv: list[str], env: dict[str, str]) -> ProgramResult:
        code, stdout, stderr = await self._run(argv, env)
        return ProgramResult(code, stdout.decode(errors="replace"), stderr.decode(errors="replace"))

    async def run_background(self, argv: list[str], env: dict[str, str], log: str) -> None:
        await self._run(["sh", "-c", _IN_THE_BACKGROUND, "sh", log, *argv], env)

    async def write(self, path: str, data: bytes) -> None:
        await self._output_of(["sh", "-c", _WRITE, "sh", path], data)

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        program = ["cat"] if max_bytes is None else ["head", "-c", str(max_bytes)]
        return await self._output_of([*program, "--", path])

    async def prepare_uv_script(self, script: str | bytes, *_: Any, **__: Any) -> list[str]:
        """There is no network for uv, so a script runs on the packages that the sandbox has."""
        data = script.encode() if isinstance(script, str) else script
        if data not in self._scripts:
            name = f"{hashlib.sha256(data).hexdigest()}.py"
            argv = ["python3", "-c", _PREPARE, name, *_packages_of(data.decode())]
            path, *missing = (await self._output_of(argv, data)).decode().splitlines()
            if missing:
                self._owner.refusal = UnsupportedError(
                    "a script of this verifiers environment needs packages that the sandbox's "
                    f"Python lacks. Install them there: pip install {' '.join(missing)}"
                )
                raise self._owner.refusal
            self._scripts[data] = ["python3", path]
        return self._scripts[data]

    async def _output_of(self, argv: list[str], stdin: bytes = b"") -> bytes:
        output = await self._run(argv, {}, stdin)
        if output.exit_code:
            raise SandboxError(output.stderr.decode(errors="replace").strip()[-500:])
        return output.stdout

    async def _run(self, argv: list[str], env: dict[str, str], stdin: bytes = b"") -> "Output":
        # Preflight demands a sandbox of every environment that has imported it.
        from rankshift import sandbox
        from rankshift.sandbox.session import Session

        if not self._session:
            endpoint = sandbox.Endpoint(*self._owner.endpoint) if self._owner.endpoint else None
            try:
                self._session = Session(sandbox.current(), endpoint)
            except sandbox.SandboxError as error:
                self._owner.refusal = error
                raise
        return await self._session.run(argv, self.process_env(env), stdin)


def _packages_of(script: str) -> list[str]:
    """Return the names of the dependencies in a script's header, as PEP 723 has it."""
    header = re.search(r"(?ms)^# /// script$(.*?)^# ///$", script)
    settings = tomllib.loads(re.sub(r"(?m)^# ?", "", header[1])) if header else {}
    required = map(Requirement, settings.get("dependencies", []))
    return [each.name for each in required if not each.marker or each.marker.evaluate()]
