"""The scorer that runs the reward functions, in helper processes and with a time limit."""

from collections.abc import Callable

from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.samples.group import Group
from rankshift.samples.sample import Sample
from rankshift.scoring.arguments import reward_arguments
from rankshift.storage.code import Code
from rankshift.usercode.helper import HelperPool, Service


def reward_service(config: Config) -> Service:
    entries = {name: reward.model_dump() for name, reward in config.reward_functions.items()}
    for entry in entries.values():
        if entry["function"] in ("length", "overlong"):
            entry["args"].setdefault("limit", config.rollout.max_new_tokens)
    names = ", ".join(entry["function"] for entry in entries.values())
    return Service("rankshift.scoring.functions:Rewards", entries, names)


class RewardFunctions:
    """Safe to call from several threads."""

    def __init__(self, config: Config, code: Code, on_timeout: Callable[[], object]) -> None:
        self._weights = {name: each.weight for name, each in config.reward_functions.items()}
        self._timeout_s = config.scoring.timeout_seconds
        self._same_bits = config.repeats_rollout
        self.helpers = HelperPool(reward_service(config), code, on_timeout)

    def wants_snapshots(self) -> bool:
        """Whether a function takes TRL's keyword `environments`."""
        return self.helpers.ask("asks_for", "environments", seed=0, timeout_s=self._timeout_s)

    def __call__(self, group: Group) -> None:
        """No function sees a sample that is lost."""
        for sample in group.samples:
            sample.scores = dict.fromkeys(self._weights) | sample.scores
        numbers = [number for number, sample in enumerate(group.samples) if not sample.lost]
        if not (numbers and self._weights):
            return
        try:
            self._score(group, numbers)
        except TimeoutError as error:
            if self._same_bits:
                raise JobError(
                    f"{error}. A reproducible run cannot leave a score to the clock: "
                    "raise scoring.timeout_seconds."
                ) from None
            for number in numbers:
                self._score_alone(group, number)

    def close(self) -> None:
        self.helpers.close()

    def _score_alone(self, group: Group, number: int) -> None:
        try:
            self._score(group, [number])
        except TimeoutError as error:
            group.samples[number].lose(f"its rewards timed out: {error}.")
            group.samples[number].counts["timeouts"] = 1

    def _score(self, group: Group, numbers: list[int]) -> None:
        task = group.task
        assert task
        samples = [group.samples[number] for number in numbers]
        by_reward, logged = self.helpers.ask(
            "score",
            reward_arguments(task, samples),
            task.progress,
            seed=task.seeds[numbers[0]],
            timeout_s=self._timeout_s,
        )
        for sample, scores in zip(samples, zip(*by_reward, strict=True), strict=True):
            self._add(sample, dict(zip(self._weights, scores, strict=True)))
        for name, values in logged.items():
            group.logged.setdefault(name, []).extend(values)

    def _add(self, sample: Sample, scores: dict[str, float | None]) -> None:
        sample.scores |= scores
        terms = [self._weights[name] * each for name, each in scores.items() if each is not None]
        if terms:
            sample.reward = sum(terms) + (sample.reward or 0.0)
