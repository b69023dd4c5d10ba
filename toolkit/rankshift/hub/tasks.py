"""Says which task has which place in a run. That needs no state, so a resume restores none."""

from functools import lru_cache
from typing import Protocol

from rankshift.config import Config
from rankshift.data.dataset import Dataset
from rankshift.data.store import Entry, Shuffle
from rankshift.samples.task import (
    AGENT,
    ENVIRONMENT,
    ONE_TURN,
    REPLAY,
    SUPERVISED,
    TOOL_USE,
    SamplingParams,
    Task,
    sample_seeds,
)
from rankshift.storage import archives
from rankshift.storage.run_folder import RunFolder


class Tasks(Protocol):
    def at(self, step: int, position: int, draw: int) -> Task:
        """`draw` is how many flat groups have given this place up."""


class TrainingTasks:
    def __init__(self, config: Config, data: Dataset, data_offset: int) -> None:
        """`data_offset` is added to a place in the run to give its place in the data."""
        self._config = config
        self._data = data
        self._data_offset = data_offset
        self._shuffle = Shuffle(len(data), config.seed, config.data.shuffle)

    def at(self, step: int, position: int, draw: int) -> Task:
        config = self._config
        rows = len(self._data)
        place = (step, position, draw) if draw else (step, position)
        index = self._shuffle[self._first_place(step) + position]
        if draw:
            # Any other row, by a number that no sample has as its seed.
            (number,) = sample_seeds(config.seed, (*place, 0), 1)
            index += 1 + number % max(1, rows - 1)
        entry = self._data[index % rows]
        return _task(config, entry, step, position, place, self.epoch(step), is_held_out=False)

    def epoch(self, step: int) -> float:
        """The passes over the data before this step."""
        return max(0, self._first_place(step)) / len(self._data)

    def _first_place(self, step: int) -> int:
        return step * self._config.rollout.prompts_per_step + self._data_offset


class HeldOutTasks:
    """Its `step` is the version that is evaluated."""

    def __init__(self, view: Config, data: Dataset, training: TrainingTasks) -> None:
        """`view` is the config as this set sees it."""
        self._view = view
        self._data = data
        self._training = training

    def at(self, step: int, position: int, draw: int) -> Task:
        # Every version meets the same seeds, so that a change in its score is not luck.
        place = (position,)
        epoch = self._training.epoch(step)
        entry = self._data[position]
        return _task(self._view, entry, step, position, place, epoch, is_held_out=True)


class ReplayTasks:
    def __init__(self, source: RunFolder, ranks: int) -> None:
        self._list_groups = lru_cache(2)(lambda step: archives.list_groups(source.archive(step)))
        self._ranks = ranks

    def at(self, step: int, position: int, draw: int) -> Task:
        listed = self._list_groups(step)
        stored = listed[position]
        # One rank reads each file. They are spread over the job, from its last rank down.
        files = sorted({each.file for each in listed})
        home = self._ranks - 1 - files.index(stored.file) * self._ranks // len(files)
        return Task(REPLAY, step, position, stored.row, list(range(stored.samples)), home=home)


def _task(
    config: Config,
    entry: Entry,
    step: int,
    position: int,
    place: tuple[int, ...],
    epoch: float,
    is_held_out: bool,
) -> Task:
    """The samples' seeds follow from `place`."""
    rollout = config.rollout
    params = SamplingParams(
        temperature=rollout.temperature,
        top_p=rollout.top_p or 1.0,
        top_k=rollout.top_k or 0,
        max_tokens=entry.max_new_tokens or rollout.max_new_tokens,
    )
    return Task(
        episode=_episode(config),
        step=step,
        position=position,
        row_number=entry.number,
        seeds=sample_seeds(config.seed, place, rollout.samples_per_prompt),
        row=entry.row,
        prompt=entry.prompt,
        prompt_column=config.data.prompt_column,
        completion_column=config.data.completion_column,
        params=params,
        max_turns=config.tools.max_turns,
        max_turn_tokens=config.tools.max_turn_tokens,
        is_held_out=is_held_out,
        progress={"global_step": step, "max_steps": config.steps, "epoch": epoch},
    )


def _episode(config: Config) -> str:
    if config.is_supervised:
        return SUPERVISED
    if config.rollout.episode:
        return config.rollout.episode
    if config.tools.environment:
        return ENVIRONMENT
    if config.agent.is_given:
        return AGENT
    return TOOL_USE if config.tools.functions else ONE_TURN
