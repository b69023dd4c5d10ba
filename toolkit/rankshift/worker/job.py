"""One rank's part in a job, from joining the others to the exported model."""

import gc
import pkgutil
import signal
from contextlib import ExitStack
from functools import partial
from typing import Protocol, TypeVar, cast

from rankshift.algorithm.presets import Algorithm
from rankshift.chat.sets import formats_of_sets
from rankshift.comm.cell import Cell
from rankshift.comm.failure import Failures
from rankshift.comm.mail import WorkerMail
from rankshift.comm.node_store import NodeStore
from rankshift.comm.shard_group import ShardGroup
from rankshift.comm.tensor_group import TensorGroup
from rankshift.comm.weight_store import WeightStore
from rankshift.comm.world import RoleCommunicators, World
from rankshift.config import TEACHER, Config
from rankshift.device import Device
from rankshift.engines.engine import RolloutEngine
from rankshift.engines.no_engine import NoEngine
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
from rankshift.schedule.cells import Cells
from rankshift.scoring.on_device import device_scorers
from rankshift.storage import attempts, files
from rankshift.storage.run_folder import RunFolder
from rankshift.train.cut import Cut
from rankshift.train.trainer import Trainer
from rankshift.worker.checkpointer import Checkpointer
from rankshift.worker.fetching import Fetcher
from rankshift.worker.generation import Generation
from rankshift.worker.home import Home
from rankshift.worker.leading_engine import LeadingEngine
from rankshift.worker.loop import Worker
from rankshift.worker.timeline import Span, Timeline, Trace, Usage
from rankshift.worker.update import Optimizer
from rankshift.worker.watchdog import Watchdog

# The slot of the weights that the model came with: a KL term's reference, and an adapter's base.
_BASE = "model.name"


