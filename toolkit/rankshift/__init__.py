"""Elastic RL post-training of language models on Slurm.

The names in `__all__` are the public interface. Every module below the package is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rankshift.errors import InputError, JobError
from rankshift.schedule.messages import Role
from rankshift.schedule.policies import Policy, Recruit
from rankshift.schedule.state import Plan, Rank, State

if TYPE_CHECKING:
    from rankshift import sandbox
    from rankshift.api import Config, load_config, run, submit
    from rankshift.episodes.chat import Chat

__version__ = "0.2.0"
__all__ = ["Config", "InputError", "JobError", "load_config", "run", "submit"]
__all__ += ["Chat", "Plan", "Policy", "Rank", "Recruit", "Role", "State", "sandbox"]


def __getattr__(name: str) -> Any:
    # Reward helpers import this package too, and must start in milliseconds.
    if name == "Chat":
        return import_module("rankshift.episodes.chat").Chat
    if name == "sandbox":
        return import_module("rankshift.sandbox")
    if name in __all__:
        return getattr(import_module("rankshift.api"), name)
    raise AttributeError(f"module 'rankshift' has no attribute {name!r}")
