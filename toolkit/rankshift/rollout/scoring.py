"""Scores groups in helper processes, with a time limit."""

from dataclasses import dataclass
from queue import Empty, LifoQueue
from typing import Any

from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.rollout.frozen import Code
from rankshift.rollout.helper import Helper
from rankshift.storage.prompts import Row
from rankshift.storage.trajectories import Sample

KEYWORDS = ("prompts", "completions", "completion_ids")


@dataclass(frozen=True)
class Scores:
    rewards: list[float | None]
    timeouts: int


def reward_arguments(row: Row, prompt_column: str, samples: list[Sample]) -> dict[str, list[Any]]:
    """TRL's keywords. A completion has the form of its prompt: text, or a list of messages."""
    prompt = row[prompt_column]
    columns = {name: [value] * len(samples) for name, value in row.items() if name != prompt_column}
    return columns | {
        "prompts": [prompt] * len(samples),
        "completions": [
            sample.text
            if isinstance(prompt, str)
            else [{"role": "assistant", "content": sample.text}]
            for sample in samples
        ],
        "completion_ids": [sample.ids for sample in samples],
    }


class Scorer:
    """Safe to call from several threads. It keeps as many helpers as have been needed at once."""

    def __init__(self, config: Config, code: Code) -> None:
        self._config, self._code = config, code
        self._busy: set[Helper] = set()
        self.is_closed = False
        self._idle: LifoQueue[Helper] = LifoQueue()
        self._idle.put(Helper(config.rewards, code))

    def score(self, arguments: dict[str, list[Any]], seeds: list[int]) -> Scores:
        try:
            return Scores(self._call(arguments, seeds[0]), timeouts=0)
        except TimeoutError as error:
            if self._config.reproducible:
                raise JobError(
                    f"{error}. A reproducible run cannot leave a score to the clock: "
                    "raise scoring.timeout_seconds."
                ) from None
        rewards: list[float | None] = []
        timeouts = 0
        for number, seed in enumerate(seeds):
            try:
                rewards += self._call({k: [v[number]] for k, v in arguments.items()}, seed)
            except TimeoutError:
                rewards.append(None)
                timeouts += 1
        return Scores(rewards, timeouts)

    def close(self) -> None:
        """Calls that are under way fail."""
        self.is_closed = True
        for helper in list(self._busy):
            helper.kill()
        while not self._idle.empty():
            self._idle.get().close()

    def _call(self, arguments: dict[str, list[Any]], seed: int) -> list[float | None]:
        try:
            helper = self._idle.get_nowait()
        except Empty:
            helper = Helper(self._config.rewards, self._code)
        self._busy.add(helper)
        try:
            if self.is_closed:
                raise JobError("scoring has ended.")
            by_reward = helper.score(arguments, seed, self._config.scoring.timeout_seconds)
        except BaseException:
            helper.close()
            raise
        finally:
            self._busy.discard(helper)
        self._idle.put(helper)
        given = [[s for s in scores if s is not None] for scores in zip(*by_reward, strict=True)]
        return [sum(scores) if scores else None for scores in given]
