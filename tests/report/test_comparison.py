"""From a sweep, or from single runs, to tables and figures."""

import csv
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from stored_runs import write_run

from rankshift import InputError, cli
from rankshift.report.seeds import t_95
from rankshift.storage import files, sweep_folder

ODD = "=1+1 <b>\\input{x} 5%/../a_b $\\alpha$ 模型\x1b"


def report(*words):
    cli.app(["report", *map(str, words)], standalone_mode=False)


def rows_of(path):
    return list(csv.reader(path.read_text().splitlines()))


def texts_of(svg):
    return ["".join(each.itertext()) for each in ElementTree.parse(svg).findall(".//{*}text")]


@pytest.fixture
def finish(make_config):
    def finish(root, rewards, *changes, tokens=100, **more):
        lines = [
            {"step": n, "reward": reward, "num_tokens": tokens * (n + 1), "step_time": 900} | more
            for n, reward in enumerate(rewards)
        ]
        evaluations = [{"step": 0, "eval_pass@1": 0}, {"step": len(lines), "eval_pass@1": 0.5}]
        folder = write_run(root, make_config(f"steps={len(lines)}", *changes), lines, evaluations)
        files.write_json(folder.summary, {"steps": len(lines), "wall_seconds": 7.0})
        return folder

    return finish


@pytest.fixture
def sweep(finish, tmp_path):
    """Three seeds of one setting have finished, and one of another."""
    root = tmp_path / "sweep"
    grid = {"model.name": ["plain", ODD], "seed": [0, 1, 2]}
    sweep_folder.write(root, grid)
    cells = sweep_folder.cells(root, grid)
    assert {cell.folder.root.parent for cell in cells} == {root}
    for cell, reward in zip(cells, [1.0, 2.0, 3.0, 5.0], strict=False):
        finish(cell.folder.root, [0.0, reward], kl=0.25 if reward < 3 else None)
    return root


@pytest.mark.parametrize(("freedom", "t"), [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042)])
def test_students_t_is_that_of_the_printed_tables(freedom, t):
    assert t_95(freedom) == pytest.approx(t, rel=3e-4)


def test_a_sweep_gets_means_intervals_and_figures_in_which_text_stays_text(sweep, capsys):
    report(sweep)
    printed = capsys.readouterr().out
    assert re.search(r"plain +2 ± 2\.484 +3 of 3", printed)
    assert (printed.count("missing: "), "\x1b" in printed) == (2, False)
    head, first, second = rows_of(sweep / "report.csv")
    assert head == ["model.name", "reward_mean", "reward_ci95", "runs", "missing"]
    assert float(first[2]) == pytest.approx(4.303 / 3**0.5, rel=1e-3)
    assert second == [f"'{ODD}", "5.0", "", "1", "2"]
    latex = r"=1+1 \textless{}b\textgreater{}\textbackslash{}input\{x\} 5\%/../a\_b \$"
    assert latex in (sweep / "report.tex").read_text()
    page = (sweep / "report.html").read_text()
    assert ("<b>" in page, page.count("<svg")) == (False, 1)
    shown = texts_of(sweep / "report-reward-by-steps.svg")
    assert {"model.name=plain (3 seeds)", f"model.name={ODD[:-1]}\\x1b (1 seed)"} <= set(shown)
    pdf = sweep / "report-reward-by-steps.pdf"
    assert b"/Type3" not in pdf.read_bytes()
    if shutil.which("pdftotext"):
        words = subprocess.run(["pdftotext", pdf, "-"], capture_output=True, text=True).stdout
        assert "$\\alpha$ \\u6a21\\u578b" in words

    before = {path: path.read_bytes() for path in sweep.glob("report*")}
    report(sweep)
    assert {path: path.read_bytes() for path in sweep.glob("report*")} == before
    pdf.write_bytes(b"%PDF-1.4 my own")
    with pytest.raises(InputError, match=r"steps\.pdf is there, and is no report"):
        report(sweep, "--last=2")
    assert (sweep / "report.csv").read_bytes() == before[sweep / "report.csv"]


def test_a_table_takes_several_metrics_each_with_its_spread_and_its_seeds(sweep, capsys):
    metrics = [f"--metric={name}" for name in ("reward", "kl", "wall_seconds")]
    report(sweep, *metrics, "--last=2", "--spread=std")
    assert re.search(r"plain +1 ± 0\.5 +0\.25 ± 0 \(of 2\) +7 ± 0 +3 of 3", capsys.readouterr().out)
    head, first, _ = rows_of(sweep / "report.csv")
    assert dict(zip(head[1:7], first[1:], strict=False)) == {
        "reward_mean": "1.0",
        "reward_std": "0.5",
        "reward_seeds": "3",
        "kl_mean": "0.25",
        "kl_std": "0.0",
        "kl_seeds": "2",
    }
    report(sweep, "--metric=wall_seconds")
    with pytest.raises(InputError, match="Did you mean reward"):
        report(sweep, "--metric=rewards")


