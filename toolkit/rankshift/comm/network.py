"""Finds out which network NCCL uses between nodes. NCCL says so only in its log."""

import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TextIO

# NCCL's own sockets, or those of libfabric under its plugin.
_SOCKETS = re.compile(r"^Socket$|\((tcp|sockets)\b")
_VERBOSE = ("INFO", "ABORT", "TRACE")


class Network(NamedTuple):
    name: str = ""
    """NCCL's name for it, with libfabric's provider if it has one. Empty where it is not known."""
    has_mpichs_libfabric: bool = False

    @classmethod
    def from_log(cls, log: str) -> "Network":
        used = re.search(r"Using network (.+)", log)
        provider = re.search(r"NET/OFI Selected provider is ([\w;]+)", log, re.IGNORECASE)
        name = used[1].strip() if used else ""
        if provider and "Libfabric" in name:
            name = f"{name} ({provider[1]})"
        return cls(name, "/mpich/libfabric.so" in Path("/proc/self/maps").read_text())

    @property
    def is_sockets(self) -> bool:
        return bool(_SOCKETS.search(self.name))

    @property
    def remedy(self) -> str:
        if not self.has_mpichs_libfabric:
            return "Load the site's NCCL network plugin in slurm.modules."
        return (
            "PyPI's mpich has brought its own libfabric, which NCCL's plugin then gets too. "
            "Use the site's MPI (env/site-venv.sh), and load the plugin in slurm.modules."
        )


def observe(start_nccl: Callable[[], None]) -> Network:
    """Make the process's first use of NCCL, and read its log. The user's own log is kept."""
    level = os.environ.get("NCCL_DEBUG", "").upper()
    if level and "NCCL_DEBUG_FILE" in os.environ:
        start_nccl()
        return Network()
    with tempfile.NamedTemporaryFile("r", errors="replace", prefix="rankshift-nccl-") as log:
        ours = {"NCCL_DEBUG_FILE": log.name}
        if level not in _VERBOSE:
            ours |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET"}
        if level:
            relayed = open(log.name, errors="replace")  # noqa: SIM115 (it lasts as NCCL's log does)
            threading.Thread(target=_relay, args=(relayed, level), daemon=True).start()
        users = {name: os.environ[name] for name in ours if name in os.environ}
        os.environ.update(ours)
        try:
            start_nccl()
        finally:
            # NCCL has read them by now, and a child process must not write over the file.
            for name in ours:
                del os.environ[name]
            os.environ.update(users)
        return Network.from_log(log.read())


def _relay(log: TextIO, level: str) -> None:
    """Print what NCCL would have printed at the user's level, for as long as the process lives."""
    while True:
        for line in log:
            is_wanted = "NCCL version" in line or (level == "WARN" and " NCCL WARN " in line)
            if is_wanted or level in _VERBOSE:
                print(line, end="", flush=True)
        # A failing rank leaves its output 0.2 s to get out.
        time.sleep(0.1)
