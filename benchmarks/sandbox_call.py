"""What a sandbox adds to a call: `python benchmarks/sandbox_call.py [IMAGE]`.

It runs `python3 -c pass` bare and under each runtime that works here, taking turns.
"""

import subprocess
import sys
from functools import partial

from measure import medians
from rankshift.config.sandbox import SandboxConfig
from rankshift.sandbox import Sandbox, SandboxError

ARGV = [sys.executable, "-c", "pass"]
REPEATS = 100


def main(image: str | None = None) -> None:
    work = {"bare": partial(subprocess.run, ARGV, capture_output=True, check=True)}
    for settings in (
        SandboxConfig(runtime="bubblewrap"),
        SandboxConfig(runtime="landlock"),
        SandboxConfig(runtime="apptainer", image=image),
    ):
        sandbox = Sandbox(settings)
        try:
            assert sandbox.run(ARGV, timeout_seconds=60).exit_code == 0
        except SandboxError as error:
            print(f"{settings.runtime:12}{sandbox.passed_over.get(settings.runtime, error)}")
            continue
        work[settings.runtime] = partial(sandbox.run, ARGV, timeout_seconds=60)
    seconds = medians(work, REPEATS)
    for name, each in seconds.items():
        print(f"{name:12}{1e3 * each:6.1f} ms, {1e3 * (each - seconds['bare']):+.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
