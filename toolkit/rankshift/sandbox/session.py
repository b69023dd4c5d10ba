"""A sandbox that lasts, in which one command after another finds the same files and processes."""

import asyncio
import base64
import itertools
import json
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rankshift.sandbox.runtimes import Endpoint
from rankshift.sandbox.starting import Sandbox

_PROGRAM = Path(__file__).with_name("session_inside.py").read_text()


class Output(NamedTuple):
    exit_code: int
    stdout: bytes
    stderr: bytes


class SessionEndedError(RuntimeError):
    """The sandbox has passed a limit, or a command has killed it."""


class Session:
    """Make it and use it in one event loop. Commands may run side by side."""

    def __init__(self, sandbox: Sandbox, endpoint: Endpoint | None) -> None:
        self._output_bytes = int(sandbox.settings.max_output_mib * 2**20)
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._sending = asyncio.Lock()
        self._line, theirs = socket.socketpair()
        self._line.setblocking(False)
        argv = ["python3", "-S", "-c", _PROGRAM, str(self._output_bytes)]
        with theirs:
            self._running = sandbox.start(argv, stdin=theirs, endpoint=endpoint)
        self._listening = asyncio.create_task(self._listen())

    async def run(
        self, argv: Sequence[str], variables: Mapping[str, str], stdin: bytes = b""
    ) -> Output:
        loop = asyncio.get_running_loop()
        number = next(self._numbers)
        answer = loop.create_future()
        self._waiting[number] = answer
        request = [number, list(argv), dict(variables), base64.b64encode(stdin).decode()]
        with suppress(ConnectionError):
            async with self._sending:
                await loop.sock_sendall(self._line, f"{json.dumps(request)}\n".encode())
        await asyncio.wait([answer, self._listening], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise SessionEndedError(self._listening.result())
        reply = answer.result()
        stdout, stderr = map(base64.b64decode, reply["outputs"])
        if len(stdout) + len(stderr) > self._output_bytes:
            raise SessionEndedError("a command in the sandbox has passed its limit of output")
        return Output(reply["exit_code"], stdout, stderr)

    async def close(self) -> None:
        """End every process in the sandbox, and remove its files."""
        self._running.kill()
        await self._listening
        self._line.close()

    async def _listen(self) -> str:
        """Hand out the replies until the sandbox ends. Returns the cause of that."""
        # Each of the two outputs may be at the limit, and base64 adds a third.
        longest = 3 * self._output_bytes + 2**10
        reader, writer = await asyncio.open_connection(sock=self._line.dup(), limit=longest)
        # The sandbox's code can write here too, and anything that is no reply ends it.
        with suppress(ConnectionError, ValueError, LookupError, TypeError):
            async for line in reader:
                reply = json.loads(line)
                self._waiting.pop(reply["number"]).set_result(reply)
        writer.close()
        self._running.kill()
        result = self._running.wait()
        if result.limit:
            return f"the sandbox has passed its limit of {result.limit}"
        return f"the sandbox has ended with status {result.exit_code}. {result.stderr[-300:]}"
