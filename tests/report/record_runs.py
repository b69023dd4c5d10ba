"""Makes the real runs that test_findings.py reads, and keeps their metrics in recorded/.

    python tests/report/record_runs.py FOLDER [NAME ...]

Run it from the repository's root.
"""

import json
import re
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

import rankshift  # noqa: E402
import tiny  # noqa: E402
from rankshift.demo import demo_config  # noqa: E402
from rankshift.report.verdict import history_of  # noqa: E402
from rankshift.storage.run_folder import RunFolder  # noqa: E402

FAULTS = HERE / "faulty_rewards.py"
EXAMPLES = (
    *("demo", "simon", "distil", "calculator", "gsm8k"),
    *("agent", "colours", "mixture", "supervised", "unit_tests"),
)


def with_held_out_rows(folder):
    """The demo's rows, with every other one also held out."""
    rows = list(map(json.loads, demo_config()["data"]["path"].read_text().splitlines()))
    for name, chosen in {"train": rows, "test": rows[::2]}.items():
        lines = [json.dumps(row | {"held_out": name == "test"}) + "\n" for row in chosen]
        (folder / f"{name}.jsonl").write_text("".join(lines))
    return [f"data.path={folder}/train.jsonl", f"eval.path={folder}/test.jsonl"]


def runs(folder):
    """Each run's base config and its changes, by name."""
    slow = ["rollout.max_new_tokens=1", "train.learning_rate=2e-6"]
    tiny_model = f"model.name={tiny.save_model('llama', folder / 'tiny')}"
    one_answer = [tiny_model, f"rewards=[{FAULTS}:pays_for_one_answer]", "rollout.max_new_tokens=1"]
    found = {
        "flat": [f"rewards=[{FAULTS}:goes_dead]", "steps=24"],
        "tiny-calm": [*one_answer, "train.learning_rate=1e-3", "steps=15"],
        "same": [
            *one_answer,
            *(f"checkpoint.start_from={folder}/tiny-calm", "train.learning_rate=0.1", "steps=35"),
        ],
        "cap": [
            tiny_model,
            f"rewards=[{FAULTS}:pays_for_length]",
            *("rollout.max_new_tokens=32", "train.learning_rate=1e-2", "steps=40"),
        ],
        "loophole": [
            f"rewards=[{FAULTS}:has_a_loophole]",
            *with_held_out_rows(folder),
            *("eval.every=3", "eval.samples_per_prompt=8", "rollout.max_new_tokens=1"),
        ],
        "entropy": [
            f"rewards=[{FAULTS}:pays_for_the_easy_half]",
            *("rollout.max_new_tokens=1", "steps=35"),
        ],
        # Only the lesser of two rewards is within the model's reach.
        "stuck": [
            f"rewards=[{{function: rankshift.demo:repeats_word, weight: 0.2}}, "
            f"{FAULTS}:never_earned]",
            *("rollout.max_new_tokens=1", "steps=40"),
        ],
        "calm": [*slow, "steps=15"],
        "too-fast": [
            *slow,
            *(f"checkpoint.start_from={folder}/calm", "train.learning_rate=1e-3", "steps=35"),
        ],
    }
    found = {name: (demo_config(), changes) for name, changes in found.items()}
    for example in EXAMPLES:
        base = demo_config() if example == "demo" else f"examples/{example}.yaml"
        data = [f"data.path={tiny.gsm8k()}"] if example == "gsm8k" else []
        found |= {f"{example}-{seed}": (base, [f"seed={seed}", *data]) for seed in range(3)}
    return found


def keep(run, path):
    """Write the metrics that the findings read, as columns of four decimals."""
    read = re.compile(r"(^step|policy_version|loss|share|weight)$|reward|entropy|teacher|grad_norm")
    ratios = ("clipped_ratio", "same_ratio")

    def columns(lines):
        keys = dict.fromkeys(key for line in lines for key in line)
        kept = [key for key in keys if read.search(key) or key.endswith(ratios)]
        return {key: [line.get(key) and round(line[key], 4) for line in lines] for key in kept}

    history = history_of(run, run.read_manifest()["config"], run.read_metrics())
    found = vars(history) | {
        "metrics": columns(history.metrics),
        "evaluations": columns(history.evaluations),
    }
    path.write_text(json.dumps(found, separators=(",", ":")) + "\n")


def main(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    (HERE / "recorded").mkdir(exist_ok=True)
    every = runs(folder)
    for name in names or every:
        base, changes = every[name]
        common = [f"output={folder / name}", "ranks={workers: 1, threads: 1}"]
        rankshift.run(rankshift.load_config(base, [*changes, *common]))
        # A parent's steps are in its branch's record.
        if "calm" not in name:
            keep(RunFolder(folder / name), HERE / "recorded" / f"{name}.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
