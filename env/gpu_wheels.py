"""Brings the small packages that `make test-gpu` needs to a node without a network.

    gpu_wheels.py gather FOLDER             on a login node: download what this Python lacks
    gpu_wheels.py run FOLDER SCRIPT ...     on the GPU node: run the script with those wheels

The site's own packages are never changed. It needs only pip and the standard library.
"""

import configparser
import json
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# These are large, and the check has no use for them.
UNUSED = ("aiohttp", "math-verify", "pyarrow", "tensorboard")
FOR_THE_TESTS = ["psutil", "pytest>=7"]
GATHER = "On a node with a network, run `make gpu-wheels` with the same PYTHON."


def name_of(requirement: str) -> str:
    return re.split(r"[<>=!~ ]", requirement)[0].lower().replace("_", "-")


def requirements() -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = setup["options"]["install_requires"].strip().splitlines()
    return [line for line in lines if name_of(line) not in UNUSED] + FOR_THE_TESTS


def installed(path: list[str]) -> dict[str, str]:
    return {name_of(each.name or ""): each.version for each in distributions(path=path)}


def pip(*words: object) -> str:
    command = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    done = subprocess.run([*command, *map(str, words)], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"error: `pip {words[0]}` has failed, for the reason above.")
    return done.stdout


def gather(folder: Path) -> None:
    versions = installed(sys.path)
    if "torch" not in versions:
        sys.exit(f"error: {sys.executable} has no torch. Load your site's module, or set PYTHON.")
    # So pip may not choose another torch.
    wanted = [*requirements(), f"torch==={versions['torch']}"]
    report = json.loads(pip("install", "--dry-run", "--prefer-binary", "--report", "-", *wanted))
    missing = {each["metadata"]["name"]: each["metadata"]["version"] for each in report["install"]}
    pins = [f"{name}=={version}" for name, version in missing.items()]
    # A site's mpi4py is tied to its own MPI, which may have no launcher for a single node.
    if "mpich" in missing and "mpi4py" not in missing:
        pins.append("mpi4py")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as fresh:
        if pins:
            pip("download", "--no-deps", "--only-binary", ":all:", "--dest", fresh, *pins)
        wheels = [path.replace(folder / path.name) for path in sorted(Path(fresh).iterdir())]
    (folder / "wheels.txt").write_text("".join(f"{path.name}\n" for path in wheels))
    size = sum(path.stat().st_size for path in wheels)
    print(f"gathered {len(wheels)} wheels, {size / 1e6:.1f} MB, in {folder}")


def run(folder: Path, command: list[str]) -> int:
    listing = folder / "wheels.txt"
    wheels = [folder / name for name in listing.read_text().split()] if listing.exists() else []
    with tempfile.TemporaryDirectory(dir=folder if wheels else None) as prefix:
        if wheels:
            # --target would drop mpich's library. Without --ignore-installed, pip would remove
            # the site's older copy of a package.
            alone = ["--no-index", "--no-deps", "--ignore-installed", "--no-warn-script-location"]
            pip("install", *alone, "--prefix", prefix, *wheels)
        own = [str(path.resolve()) for path in Path(prefix).glob("**/python3*/*-packages")]
        found = installed([*own, *sys.path])
        if missing := [name for name in map(name_of, requirements()) if name not in found]:
            sys.exit(f"error: {sys.executable} lacks {', '.join(missing)}. {GATHER}")
        path = [str(ROOT / "toolkit"), *own, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
        # mpi4py would look only in this Python's own prefix, and then take the site's library.
        for library in Path(prefix).glob("**/lib/libmpi.so.*"):
            environment["MPI4PY_LIBMPI"] = str(library.resolve())
        return subprocess.run([sys.executable, *command], env=environment).returncode


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["gather", folder]:
            gather(Path(folder))
        case ["run", folder, *command]:
            sys.exit(run(Path(folder), command))
        case _:
            sys.exit(__doc__)
