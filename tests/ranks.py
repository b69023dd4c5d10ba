"""Run under mpiexec: `ranks.py FAULT CONFIG ...` runs each config in turn on the same ranks.

Starting ranks is what a test costs, so tests share them. FAULT is `none`, or a method to break
on the last rank, as in `rankshift.worker.loop:Worker.train=raise`. For a method of the worker,
` in step N` may follow. A config that sets `offload.residents` gets an emulated GPU for its update.
"""

import importlib
import os
import pkgutil
import signal
import sys
import time

import rankshift


def fail():
    raise RuntimeError("a planted fault")


ACTIONS = {
    "raise": fail,
    "exit": lambda: sys.exit(0),
    "hang": lambda: time.sleep(600),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


def plant(target, fault):
    action, _, step = fault.partition(" in step ")
    owner_name, method = target.rsplit(".", 1)
    owner = pkgutil.resolve_name(owner_name)
    sound = getattr(owner, method)

    def broken(*arguments, **keywords):
        if step and arguments[0].step != int(step):
            return sound(*arguments, **keywords)
        return ACTIONS[action]()

    setattr(owner, method, broken)


if __name__ == "__main__":
    fault, *configs = sys.argv[1:]
    if fault != "none" and int(os.environ["PMI_RANK"]) == int(os.environ["PMI_SIZE"]) - 1:
        plant(*fault.split("="))
    for config in configs:
        if rankshift.load_config(config).offload.residents == "auto":
            rankshift.run(config)
        else:
            with importlib.import_module("emulator").in_a_job():
                rankshift.run(config)
