"""Agents that go wrong. They call without an SDK, which would take seconds to import."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path


def ask(text):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key)
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def agent(habit, pid_file):
    sleeper = [sys.executable, "-c", "import time; time.sleep(100)"]
    child = subprocess.Popen(sleeper, start_new_session=True)
    Path(pid_file).write_text(f"{os.getpid()} {child.pid}")
    ask("Hello.")
    if habit == "raises":
        raise ValueError("no luck")
    if habit == "hangs":
        time.sleep(100)
    if habit == "dies":
        os._exit(1)
    while habit == "never stops":
        with suppress(OSError):
            ask("Again.")
    return {"talks": "well done", "is silent": None}.get(habit, 0.5)
