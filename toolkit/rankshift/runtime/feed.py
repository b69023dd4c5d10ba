"""Gives each group its row and its seeds. Only the coordinator's thread reads the data."""

from rankshift.config import Config
from rankshift.data.store import Order
from rankshift.rollout.engine import sample_seeds
from rankshift.rollout.episode import Episode
from rankshift.runtime.start import Inputs
from rankshift.schedule.messages import GroupId, Kind


class Feed:
    def __init__(self, config: Config, inputs: Inputs) -> None:
        self._config, self._inputs = config, inputs
        self._order = Order(len(inputs.data), config.seed, config.data.shuffle)
        self._between_turns: dict[GroupId, Episode] = {}

    def put_back(self, episode: Episode) -> None:
        self._between_turns[episode.group] = episode

    def take(self, group: GroupId, version: int) -> Episode:
        if group in self._between_turns:
            return self._between_turns.pop(group)
        config, data, held_out = self._config, self._inputs.data, self._inputs.eval_data
        per_step = config.rollout.prompts_per_step
        if group.kind is Kind.EVALUATION:
            assert held_out
            # Every version meets the same seeds, so that a change in its score is not luck.
            step, entry = version, held_out[group.position]
            seeds = sample_seeds(config.seed, (group.position,), config.eval.samples_per_prompt)
        else:
            step, entry = group.step, data[self._order[group.step * per_step + group.position]]
            seeds = sample_seeds(
                config.seed, (step, group.position), config.rollout.samples_per_prompt
            )
        epoch = step * per_step / len(data)
        progress = {"global_step": step, "max_steps": config.steps, "epoch": epoch}
        return Episode(group, entry, seeds, progress)
