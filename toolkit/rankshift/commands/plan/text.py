"""A finished plan: its best layout, as a table for people and as JSON lines."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankshift.commands.plan.basis import CPU, Basis
from rankshift.commands.plan.inputs import Inputs, left_out
from rankshift.commands.plan.layouts import Layout
from rankshift.config import yaml_file
from rankshift.config.loading import set_key

# The best layout is the fastest of those that cost at most so many times the cheapest.
_WORTH_PAYING = 1.25
# How far off a step was at worst, against the published times in docs/planning.md.
_ERROR = 0.4
_CHECKED_GPUS = ("a100", "h100", "h200")


@dataclass(frozen=True)
class Plan:
    inputs: Inputs
    basis: Basis
    layouts: list[Layout]
    misfits: list[tuple[str, str]]

    @property
    def best(self) -> Layout:
        safe = [each for each in self.layouts if not each.doubts] or self.layouts
        budget = _WORTH_PAYING * min(each.node_hours for each in safe)
        affordable = [each for each in safe if each.node_hours <= budget]
        return min(affordable, key=lambda each: each.wall_s)

    def json_lines(self) -> list[str]:
        return [json.dumps(self._row(layout)) for layout in self.layouts]

    def _row(self, layout: Layout) -> dict[str, Any]:
        config = layout.config
        row = {
            "nodes": config.slurm.nodes,
            "policy": layout.policy,
            "shards": layout.memory.setup.shards,
            "tensor_parallel": config.rollout.tensor_parallel,
            "step_seconds": layout.step_s,
            "node_hours": layout.node_hours,
        }
        if layout.policy == "colocated":
            row["generate_seconds"] = layout.step_s * (1 - layout.training_share)
            row["train_seconds"] = layout.step_s * layout.training_share
        return row | {
            "activation_checkpointing": layout.memory.setup.activation_checkpointing,
            "steps": config.steps,
            "wall_seconds": layout.wall_s,
            "requeues": layout.requeues,
            "disk_bytes": round(layout.disk_bytes),
            "best": layout is self.best,
            "overrides": _overrides(layout),
            "warnings": layout.doubts + layout.warnings,
            "rests_on": self._rests_on(),
            "may_be_off": self._may_be_off(),
            "leaves_out": left_out(self.inputs.config, self.inputs.shape),
        }

    def text(self) -> str:
        best = self.best
        changes: dict[str, Any] = {}
        for key, value in best.changes.items():
            set_key(changes, key, value)
        low = best.node_hours * (1 - _ERROR)
        high = best.node_hours * (1 + _ERROR)
        left = "; ".join(left_out(self.inputs.config, self.inputs.shape))
        paragraphs = [
            self._title(),
            _table([self._cells(layout) for layout in self.layouts]),
            f"* The best: the fastest that costs at most {_WORTH_PAYING} times the cheapest.\n"
            f"  Expect {_number(low)} to {_number(high)} node-hours. Merge this into the config:",
            yaml_file.dump(changes).rstrip(),
            f"or give: {shlex.join(_overrides(best))}",
            "\n".join(best.memory.lines()),
            f"The times are simulated, and rest on {self._rests_on()}.\n{self._may_be_off()}"
            + (f"\nThey leave out: {left}." if left else ""),
        ]
        return "\n\n".join(paragraphs)

    def notes(self) -> list[str]:
        """Say what does not fit, and what to beware of."""
        notes = [f"does not fit on {place}: {cause}" for place, cause in self.misfits]
        counts: dict[str, dict[int, None]] = {}
        for layout in self.layouts:
            for warning in layout.doubts + layout.warnings:
                counts.setdefault(warning, {})[layout.config.slurm.nodes] = None
        for warning, nodes in counts.items():
            notes.append(f"warning: at slurm.nodes={','.join(map(str, nodes))}: {warning}")
        config = self.inputs.config
        allowed = self.basis.memory_gib(config)
        if config.slurm.gpus_per_node and allowed < 0.95 * self.basis.gpu.memory_gib:
            notes.append(
                f"warning: the plan keeps to slurm.gpu_memory_gib={allowed:g}. To use all of the "
                f"{self.basis.name}, set it to {self.basis.gpu.memory_gib:g}."
            )
        if not self.inputs.are_steps_known:
            notes.append(
                f"warning: only the data tells how many steps epochs={config.epochs:g} makes, so "
                f"the totals are for {self.inputs.steps}. Give steps=N, or no --prompt-tokens."
            )
        return notes

    def _title(self) -> str:
        config = self.inputs.config
        load = self.inputs.load
        gpus = config.slurm.gpus_per_node
        place = f"nodes of {gpus} {self.basis.name}" if gpus else "CPU nodes"
        each = "rows" if config.is_supervised else f"x {config.rollout.samples_per_prompt} samples"
        return (
            f"{config.model.name} on {place}: {self.inputs.steps} steps of "
            f"{config.rollout.prompts_per_step} {each}\n"
            f"prompts of {load.prompt_tokens:,} tokens, answers of {load.answer_tokens:,.0f} "
            f"(spread {load.spread:g}, at most {load.limit:,}), jobs of {config.slurm.time}"
        )

    def _cells(self, layout: Layout) -> dict[str, str]:
        config = layout.config
        return {
            "": "*" if layout is self.best else "",
            "nodes": str(config.slurm.nodes),
            "policy": Path(layout.policy).name,
            "shards": str(layout.memory.setup.shards),
            "tensor parallel": str(config.rollout.tensor_parallel),
            "step, s": _number(layout.step_s),
            "wall, h": _number(layout.wall_s / 3600),
            "node-hours": _number(layout.node_hours),
            "requeues": str(layout.requeues),
            "disk, GiB": _number(layout.disk_bytes / 2**30),
        }

    def _rests_on(self) -> str:
        basis = self.basis
        gpu = basis.gpu
        rates = f"{gpu.product_flops / 1e12:.4g} TFLOP/s, {gpu.memory_gb_per_s:.4g} GB/s"
        sheet = f"the data sheet of the {basis.name} ({rates})"
        if basis.name == CPU:
            sheet = f"this machine's cores, as measured just now ({rates})"
        if not basis.factors:
            return sheet
        factors = ", ".join(f"{kind} x{factor:.2f}" for kind, factor in basis.factors.items())
        return f"{sheet}, corrected by {basis.source}: {factors}"

    def _may_be_off(self) -> str:
        if not self.inputs.config.slurm.gpus_per_node:
            return f"A step may be off by {_ERROR:.0%}, and by more for a tiny model."
        if self.basis.factors:
            return (
                f"A step may still be off by {_ERROR:.0%}, the less the more the measured work "
                "is like this."
            )
        config = self.inputs.config
        is_checked = config.is_supervised or config.rollout.traits.extra
        if is_checked and self.basis.name.lower() in _CHECKED_GPUS:
            return (
                f"A step may be off by {_ERROR:.0%}, judging by other frameworks' published times."
            )
        return (
            f"A step may be off by {_ERROR:.0%} or more: no published time checks this GPU with "
            "this engine."
        )


def _overrides(layout: Layout) -> list[str]:
    return [f"{key}={yaml_file.as_override(value)}" for key, value in layout.changes.items()]


def _number(value: float) -> str:
    """Write three digits, or all that come before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(rows: list[dict[str, str]]) -> str:
    titles = {title: title for title in rows[0]}
    rows = [titles, *rows]
    widths = {title: max(len(row[title]) for row in rows) for title in titles}
    lines = ["  ".join(row[title].rjust(widths[title]) for title in titles) for row in rows]
    return "\n".join(lines)
