"""One rank's part in a job, from joining the others to the exported model."""

import gc
import pkgutil
import signal
from contextlib import ExitStack, closing
from typing import cast

from rankshift.algorithm.presets import Algorithm
from rankshift.chat.format import ChatFormat
from rankshift.chat.tokenizer import Tokenizer
from rankshift.comm.cell import Cell
from rankshift.comm.default_groups import DefaultGroups
from rankshift.comm.failure import Failures
from rankshift.comm.mail import WorkerMail
from rankshift.comm.node_store import NodeStore
from rankshift.comm.tensor_group import TensorGroup
from rankshift.comm.weight_store import WeightStore
from rankshift.comm.world import RoleCommunicators, World
from rankshift.config import TEACHER, Config
from rankshift.device import Device
from rankshift.engines.engine import RolloutEngine
from rankshift.engines.warm_up import warm_up
from rankshift.errors import StoppedError
from rankshift.hub.build import make_hub
from rankshift.hub.loop import Hub
from rankshift.hub.start import Start
from rankshift.models.export import export
from rankshift.models.module import Model
from rankshift.models.streaming import stream
from rankshift.models.weights import Weights
from rankshift.offload import subgroups
from rankshift.offload.accelerator import accelerator_for
from rankshift.offload.updater import Updater
from rankshift.printing import log
from rankshift.scoring.on_device import device_scorers
from rankshift.storage import attempts, files
from rankshift.storage.run_folder import RunFolder
from rankshift.train.trainer import Trainer
from rankshift.worker.checkpointer import Checkpointer
from rankshift.worker.generation import Generation
from rankshift.worker.home import Home
from rankshift.worker.leading_engine import LeadingEngine
from rankshift.worker.loop import Worker
from rankshift.worker.timeline import Span, Timeline, Trace, Usage
from rankshift.worker.update import Optimizer
from rankshift.worker.watchdog import Watchdog

# The slot of the weights that the model came with: a KL term's reference, and an adapter's base.
_BASE = "model.name"


