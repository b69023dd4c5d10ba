"""Finds, before step 0, the rows that a built-in reward could never score."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rankshift.config import Config
from rankshift.data.rows import find_column
from rankshift.data.store import Entry
from rankshift.errors import InputError
from rankshift.scoring.arguments import example_arguments
from rankshift.scoring.builtin import scorer_for
from rankshift.scoring.functions import Reward
from rankshift.scoring.numbers import reference
from rankshift.scoring.unit_tests import tests_of


def doubter(config: Config) -> Callable[[Entry], str | None]:
    """Return a function that says why a built-in reward cannot score a row, or else gives None."""
    rewards = []
    testers = []
    remapped = set()
    for name, settings in config.reward_functions.items():
        if settings.function == "gsm8k":
            rewards.append(Reward(name, settings.model_dump(), {}))
        if settings.function == "unit_tests":
            testers.append(Reward(name, settings.model_dump(), {}))
        if settings.columns:
            remapped.add(name)
    goes_by_source = "by_data_source" in config.named_rewards

    def answer_of(entry: Entry, reward: Reward) -> Any:
        # Filling a reward's keywords costs as much as reading the row.
        if "answer" in entry.row and reward.name not in remapped:
            return entry.row["answer"]
        given = example_arguments(entry, config)
        return reward.keywords.calls(given)[0]["answer"][0]

    def doubt(entry: Entry) -> str | None:
        if goes_by_source:
            column = find_column("data_source", entry.row)
            if not column:
                raise InputError("rewards is required, since the row has no data_source to go by.")
            scorer_for(entry.row[column])
        for reward in rewards:
            # A row may lack the column, and leave its score to another reward.
            with suppress(InputError, KeyError):
                answer = answer_of(entry, reward)
                if answer is not None and reference(answer) is None:
                    return f"gsm8k cannot score it, since {str(answer)[-40:]!r} is not one number"
        for reward in testers:
            try:
                with suppress(InputError, KeyError):
                    (call,) = reward.keywords.calls(example_arguments(entry, config))
                    tests_of(call["tests"], call.get("entry_point"), call.get("test_setup_code"))
            except ValueError as error:
                return f"unit_tests cannot score it, since {error}"
        return None

    return doubt
