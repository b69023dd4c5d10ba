"""Gives each group its row and its seeds, and keeps samples while they are between two ranks."""

from rankshift.config import Config
from rankshift.data.store import Shuffle
from rankshift.engines.engine import SamplingParams, sample_seeds
from rankshift.episodes.group_state import Episode, Strand
from rankshift.hub.start import Inputs
from rankshift.schedule.messages import GroupId, Kind, Part


class Feed:
    def __init__(self, config: Config, inputs: Inputs, data_offset: int) -> None:
        assert inputs.data
        self._data_offset = data_offset
        self._config, self._data, self._held_out = config, inputs.data, inputs.eval_data
        self._order = Shuffle(len(inputs.data), config.seed, config.data.shuffle)
        self._views = list(config.eval_sets.values())
        self._kept: dict[GroupId, Episode] = {}

    def put_back(self, episode: Episode) -> Episode | None:
        """Returns the whole group, if that is now ready to be scored."""
        kept = self._kept.setdefault(episode.group, episode)
        kept.strands |= episode.strands
        return self._kept.pop(episode.group) if kept.is_complete else None

    def take(self, part: Part, version: int) -> Episode:
        if not (kept := self._kept.get(part.group)):
            return self._begin(part.group, version)
        episode = kept.split_off(part.samples)
        if not kept.strands:
            del self._kept[part.group]
        return episode

    def _begin(self, group: GroupId, version: int) -> Episode:
        config, per_step = self._config, self._config.rollout.prompts_per_step
        if group.kind is Kind.EVALUATION:
            config = self._views[group.source]
            # Every version meets the same seeds, so that a change in its score is not luck.
            step, entry = version, self._held_out[group.source][group.position]
            place: tuple[int, ...] = (group.position,)
        else:
            step, place = group.step, (*group[:2], group.draw) if group.draw else group[:2]
            row = self._order[step * per_step + self._data_offset + group.position]
            if group.draw:
                row += 1 + sample_seeds(config.seed, (*place, 0), 1)[0] % max(
                    1, len(self._data) - 1
                )
            entry = self._data[row % len(self._data)]
        rollout = config.rollout
        seeds = sample_seeds(config.seed, place, rollout.samples_per_prompt)
        epoch = max(0, step * per_step + self._data_offset) / len(self._data)
        return Episode(
            group,
            entry,
            len(seeds),
            dict(enumerate(map(Strand, seeds))),
            {"global_step": step, "max_steps": config.steps, "epoch": epoch},
            max_new_tokens=entry.max_new_tokens or rollout.max_new_tokens,
            params=SamplingParams.of(rollout),
            max_turn_tokens=config.tools.max_turn_tokens,
            prompt_column=config.data.prompt_column,
        )
