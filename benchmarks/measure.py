"""Times pieces of work side by side, and watches the memory of a command's processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1"}


def medians(work: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Seconds, taking turns, after one turn that is not counted."""
    import torch  # which the benchmarks of whole commands do without

    seconds: dict[str, list[float]] = {name: [] for name in work}
    for name in list(work) * (repeats + 1):
        began = time.perf_counter()
        work[name]()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds[name].append(time.perf_counter() - began)
    return {name: median(times[1:]) for name, times in seconds.items()}


def peak_memory(command: list[str], env: dict[str, str] | None = None, every_s: float = 4.0) -> int:
    """Run to the end. Returns the largest summed PSS seen, which counts a shared page once."""
    # Reading PSS walks the page tables and slows the process, so it is done seldom.
    peak = 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            command, stdout=log, stderr=log, env=os.environ | QUIET | (env or {})
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=every_s)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()[-3000:]}")
    return peak


def run_rankshift(
    config: dict[str, Any], *overrides: str, env: dict[str, str] | None = None
) -> dict[str, Any]:
    """The summary of a run in a new folder, with its metrics, spans and peak memory."""
    with tempfile.TemporaryDirectory() as scratch:
        path, output = Path(scratch, "config.yaml"), Path(scratch, "run")
        path.write_text(json.dumps(config | {"output": str(output)}))
        peak = peak_memory([sys.executable, "-m", "rankshift", "run", str(path), *overrides], env)
        metrics = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
        summary = json.loads((output / "summary.json").read_text())
        spans = json.loads((output / "trace.json").read_text())["traceEvents"]
        return summary | {"metrics": metrics, "spans": spans, "peak_bytes": peak}
