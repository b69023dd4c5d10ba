"""The seam through which anything is added to a finished group."""

from typing import Protocol

from rankshift.samples.group import Group


class Scorer(Protocol):
    def __call__(self, group: Group) -> None:
        """Add scores to its samples or columns to their sequences, or mark some samples as lost."""
