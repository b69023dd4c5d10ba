"""Times the check of 100,000 and of a million prompts, from a cold process to rows that are ready.

The rows are synthetic, with the lengths of GSM8K's: questions of 235 bytes and answers of 280.
"""

import argparse
import csv
import gzip
import json
import pickle
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

WORDS = "she buys 12 apples and sells half of them for $3 each how many are left on Monday".split()  # noqa: SIM905
FORMATS = ("jsonl", "jsonl.gz", "csv", "parquet")


def rows(count: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    text = " ".join(rng.choices(WORDS, k=10_000))

    def cut(mean: int) -> str:
        start = rng.randrange(len(text) - 5000)
        return text[start : start + int(mean * rng.lognormvariate(-0.08, 0.4))]

    return ({"question": cut(235) + "?", "answer": f"{cut(270)}\n#### {n}"} for n in range(count))


def write(path: Path, count: int) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        # verl's layout, in which each prompt is a chat.
        chats = (
            r | {"question": [{"role": "user", "content": r["question"]}]} for r in rows(count)
        )
        batches = iter(lambda: list(islice(chats, 100_000)), [])
        pyarrow.parquet.write_table(
            pyarrow.concat_tables(map(pyarrow.Table.from_pylist, batches)), path
        )
        return
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([("question", "answer")])
            csv.writer(file).writerows(row.values() for row in rows(count))
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def check(path: str, model: str) -> None:
    import rankshift
    from rankshift.preflight.inputs import check_inputs

    data = {"path": path, "prompt_column": "question", "chat": True}
    base = {"output": f"{path}.run", "steps": 1, "model": {"name": model}, "rewards": "gsm8k"}
    inputs = check_inputs(rankshift.load_config(base | {"data": data}))
    (data,) = inputs.data.values()
    assert data[len(data) - 1].prompt
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(int(peak_kib) / 1024, len(pickle.dumps(inputs)))


def measure(path: Path, model: str) -> list[float]:
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, __file__, "--check", path, "--model", model])
    return [time.perf_counter() - began, *map(float, output.split())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS, help=f"of {', '.join(FORMATS)}")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--check", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.check:
        return check(args.check, args.model)
    print(f"measured, medians of {args.repeats}")
    print(f"{'':10}{'rows':>10}{'seconds':>9}{'peak MiB':>10}{'bytes to each rank':>20}")
    for kind in args.formats:
        with tempfile.TemporaryDirectory() as scratch:
            paths = {count: Path(scratch, f"{count}.{kind}") for count in (10**5, 10**6)}
            for count, path in paths.items():
                write(path, count)
            turns = [[measure(p, args.model) for p in paths.values()] for _ in range(args.repeats)]
        for count, runs in zip(paths, zip(*turns, strict=True), strict=True):
            seconds, peak, sent = map(median, zip(*runs, strict=True))
            print(f"{kind:10}{count:10,}{seconds:9.1f}{peak:10.0f}{sent:20,.0f}", flush=True)


if __name__ == "__main__":
    main()
