"""The server that a rank's agents call. It listens on loopback, and a key names an episode."""

import asyncio
import hashlib
import json
import secrets
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler

from rankshift.agents.anthropic_messages import Messages
from rankshift.agents.calls import Answer, ModelCall, RefusedError
from rankshift.agents.dialect import Dialect
from rankshift.agents.openai_chat import ChatCompletion

MOST_BODY_BYTES = 4 * 2**20
KEEP_ALIVE_SECONDS = 10.0
# All of a rank's agents may connect at once.
_BACKLOG = 4096


class Answering(Protocol):
    """An episode, as the endpoint sees it. Both methods may raise RefusedError."""

    def accept(self, call: ModelCall) -> asyncio.Future[Answer]:
        """The future is cancelled if the episode ends before the call's turn comes."""

    def count_tokens(self, call: ModelCall) -> int: ...


@dataclass
class _Attempt:
    """A call, with the connection that last asked for its answer."""

    answer: asyncio.Future[Answer]
    connection: asyncio.Transport | None
    is_delivered: bool = False

    @property
    def is_dropped(self) -> bool:
        is_closed = self.connection is None or self.connection.is_closing()
        return is_closed and not self.is_delivered


@dataclass
class _Client:
    episode: Answering
    attempts: defaultdict[bytes, list[_Attempt]] = field(default_factory=lambda: defaultdict(list))
    """By the hash of their bodies."""

    def attempt(self, request: web.Request, body: bytes, dialect: Dialect) -> _Attempt:
        """Begin a call, or find the one that an SDK is trying again. An equal body is no retry."""
        alike = self.attempts[hashlib.sha256(body).digest()]
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        if not (is_retry and alike):
            alike.append(_Attempt(self.episode.accept(dialect.to_call()), request.transport))
            return alike[-1]
        earlier = next((each for each in alike if each.is_dropped), alike[-1])
        earlier.connection = request.transport
        return earlier


class Endpoint:
    """It serves in the event loop of `start`, whose thread alone may call `serving`."""

    def __init__(self, socket_path: Path | None = None) -> None:
        """It also listens on that Unix socket, for agents whose network is cut."""
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.port: int = self._sockets[0].getsockname()[1]
        self.base_url = f"http://127.0.0.1:{self.port}/v1"
        if socket_path:
            self._sockets.append(socket.create_server(str(socket_path), family=socket.AF_UNIX))
        self._clients: dict[str, _Client] = {}
        self._starting: asyncio.Task[web.AppRunner] | None = None

    async def start(self) -> None:
        self._starting = asyncio.create_task(self._listen())
        await self._starting

    @contextmanager
    def serving(self, episode: Answering) -> Iterator[str]:
        """Give an episode a key, which works until the block ends."""
        key = "rankshift-" + secrets.token_hex(24)
        self._clients[key] = _Client(episode)
        try:
            yield key
        finally:
            del self._clients[key]

    def close(self) -> None:
        """Call it from another thread than the event loop's."""
        if self._starting:
            asyncio.run_coroutine_threadsafe(self._stop(), self._starting.get_loop()).result()
        for each in self._sockets:
            each.close()

    async def _listen(self) -> web.AppRunner:
        app = web.Application(client_max_size=MOST_BODY_BYTES + 1, middlewares=[_with_errors])
        # Anthropic's SDK adds /v1 to its base URL, and OpenAI's does not.
        for root in ("/v1", "/v1/v1"):
            app.router.add_post(f"{root}/chat/completions", partial(self._call, ChatCompletion))
            app.router.add_post(f"{root}/messages", partial(self._call, Messages))
            app.router.add_post(f"{root}/messages/count_tokens", self._count_tokens)
            app.router.add_get(f"{root}/models", self._list_models)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        for each in self._sockets:
            await web.SockSite(runner, each, backlog=_BACKLOG).start()
        return runner

    async def _stop(self) -> None:
        assert self._starting
        runner = await self._starting
        await runner.cleanup()

    def _client(self, request: web.Request) -> _Client:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        for key in (bearer, request.headers.get("x-api-key", "")):
            if key in self._clients:
                return self._clients[key]
        raise RefusedError("this key belongs to no episode under way.", 401, "invalid_api_key")

    async def _body(self, request: web.Request) -> bytes:
        # A stranger's body is never read.
        self._client(request)
        if (request.content_length or 0) > MOST_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MOST_BODY_BYTES, request.content_length or 0)
        return await request.read()

    async def _call(self, kind: type[Dialect], request: web.Request) -> web.StreamResponse:
        body = await self._body(request)
        dialect = kind.read(body)
        attempt = self._client(request).attempt(request, body, dialect)
        response = web.StreamResponse()
        response.content_type = "text/event-stream" if dialect.stream else "application/json"
        with suppress(ConnectionError):
            await _keep_alive(request, response, attempt.answer, dialect.stream)
            if attempt.answer.cancelled():
                return response
            answer = attempt.answer.result()
            text = dialect.events(answer) if dialect.stream else json.dumps(dialect.whole(answer))
            await response.prepare(request)
            await response.write_eof(text.encode())
            attempt.is_delivered = True
        return response

    async def _count_tokens(self, request: web.Request) -> web.Response:
        call = Messages.read(await self._body(request)).to_call()
        return web.json_response({"input_tokens": self._client(request).episode.count_tokens(call)})

    async def _list_models(self, request: web.Request) -> web.Response:
        self._client(request)
        model = {"id": "policy", "object": "model", "type": "model", "created": 0}
        return web.json_response({"object": "list", "data": [model], "has_more": False})


async def _keep_alive(
    request: web.Request, response: web.StreamResponse, answer: asyncio.Future[Answer], stream: bool
) -> None:
    """Wait for an answer. A turn can take longer than an SDK waits for its next byte."""
    while True:
        await asyncio.wait([answer], timeout=KEEP_ALIVE_SECONDS)
        if answer.done():
            return
        await response.prepare(request)
        # A comment among events, and white space before JSON.
        await response.write(b":\n\n" if stream else b"\n")


@web.middleware
async def _with_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Write each refusal in the form of the SDK that has called."""
    try:
        return await handler(request)
    except RefusedError as error:
        refusal = error
    except web.HTTPRequestEntityTooLarge:
        refusal = RefusedError(f"a call's body may have {MOST_BODY_BYTES:,} bytes at most.", 413)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
        refusal = RefusedError(
            f"rankshift does not serve {request.method} {request.path:.80}. Use OpenAI's Chat "
            "Completions or Anthropic's Messages.",
            404,
        )
    is_anthropic = "anthropic-version" in request.headers or "/messages" in request.path
    kind = Messages if is_anthropic else ChatCompletion
    return web.json_response(kind.error(refusal), status=refusal.status)
