"""The `rankshift` command. Asking for help loads neither torch nor MPI."""

import json
import shlex
import signal
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from rankshift import __version__, api
from rankshift.commands import sweep
from rankshift.commands.evaluate import evaluate
from rankshift.commands.export import export_step
from rankshift.commands.reproduce import reproduce
from rankshift.commands.samples import Filter, print_samples
from rankshift.config.loading import load_config
from rankshift.demo import demo_config
from rankshift.errors import InputError
from rankshift.launch.task import errors_as_exit_status
from rankshift.printing import print_log, without_control_codes
from rankshift.report.bands import Axis
from rankshift.report.comparison import write_comparison
from rankshift.report.page import write_report
from rankshift.report.seeds import Spread, settings_in
from rankshift.report.sweep_table import Table
from rankshift.simulate import forecast
from rankshift.slurm import restart, status
from rankshift.slurm.doctor import examine
from rankshift.storage import sweep_folder
from rankshift.storage.run_folder import RunFolder

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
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


@app.command("batch-loop")
def batch_loop(config: ConfigFile, overrides: Overrides = None) -> None:
    """For your own batch script: print a shell function `srun` that restarts failed ranks."""
    settings = load_config(config, overrides or ())
    keys = settings.slurm.model_dump_json(include={"min_nodes", "retries", "warning_seconds"})
    python = shlex.join([sys.executable, "-P"])
    print(restart.shell(python, True, settings.output, keys))


@app.command("sweep")
def sweep_command(
    file: Annotated[Path, typer.Argument(help="A YAML file with base, output and grid.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Changes, as in max_parallel=4."),
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Run them here, one by one.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return when all have ended.")] = False,
) -> None:
    """Queue a run for each cell of a grid. A second call starts only what is missing or failed."""
    sweep.run(file, overrides or [], wait, api.run_with if local else None)


@app.command("reproduce")
def reproduce_command(
    folder: RunArgument,
    overrides: Overrides = None,
    submit: Annotated[bool, typer.Option("--submit", help="Run on Slurm, and wait.")] = False,
) -> None:
    """Run a finished run again in a new folder. Exits 0 when the weights are the same bits."""
    reproduce(folder, overrides or [], submit, api.submit_with if submit else api.run_with)


@app.command("evaluate")
def evaluate_command(
    config: ConfigFile,
    overrides: Overrides = None,
    submit: Annotated[bool, typer.Option("--submit", help="Run on Slurm, and wait.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only a JSON line.")] = False,
) -> None:
    """Measure model.name on the held-out prompts, without training. Writes OUTPUT-evaluation."""
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        line = evaluate(config, overrides or [], api.submit_with if submit else api.run_with)
    if as_json and line:
        print(json.dumps(line))


@app.command()
def export(
    folder: RunArgument,
    output: Annotated[Path, typer.Option(help="A new folder, for from_pretrained.")],
    step: Annotated[int | None, typer.Option(help="By default, the newest that is kept.")] = None,
    submit: Annotated[bool, typer.Option("--submit", help="Run on Slurm, and wait.")] = False,
) -> None:
    """Write a kept checkpoint as a model."""
    export_step(folder, step, output, submit)
    print(f"wrote {output}")


@app.command("status")
def status_command(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="A run's or a sweep's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines.")] = False,
) -> None:
    """Show the queue state, step, time left, GPU-hours, failures, and whether it is learning."""
    if not sweep_folder.is_sweep(folder):
        found = status.of_run(folder)
        print(json.dumps(asdict(found)) if as_json else found.text())
        return
    for name, found in sweep.overview(folder).items():
        print(json.dumps({"run": name} | asdict(found)) if as_json else found.line(name))


