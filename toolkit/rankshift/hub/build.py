"""Puts rank 0's hub together from what a job is given."""

from collections.abc import Callable

from rankshift.comm.failure import Failures
from rankshift.comm.mail import HubMail
from rankshift.comm.world import World
from rankshift.config import Config
from rankshift.hub.archiving import Archiving
from rankshift.hub.loop import Hub
from rankshift.hub.plan import make_plan
from rankshift.hub.recorder import Recorder
from rankshift.hub.start import Start
from rankshift.hub.supervised import SupervisedRecorder
from rankshift.hub.tasks import HeldOutTasks, ReplayTasks, Tasks, TrainingTasks
from rankshift.schedule.coordinator import Coordinator
from rankshift.schedule.policies import Static
from rankshift.storage.checkpoints import Position
from rankshift.storage.run_folder import RunFolder
from rankshift.usercode.policy import make_policy


def make_hub(
    config: Config,
    start: Start,
    position: Position,
    world: World,
    is_packed: bool,
    failures: Failures,
    on_progress: Callable[[], None],
) -> Hub:
    """Call it after the run folder has been rewound to this position."""
    inputs = start.inputs
    plan = make_plan(config, start, position, world.size, is_packed)
    policy = make_policy(config.ranks, inputs.code, plan.cells)
    make_recorder = Recorder
    if config.is_supervised:
        policy = Static(trainers=plan.workers)
        make_recorder = SupervisedRecorder
    coordinator = Coordinator(plan, policy)
    training: Tasks
    held_out = []
    if config.rollout.replay_from:
        training = ReplayTasks(RunFolder(config.rollout.replay_from), world.size)
        in_data = None
    else:
        in_data = TrainingTasks(config, inputs.data, start.origin.data_offsets)
        training = in_data
        for (name, view), data in zip(config.eval_sets.items(), inputs.eval_data, strict=True):
            held_out.append(HeldOutTasks(name, view, data, in_data))
    archiving = Archiving(world.ranks_by_node)
    recorder = make_recorder(config, plan, archiving, in_data, failures.end_the_job)
    return Hub(
        coordinator, training, held_out, recorder, HubMail(world.comm), failures, on_progress
    )
