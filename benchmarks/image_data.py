"""The peak memory of checking 1,000 and 10,000 images, and what looking for images costs text.

The images are synthetic: JPEG files of noise, each of 128 x 128 pixels and about 10 kB.
"""

import io
import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
from PIL import Image

from rankshift.config.inputs import DataConfig
from rankshift.data.dataset import Reader
from rankshift.data.images import ImageReader

TEXT_ROWS = 50_000


def write(folder: Path, count: int) -> None:
    """Write the same rows with paths as rows.jsonl, and with bytes as rows.parquet."""
    rng = np.random.default_rng(0)
    contents = []
    for number in range(count):
        content = io.BytesIO()
        Image.fromarray(rng.integers(0, 256, (128, 128, 3), np.uint8)).save(content, "JPEG")
        contents.append(content.getvalue())
        (folder / f"{number}.jpg").write_bytes(contents[-1])
    rows = [{"prompt": "What is it?", "image": f"{number}.jpg"} for number in range(count)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    table = pyarrow.table({"prompt": ["What is it?"] * count, "image": contents})
    # The datasets library writes images in row groups of this size.
    pyarrow.parquet.write_table(table, folder / "rows.parquet", row_group_size=100)


def check(path: Path, images: ImageReader | None) -> float:
    """Check the rows as a run does, and return the CPU's seconds."""
    began = time.process_time()
    Reader(DataConfig(path=str(path))).read(images=images)
    return time.process_time() - began


def peak_mib(path: Path) -> float:
    check(path, ImageReader(lambda _: 64))
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for count in (1_000, 10_000):
            write(folder, count)
            for name in ("rows.jsonl", "rows.parquet"):
                with multiprocessing.get_context("spawn").Pool(1) as fresh:
                    print(f"{count:,} in {name}: {fresh.apply(peak_mib, [folder / name]):.0f} MiB")
        text = folder / "text.jsonl"
        text.write_text('{"prompt": "What is 2 + 2?", "answer": "4"}\n' * TEXT_ROWS)
        looking = ImageReader(lambda _: 0, why_not="the model reads text")
        for label, images in (("not looking", None), ("looking", looking)):
            microseconds = 1e6 * min(check(text, images) for _ in range(3)) / TEXT_ROWS
            print(f"a row of text, {label} for images: {microseconds:.1f} us")


if __name__ == "__main__":
    main()
