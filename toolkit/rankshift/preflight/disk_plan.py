"""The most that a run will have on disk, against the room that is free there.

As in the memory plan, a part marked ~ depends on the data, and cannot get a run refused.
"""

import os
import shutil
from pathlib import Path

from rankshift.config import Config
from rankshift.errors import InputError
from rankshift.host import gib
from rankshift.models.shape import Shape
from rankshift.preflight.memory_parts import weight_bytes
from rankshift.preflight.memory_plan import checkpoint_bytes
from rankshift.printing import log
from rankshift.storage import files
from rankshift.storage.run_folder import RunFolder, step_of

# An id, a log-probability, and about four bytes of text.
_TOKEN_BYTES = 12


def most_checkpoints(config: Config, first_step: int) -> int:
    """Count the checkpoints that lie on disk while the last is being written."""
    settings = config.checkpoint

    def multiples(of: int | None) -> range:
        if not of:
            return range(0)
        return range(first_step - first_step % of + of, config.steps, of)

    for_good = multiples(settings.keep_every)
    regular = multiples(settings.every)
    newest = set(regular[-settings.keep :]) | set(for_good[-settings.keep :])
    kept = sorted(newest)[-settings.keep :]
    for_now = [step for step in kept if step not in for_good]
    count = len(for_good) + len(for_now) + 1
    if settings.every_minutes and 1 not in (settings.every, settings.keep_every):
        # The clock's fill the places that are left, and its newest stays in any case.
        count += max(1, settings.keep - len(kept))
    return min(count, config.steps - first_step)


class DiskPlan:
    """The bytes that a run has still to write, by part. The config must be settled."""

    def __init__(
        self, config: Config, shape: Shape, has_gpus: bool, answer_tokens: float | None = None
    ) -> None:
        """Without the mean `answer_tokens`, each answer is taken to be of full length."""
        self._folder = RunFolder(config.output)
        self.parts: dict[str, float] = {}
        if config.eval.only:
            return
        parent = config.checkpoint.start_from
        first_step = step_of(Path(parent)) if parent else 0
        steps_left = max(0, config.steps - max(first_step, self._folder.saved_steps()))
        width = weight_bytes(config, has_gpus)
        if steps_left:
            one = checkpoint_bytes(config, shape, width)
            count = most_checkpoints(config, first_step)
            # An old one goes only when the next is whole.
            to_come = min(max(1, count - len(self._folder.checkpoints())), steps_left)
            self.parts[f"{to_come} x checkpoint"] = to_come * one
        is_adapter = shape.adapter and config.lora.export != "merged"
        self.parts["model"] = width * (
            shape.adapter if is_adapter else shape.parameters + shape.frozen_tower
        )
        rollout = config.rollout
        samples = steps_left * rollout.prompts_per_step * rollout.samples_per_prompt
        of_routes = 2 * shape.routes if config.train.replay_routing else 0
        tokens = samples * (answer_tokens or min(rollout.max_new_tokens, shape.context))
        self.parts["trajectories~"] = tokens * (_TOKEN_BYTES + of_routes)

    def line(self) -> str:
        parts = " + ".join(f"{name} {size / 2**30:.1f}" for name, size in self.parts.items())
        return f"  disk, still to write: {sum(self.parts.values()) / 2**30:.1f} = {parts or 'none'}"

    def check(self) -> None:
        """Refuse what cannot fit, and warn of what may not."""
        folders = self._folder.checkpoint(0).parents
        disk = shutil.disk_usage(next(filter(os.path.isdir, folders)))
        # Some network file systems give no size.
        if not disk.total:
            return
        exact = {name: size for name, size in self.parts.items() if not name.endswith("~")}
        free = disk.free + self._half_written_bytes()
        room = f"{self._folder.root} has {gib(free)} free"
        if sum(exact.values()) > free:
            parts = ", ".join(f"{name} {gib(size)}" for name, size in exact.items())
            raise InputError(
                f"output: the run needs at least {gib(sum(exact.values()))} of disk ({parts}), and "
                f"{room}. Choose another disk, or keep fewer with checkpoint.keep, keep_every and "
                "every_minutes."
            )
        if sum(self.parts.values()) > free:
            log.warning(
                f"if every answer is of full length the run needs {gib(sum(self.parts.values()))} "
                f"of disk, and {room}."
            )

    def _half_written_bytes(self) -> int:
        """Measure what a job that was killed in a save has left, which the next one removes."""
        checkpoints = self._folder.checkpoint(0).parent
        halves = [*checkpoints.glob(".*.partial"), files.partial_path(self._folder.model)]
        total = 0
        for half in halves:
            total += sum(path.stat().st_size for path in half.glob("*"))
        return total
