"""Says which task has which place in a run. That needs no state, so a resume restores none."""

import zlib
from functools import lru_cache
from typing import Protocol

from rankshift.config import Config
from rankshift.data.dataset import Dataset
from rankshift.data.mixture import Mixture
from rankshift.data.store import Entry, Shuffle
from rankshift.episodes.kinds import kind_of
from rankshift.samples.task import REPLAY, SamplingParams, Task, sample_seeds
from rankshift.storage import archives
from rankshift.storage.run_folder import RunFolder


class Tasks(Protocol):
    def at(self, step: int, position: int, draw: int) -> Task:
        """`draw` is how many flat groups have given this place up."""


class TrainingTasks:
    """Each set has an endless order of its own rows, and the mixture gives it its places."""

    def __init__(self, config: Config, data: dict[str, Dataset], offsets: dict[str, int]) -> None:
        """A set's offset is added to its count in this run to give its place in its order."""
        self._seed = config.seed
        self._views = config.training_sets
        self._data = data
        self._offsets = offsets
        self.mixture = Mixture(config.set_weights, config.rollout.prompts_per_step)
        self._places = lru_cache(64)(self.mixture.places)
        self._shuffles = {}
        for name, view in self._views.items():
            # Sets of equal size, such as translations of one another, must not go in step.
            seed = config.seed + 2**64 * zlib.crc32(name.encode())
            self._shuffles[name] = Shuffle(len(data[name]), seed, view.data.shuffle)

    def at(self, step: int, position: int, draw: int) -> Task:
        name, count = self._places(step)[position]
        rows = len(self._data[name])
        place = (step, position, draw) if draw else (step, position)
        index = self._shuffles[name][count + self._offsets.get(name, 0)]
        if draw:
            # Any other row of the same set, by a number that no sample has as its seed.
            (number,) = sample_seeds(self._seed, (*place, 0), 1)
            index += 1 + number % max(1, rows - 1)
        entry = self._data[name][index % rows]
        view = self._views[name]
        return _task(view, name, entry, step, position, place, self.epoch(step), is_held_out=False)

    def epoch(self, step: int, name: str | None = None) -> float:
        """The passes before this step over one set, or else over the rows of all."""
        names = list(self._data) if name is None else [name]
        before = self.mixture.before(step)
        taken = sum(max(0, before[each] + self._offsets.get(each, 0)) for each in names)
        return taken / max(1, sum(len(self._data[each]) for each in names))


class HeldOutTasks:
    """Its `step` is the version that is evaluated."""

    def __init__(self, name: str, view: Config, data: Dataset, training: TrainingTasks) -> None:
        """`view` is the config as this set sees it."""
        self._name = name
        self._view = view
        self._data = data
        self._training = training

    def at(self, step: int, position: int, draw: int) -> Task:
        # Every version meets the same seeds, so that a change in its score is not luck.
        place = (position,)
        epoch = self._training.epoch(step)
        entry = self._data[position]
        return _task(self._view, self._name, entry, step, position, place, epoch, is_held_out=True)


class ReplayTasks:
    def __init__(self, source: RunFolder, ranks: int) -> None:
        self._source = source
        self._ranks = ranks
        self._tasks_of = lru_cache(2)(self._list_tasks)

    def at(self, step: int, position: int, draw: int) -> Task:
        return self._tasks_of(step)[position]

    def _list_tasks(self, step: int) -> list[Task]:
        listed = archives.list_groups(self._source.archive(step))
        # One rank reads each file. They are spread over the job, from its last rank down.
        files = sorted({each.file for each in listed})
        homes = {
            file: self._ranks - 1 - number * self._ranks // len(files)
            for number, file in enumerate(files)
        }
        tasks = []
        for position, (stored, file) in enumerate(listed):
            place = (step, position, stored.row)
            seeds = list(range(stored.samples))
            tasks.append(Task(REPLAY, *place, seeds, set_name=stored.set_name, home=homes[file]))
        return tasks


def _task(
    config: Config,
    set_name: str,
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
        episode=kind_of(config),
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
        set_name=set_name,
        is_held_out=is_held_out,
        progress={"global_step": step, "max_steps": config.steps, "epoch": epoch},
    )
