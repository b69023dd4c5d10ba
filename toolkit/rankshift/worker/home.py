"""A rank as the home of groups: it runs their episodes and their scorers, and keeps them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial

from rankshift.algorithm.presets import Algorithm
from rankshift.chat.format import ChatFormat
from rankshift.comm.failure import Failures
from rankshift.comm.mail import WorkerMail
from rankshift.comm.messages import Left
from rankshift.comm.node_store import NodeStore
from rankshift.comm.world import World
from rankshift.config import Config
from rankshift.config.views import TASK_KEYS, build_for_sets
from rankshift.episodes.kinds import make_episode
from rankshift.episodes.runner import EpisodeRunner
from rankshift.episodes.sampler import Episode
from rankshift.schedule.messages import Tick
from rankshift.scoring.pipeline import ScoringPipeline
from rankshift.scoring.rewards import RewardFunctions
from rankshift.scoring.scorer import Scorer
from rankshift.scoring.text import Texts
from rankshift.storage.code import Code
from rankshift.train.cut import Cut
from rankshift.worker.server import Server


class Home:
    """Its work goes on in threads of its own, whichever role the worker has."""

    def __init__(
        self,
        config: Config,
        code: Code,
        formats: Mapping[str, ChatFormat],
        on_device: Mapping[str, Sequence[Scorer]],
        cut: Cut,
        world: World,
        mail: WorkerMail,
        store: NodeStore,
        failures: Failures,
    ) -> None:
        """`formats` and `on_device` have each set's, by the keys of `config.views`."""
        self._mail = mail
        self._processes = ExitStack()
        self._is_stopped = False
        # Time-outs can follow one another for long, and this shows the hub that it is no stall.
        on_timeout = partial(mail.send, Tick())
        on_cpu: dict[str, list[Scorer]] = {
            key: [Texts(each.tokenizer)] for key, each in formats.items()
        }

        def start_rewards(_: str, view: Config) -> RewardFunctions:
            return self._processes.enter_context(closing(RewardFunctions(view, code, on_timeout)))

        rewards = {}
        if not config.rollout.replay_from:
            rewards = build_for_sets(config, TASK_KEYS, start_rewards)
        for key, functions in rewards.items():
            on_cpu[key].append(functions)
        algorithm = Algorithm.of(config, code)
        self.scoring = ScoringPipeline(
            config, algorithm, cut, on_cpu, on_device, store, mail.send, failures
        )
        self.runner = EpisodeRunner(
            rank=world.rank,
            engine_number=world.rank // config.rollout.tensor_parallel,
            formats=formats,
            store=store,
            send=mail.send,
            score=self.scoring.submit,
            failures=failures,
            same_bits=config.repeats_rollout,
        )

        def start_episode(key: str, view: Config) -> Episode:
            return make_episode(
                view,
                code,
                self._processes,
                wants_snapshots=lambda: rewards[key].wants_snapshots(),
                on_timeout=on_timeout,
                on_crowded=self.runner.note_crowded,
            )

        self.runner.episodes = build_for_sets(config, TASK_KEYS, start_episode)
        is_awaited = config.any_set_has_turns or world.nodes > 1
        self._server = Server(mail, store, self.runner, failures, is_awaited)

    def open(self) -> None:
        self._server.start()

    def leave(self) -> None:
        """Drop what is under way, and answer the other ranks until all of them have left too."""
        self._stop()
        self._mail.send(Left())
        self._server.join()

    def close(self) -> None:
        self._stop()
        self.runner.close()

    def _stop(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        self.runner.stop()
        self.scoring.stop()
        self._processes.close()
        self.scoring.close()
