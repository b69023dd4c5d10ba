"""Lays a run out on a number of nodes as its preflight would, and predicts what it then costs."""

import math
from dataclasses import dataclass
from typing import Any

from rankshift.commands.plan.basis import Basis
from rankshift.commands.plan.inputs import Inputs
from rankshift.commands.plan.kv_cache import cache_tokens, leaves_idle, may_not_start
from rankshift.config import Config
from rankshift.config.loading import load_changed, validate, written_values
from rankshift.engines.vllm_preflight import check_heads
from rankshift.errors import InputError
from rankshift.preflight import live_processes
from rankshift.preflight.disk_plan import DiskPlan
from rankshift.preflight.memory_parts import weight_bytes
from rankshift.preflight.memory_plan import MemoryPlan
from rankshift.preflight.supervised import for_rows_up_to
from rankshift.schedule.policies import Static
from rankshift.simulate.estimate import Estimate
from rankshift.simulate.projection import project
from rankshift.simulate.scenario import OF_TRAIN, Scenario
from rankshift.slurm.request import slurm_workers
from rankshift.usercode.policy import make_policy

Changes = dict[str, Any]
"""New values for a config's keys, by their dotted names."""

_POLICIES = ("elastic", "colocated")
_NODE_COUNTS = 4
_USUAL_MOST_GPUS = 512
_MOST_RANKS = 4096
# Guesses: how long a job takes to start its ranks and engines, and how fast it reads the model.
_START_S = 60
_READ_BYTES_PER_S = 1e9


@dataclass(frozen=True)
class _Fit:
    """A config that its preflight accepts, and what the simulator is told of it."""

    changes: Changes
    config: Config
    memory: MemoryPlan
    scenario: Scenario
    doubts: list[str]
    idling: list[str]
    """A warning, if the KV cache is too small to keep a GPU busy."""


@dataclass(frozen=True)
class Layout:
    changes: Changes
    config: Config
    memory: MemoryPlan
    doubts: list[str]
    """What may not fit, by an estimate."""
    warnings: list[str]
    step_s: float
    training_share: float
    wall_s: float
    """The time in all of the run's jobs, without that in the queue."""
    requeues: int
    disk_bytes: float

    @property
    def policy(self) -> str:
        return "supervised" if self.config.is_supervised else self.config.ranks.policy

    @property
    def node_hours(self) -> float:
        return self.config.slurm.nodes * self.wall_s / 3600


