"""Python imports this as it starts, under `standin.environment`."""

import os

if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
    import atexit

    import standin

    for_ever = standin.installed(len(visible.split(",")))
    for_ever.__enter__()
    atexit.register(for_ever.__exit__, None, None, None)