class _Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=_Closable)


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
        """Whatever it opens goes into `resources`, which closes it in the reverse order."""
        self.config = config
        self.world = world
        self.failures = failures
        self.start = start
        self.folder = RunFolder(config.output)
        self.hub: Hub | None = None
        self._device = device
        self._resources = resources
        self._connect()
        self._load_models()
        self._restore_optimizer()
        self._build_rollout()
        self._build_trainer()
        # A collection that walks all of torch and transformers would hold up every rank.
        gc.freeze()
        resources.callback(gc.unfreeze)

    def _keep(self, part: T) -> T:
        self._resources.callback(part.close)
        return part

    def _connect(self) -> None:
        config = self.config
        world = self.world
        self.mail = WorkerMail(world.comm)
        self.watchdog = self._keep(Watchdog(world, self.failures, config.ranks))
        self._device.configure(self.start.threads or world.cores_per_rank, config.repeats_rollout)
        # The watchdog's message is clearer than the group's own time-out, so it must come first.
        timeout_s = 2 * config.ranks.stall_seconds + 60
        self._tensors = self._keep(TensorGroup(world, self._device, timeout_s=timeout_s))
        self.communicators = self._keep(RoleCommunicators(world))
        cells = Cells(world.size, self.start.training.shards, config.rollout.tensor_parallel)
        self.cell = self._keep(Cell(world, cells, self.mail))
        self._shards = self._join_the_cell()

    def _join_the_cell(self) -> ShardGroup:
        """Make the cell's process groups. No resize makes another."""
        members = self.cell.members
        setup = self.start.training
        gathers = self.config.train.gathers(setup.shards)
        if len(members) > 1 or gathers:
            self._tensors.make_default(members)
        if self.cell.is_spare or not gathers:
            return ShardGroup()
        nodes = [self.world.places[rank].node for rank in members]
        return ShardGroup(nodes, setup.shards, setup.most_split_ranks, self._device.wire)

    def _load_models(self) -> None:
        """Build the model that is trained, and put the frozen ones into the weight store."""
        config = self.config
        inputs = self.start.inputs
        dtype = self._device.dtype(config.model.dtype)
        is_all_torch = not any(engine.extra for engine in config.engines.values())
        serves_both_roles = is_all_torch and self.start.training.shards == 1
        self.model = Model(inputs.model, dtype, self._device, serves_both_roles, config)
        self._note_progress()
        self._formats = formats_of_sets(config, inputs.model, inputs.tool_schemas)
        # For what all sets have in common, such as the context's length.
        self.tokenizer = next(iter(self._formats.values())).tokenizer
        scoring_models = {
            name: Model(each, dtype, self._device, classifies=name != TEACHER)
            for name, each in inputs.frozen.items()
        }
        frozen = dict(scoring_models)
        if config.keeps_pretrained:
            frozen[_BASE] = self.model
        slots = {name: model.base_layout for name, model in frozen.items()}
        # MPI's file in /dev/shm has a name, which a kill would leave, until all ranks have come.
        self.world.barrier()
        versions = config.versions_kept
        store = WeightStore(
            self.world.node, self.model.layout, dtype, versions, slots, config.has_interim_weights
        )
        self._store = self._keep(store)
        for name, model in frozen.items():
            self._fill_slot(model, store.frozen[name])
        if config.keeps_pretrained:
            self.model.rest_on(store.frozen[_BASE])
        for name, model in scoring_models.items():
            stream(model, store.frozen[name])
        self._device_scorers = device_scorers(config, scoring_models, inputs.frozen, self.tokenizer)

    def _restore_optimizer(self) -> None:
        """Take this rank's share of the optimizer, from a checkpoint or else from the model."""
        config = self.config
        world = self.world
        store = self._store
        elements = self.model.layout.elements
        size = config.offload.subgroup_size
        if size == "auto":
            size = subgroups.auto_size(elements)
        updater = Updater(
            accelerator_for(self._device.torch),
            size,
            self.start.gpu_fraction,
            config.offload.residents,
            same_bits=bool(config.reproducible),
            together=world.barrier,
            most_resident_bytes=self.start.resident_bytes,
        )
        updater.reserve()
        self._keep(updater.memory).pin(store.memory)
        dealt = subgroups.deal(elements, size, world.size)
        shards = self.start.training.shards
        self.optimizer = Optimizer(
            config, world, self._device, self._tensors, store, dealt, updater, shards
        )
        self.checkpointer = self._keep(Checkpointer(config, world, self.optimizer, self.failures))
        self.position, self.earlier = self.checkpointer.restore(self.model, self.start.origin)
        self.first_step = self.position.step
        self.saved_steps = self.first_step
        self._note_progress()
        self.model.view(store[self.first_step])
        # A parameter's hooks keep it alive, and a program may go on to another run.
        self._resources.callback(self.model.view, store[self.first_step])

    def _build_rollout(self) -> None:
        config = self.config
        rollout = config.rollout
        chat_format = next(iter(self._formats.values()))
        stop_ids = frozenset() if rollout.ignore_eos else chat_format.stop_ids
        engine = cast(RolloutEngine, NoEngine())
        if not config.is_supervised:
            make_engine = pkgutil.resolve_name(rollout.traits.adapter)
            decode = partial(self.tokenizer.decode, skip_special=False)
            engine = make_engine(self.model, rollout, stop_ids, self.start.gpu_share, decode=decode)
        self._keep(engine).load(self._store[self.first_step])
        self._note_progress()
        self.node_store = self._keep(NodeStore(self.world, self.mail))
        algorithm = Algorithm.of(config, self.start.inputs.code)
        self._cut = Cut(self.model, algorithm, config.train.micro_batch_tokens, self.start.training)
        self.home = Home(
            config,
            self.start.inputs.code,
            self._formats,
            self._device_scorers,
            self._cut,
            self.world,
            self.mail,
            self.node_store,
            self.failures,
        )
        self._keep(self.home)
        probes = []
        if not (rollout.replay_from or config.is_supervised):
            probes = warm_up(engine, rollout, self._device.pace.burst, self.tokenizer.context)
        self.generation = Generation(
            self.world.rank,
            self.cell.engine,
            config,
            cast(RolloutEngine, LeadingEngine(engine, self.cell)),
            self.home.runner,
            self.node_store,
            self.mail.send,
        )
        self.engine_facts = {
            "decode_probes": probes,
            "cache_tokens": engine.cache_tokens,
            "parameters": self.model.layout.elements,
            "weight_bytes": self._store.memory.itemsize,
            "shards": self.start.training.shards,
            "max_rank_tokens": self.start.training.max_rank_tokens,
            "may_leave_in_mid_step": self.start.training.may_leave_in_mid_step,
        }

    def _build_trainer(self) -> None:
        config = self.config
        reference = None
        if config.train.kl_coef:
            reference = self.model.reference(self._store.frozen[_BASE])
        start = self.start
        self.trainer = Trainer(
            self.model, config, start.inputs.code, start.training, reference, self._shards
        )
        # These go before the engine, which needs its memory back to shut down.
        self._resources.callback(self.trainer.sleep)
        self._resources.callback(self.optimizer.updater.swap_out)

    def _note_progress(self) -> None:
        """Loading, compiling and saving are each slow at size. None counts against the next."""
        self.watchdog.reset()

    def _fill_slot(self, model: Model, slot: Weights) -> None:
        """A node's ranks each write a part of the weights that the model came with."""
        node = self.world.node
        elements = slot.layout.elements
        part = slice(elements * node.rank // node.size, elements * (node.rank + 1) // node.size)
        model.read_pretrained(part, slot.flat[part], base=True)
        self.world.barrier()
        self._note_progress()

    def run(self, signals: set[signal.Signals]) -> StoppedError | None:
        """`signals` fills as they arrive. Returns the stop, if one has ended the job early."""
        config = self.config
        world = self.world
        if world.rank == 0:
            self.folder.rewind(self.first_step)
            if self.start.origin.checkpoint and not self.folder.checkpoints():
                self.folder.inherit_metrics()
            self._announce()
            self.trace = Trace(self.folder, self.earlier, self.engine_facts, world.name)
            self.hub = make_hub(
                config,
                self.start,
                self.position,
                world,
                self.model.shares_prompts,
                self.failures,
                self.watchdog.reset,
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
            self.generation,
            Fetcher(self.node_store, self._cut),
            self._cut,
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
        config = self.config
        world = self.world
        verb = "evaluating" if config.eval.only else "training"
        nodes = "1 node" if world.nodes == 1 else f"{world.nodes} nodes"
        resuming = f", resuming after {self.first_step} steps" if self.first_step else ""
        roles = "supervised" if config.is_supervised else f"policy {config.ranks.policy}"
        log.info(
            f"{verb} {config.model.name} on {world.size} x {self.model.device.name}, "
            f"{nodes}, {roles}{resuming}"
        )
        reason = self.model.why_padded
        if reason:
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
        """Add every rank's spans to the trace. Rank 0 gets the totals so far, and others None."""
        spans = self.world.gather(self.timeline.hand_over())
        if not spans:
            return None
        self.trace.extend(spans)
        return self.trace.usage

    def _export(self, usage: Usage) -> None:
        config = self.config
        self.model.view(self.optimizer.store[config.steps])
        folder = self.folder
        weights_sha256 = None
        if not config.eval.only:
            weights_sha256 = export(
                config, self.model, self.tokenizer.backend, folder.model, folder.adapter
            )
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
