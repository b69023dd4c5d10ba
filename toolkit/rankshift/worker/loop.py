"""A rank's life: carry out the coordinator's commands, and decode in between."""

import math
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from rankshift.algorithm.learning_rate import learning_rate
from rankshift.comm.cell import Cell
from rankshift.comm.mail import WorkerMail
from rankshift.comm.messages import (
    Address,
    EngineCall,
    Interrupted,
    Measured,
    Message,
    ToTrain,
    UpdateReport,
)
from rankshift.comm.world import RoleCommunicators
from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.models.weights import Weights
from rankshift.samples.task import Task
from rankshift.schedule import messages
from rankshift.schedule.messages import (
    Generate,
    GroupId,
    Kind,
    Role,
    Round,
    Score,
    Stop,
    Train,
    Update,
)
from rankshift.scoring.pipeline import ScoringPipeline
from rankshift.train.batching import Piece
from rankshift.train.cut import Cut
from rankshift.train.totals import Totals
from rankshift.train.trainer import Trainer
from rankshift.worker.fetching import Fetcher
from rankshift.worker.generation import Generation
from rankshift.worker.timeline import Timeline
from rankshift.worker.update import Optimizer

# Far above rounding error, by the bytes of a weight.
_GAP_LIMITS_NATS = {4: 0.05, 2: 0.5}
_MOST_SKIPS_IN_A_ROW = 5


def _only(kind: Kind, rounds: tuple[Round, ...]) -> list[Round]:
    """Keep the micro-batches of one kind, and the rounds in which any seat has one."""
    kept = []
    for seats in rounds:
        own = tuple(tuple(each for each in seat if each.group.kind is kind) for seat in seats)
        if any(own):
            kept.append(own)
    return kept


