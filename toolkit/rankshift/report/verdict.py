"""The findings about a run folder, each with the checkpoint to branch from."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankshift.errors import InputError
from rankshift.report.findings import Finding, History, findings_of
from rankshift.report.series import Line
from rankshift.storage import parent
from rankshift.storage.archives import list_groups, set_of
from rankshift.storage.run_folder import RunFolder, step_of

# A branch that changes one of these begins a new task, on which its parent's curves say nothing.
_THE_TASK = ("data", "rewards", "tools", "agent")


def verdict_on(folder: RunFolder, metrics: list[Line]) -> list[Finding]:
    """Nothing for a run that has trained no step."""
    manifest = folder.read_manifest()
    if not manifest:
        return []
    config = manifest["config"]
    if not _goes_on_with_its_parents_task(folder, config):
        metrics = metrics[folder.first_step() :]
    if not metrics:
        return []
    kept = _kept_checkpoints(folder)
    history = history_of(folder, config, metrics)
    return [_with_advice(finding, kept) for finding in findings_of(history)]


def history_of(folder: RunFolder, config: dict[str, Any], metrics: list[Line]) -> History:
    rollout = config["rollout"]
    is_quiet = not config.get("tracking", {}).get("warn", True)
    return History(
        metrics,
        groups_per_step=rollout["prompts_per_step"],
        cut_off_on_purpose=is_quiet or rollout.get("ignore_eos", False),
        evaluations=folder.read_evaluations(),
        held_out_samples=_held_out_samples(folder),
    )


def _goes_on_with_its_parents_task(folder: RunFolder, config: dict[str, Any]) -> bool:
    manifest = RunFolder(folder.parent).read_manifest()
    if not manifest:
        return False
    return all(manifest["config"].get(key) == config.get(key) for key in _THE_TASK)


def _held_out_samples(folder: RunFolder) -> dict[str, int]:
    newest = {set_of(archive): archive for archive in folder.archives("eval")}
    sizes = {}
    for name, archive in newest.items():
        # A damaged file is for `samples` to name. The curves are whole without it.
        with suppress(InputError):
            sizes[name] = sum(group.heading.samples for group in list_groups(archive))
    return sizes


def _kept_checkpoints(folder: RunFolder) -> list[Path]:
    """Oldest first. A branch has the one that it began with, in its copy or at its parent."""
    start = folder.start_checkpoint()
    inherited = [parent.place_of(folder, start)] if start else []
    return [path for path in inherited + folder.checkpoints() if path.exists()]


def _with_advice(finding: Finding, kept: list[Path]) -> Finding:
    """What was wrong from the start leaves nothing to go back to."""
    if not finding.good_version:
        return finding
    earlier = [path for path in kept if step_of(path) <= finding.good_version]
    if not earlier:
        advice = "No checkpoint from before then is kept: checkpoint.keep_every keeps some."
        return replace(finding, sentence=f"{finding.sentence} {advice}")
    sentence = f"{finding.sentence} Branch from checkpoint.start_from={earlier[-1]}"
    return replace(finding, sentence=sentence, checkpoint=str(earlier[-1]))
