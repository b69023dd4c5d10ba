"""`report`, and the simulator's calibration, on run folders whose contents are known."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from stored_runs import episode, group_at, store, write_run

import jobs
from groups import group_of, sample_of
from rankshift import InputError
from rankshift.report.activity import Activity
from rankshift.report.page import write_report
from rankshift.report.trace import recent_spans
from rankshift.simulate import forecast
from rankshift.storage import trajectories

HOSTILE = '</pre><script>document.title="ran"</script><img src=x onerror=alert(1)> & {{ 7*7 }}'


def span(rank, name, start_s, seconds, **work):
    times = {"ts": round(start_s * 1e6), "dur": round(seconds * 1e6)}
    return {"name": name, "tid": rank, "args": {"step": 0} | work} | times


# Generating costs 0.01 s a prompt token, 0.1 s a step and 0.01 s a row. Training costs 0.02 s a
# prompt token and 0.05 s a completion token. Nothing runs from 4 to 5 s.
SPANS = [
    span(0, "generate", 0, 1, prompt_tokens=100),
    span(0, "generate", 1, 3, decode_steps=10, decode_rows=200),
    span(1, "train", 5, 1, groups=1, prompt_tokens=25, completion_tokens=10),
    span(1, "train", 6, 1.5, groups=1, prompt_tokens=25, completion_tokens=20),
    span(1, "train", 7.5, 1.5, groups=1, prompt_tokens=50, completion_tokens=10),
    span(0, "update", 9, 1),
    span(1, "update", 9, 1),
]


@pytest.fixture
def make_run(make_config, tmp_path):
    def make(name, finished=True):
        config = make_config("steps=1", f"slurm.account={json.dumps(HOSTILE)}")
        folder = write_run(tmp_path / name, config)
        if finished:
            samples = [
                sample_of([1, 2], [0, 0], text=HOSTILE, reward=reward) for reward in (None, 1, 0)
            ]
            folder.archive(0).write_bytes(trajectories.encode([group_of([1] * 9, samples)]))
            folder.metrics.write_text(
                '{"step": 0, "reward": null, "loss": 1, "completions/mean_length": 2}\n'
            )
            small = {"decode_probes": [{"seconds": 0.3, "rows": 20}, {"seconds": 0.12, "rows": 2}]}
            folder.trace.write_text(json.dumps({"traceEvents": SPANS, "otherData": small}))
            folder.summary.write_text(
                '{"steps": 1, "wall_seconds": 10, "busy_fraction": 0.5, "resizes": 0}'
            )
        return folder

    return make


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def check_page(html):
    page = Page(html)
    assert not {"script", "img", "link", "b1"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert page.text.count(HOSTILE) >= 2
    assert "<b1>&" in page.text
    assert "Not finished: 0 of 1 steps" in page.text
    # A legend, a timeline and a split for the finished run, and two charts of both.
    assert (page.tags.count("svg"), page.tags.count("polyline")) == (3 + 2, 2 * 2)


def test_idle_time_is_split_by_what_it_waited_for():
    assert Activity(SPANS).shares() == pytest.approx(
        {"generate": 0.2, "train": 0.2, "update": 0.1, "switch": 0, "checkpoint": 0, "judge": 0}
        | {"idle: waiting for samples": 0.2, "idle: waiting for training": 0.2}
        | {"idle: waiting for rewards or messages": 0.1}
    )


def test_the_page_is_self_contained_and_text_stays_text(make_run, tmp_path):
    folders = [make_run("<b1>&").root, make_run("young", finished=False).root]
    assert jobs.cli("report", *folders, cwd=tmp_path) == (0, "wrote report.html\n")
    check_page((tmp_path / "report.html").read_text())


def test_any_metric_gets_a_chart_and_an_unknown_one_a_message(make_run, tmp_path):
    folder = make_run("run")
    folder.metrics.write_text('{"step": 0, "grad_norm": 2, "epoch": 1}\n')
    write_report([folder], tmp_path / "report.html", "epoch")
    assert "<h2>epoch</h2>" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="Did you mean grad_norm"):
        write_report([folder], tmp_path / "report.html", "gradnorm")


def test_a_run_that_was_stopped_during_step_0_gets_a_page(make_run, tmp_path):
    folder = make_run("young", finished=False)
    folder.trace.write_text(json.dumps({"traceEvents": SPANS[:2]}))
    write_report([folder], tmp_path / "report.html")
    assert "Not finished: 0 of 1 steps" in (tmp_path / "report.html").read_text()


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_sees_the_same_page(make_run, tmp_path):
    write_report([make_run("<b1>&"), make_run("young", finished=False)], tmp_path / "report.html")
    flags = ["headless", "disable-gpu", "no-first-run", "disable-background-networking", "dump-dom"]
    flags += ["disable-component-update", "host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"user-data-dir={tmp_path}/profile", *["no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "report.html").as_uri()]
    check_page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)


def test_a_sharded_runs_costs_are_those_of_the_seats_that_others_waited_for(make_run):
    # A pass costs 0.3 s, and tokens cost what they do in SPANS. Rank 1 is 1 s late each time.
    rounds = [((25, 10), (0, 0)), ((5, 5), (25, 20)), ((50, 10), (10, 10)), ((0, 0), (80, 40))]
    spans = [each for each in SPANS if each["name"] != "train"]
    for number, seats in enumerate(rounds):
        seconds = 0.3 + max(0.02 * prompt + 0.05 * completion for prompt, completion in seats)
        for rank, (prompt, completion) in enumerate(seats):
            work = {"prompt_tokens": prompt, "completion_tokens": completion}
            work |= {"passes": 1, "seats": [prompt + completion]}
            spans.append(span(rank, "train", 10 * number + rank, seconds + 1 - rank, **work))
    folder = make_run("run")
    facts = {"decode_probes": [], "shards": 2}
    folder.trace.write_text(json.dumps({"traceEvents": spans, "otherData": facts}))
    scenario, _ = forecast.load(folder.root, [])
    costs = scenario.costs
    assert scenario.shards == 2
    found = (costs.train_pass, costs.train_prompt_token, costs.train_completion_token)
    assert found == pytest.approx((0.3, 0.02, 0.05), abs=1e-5)


def test_a_runs_costs_and_load_are_recovered_and_stretched(make_run):
    scenario, steps = forecast.load(make_run("run").root, ["steps=3", "costs.switch=2"])
    assert scenario.costs.model_dump(exclude={"message", "jitter"}) == pytest.approx(
        {"prompt_token": 0.01, "decode_step": 0.1, "decode_row": 0.01, "update": 1, "switch": 2}
        | {"decode_context_token": 0, "update_parameter": 0, "update_byte": 0}
        | {"train_group": 0, "train_pass": 0, "train_pair": 0}
        | {"train_prompt_token": 0.02, "train_completion_token": 0.05},
        abs=1e-6,
    )
    assert [len(step) for step in steps] == [5, 5, 5]
    assert (steps[2][4].prompt_tokens, steps[2][4].lengths) == (9, [2, 2, 2])


def test_the_end_of_a_long_trace_gives_whole_steps_of_every_rank(make_run):
    spans = [
        span(rank, name, 10 * step + start_s, seconds, step=step)
        for saved in range(0, 40, 10)
        for rank in range(3)
        for step in range(saved, saved + 10)
        for name, start_s, seconds in (("generate", 0, 3 * (rank + 1)), ("update", 9, 1))
    ]
    folder = make_run("run")
    folder.trace.write_text(json.dumps({"traceEvents": spans, "otherData": {}}))
    for share, steps in ((0.01, 9), (0.4, 9), (0.6, 19), (1, None)):
        found, traced = recent_spans(folder, int(share * folder.trace.stat().st_size))
        activity = Activity(found)
        assert (traced, activity.wall_seconds) == (steps, 10 * (steps or 40))
        assert activity.shares()["generate"] == pytest.approx(0.6)


def test_a_huge_episode_loses_its_middle(make_run, tmp_path):
    folder = make_run("run")
    texts = ["ask ", "first" + "x" * 200_000 + "last", *["go on ", "yes "] * 500, "so ", "done"]
    store(folder, [group_at(0, 0, [episode(1.0, texts)])])
    write_report([folder], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert len(page) < 100_000
    assert all(word in page for word in ("firstx", "xlast", "characters left out", "done"))
