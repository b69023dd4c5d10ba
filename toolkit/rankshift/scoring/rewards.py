"""Scores groups in helper processes, with a time limit."""

from collections.abc import Callable
from typing import Any

from rankshift.chat.turn import Turn
from rankshift.config import Config
from rankshift.data.prompts import Message, Prompt
from rankshift.data.rows import find_column
from rankshift.data.store import Entry
from rankshift.errors import JobError
from rankshift.samples import TOOL_MASK, Sample
from rankshift.scoring.keywords import ON_REQUEST, Arguments
from rankshift.scoring.scores import Scores
from rankshift.storage.code import Code
from rankshift.usercode.helper import HelperPool, Service


def reward_service(config: Config) -> Service:
    entries = {name: reward.model_dump() for name, reward in config.reward_functions.items()}
    for entry in entries.values():
        if entry["function"] in ("length", "overlong"):
            entry["args"].setdefault("limit", config.rollout.max_new_tokens)
    names = ", ".join(entry["function"] for entry in entries.values())
    return Service("rankshift.scoring.functions:Rewards", entries, names)


def reward_arguments(
    entry: Entry,
    prompt_column: str,
    samples: list[Sample],
    chats: list[list[Message]] | None = None,
    environments: list[tuple[Prompt, Any]] | None = None,
    turns: list[list[Turn]] | None = None,
) -> Arguments:
    """TRL's keywords. A completion has the form of its prompt, but with tools it is a chat.

    `environments` has each sample's own prompt, and what is left of its environment. `turns` has
    what each sample's model has said. A check before step 0 has none of the two.
    """
    own = find_column(prompt_column, entry.row)
    columns = {
        ON_REQUEST * (name == own) + name: [value] * len(samples)
        for name, value in entry.row.items()
    }
    texts = [sample.text for sample in samples]
    turns = turns or [[Turn(text, answer=text)] for text in texts]
    replies = [[{"role": "assistant", "content": text}] for text in texts]
    prompts = [prompt for prompt, _ in environments or ()] or [entry.prompt] * len(samples)
    if environments:
        columns[ON_REQUEST + "environments"] = [left for _, left in environments]
    return columns | {
        "prompts": prompts,
        "completions": chats or (texts if isinstance(entry.prompt, str) else replies),
        "completion_ids": [sample.ids for sample in samples],
        ON_REQUEST + TOOL_MASK: [sample.tool_mask for sample in samples],
        ON_REQUEST + "completion_thinking": [said[-1].thinking for said in turns],
        ON_REQUEST + "completion_answer": [said[-1].answer for said in turns],
        ON_REQUEST + "completion_turns": turns,
        ON_REQUEST + "solution_str": texts,
        ON_REQUEST + "as messages": list(zip(map(as_chat, prompts), chats or replies, strict=True)),
    }


def as_chat(prompt: Prompt) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


class Scorer:
    """Safe to call from several threads."""

    def __init__(self, config: Config, code: Code, on_failure: Callable[[], object]) -> None:
        self._config, self._rewards = config, config.reward_functions
        self.helpers = HelperPool(reward_service(config), code, on_failure)

    @property
    def wants_environments(self) -> bool:
        timeout_s = self._config.scoring.timeout_seconds
        return self.helpers.ask("asks_for", "environments", seed=0, timeout_s=timeout_s)

    def score(self, arguments: Arguments, seeds: list[int], state: dict[str, Any]) -> Scores:
        """`state` has the attributes of TRL's `trainer_state`."""
        if not (seeds and self._rewards):
            return Scores([None] * len(seeds), {name: [] for name in self._rewards})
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
            except TimeoutError as error:
                scores.extend(Scores([None], {name: [None] for name in self._rewards}, timeouts=1))
                scores.lose(number, f"its rewards timed out: {error}.")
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