@app.command()
def doctor(
    config: Annotated[
        Path | None, typer.Argument(help="A config, whose output and slurm settings are checked.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Check MPI, srun, GPUs, NCCL, memory and the run folder. Under salloc it checks all."""
    settings = load_config(config or demo_config(), overrides or ())
    has_failed = False
    for finding in examine(settings):
        print(finding, flush=True)
        if finding.remedy:
            has_failed = True
    raise typer.Exit(1 if has_failed else 0)


@app.command()
def samples(
    folder: RunArgument,
    held_out: Annotated[
        bool, typer.Option("--eval", help="Print those of the evaluations.")
    ] = False,
    dropped: Annotated[bool, typer.Option("--dropped", help="Print those of flat groups.")] = False,
    step: Annotated[str | None, typer.Option(help="A step, or a range such as 10-20.")] = None,
    set_name: Annotated[str | None, typer.Option("--set", help="The name of a set.")] = None,
    row: Annotated[int | None, typer.Option(min=0, help="A row of the data, from 0.")] = None,
    min_reward: Annotated[float | None, typer.Option(help="The least reward.")] = None,
    max_reward: Annotated[float | None, typer.Option(help="The highest reward.")] = None,
    contains: Annotated[str | None, typer.Option(help="Text that follows the prompt.")] = None,
    prompt_contains: Annotated[str | None, typer.Option(help="Text in the prompt.")] = None,
    groups: Annotated[
        bool, typer.Option("--groups", help="Print the whole group of each sample that passes.")
    ] = False,
    text: Annotated[bool, typer.Option("--text", help="Print them as conversations.")] = False,
) -> None:
    """Print a run's samples in order, a JSON line for each sequence. The options filter them."""
    # End quietly when the reader, such as `head`, has had enough.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if held_out and dropped:
        raise InputError("give --eval or --dropped, and not both.")
    with redirect_stdout(sys.stderr):
        found = RunFolder.existing(folder)
        found.warn_of_lost_samples()
    kind = "eval" if held_out else "dropped" if dropped else "step"
    wanted = Filter(kind, step, set_name, row, min_reward, max_reward, contains, prompt_contains)
    print_samples(found, wanted, groups, text)


@app.command()
def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Folders of runs or of sweeps.")
    ],
    output: Annotated[
        Path | None, typer.Option(help="By default RUN/report.html, or ./report.html for several.")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="One more to chart, or one to compare. Repeat it.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Treat runs as a sweep. The options below imply it.")
    ] = False,
    last: Annotated[int | None, typer.Option(min=1, help="Final steps to average.")] = None,
    by: Annotated[
        list[str] | None, typer.Option(help="A key that tells settings apart. Repeat it.")
    ] = None,
    against: Annotated[
        list[Axis] | None, typer.Option(help="The figures' x axis. Repeat it.")
    ] = None,
    spread: Annotated[Spread | None, typer.Option(help="Of the table and the bands.")] = None,
    smooth: Annotated[int | None, typer.Option(min=1, help="Steps in a figure's point.")] = None,
) -> None:
    """Write a page on whether runs are learning, or a sweep's table and figures over seeds."""
    if output is None:
        home = folders[0] if len(folders) == 1 else Path()
        output = home / "report.html"
    asks_to_compare = any((compare, last, by, against, spread, smooth))
    if asks_to_compare or any(map(sweep_folder.is_sweep, folders)):
        table = Table(
            settings_in(folders, by or []), metric or [], last or 1, spread or Spread.CI95
        )
        written = write_comparison(table, output, against or [Axis.STEPS], smooth)
        print(f"{table.text()}\nwrote {', '.join(map(str, written))}")
        return
    write_report([RunFolder.existing(folder) for folder in folders], output, *metric or ())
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
    code = forecast.code_of(source, overrides or ())
    for count in workers or [scenario.workers]:
        outcomes = forecast.compare_policies(scenario, steps, count, code)
        form = forecast.as_json if as_json else forecast.as_table
        print(form(count, outcomes, scenario.limit_s(steps, count)), flush=True)


@app.command()
def plan(
    config: ConfigFile,
    answer_tokens: Annotated[float, typer.Option(help="An answer's mean length.")],
    words: Overrides = None,
    gpu: Annotated[
        str | None, typer.Option(help="Such as h100, or a file. By default the site's.")
    ] = None,
    prompt_tokens: Annotated[
        float | None, typer.Option(help="A prompt's mean length. By default, the data's.")
    ] = None,
    spread: Annotated[
        float | None, typer.Option(help="The standard deviation of log length. By default 0.8.")
    ] = None,
    nodes: Annotated[
        list[int] | None, typer.Option(min=1, help="Node counts to try, as in --nodes 2 4 8.")
    ] = None,
    measured: Annotated[
        Path | None, typer.Option(help="A finished run, or the result of `make test-gpu`.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines.")] = False,
) -> None:
    """Predict a run's time and node-hours for several node counts, before any job."""
    # An option takes one value, so further counts arrive among the overrides.
    more_nodes = [word for word in words or () if nodes and word.isdecimal() and int(word)]
    settings = load_config(config, [word for word in words or () if word not in more_nodes])
    counts = [*(nodes or ()), *map(int, more_nodes)]
    from rankshift.commands.plan import make_plan  # torch takes seconds to import

    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        made = make_plan(settings, gpu, answer_tokens, prompt_tokens, spread, counts, measured)
        for note in made.notes():
            print(without_control_codes(note))
    print("\n".join(made.json_lines()) if as_json else without_control_codes(made.text()))


def main() -> None:
    print_log()
    with errors_as_exit_status():
        app(prog_name="rankshift")