class Planner:
    def __init__(self, inputs: Inputs, basis: Basis) -> None:
        self._inputs = inputs
        self._config = inputs.config
        self._basis = basis
        self._has_gpus = inputs.config.slurm.gpus_per_node > 0
        width = weight_bytes(inputs.config, self._has_gpus)
        self._estimate = Estimate(inputs.shape, basis.gpu, width)
        self.misfits: list[tuple[str, str]] = []
        """Each layout that cannot run, and why."""

    def for_nodes(self, counts: list[int]) -> list[Layout]:
        ranks = max(counts) * max(1, self._config.slurm.gpus_per_node) * self._config.ranks.per_gpu
        if ranks > _MOST_RANKS:
            raise InputError(f"{max(counts)} nodes are over a plan's limit of {_MOST_RANKS} ranks.")
        return [layout for nodes in sorted(set(counts)) for layout in self._on(nodes)]

    def around_the_config(self) -> list[Layout]:
        """Try half of the config's nodes, and then double them until a few counts have fitted."""
        slurm = self._config.slurm
        most = _USUAL_MOST_GPUS // (slurm.gpus_per_node or 8)
        counts = sorted({math.ceil(slurm.nodes / 2), slurm.nodes})
        while 2 * counts[-1] <= most:
            counts.append(2 * counts[-1])
        layouts: list[Layout] = []
        for nodes in counts:
            if len({each.config.slurm.nodes for each in layouts}) < _NODE_COUNTS:
                layouts += self.for_nodes([nodes])
        return layouts

    def _on(self, nodes: int) -> list[Layout]:
        """Predict each policy on so many nodes, and note those that cannot run."""
        own = self._config.ranks.policy
        is_the_configs = own in _POLICIES or nodes == self._config.slurm.nodes or ":" in own
        policies = list(dict.fromkeys([own, *_POLICIES] if is_the_configs else _POLICIES))
        if self._config.is_supervised:
            policies = [own]
        layouts = []
        causes = {}
        for policy in policies:
            try:
                layouts.append(self._predict(*self._choose_engines(self._changes(nodes, policy))))
            except InputError as error:
                causes[policy] = str(error)
        place = f"{nodes} node{'s' * (nodes > 1)}"
        if not layouts and len(set(causes.values())) == 1:
            self.misfits.append((place, causes[policies[0]]))
        else:
            self.misfits += [(f"{place}, {policy}", cause) for policy, cause in causes.items()]
        return layouts

    def _changes(self, nodes: int, policy: str) -> Changes:
        config = self._config
        slurm = config.slurm
        changes: Changes = {"slurm.nodes": nodes, "slurm.gpus_per_node": slurm.gpus_per_node}
        if slurm.min_nodes and nodes != slurm.nodes:
            changes["slurm.min_nodes"] = max(1, nodes - max(0, slurm.nodes - slurm.min_nodes))
        if self._has_gpus:
            gib = self._basis.memory_gib(config)
            changes["slurm.gpu_memory_gib"] = int(gib) if gib == int(gib) else gib
        if config.ranks.workers != "auto" and nodes != slurm.nodes:
            in_proportion = max(nodes, config.ranks.workers * nodes // slurm.nodes)
            changes["ranks.workers"] = "auto" if self._has_gpus else in_proportion
        if not config.is_supervised:
            changes["ranks.policy"] = policy
        if policy != config.ranks.policy:
            for key in ("ranks.trainers", "ranks.script"):
                if config.get(key):
                    changes[key] = None
        return changes

    def _choose_engines(self, changes: Changes) -> tuple[_Fit, list[str]]:
        """Keep the config's `tensor_parallel`, or else find the least whose cache is large enough.

        Returns the fit, and warnings of any cache that is too small.
        """
        config = self._config
        key = "rollout.tensor_parallel"
        if not (config.leaves_out(key) and config.rollout.traits.splits_layers and self._has_gpus):
            fit = self._fit(changes)
            return fit, [f"{warning} Raise {key}." for warning in fit.idling]
        fits = []
        refusal = InputError()
        for ranks in filter(self._can_share_an_engine, (1, 2, 4, 8)):
            try:
                fits.append(self._fit(changes | {key: ranks}))
            except InputError as error:
                refusal = error
                continue
            if not (
                fits[-1].idling or may_not_start(fits[-1].scenario, self._inputs.shape.context)
            ):
                break
        if not fits:
            raise refusal
        fit = fits[-1]
        if fit.idling or len(fits) == 1:
            return fit, fit.idling
        chosen = f"So the plan takes {fit.config.rollout.tensor_parallel}."
        return fit, [f"{warning} {chosen}" for warning in fits[-2].idling]

    def _can_share_an_engine(self, ranks: int) -> bool:
        try:
            check_heads(self._inputs.folder, ranks)
        except InputError:
            return False
        return self._config.slurm.gpus_per_node % ranks == 0

    def _fit(self, changes: Changes) -> _Fit:
        """Put the changed config through the checks of `submit` that need no data."""
        config, memory, doubts = self._check(changes)
        if config.slurm.min_nodes and config.slurm.min_nodes < config.slurm.nodes:
            # A job that cannot fit its fewest nodes must wait for all of them in the queue.
            try:
                self._check_memory(config, config.slurm.min_nodes)
            except InputError:
                changes = changes | {"slurm.min_nodes": None}
        scenario = self._scenario(config, memory)
        doubts += may_not_start(scenario, self._inputs.shape.context)
        return _Fit(
            changes, config, memory, scenario, doubts, leaves_idle(scenario, self._inputs.load)
        )

    def _check(self, changes: Changes) -> tuple[Config, MemoryPlan, list[str]]:
        # A plan is of the whole run, whatever its folder or its parent already holds.
        anew = {"output": f"{self._config.output}/planned", "checkpoint.start_from": None}
        values = changes | anew | {"steps": self._inputs.steps}
        config = load_changed(written_values(self._config), values.items())
        if config.is_supervised:
            load = self._inputs.load
            config = for_rows_up_to(config, load.prompt_tokens + load.limit)
        config.check_split(slurm_workers(config))
        if config.rollout.tensor_parallel > 1:
            check_heads(self._inputs.folder, config.rollout.tensor_parallel)
        return config, *self._check_memory(config, config.slurm.nodes)

    def _check_memory(self, config: Config, nodes: int) -> tuple[MemoryPlan, list[str]]:
        workers = max(1, slurm_workers(config) * nodes // config.slurm.nodes)
        machine = self._basis.machine(config, workers, nodes)
        unread_sets = [()] * len(config.eval_sets)
        environments = live_processes.count(config, unread_sets)
        memory = MemoryPlan(config, self._inputs.shape, machine, environments)
        return memory, memory.doubts()

    def _scenario(self, config: Config, memory: MemoryPlan) -> Scenario:
        shape = self._inputs.shape
        setup = memory.setup
        workers = slurm_workers(config)
        nodes = config.slurm.nodes
        prompt_tokens = self._inputs.load.prompt_tokens
        costs = self._estimate.costs(config, setup, workers, nodes, prompt_tokens)
        values = {
            "workers": workers,
            "ranks_per_node": math.ceil(workers / nodes),
            "steps": config.steps,
            "reproducible": config.reproducible,
            "shards": setup.shards,
            "max_rank_tokens": setup.max_rank_tokens,
            "may_leave_in_mid_step": setup.may_leave_in_mid_step,
            "packed": not shape.why_not_packed,
            "cache_tokens": cache_tokens(config, memory, self._estimate, self._inputs.load),
            "parameters": shape.adapter or shape.parameters,
            "weight_bytes": self._estimate.width,
            "supervised": config.is_supervised,
            "rollout": self._config.rollout if config.is_supervised else config.rollout,
            "costs": self._basis.corrected(costs),
        }
        return validate(Scenario, values | config.train.model_dump(include=OF_TRAIN), ())

    def _predict(self, fit: _Fit, warnings: list[str]) -> Layout:
        config = fit.config
        scenario = fit.scenario
        load = self._inputs.load
        cells = scenario.plan(scenario.workers).cells
        policy = make_policy(config.ranks, {}, cells)
        if config.is_supervised:
            policy = Static(cells.count)
        run = project(scenario, load, policy, keeps_cells=config.ranks.policy not in _POLICIES)
        step_s = run.seconds / config.steps

        changes = fit.changes
        slurm = config.slurm
        start_s = _START_S + self._estimate.model_bytes / _READ_BYTES_PER_S
        # A job ends in the middle of a step, and the next one begins with nothing in flight.
        lost_s = max(0.0, run.first_step_s - step_s) + step_s / 2
        requeues = 0
        if slurm.time_seconds:
            job_s = slurm.time_seconds - slurm.warning_delay - start_s
            if job_s <= min(run.seconds, lost_s + step_s / 2):
                raise InputError(
                    f"a job needs {(slurm.warning_delay + start_s + run.first_step_s) / 60:.0f} "
                    f"minutes to start, make a step and save, and slurm.time is {slurm.time}. "
                    "Raise it."
                )
            if run.seconds > job_s:
                requeues = math.ceil((run.seconds - job_s) / (job_s - lost_s))
        if fit.memory.saving_seconds > slurm.warning_seconds:
            minutes = math.ceil(fit.memory.saving_seconds / 60)
            changes = changes | {"slurm.warning_seconds": 60 * minutes}
        between_jobs_s = start_s + lost_s + min(fit.memory.saving_seconds, slurm.warning_delay)
        disk = DiskPlan(config, self._inputs.shape, self._has_gpus, load.answer_tokens)
        return Layout(
            changes=changes,
            config=config,
            memory=fit.memory,
            doubts=fit.doubts,
            warnings=warnings,
            step_s=step_s,
            training_share=run.training_share,
            wall_s=start_s + run.seconds + requeues * between_jobs_s,
            requeues=requeues,
            disk_bytes=sum(disk.parts.values()),
        )
