"""The user's `agent.command`: a program that runs in the sandbox, once for each episode."""

import json
import os
import threading
from functools import partial
from pathlib import Path
from typing import Any

from rankshift import sandbox
from rankshift.agents.runs import AgentFailedError, Run, Scores
from rankshift.agents.variables import sdk_variables
from rankshift.config import Config
from rankshift.errors import InputError, JobError
from rankshift.sandbox.visible import python_variables
from rankshift.storage.code import Code, Source

_SCRIPTS = (".py", ".sh", ".js", ".mjs", ".ts")
_MOST_FROZEN_BYTES = 2**20


def scripts_of(command: list[str], frozen: Code) -> Code:
    """Read the scripts that a command names, so that the run keeps them as they are now."""
    scripts = {}
    for word in command:
        path = Path(word)
        if word in frozen:
            scripts[word] = frozen[word]
        elif path.is_absolute() and os.path.isfile(path):
            if path.stat().st_size <= _MOST_FROZEN_BYTES and b"\0" not in path.read_bytes():
                scripts[word] = Source(f"agent.command {path.name}", path.read_bytes())
        elif word.endswith(_SCRIPTS) and not any(map(str.isspace, word)):
            raise InputError(f"agent.command: there is no file {word}.")
    return scripts


class CommandAgent:
    def __init__(self, config: Config, code: Code, base_url: str, way_in: sandbox.Endpoint) -> None:
        self._sandbox = sandbox.Sandbox(config.sandbox)
        self._base_url = base_url
        self._way_in = way_in
        self._argv = []
        self._files = {}
        self._read_only = []
        folders = []
        for number, word in enumerate(config.agent.command):
            if word in code:
                name = f"./{number}/{Path(word).name}"
                self._files[name] = code[word].content
                folders.append(str(Path(word).parent))
                word = name
            elif os.path.isabs(word) and os.path.isfile(word):
                self._read_only.append(word)
            self._argv.append(word)
        # A script finds the modules beside it, where `sandbox.read_only` shows them.
        folders.append(python_variables().get("PYTHONPATH", ""))
        self._variables = {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
        self._lock = threading.Lock()
        self._live: dict[sandbox.Running, threading.Event] = {}
        self._is_stopped = False

    def warm_up(self, key: str) -> None:
        """Try the runtimes once, and not in each of the first episodes."""
        assert self._sandbox.runtime

    def start(self, columns: dict[str, Any], key: str, seed: int) -> Run:
        running = self._sandbox.start(
            self._argv,
            files=self._files,
            stdin=json.dumps(columns, default=str) + "\n",
            variables=self._variables | sdk_variables(self._base_url, key),
            read_only=self._read_only,
            endpoint=self._way_in,
        )
        ended = threading.Event()
        with self._lock:
            self._live[running] = ended
        if self._is_stopped:
            self._end(running)
            raise JobError("the job is ending.")
        return Run(partial(_wait, running, ended), partial(self._end, running))

    def _end(self, running: sandbox.Running) -> None:
        running.kill()
        with self._lock:
            ended = self._live.pop(running, None)
        if ended:
            ended.set()

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            live = list(self._live)
        for running in live:
            self._end(running)

    def close(self) -> None:
        """Nothing is left once it has stopped."""


def _wait(running: sandbox.Running, ended: threading.Event) -> Scores:
    """What it prints is no score, since it may print what the model has written."""
    result = running.wait()
    if result.is_interrupted:
        # The job is stopping, and will play this episode again. It must not count as lost.
        ended.wait()
    if result.limit:
        cause = f"the agent passed the sandbox's limit on {result.limit}."
        raise AgentFailedError(cause, is_by_chance=result.limit != "output")
    if result.exit_code:
        last_words = result.stderr.strip()[-1000:]
        raise AgentFailedError(f"the agent ended with status {result.exit_code}:\n{last_words}")
    return {}
