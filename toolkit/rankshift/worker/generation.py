"""Samples' way through a rank's engine, and on to their tools, their rewards or the hub."""

import time
from collections.abc import Callable, Iterable
from statistics import median_low

from rankshift.chat.tokenizer import Tokenizer
from rankshift.comm.mail import Parcel, Report
from rankshift.config import Config
from rankshift.engines.engine import Key, Request, RequestSlot, RolloutEngine, Work
from rankshift.episodes.group_state import Episode, Stage, Strand
from rankshift.episodes.runner import Helpers
from rankshift.schedule.messages import Generated, GroupId, Part


class Rollouts:
    def __init__(
        self,
        rank: int,
        config: Config,
        tokenizer: Tokenizer,
        engine: RolloutEngine,
        helpers: Helpers,
        send: Callable[[Report], None],
    ) -> None:
        self.engine, self.helpers = engine, helpers
        self._rank, self._config, self._tokenizer, self._send = rank, config, tokenizer, send
        self._episodes: dict[Key, Episode] = {}
        """By each of their requests."""
        self._left: dict[Episode, list[int]] = {}
        """The samples that have left the engine since the last report."""
        self._unreported_s = self._reading_s = self._read_tokens = self._context = 0.0

    def warm_up(self, burst: int) -> list[dict[str, float]]:
        """Decode a few throwaway tokens, and return what a small and a large decode step cost.

        A run may only ever decode batches of one size. These two let the simulator tell a step's
        fixed cost from a row's.
        """
        rollout, probes = self._config.rollout, []
        large = min(rollout.max_groups, rollout.prompts_per_step) * rollout.samples_per_prompt
        tokens = min(max(6, 1 + 3 * burst), self._tokenizer.context - 1)
        for size in (large, 2):
            self.engine.add(Request(GroupId(0, 0), [0], list(range(size)), tokens))
            steps = []
            while self.engine.is_busy:
                began, work = time.perf_counter(), self.engine.step().work
                if count := work.decode_steps * bool(work.decode_rows):
                    steps.append(((time.perf_counter() - began) / count, work.decode_rows / count))
            if steps:
                probes.append(dict(zip(("seconds", "rows"), median_low(steps), strict=True)))
        return probes

    def start(self, episodes: Iterable[Episode], version: int) -> None:
        began = time.perf_counter()
        for episode in episodes:
            if self._config.tools.environment and episode.home is None:
                episode.home = self._rank
                self._send(Parcel(Generated(self._rank, 0.0, paused=(episode.part,)), []))
                self.helpers.open(episode, version)
                continue
            if not episode.prompt_ids:
                episode.prompt_ids = self._tokenizer.encode(episode.entry.prompt, episode.entry.row)
                room = self._tokenizer.context - len(episode.prompt_ids)
                episode.max_new_tokens = min(episode.max_new_tokens, room)
            for request in episode.requests():
                self._episodes[request.group] = episode
                self.engine.add(request)
        self._unreported_s += time.perf_counter() - began

    def step(self) -> Work:
        began, (finished, work) = time.perf_counter(), self.engine.step()
        if work.prompt_tokens:
            self._reading_s += time.perf_counter() - began
            self._read_tokens += work.prompt_tokens
        elif work.decode_steps:
            self._context = work.context_tokens / work.decode_steps
        for seat, sample in finished.items():
            episode, strand = self._leave(seat)
            strand.sample.go_on_with(sample)
            strand.turns, strand.stream, tools = strand.turns + 1, None, self.helpers.tools
            strand.stage = Stage.CALLING if tools and tools.read(episode, strand) else Stage.DONE
        self._unreported_s += time.perf_counter() - began
        if finished:
            self._report()
        return work

    def hand_back(self) -> None:
        """Send every unfinished sample to the hub, for another rank to go on with."""
        if not self.engine.is_busy:
            return
        for seat, (sample, stream) in self.engine.take_back().items():
            _, strand = self._leave(seat)
            strand.sample.go_on_with(sample)
            strand.stream = stream
            if tokens := len(strand.sample.ids):
                strand.counts.update(handed_back=1, handed_back_tokens=tokens)
        self._report(is_due=True)

    def _leave(self, seat: RequestSlot) -> tuple[Episode, Strand]:
        key, place = seat
        episode, number = self._episodes[key], key[1 + place]
        self._left.setdefault(episode, []).append(number)
        return episode, episode.strands[number]

    def _report(self, is_due: bool = False) -> None:
        """Tell the coordinator of the samples that have left, if that is worth a message."""
        left = self._left
        if in_step := self._config.repeats_rollout:
            # For the same bits a group's next turn is one batch, and so waits for all of this one.
            left = {episode: left[episode] for episode in left if not episode.at(Stage.SAMPLING)}
        is_due |= any(
            episode.at(Stage.CALLING) or not episode.at(Stage.SAMPLING) for episode in left
        )
        if not is_due and 4 * sum(map(len, left.values())) < self._config.rollout.max_sequences:
            return
        self._left = {episode: own for episode, own in self._left.items() if episode not in left}
        ended, calling, back = list[Part](), list[Episode](), list[Episode]()
        for episode, own in left.items():
            if done := tuple(n for n in episode.at(Stage.DONE) if n in own):
                ended.append(Part(episode.group, done))
            if numbers := episode.at(Stage.CALLING):
                calling += map(episode.split_off, [numbers] if in_step else zip(numbers))
            if numbers := [n for n in episode.at(Stage.SAMPLING) if n in own]:
                back.append(episode.split_off(numbers))
        over = [episode for episode in left if not episode.at(Stage.SAMPLING)]
        gone = set(over)
        self._episodes = {key: each for key, each in self._episodes.items() if each not in gone}
        reread_s = self._context * self._reading_s / (self._read_tokens or 1) * self.engine.is_busy
        parts = tuple(ended), tuple(e.part for e in calling), tuple(e.part for e in back)
        event, self._unreported_s = Generated(self._rank, self._unreported_s, *parts, reread_s), 0.0
        # A group that is all here is scored here. The hub puts the others together.
        back += [episode for episode in over if episode.strands and not episode.is_complete]
        away = [episode for episode in calling if episode.home not in (None, self._rank)]
        self._send(Parcel(event, back, tuple(away)))
        for episode in (episode for episode in calling if episode not in away):
            self.helpers.answer(episode)
        for episode in (episode for episode in over if episode.is_complete):
            self.helpers.score(episode)
