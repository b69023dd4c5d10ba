"""What a step costs rank 0, for short answers and for ones ten times as long.

The hub, the node store, the archives and the messages are real. The other ranks make up samples in
place of an engine, and read them in place of a trainer. Rank 0's own worker gets no work.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import rankshift
from rankshift import Policy, Recruit, Role, State
from rankshift.launch.mpi_library import local_launcher
from rankshift.samples.group import Group
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import TokenSequence
from rankshift.samples.task import ONE_TURN, Task
from rankshift.schedule.messages import BatchSize

RANKS = 3
STEPS = 3
SAMPLES_PER_PROMPT = 16
PROMPT_TOKENS = 200


class AllButRankZero(Policy):
    def recruit(self, role: Role, state: State) -> Recruit | None:
        free = [rank for rank in state.ranks[1:] if rank.is_free]
        return Recruit(free[0]) if free else None


class MadeUpTasks:
    def at(self, step: int, position: int, draw: int) -> Task:
        seeds = list(range(SAMPLES_PER_PROMPT))
        return Task(ONE_TURN, step, position, position, seeds, prompt="word " * PROMPT_TOKENS)


class WholeGroups:
    """Takes the place of a model's cut: each group is one micro-batch."""

    def sizes(self, group: Group) -> tuple[BatchSize, ...]:
        tokens = PROMPT_TOKENS + sum(sample.trained_tokens for sample in group.samples)
        return (BatchSize(tokens, tokens),)


def made_up_group(task: Task, tokens: int) -> Group:
    rng = np.random.default_rng([task.step, task.position])
    samples = []
    for _ in task.seeds:
        sequence = TokenSequence.sampled(rng.integers(2**17, size=tokens), -rng.random(tokens))
        reward = float(rng.random())
        samples.append(Sample([sequence], True, "word" * tokens, reward, {"made_up": reward}))
    prompt_ids = np.zeros(PROMPT_TOKENS, np.int32)
    return Group(
        task.step, task.position, task.row_number, task.step, prompt_ids, samples, task=task
    )


def run_rank(options: argparse.Namespace) -> None:
    # Importing these starts MPI, which the launching process must not do.
    from rankshift.algorithm.presets import Algorithm
    from rankshift.comm.failure import Failures
    from rankshift.comm.mail import HubMail, WorkerMail
    from rankshift.comm.messages import Left, UpdateReport
    from rankshift.comm.node_store import NodeStore
    from rankshift.comm.world import World
    from rankshift.hub.archiving import Archiving
    from rankshift.hub.loop import Hub
    from rankshift.hub.recorder import Recorder
    from rankshift.schedule import messages
    from rankshift.schedule.coordinator import Coordinator
    from rankshift.schedule.plans import plan_for
    from rankshift.scoring.pipeline import ScoringPipeline
    from rankshift.storage import trajectories
    from rankshift.storage.run_folder import RunFolder
    from rankshift.worker.server import Server

    class TimedHub(Hub):
        """Counts the CPU time that goes into reports, and not into waiting for them."""

        busy_s = 0.0

        def _handle(self, report: Any) -> None:
            began = time.thread_time()
            super()._handle(report)
            self.busy_s += time.thread_time() - began

    prompts = options.samples // SAMPLES_PER_PROMPT
    rollout = {"prompts_per_step": prompts, "samples_per_prompt": SAMPLES_PER_PROMPT, "lag": 0}
    settings = {"output": options.folder, "steps": STEPS, "rollout": rollout}
    config = rankshift.load_config(settings | {"model": {"name": "x"}, "data": {"path": "x.csv"}})
    world = World()
    mail = WorkerMail(world.comm)
    failures = Failures(None, world)
    store = NodeStore(world, mail)
    algorithm = Algorithm.of(config)
    none = dict.fromkeys(config.views, ())
    scoring = ScoringPipeline(
        config, algorithm, WholeGroups(), none, none, store, mail.send, failures
    )
    server = Server(mail, store, None, failures, is_awaited=False)
    server.start()
    if world.rank == 0:
        RunFolder(config.output).logs.mkdir()
        RunFolder(config.output).rewind(0)
        plan = plan_for(config.rollout, config.train, False, world.size, STEPS)
        archiving = Archiving(world.ranks_by_node)
        recorder = Recorder(config, plan, archiving, None, failures.end_the_job)
        coordinator = Coordinator(plan, AllButRankZero())
        post = HubMail(world.comm)
        hub = TimedHub(coordinator, MadeUpTasks(), [], recorder, post, failures, lambda: None)
        memory_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        cpu_before = time.process_time()
        hub.start()
    # Waiting costs a little CPU too, so a group takes the same time however long its answers are.
    group_s = options.step_seconds * (RANKS - 1) / prompts
    with failures.end_the_job(), closing(scoring):
        while True:
            message = mail.receive(lambda: False)
            match message.command:
                case messages.Generate(parts):
                    for part, task in zip(parts, message.payload, strict=True):
                        done_at = time.perf_counter() + group_s
                        group = made_up_group(task, options.tokens)
                        time.sleep(max(0, done_at - time.perf_counter()))
                        mail.send(messages.Generated(world.rank, group_s, (part,)))
                        scoring.submit(part.group, group)
                case messages.Train():
                    for image in store.fetch([each.address for each in message.payload]):
                        trajectories.decode(image)
                    mail.send(messages.Trained(world.rank, 0.01))
                case messages.Update(step) if world.rank == 1:
                    gap = "sampling/sampling_logp_difference/mean"
                    mail.send(
                        UpdateReport(step, {"grad_norm": 1, "loss": 0, "trainers": 2, gap: 0})
                    )
                case messages.Stop():
                    break
    mail.send(Left())
    server.join()
    if world.rank == 0:
        hub.join()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        figures = {
            "CPU s a step": (time.process_time() - cpu_before) / STEPS,
            "of that, on reports": hub.busy_s / STEPS,
            "peak MiB": peak / 1024,
            "of that, since the start": (peak - memory_before) / 1024,
        }
        Path(options.folder, "figures.json").write_text(json.dumps(figures))


def measure(options: argparse.Namespace, tokens: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [*local_launcher(), "-n", str(RANKS), sys.executable, "-m", "mpi4py", __file__]
        command += [f"--folder={folder}", f"--tokens={tokens}", f"--samples={options.samples}"]
        subprocess.run([*command, f"--step-seconds={options.step_seconds}"], check=True)
        return json.loads(Path(folder, "figures.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8192, help="in a step")
    parser.add_argument("--tokens", type=int, default=8000, help="of a long answer")
    parser.add_argument("--step-seconds", type=float, default=8.0, help="spent generating")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        run_rank(options)
        return
    lengths = (options.tokens // 10, options.tokens)
    runs: dict[int, list[dict[str, float]]] = {tokens: [] for tokens in lengths}
    for _ in range(options.repeats):
        for tokens in lengths:
            runs[tokens].append(measure(options, tokens))
    print(f"| {options.samples} samples | {lengths[0]} tokens | {lengths[1]} tokens | Ratio |")
    for name in runs[options.tokens][0]:
        short, long = (median(run[name] for run in runs[tokens]) for tokens in lengths)
        print(f"| {name} | {short:.2f} | {long:.2f} | {long / short:.2f} |")


if __name__ == "__main__":
    main()
