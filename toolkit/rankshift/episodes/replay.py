"""Stands in for every sampler, with the groups that another run has stored."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from rankshift.algorithm.presets import Algorithm
from rankshift.comm.mail import Delivery, Report
from rankshift.config import Config
from rankshift.hub.metrics import GroupFacts
from rankshift.schedule.messages import Generate, Generated
from rankshift.scoring.scores import Scores
from rankshift.storage.code import Code
from rankshift.storage.run_folder import RunFolder
from rankshift.storage.trajectories import read_archive


class Replay:
    def __init__(self, config: Config, code: Code) -> None:
        self._algorithm, folder = (
            Algorithm.of(config, code),
            RunFolder(config.rollout.replay_from or ""),
        )
        self._groups_of = lru_cache(2)(lambda step: read_archive(folder.archive(step)))

    def answer(self, rank: int, command: Generate) -> Iterator[Report]:
        yield Generated(rank, 0.0, command.parts)
        for name, _ in command.parts:
            group = self._groups_of(name.step)[name.position]
            facts = GroupFacts(Scores([sample.reward for sample in group.samples]), Counter(), 0.0)
            yield Delivery.of(name, group, self._algorithm, facts)
