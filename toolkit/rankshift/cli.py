"""The `rankshift` command. Asking for help loads neither torch nor MPI."""

import json
import signal
from pathlib import Path
from typing import Annotated

import typer

from rankshift import __version__, api
from rankshift.config_file import load_config
from rankshift.demo import demo_config
from rankshift.report import forecast
from rankshift.report.page import write_report
from rankshift.storage.run_folder import RunFolder
from rankshift.storage.trajectories import read_samples

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, as in rollout.lag=0."),
]


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def rankshift(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Elastic RL post-training of language models on Slurm."""


@app.command()
def demo(overrides: Overrides = None) -> None:
    """Teach a tiny model a packaged task in about a minute. Writes runs/demo."""
    api.run(load_config(demo_config(), overrides or ()))


@app.command()
def run(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train on this machine, or as the tasks of srun. The same config again resumes."""
    api.run(load_config(config, overrides or ()))


@app.command()
def submit(
    config: ConfigFile,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the script.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Follow the job to its end.")] = False,
) -> None:
    """Train on Slurm. The same config again resumes."""
    settings = load_config(config, overrides or ())
    if dry_run:
        print(api.batch_script(settings))
    else:
        api.submit(settings, wait=wait)


@app.command()
def samples(folder: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]) -> None:
    """Print a run's samples in order, one JSON line each."""
    # End quietly when the reader, such as `head`, has had enough.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for sample in read_samples(RunFolder.existing(folder).archives()):
        print(json.dumps(sample))


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    output: Annotated[
        Path | None, typer.Option(help="By default RUN/report.html, or ./report.html for several.")
    ] = None,
) -> None:
    """Write one HTML page with the runs' timelines and curves, side by side."""
    output = output or (folders[0] if len(folders) == 1 else Path()) / "report.html"
    write_report([RunFolder.existing(folder) for folder in folders], output)
    print(f"wrote {output}")


@app.command()
def simulate(
    source: Annotated[Path, typer.Argument(help="A finished run's folder, or a YAML scenario.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Changes, as in costs.switch=3."),
    ] = None,
    workers: Annotated[
        list[int] | None, typer.Option(min=1, help="GPUs to try. Give it once for each count.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines.")] = False,
) -> None:
    """Predict how long a run takes on N GPUs under each policy, without using any."""
    scenario, steps = forecast.load(source, overrides or ())
    for count in workers or [scenario.workers]:
        outcomes = forecast.compare_policies(scenario, steps, count)
        print((forecast.as_json if as_json else forecast.as_table)(count, outcomes), flush=True)


def main() -> None:
    with api.errors_as_exit_status():
        app(prog_name="rankshift")
