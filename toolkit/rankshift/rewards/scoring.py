"""Scores groups in helper processes, with a time limit."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rankshift.config import Config
from rankshift.data.prompts import Message, Prompt
from rankshift.data.rows import find_column
from rankshift.data.store import Entry
from rankshift.errors import JobError
from rankshift.rewards.keywords import ON_REQUEST, Arguments
from rankshift.samples import Sample
from rankshift.storage.code import Code
from rankshift.usercode.helper import HelperPool, Service


@dataclass
class Scores:
    """Lists have an entry for each sample."""

    rewards: list[float | None] = field(default_factory=list)
    by_name: dict[str, list[float | None]] = field(default_factory=dict)
    """Each function's own scores, without its weight."""
    logged: dict[str, list[float]] = field(default_factory=dict)
    timeouts: int = 0

    def extend(self, other: "Scores") -> None:
        self.rewards += other.rewards
        self.timeouts += other.timeouts
        for name, scores in other.by_name.items():
            self.by_name.setdefault(name, []).extend(scores)
        for name, values in other.logged.items():
            self.logged.setdefault(name, []).extend(values)


def reward_service(config: Config) -> Service:
    entries = {name: reward.model_dump() for name, reward in config.named_rewards.items()}
    for entry in entries.values():
        if entry["function"] in ("length", "overlong"):
            entry["args"].setdefault("limit", config.rollout.max_new_tokens)
    names = ", ".join(entry["function"] for entry in entries.values())
    return Service("rankshift.rewards.functions:Rewards", entries, names)


def reward_arguments(
    entry: Entry,
    prompt_column: str,
    samples: list[Sample],
    chats: list[list[Message]] | None = None,
) -> Arguments:
    """TRL's keywords. A completion has the form of its prompt, but with tools it is a chat."""
    own = find_column(prompt_column, entry.row)
    columns = {
        ON_REQUEST * (name == own) + name: [value] * len(samples)
        for name, value in entry.row.items()
    }
    texts = [sample.text for sample in samples]
    replies = [[{"role": "assistant", "content": text}] for text in texts]
    return columns | {
        "prompts": [entry.prompt] * len(samples),
        "completions": chats or (texts if isinstance(entry.prompt, str) else replies),
        "completion_ids": [sample.ids for sample in samples],
        ON_REQUEST + "solution_str": texts,
        ON_REQUEST + "as messages": [(as_chat(entry.prompt), each) for each in chats or replies],
    }


def as_chat(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


class Scorer:
    """Safe to call from several threads."""

    def __init__(self, config: Config, code: Code, on_failure: Callable[[], object]) -> None:
        self._config, self._rewards = config, config.named_rewards
        self.helpers = HelperPool(reward_service(config), code, on_failure)

    def score(self, arguments: Arguments, seeds: list[int], state: dict[str, Any]) -> Scores:
        """`state` has the attributes of TRL's `trainer_state`."""
        try:
            return self._call(arguments, seeds[0], state)
        except TimeoutError as error:
            if self._config.repeats_rollout:
                raise JobError(
                    f"{error}. A reproducible run cannot leave a score to the clock: "
                    "raise scoring.timeout_seconds."
                ) from None
        scores = Scores()
        for number, seed in enumerate(seeds):
            try:
                alone = {key: [values[number]] for key, values in arguments.items()}
                scores.extend(self._call(alone, seed, state))
            except TimeoutError:
                scores.extend(Scores([None], {name: [None] for name in self._rewards}, timeouts=1))
        return scores

    def close(self) -> None:
        self.helpers.close()

    def _call(self, arguments: Arguments, seed: int, state: dict[str, Any]) -> Scores:
        timeout_s = self._config.scoring.timeout_seconds
        by_reward, logged = self.helpers.ask(
            "score", arguments, state, seed=seed, timeout_s=timeout_s
        )
        weights = [reward.weight for reward in self._rewards.values()]
        weighted = (
            [w * score for w, score in zip(weights, scores, strict=True) if score is not None]
            for scores in zip(*by_reward, strict=True)
        )
        totals = [sum(terms) if terms else None for terms in weighted]
        return Scores(totals, dict(zip(self._rewards, by_reward, strict=True)), logged)