@dataclass
class Worker:
    rank: int
    config: Config
    signals: set[signal.Signals]
    mail: WorkerMail
    cell: Cell
    communicators: RoleCommunicators
    generation: Generation
    fetcher: Fetcher
    cut: Cut
    trainer: Trainer
    scoring: ScoringPipeline
    optimizer: Optimizer
    timeline: Timeline
    before_update: Callable[[], None]
    after_update: Callable[[int], None]
    step: int
    _role: Role | None = None
    _version: int | None = None
    _skipped_in_a_row: int = 0
    _has_told: bool = False
    _fingerprints: dict[int, int] = field(default_factory=dict)

    def serve(self) -> Stop:
        """Carry out the coordinator's commands until it says stop."""
        while True:
            match self.mail.receive(lambda: self._decodes or self._has_news):
                case None if self._has_news:
                    self._has_told = True
                    self.mail.send(Interrupted())
                case None:
                    self.decode()
                case Message(Generate() as command, work):
                    self.generate(command, work)
                case Message(Train() as command, groups):
                    self.train(command, groups)
                case Message(Score(), (address,)):
                    with self.timeline.span("judge", self.step):
                        self.scoring.score_on_device(address)
                case Message(EngineCall(method, arguments)):
                    with self.timeline.span("generate", self.step) as span:
                        result = getattr(self.generation.engine, method)(*arguments)
                        span.details = result.work._asdict() if method == "step" else {}
                case Message(Update() as command):
                    self.cell.tell(Message(command))
                    self.update(command)
                case Message(Stop() as command):
                    self.cell.tell(Message(command))
                    return command

    @property
    def _decodes(self) -> bool:
        return self.cell.leads and self.generation.engine.is_busy

    @property
    def _has_news(self) -> bool:
        return bool(self.signals) and not self._has_told

    def become(self, role: Role, weights: Weights) -> None:
        """Take up a role with these weights. No rank outside the cell is involved."""
        version = weights.version
        engine = self.generation.engine
        if role is Role.ROLLOUT:
            release = self.trainer.sleep
            load = partial(engine.load, weights)
        else:
            release = engine.sleep
            load = partial(self.trainer.load, weights)
        if self._role and role is not self._role:
            # Sharding the model is paid once, and says nothing of what a later switch costs.
            is_usual = role is Role.ROLLOUT or not self.trainer.has_yet_to_shard
            with self.timeline.span("switch", self.step) as span:
                with self.timeline.part(span, "swap_out"):
                    self.optimizer.updater.swap_out()
                with self.timeline.part(span, "release"):
                    release()
                with self.timeline.part(span, "load"):
                    load()
            if self.cell.leads and is_usual:
                self.mail.send(messages.Switched(self.cell.engine, span.seconds))
        elif (role, version) != (self._role, self._version):
            with self.timeline.span("generate" if role is Role.ROLLOUT else "train", self.step):
                # The rollout engine starts awake, from its warm-up.
                if self._role is None and role is Role.TRAINING:
                    release()
                load()
        self._role = role
        self._version = version

    def generate(self, command: Generate, work: tuple[Task | list[Address], ...]) -> None:
        self.cell.tell(Message(command))
        self.become(Role.ROLLOUT, self.optimizer.store[command.version])
        with self.timeline.span("generate", self.step):
            self._fingerprints[command.version] = self.generation.engine.fingerprint()
            if self.cell.leads:
                self.generation.start(command, work)

    def decode(self) -> None:
        with self.timeline.span("generate", self.step) as span:
            span.details = self.generation.step()._asdict()

    def train(self, command: Train, groups: tuple[ToTrain, ...]) -> None:
        self.generation.preempt()
        self.cell.tell(Message(command, groups))
        store = self.optimizer.store
        interim = command.interim
        first = store[command.version]
        self.become(Role.TRAINING, first if interim is None else store.interim(interim))
        with self.timeline.span("train", self.step) as span:
            self.optimizer.updater.relieve()
            seat = self.cell.seat
            names = {batch.group for seats in command.rounds for batch in seats[seat]}
            own = [each for each in groups if each.name in names]
            pieces = self.fetcher.pieces_of(own, command.reward_std)
            self._measure(_only(Kind.EVALUATION, command.rounds), pieces)
            passes = self.cut.passes(_only(Kind.TRAINING, command.rounds), seat, pieces)
            needs_first = interim is not None and self.config.train.importance_cap
            self.trainer.accumulate(passes, first if needs_first else None)
            tokens = [each.tokens if each else 0 for each in passes]
            prompts = sum(each.prompt_tokens for each in passes if each)
            span.details = {
                "passes": len(passes),
                "seats": tokens,
                "prompt_tokens": prompts,
                "completion_tokens": sum(tokens) - prompts,
            }
        self.cell.meet()
        if self.cell.seat == 0:
            seconds = self.timeline.now() - span.start_s
            self.mail.send(messages.Trained(self.cell.engine, seconds))

    def _measure(self, rounds: list[Round], pieces: dict[GroupId, list[Piece]]) -> None:
        """Tell the hub the losses of this seat's held-out micro-batches."""
        if not rounds:
            return
        losses = self.trainer.measure(self.cut.passes(rounds, self.cell.seat, pieces))
        batches = [batch for seats in rounds for batch in seats[self.cell.seat]]
        if batches:
            self.mail.send(Measured(self.step, dict(zip(batches, losses, strict=True))))

    def update(self, command: Update) -> None:
        self.before_update()
        with self.timeline.span("update", self.step) as span:
            trains = self._role is Role.TRAINING
            rate = learning_rate(self.config, command.step)
            norm = self.optimizer.update(command, rate, self.trainer, trains)
            self._check_recovers(norm, command.step)
            span.details = self.optimizer.costs | {"trainers": len(command.trainers)}
            self._check_engines_agree(command.samplers)
            totals = self._gather_totals(command.trainers or (0,))
        if totals is not None:
            self._check_gap(totals, command)
            metrics = totals.metrics(command.divisor) | {
                "grad_norm": norm,
                "learning_rate": rate,
                "trainers": len(command.trainers),
            }
            self.mail.send(UpdateReport(command.step, metrics))
        if command.version is None:
            return
        self.step += 1
        self.fetcher.finish_step()
        if self.config.rollout.is_first_done and self.generation.engine.is_busy:
            self.become(Role.ROLLOUT, self.optimizer.store[command.version])
        self.after_update(self.step)

    def _check_recovers(self, norm: float, step: int) -> None:
        self._skipped_in_a_row = 0 if math.isfinite(norm) else self._skipped_in_a_row + 1
        if self._skipped_in_a_row == _MOST_SKIPS_IN_A_ROW:
            raise JobError(
                f"in step {step + 1}/{self.config.steps}, an update's gradient is not finite, nor "
                f"was it in the {_MOST_SKIPS_IN_A_ROW - 1} updates before. None of them was "
                "applied. Check train.loss, or lower train.learning_rate."
            )

    def _gather_totals(self, trainers: tuple[int, ...]) -> Totals | None:
        """Returns the step's totals on its first trainer, and None elsewhere."""
        own = self.trainer.finish_step()
        comm = self.communicators.of(trainers)
        parts = comm.gather(own) if comm else None
        return Totals.merge(parts) if parts else None

    def _check_gap(self, totals: Totals, command: Update) -> None:
        """Where a step was sampled by the version that trained on it, the two must agree."""
        rollout = self.config.rollout
        train = self.config.train
        step = command.step
        is_later = command.number % (train.updates_per_step * train.epochs) > 0
        is_given = rollout.replay_from or self.config.is_supervised
        if is_given or (rollout.lag and step) or is_later or not totals.tokens:
            return
        gap = totals.total("gap") / totals.tokens
        if gap > _GAP_LIMITS_NATS[self.optimizer.store.memory.itemsize]:
            advice = " Check rollout.engine_args, or use rollout.engine=torch."
            raise JobError(
                f"in step {step}, {rollout.engine} and the trainer had the same version, and their "
                f"log-probabilities differ by {gap:.2f} on average. They do not compute the same "
                f"model.{advice if rollout.traits.extra else ''}"
            )

    def _check_engines_agree(self, samplers: tuple[int, ...]) -> None:
        """Engines that sampled from one version must have held the same weights."""
        own = self._fingerprints
        self._fingerprints = {}
        comm = self.communicators.of(samplers)
        if comm is None:
            return
        first: dict[int, tuple[int, int]] = {}
        for rank, fingerprints in comm.gather((self.rank, own)) or ():
            for version, fingerprint in fingerprints.items():
                other, expected = first.setdefault(version, (rank, fingerprint))
                if fingerprint != expected:
                    raise JobError(
                        f"ranks {other} and {rank} hold different weights for version {version}."
                    )
