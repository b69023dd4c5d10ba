"""`rankshift samples`: the stored samples that pass a filter, as JSON lines or as conversations."""

import json
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rankshift.errors import InputError, did_you_mean
from rankshift.report.transcript import as_text, conversation
from rankshift.storage.archives import StoredSample, read_groups, set_of
from rankshift.storage.run_folder import RunFolder, step_of


@dataclass(frozen=True)
class Filter:
    """A sample passes if it meets every condition that is set."""

    kind: str = "step"
    """Of the archives: step, dropped or eval."""
    steps: str | None = None
    """One step, or the first and the last as in 10-20."""
    set_name: str | None = None
    row: int | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    contains: str | None = None
    prompt_contains: str | None = None

    def __post_init__(self) -> None:
        least, most = self._rewards
        if not least <= most:
            raise InputError(f"no reward lies from --min-reward {least} to --max-reward {most}.")

    @property
    def _rewards(self) -> tuple[float, float]:
        least = -math.inf if self.min_reward is None else self.min_reward
        most = math.inf if self.max_reward is None else self.max_reward
        return least, most

    def archives(self, folder: RunFolder) -> list[Path]:
        """Those that can hold a sample that passes."""
        archives = folder.archives(self.kind)
        if self.set_name is not None:
            archives = self._of_the_set(archives, folder)
        if self.steps is None:
            return archives
        span = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", self.steps)
        if not span:
            raise InputError(f"--step: {self.steps} is neither a step nor a range such as 10-20.")
        steps = range(int(span[1]), int(span[2] or span[1]) + 1)
        archives = [archive for archive in archives if step_of(archive) in steps]
        if not archives:
            raise InputError(f"--step: {folder.root} has no such samples of step {self.steps}.")
        return archives

    def _of_the_set(self, archives: list[Path], folder: RunFolder) -> list[Path]:
        assert self.set_name is not None
        if self.kind == "eval":
            known = sorted(set(map(set_of, archives)) - {""})
            archives = [archive for archive in archives if set_of(archive) == self.set_name]
        else:
            known = list(folder.read_config().data.sets)
        if self.set_name not in known:
            hint = did_you_mean(self.set_name, known)
            raise InputError(f"--set: {folder.root} has no such samples of {self.set_name}.{hint}")
        return archives

    def passes(self, stored: StoredSample) -> bool:
        if self.set_name not in (None, stored.set_name) or self.row not in (None, stored.group.row):
            return False
        if self.min_reward is not None or self.max_reward is not None:
            least, most = self._rewards
            reward = stored.sample.reward
            if reward is None or not least <= reward <= most:
                return False
        if self.contains is None and self.prompt_contains is None:
            return True
        parts = conversation(stored)
        prompts = [part.text for part in parts if part.by == "prompt"]
        others = [part.text for part in parts if part.by != "prompt"]
        return _holds(prompts, self.prompt_contains) and _holds(others, self.contains)


def _holds(texts: list[str], wanted: str | None) -> bool:
    return wanted is None or any(wanted in text for text in texts)


def chosen_groups(folder: RunFolder, wanted: Filter, whole: bool) -> Iterator[list[StoredSample]]:
    """Each group's samples that pass or, if `whole`, all the samples of a group that has one."""
    for group in read_groups(wanted.archives(folder)):
        passed = list(filter(wanted.passes, group))
        if passed:
            yield group if whole else passed


def print_samples(folder: RunFolder, wanted: Filter, whole_groups: bool, for_reading: bool) -> None:
    is_empty = True
    for group in chosen_groups(folder, wanted, whole_groups):
        is_empty = False
        shown_prompt = None
        for stored in group:
            if not for_reading:
                print("\n".join(map(json.dumps, stored.lines())))
                continue
            print(as_text(stored, shown_prompt))
            first = conversation(stored)[0]
            if whole_groups and first.by == "prompt":
                shown_prompt = first
    if is_empty:
        print(f"{folder.root} has no such samples.", file=sys.stderr)