def test_seeds_meet_at_equal_tokens_and_gpu_hours_and_not_at_equal_steps(finish, tmp_path):
    """Both gain 1 for 100 tokens, and for half an hour of a rank."""
    slow = finish(tmp_path / "a", [0, 1, 2, 3, 4], "seed=0")
    fast = finish(tmp_path / "b", [0, 2, 4, 8], "seed=1", tokens=200)
    starts = [{"checkpoint": 0, "workers": 4}, {"checkpoint": 2, "workers": 1, "gpus": 8}]
    files.write_lines(fast.attempts, [{"event": "start"} | each for each in starts])
    axes = ["--against=tokens", "--against=gpu-hours"]
    options = ["--by=train.loss", "--spread=std", f"--output={tmp_path}/p.html"]
    report(slow.root, fast.root, *axes, *options)
    for axis, per_reward in {"tokens": 100, "gpu-hours": 0.5}.items():
        head, *points = rows_of(tmp_path / f"p-reward-by-{axis}.csv")
        assert head == ["train.loss", axis, "reward_mean", "reward_std", "seeds"]
        numbers = [list(map(float, point[1:])) for point in points]
        assert numbers == [[x * per_reward, x, 0, 2] for x in (0, 1.5, 3, 4)]
    assert "CPU rank-hours" in texts_of(tmp_path / "p-reward-by-gpu-hours.svg")


def test_a_long_curve_is_averaged_and_says_so(finish, tmp_path):
    run = finish(tmp_path / "run", list(range(1000)))
    report(run.root, "--compare", "--metric=reward", "--metric=eval_pass@1")
    points = rows_of(run.root / "report-reward-by-steps.csv")[1:]
    assert (len(points), points[0]) == (250, ["1.5", "1.5", "", "1"])
    assert "(means of 4 steps)" in texts_of(run.root / "report-reward-by-steps.svg")
    held_out = rows_of(run.root / "report-eval_pass_1-by-steps.csv")[1:]
    assert [point[:2] for point in held_out] == [["0.0", "0.0"], ["1000.0", "0.5"]]


def test_mixtures_are_told_apart_by_the_key_inside_a_set(finish, tmp_path, capsys):
    def run(weight):
        sets = {"a": {"path": "a.csv"}, "b": {"path": "b.csv", "weight": weight}}
        changes = ["data.path=null", f"data.sets={json.dumps(sets)}"]
        return finish(tmp_path / str(weight), [weight], *changes).root

    runs = [run(1), run(3)]
    for options in (["--compare"], ["--by=data.sets.b.weight"]):
        report(*runs, f"--output={tmp_path}/p.html", *options)
        column = [line.split()[0] for line in capsys.readouterr().out.splitlines()[:-1]]
        assert column == ["data.sets.b.weight", "1.0", "3.0"]


def test_single_runs_are_grouped_by_the_settings_in_which_they_differ(finish, tmp_path, capsys):
    def table(*runs, options=()):
        output = f"--output={tmp_path}/p.html"
        report(*(run.root for run in runs), "--compare", "--metric=steps", output, *options)
        return [re.split("  +", line) for line in capsys.readouterr().out.splitlines()[:-1]]

    first = finish(tmp_path / "a", [0], "seed=0")
    second = finish(tmp_path / "b", [0], "seed=1", "checkpoint.every=7")
    other = finish(tmp_path / "c", [0, 0], "seed=0", "train.loss=grpo")
    assert table(first, second, other, first) == [
        ["steps", "train.loss", "steps ± 95% CI", "runs"],
        ["1", "dapo", "1 ± 0", "2 of 2"],
        ["2", "grpo", "2", "1 of 1"],
    ]
    by_lag = ["--by=rollout.lag"]
    assert table(second, other, options=by_lag)[1] == ["1", "1.5 ± 6.353", "2 of 2"]
    # One seed twice is not two seeds.
    again = finish(tmp_path / "d", [0], "seed=0")
    assert [line[0] for line in table(first, again)] == ["run", str(first.root), str(again.root)]
    with pytest.raises(InputError, match="share a seed"):
        table(first, other, options=by_lag)
    with pytest.raises(InputError, match=r"Did you mean train\.loss"):
        table(first, other, options=["--by=train.los"])
    secret = [f"tools.environment_args={json.dumps({'key': key})}" for key in ("s3cr3t", "other")]
    hidden = [finish(tmp_path / str(n), [0], f"seed={n}", secret[n]) for n in range(2)]
    lines = table(*hidden)
    assert (len(lines), "s3cr3t" in str(lines)) == (3, False)


def test_a_run_that_has_yet_to_make_its_added_steps_is_not_finished(finish, tmp_path):
    done = finish(tmp_path / "a", [1], "seed=0", "steps=1")
    extended = finish(tmp_path / "b", [5], "seed=1", "steps=2")
    report(done.root, extended.root, "--compare", "--by=train.loss", f"--output={tmp_path}/p.html")
    (row,) = csv.DictReader((tmp_path / "p.csv").read_text().splitlines())
    assert (row["reward_mean"], row["runs"]) == ("1.0", "1")
    report(extended.root)
    assert "Not finished: 1 of 2 steps" in (extended.root / "report.html").read_text()


def test_evaluations_are_compared_by_their_scores(make_config, tmp_path):
    roots = [tmp_path / name for name in "ab"]
    for seed, root in enumerate(roots):
        line = {"step": 0, "eval_maths_reward": 0.25 + seed / 2, "eval_code_reward": 1.0}
        only = ["eval={path: test.jsonl, only: true}", "steps=0"]
        config = make_config(*only, f"seed={seed}", f"ranks.stall_seconds={100 + seed}")
        files.write_json(write_run(root, config, [], [line]).summary, {"steps": 0})
    report(*roots, "--compare", "--output", tmp_path / "both.html")
    (row,) = csv.DictReader((tmp_path / "both.csv").read_text().splitlines())
    assert (row["eval_maths_reward_mean"], row["eval_code_reward_mean"]) == ("0.5", "1.0")
    assert row["runs"] == "2"
