"""A rank's life: carry out the coordinator's commands, and decode in between."""

from collections.abc import Callable
from dataclasses import dataclass, field

from rankshift.config import Config
from rankshift.errors import JobError
from rankshift.rollout.engine import RolloutEngine
from rankshift.runtime.mail import Order, StepReport, WorkerMail
from rankshift.runtime.rollouts import Rollouts
from rankshift.runtime.timeline import Timeline
from rankshift.runtime.update import Optimizer
from rankshift.runtime.world import RoleCommunicators
from rankshift.schedule.messages import (
    Generate,
    Generated,
    Role,
    Stop,
    Switched,
    Train,
    Trained,
    Update,
)
from rankshift.storage import trajectories
from rankshift.train.batching import train_tokens
from rankshift.train.trainer import Totals, Trainer


@dataclass
class Worker:
    rank: int
    config: Config
    mail: WorkerMail
    communicators: RoleCommunicators
    rollouts: Rollouts
    trainer: Trainer
    optimizer: Optimizer
    timeline: Timeline
    after_update: Callable[[int], None]
    step: int
    _role: Role | None = None
    _version: int | None = None
    _unreported_s: float = 0.0
    _fingerprints: dict[int, int] = field(default_factory=dict)

    def serve(self) -> None:
        """Carry out the coordinator's commands until it says stop."""
        while True:
            match self.mail.receive(wait=not self.rollouts.engine.is_busy):
                case None:
                    self.decode()
                case Order(Generate() as command):
                    self.generate(command)
                case Order(Train() as command, segments):
                    self.train(command, segments)
                case Order(Update() as command):
                    self.update(command)
                case Order(Stop()):
                    return

    def become(self, role: Role, version: int) -> None:
        """Take up a role with a version's weights. No other rank is involved."""
        engines: dict[Role, RolloutEngine | Trainer] = {
            Role.ROLLOUT: self.rollouts.engine,
            Role.TRAINING: self.trainer,
        }
        weights = self.optimizer.store[version]
        if self._role not in (None, role):
            with self.timeline.span("switch", self.step) as span:
                with self.timeline.part(span, "swap_out"):
                    self.optimizer.updater.swap_out()
                with self.timeline.part(span, "release"):
                    engines[self._role].sleep()
                with self.timeline.part(span, "load"):
                    engines[role].load(weights)
            self.mail.send(Switched(self.rank, span.seconds))
        elif (role, version) != (self._role, self._version):
            with self.timeline.span("generate" if role is Role.ROLLOUT else "train", self.step):
                engines[role].load(weights)
        self._role, self._version = role, version

    def generate(self, command: Generate) -> None:
        self.become(Role.ROLLOUT, command.version)
        with self.timeline.span("generate", self.step) as span:
            self._fingerprints[command.version] = self.rollouts.engine.fingerprint()
            self.rollouts.start(command.groups, command.version)
        self._unreported_s += span.seconds

    def decode(self) -> None:
        with self.timeline.span("generate", self.step) as span:
            finished, prompt_tokens, rows = self.rollouts.engine.step()
            span.details = {
                "prompt_tokens": prompt_tokens,
                "decode_steps": min(rows, 1),
                "decode_rows": rows,
            }
        self._unreported_s += span.seconds
        if finished:
            self.mail.send(Generated(self.rank, tuple(finished), self._unreported_s))
            self._unreported_s = 0.0
            for group, samples in finished.items():
                self.rollouts.score(group, samples)

    def train(self, command: Train, segments: tuple[bytes, ...]) -> None:
        self.become(Role.TRAINING, command.step)
        with self.timeline.span("train", self.step) as span:
            self.optimizer.updater.relieve()
            groups = [group for image in segments for group in trajectories.decode(image)]
            self.trainer.accumulate(groups)
            prompt_tokens = sum(len(group.prompt_ids) for group in groups)
            span.details = {
                "groups": len(groups),
                "prompt_tokens": prompt_tokens,
                "completion_tokens": sum(map(train_tokens, groups)) - prompt_tokens,
            }
        self.mail.send(Trained(self.rank, command.groups, span.seconds))

    def update(self, command: Update) -> None:
        with self.timeline.span("update", self.step) as span:
            tokens, trains = command.completion_tokens, self._role is Role.TRAINING
            norm = self.optimizer.update(command.step, self.trainer, tokens, trains)
            updater = self.optimizer.updater
            span.details = {
                "gpu_share": updater.gpu_share,
                "resident_share": updater.resident_share,
            }
            self._check_engines_agree(command.samplers)
            totals = self._gather_totals(command.trainers or (0,))
        if totals is not None:
            metrics = totals.metrics(command.completion_tokens) | {
                "grad_norm": norm,
                "learning_rate": self.config.train.learning_rate,
                "trainers": len(command.trainers),
            }
            self.mail.send(StepReport(command.step, metrics))
        self.step += 1
        self.after_update(self.step)

    def _gather_totals(self, trainers: tuple[int, ...]) -> Totals | None:
        """The step's totals on its first trainer, and None elsewhere."""
        own, comm = self.trainer.finish_step(), self.communicators.of(trainers)
        parts = comm.gather(own) if comm else None
        return Totals.merge(parts) if parts else None

    def _check_engines_agree(self, samplers: tuple[int, ...]) -> None:
        """Engines that sampled from one version must have held the same weights."""
        own, self._fingerprints = self._fingerprints, {}
        comm = self.communicators.of(samplers)
        first: dict[int, tuple[int, int]] = {}
        for rank, fingerprints in (comm and comm.gather((self.rank, own))) or ():
            for version, fingerprint in fingerprints.items():
                other, expected = first.setdefault(version, (rank, fingerprint))
                if fingerprint != expected:
                    raise JobError(
                        f"ranks {other} and {rank} hold different weights for version {version}."
                    )
