"""Runs the commands that come on the socket that is its stdin. session.py is the other end."""

from __future__ import annotations

import base64
import json
import os
import subprocess
import sys
import tempfile
import threading

replying = threading.Lock()


def run(number: int, argv: list[str], variables: dict[str, str], stdin: str) -> None:
    # Files, since a process that is left in the background would keep a pipe from ending.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            exit_code = subprocess.run(
                argv,
                env={**os.environ, **variables},
                input=base64.b64decode(stdin),
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            ).returncode
        except (OSError, ValueError) as error:
            os.write(stderr.fileno(), str(error).encode())
            exit_code = 127
        printed = [os.pread(file.fileno(), int(sys.argv[1]) + 1, 0) for file in (stdout, stderr)]
    outputs = [base64.b64encode(each).decode() for each in printed]
    reply = json.dumps({"number": number, "exit_code": exit_code, "outputs": outputs})
    with replying, open(0, "w", closefd=False) as line:
        print(reply, file=line)


if __name__ == "__main__":
    for request in sys.stdin:
        threading.Thread(target=run, args=json.loads(request), daemon=True).start()