class Job:
    """Builds a rank's parts, lets its worker serve, and writes the results."""

    def __init__(
        self,
        config: Config,
        world: World,
        device: Device,
        failures: Failures,
        start: Start,
        resources: ExitStack,
    ) -> None:
        self.config, self.world, self.failures = config, world, failures
        self.start, inputs = start, start.inputs
        self.folder, self.mail = RunFolder(config.output), WorkerMail(world.comm)
        keep = resources.enter_context
        stall_s = config.ranks.stall_seconds
        self.watchdog = keep(closing(Watchdog(world, failures, config.ranks)))
        device.configure(start.threads or world.cores_per_rank, config.repeats_rollout)
        # The watchdog's message is clearer than the group's own time-out, so it must come first.
        tensors = keep(closing(TensorGroup(world, device, timeout_s=2 * stall_s + 60)))
        self.communicators = keep(closing(RoleCommunicators(world)))
        self.cell = keep(closing(Cell(world, config.rollout.tensor_parallel, self.mail)))
        self.groups = keep(closing(DefaultGroups(tensors, self.cell.members)))

        dtype = device.dtype(config.model.dtype)
        is_all_torch = not any(engine.extra for engine in config.engines.values())
        self.model = Model(inputs.model, dtype, device, is_all_torch, config)
        self._note_progress()
        self.tokenizer = Tokenizer(inputs.model, config, inputs.tool_schemas)
        layout, size = self.model.layout, config.offload.subgroup_size
        scoring_models = {
            name: Model(each, dtype, device, classifies=name != TEACHER)
            for name, each in inputs.frozen.items()
        }
        frozen = scoring_models | ({_BASE: self.model} if config.keeps_pretrained else {})
        slots = {name: model.base_layout for name, model in frozen.items()}
        # MPI's file in /dev/shm has a name, which a kill would leave, until all ranks have come.
        world.barrier()
        store = WeightStore(
            world.node, layout, dtype, config.versions_kept, slots, config.has_interim_weights
        )
        keep(closing(store))
        for name, model in frozen.items():
            self._fill_slot(model, store.frozen[name])
        if base := store.frozen.get(_BASE):
            self.model.rest_on(base)
        for name, model in scoring_models.items():
            stream(model, store.frozen[name])
        on_device = device_scorers(config, scoring_models, inputs.frozen, self.tokenizer)
        size = subgroups.auto_size(layout.elements) if size == "auto" else size
        dealt = subgroups.deal(layout.elements, size, world.size)
        updater = Updater(
            accelerator_for(device.torch),
            size,
            start.gpu_fraction,
            config.offload.residents,
            same_bits=bool(config.reproducible),
            together=world.barrier,
            most_resident_bytes=start.resident_bytes,
        )
        updater.reserve()
        keep(closing(updater.memory)).pin(store.memory)
        self.optimizer = Optimizer(config, world, device, tensors, store, dealt, updater)

        self.checkpointer = keep(closing(Checkpointer(config, world, self.optimizer, failures)))
        self.position, self.earlier = self.checkpointer.restore(self.model, start.origin)
        self.first_step = self.position.step
        self._note_progress()
        self.saved_steps = self.first_step
        self.model.view(store[self.first_step])
        # A parameter's hooks keep it alive, and a program may go on to another run.
        resources.callback(self.model.view, store[self.first_step])
        chat_format = ChatFormat(self.tokenizer)
        eos_ids = frozenset() if config.rollout.ignore_eos else chat_format.stop_ids
        make_engine = pkgutil.resolve_name(config.rollout.traits.adapter)
        engine: RolloutEngine = make_engine(self.model, config.rollout, eos_ids, start.gpu_share)
        keep(closing(engine)).load(store[self.first_step])
        self._note_progress()
        self.node_store = keep(closing(NodeStore(world, self.mail)))
        self.home = Home(
            config, inputs.code, chat_format, on_device, world, self.mail, self.node_store, failures
        )
        keep(closing(self.home))
        probes = []
        if not config.rollout.replay_from:
            probes = warm_up(engine, config.rollout, device.pace.burst, self.tokenizer.context)
        self.generation = Generation(
            world.rank,
            self.cell.number,
            config,
            cast(RolloutEngine, LeadingEngine(engine, self.cell)),
            self.home.runner,
            self.node_store,
            self.mail.send,
        )
        self.engine_facts = {
            "decode_probes": probes,
            "cache_tokens": engine.cache_tokens,
            "parameters": layout.elements,
            "weight_bytes": dtype.itemsize,
        }
        reference = self.model.reference(base) if base and config.train.kl_coef else None
        self.trainer: Trainer = pkgutil.resolve_name(config.train.traits.adapter)(
            self.model, config, inputs.code, reference, self.groups.use
        )
        # These go before the engine, which needs its memory back to shut down.
        resources.callback(self.groups.end_teams)
        resources.callback(self.trainer.sleep)
        resources.callback(updater.swap_out)
        self.hub: Hub | None = None
        # A collection that walks all of torch and transformers would hold up every rank.
        gc.freeze()
        resources.callback(gc.unfreeze)

    def _note_progress(self) -> None:
        """Loading, compiling and saving are each slow at size. None counts against the next."""
        self.watchdog.reset()

    def _fill_slot(self, model: Model, slot: Weights) -> None:
        """A node's ranks each write a part of the weights that the model came with."""
        node, elements = self.world.node, slot.layout.elements
        part = slice(*(elements * at // node.size for at in (node.rank, node.rank + 1)))
        model.read_pretrained(part, slot.flat[part], base=True)
        self.world.barrier()
        self._note_progress()

    def run(self, signals: set[signal.Signals]) -> StoppedError | None:
        """`signals` fills as they arrive. Returns the stop, if one has ended the job early."""
        config, world = self.config, self.world
        if not world.rank:
            self.folder.rewind(self.first_step)
            if self.start.origin.checkpoint and not self.folder.checkpoints():
                self.folder.inherit_metrics()
            self._announce()
            self.trace = Trace(self.folder, self.earlier, self.engine_facts, world.name)
            self.hub = make_hub(
                config, self.start, self.position, world, self.failures, self.watchdog.reset
            )
        world.barrier()
        self._note_progress()
        self.timeline = Timeline(self.earlier.wall_seconds)
        if self.hub:
            attempts.note_working(self.folder)
            self.hub.start()
        worker = Worker(
            world.rank,
            config,
            signals,
            self.mail,
            self.cell,
            self.communicators,
            self.groups,
            self.generation,
            self.node_store,
            Algorithm.of(config, self.start.inputs.code),
            self.trainer,
            self.home.scoring,
            self.optimizer,
            self.timeline,
            before_update=self._wait_for_checkpoint,
            after_update=self._save_if_due,
            step=self.first_step,
        )
        with self.watchdog.strict():
            self.home.open()
            stop = worker.serve()
            self.home.leave()
        self._wait_for_checkpoint()
        if worker.step > self.saved_steps:
            self._save(worker.step, is_last=True)
            self._wait_for_checkpoint()
        # Again, so that the trace has the last checkpoint's span.
        usage = self._write_trace()
        if self.hub:
            self.hub.join()
        if stop.is_early:
            received = set().union(*world.allgather(set(signals)))
            # A warning of the time limit counts only if nobody has asked to stop for good.
            by = signal.SIGTERM if signal.SIGTERM in received else signal.SIGUSR2
            return StoppedError(by, worker.step)
        if usage:
            self._export(usage)
        return None

    def _announce(self) -> None:
        config, world = self.config, self.world
        verb = "evaluating" if config.eval.only else "training"
        log.info(
            f"{verb} {config.model.name} on {world.size} x {self.model.device.name}, "
            f"{world.nodes} node{'s' * (world.nodes > 1)}, policy {config.ranks.policy}"
            + (f", resuming after {self.first_step} steps" if self.first_step else "")
        )
        if reason := self.model.why_plain:
            log.info(f"the model takes the plain path, with a prompt for each sample: {reason}")

    def _save_if_due(self, steps: int) -> None:
        if self.checkpointer.is_due(steps):
            self._save(steps)

    def _save(self, steps: int, is_last: bool = False) -> None:
        self.saved_steps = steps
        with self.timeline.span("checkpoint", steps - 1):
            self.checkpointer.begin(steps, self.timeline.hand_over(), self._vouch, is_last)

    def _vouch(self, steps: int, spans: list[list[Span]]) -> tuple[tuple[int, ...], Usage]:
        """A checkpoint vouches for the metrics and trajectories of every step before it."""
        assert self.hub
        passed_over = self.hub.recorder.wait_for(steps)
        self.trace.extend(spans)
        self._note_progress()
        return passed_over, self.trace.usage

    def _wait_for_checkpoint(self) -> None:
        if self.checkpointer.is_writing:
            with self.timeline.span("checkpoint", self.saved_steps - 1):
                self.checkpointer.wait()

    def _write_trace(self) -> Usage | None:
        """On rank 0, also returns the totals so far."""
        if not (spans := self.world.gather(self.timeline.hand_over())):
            return None
        self.trace.extend(spans)
        return self.trace.usage

    def _export(self, usage: Usage) -> None:
        config = self.config
        self.model.view(self.optimizer.store[config.steps])
        places = self.folder.model, self.folder.adapter
        weights_sha256 = None
        if not config.eval.only:
            weights_sha256 = export(config, self.model, self.tokenizer.backend, *places)
        per_step = config.rollout.prompts_per_step * config.rollout.samples_per_prompt
        summary = {
            "steps": config.steps,
            "samples": config.steps * per_step,
            "wall_seconds": usage.wall_seconds,
            "busy_fraction": usage.busy_seconds / (usage.rank_seconds or 1),
            "resizes": usage.resizes,
            "weights_sha256": weights_sha256,
        }
        files.write_json(self.folder.summary, summary)
