"""`rankshift samples`, and episodes as conversations."""

import base64
import hashlib
import io
import json
import re
import signal
from pathlib import Path

import pytest
from PIL import Image
from stored_runs import episode, group_at, store, write_run

from rankshift import InputError, cli
from rankshift.commands.samples import Filter, print_samples
from rankshift.report.page import write_report
from rankshift.report.transcript import conversation
from rankshift.samples.image import ImageFile
from rankshift.samples.task import SUPERVISED
from rankshift.storage.archives import StoredSample
from rankshift.storage.images import keep_images

ASKED = "system: Be brief.\nuser: Plan a trip.\nassistant: "
PLANNED = ASKED + "Ask two others.\n"
# A call that goes on, two side by side that fork from it, and one that shares nothing but a word.
AGENT = [
    [ASKED, "Ask two others.\n", "tool: ok\nassistant: ", "Waiting.\n"],
    [PLANNED + "user: Trains?\nassistant: ", "At nine.\n"],
    [PLANNED + "user: Hotels?\nassistant: ", "None \x1b[2J<b>free.\n"],
    ["system: Sum up.\nassistant: ", "Go by day.\n"],
]


@pytest.fixture
def folder(make_config, tmp_path):
    folder = write_run(tmp_path / "run", make_config())
    for step in range(3):
        groups = []
        for row in range(2):
            answers = {0.0: "no", 0.5: f"maybe {step}", None: "lost"} | {step * row: "yes"}
            samples = [episode(r, [f"Question {row}?", text]) for r, text in answers.items()]
            groups.append(group_at(step, row, samples))
        store(folder, groups)
    store(folder, [group_at(3, 0, [episode(1.0, *AGENT), episode(0.0, [ASKED, "No.\n"])])])
    for name in ("maths", "code"):
        store(folder, [group_at(0, 0, [episode(1.0, ["?", name])])], "eval", name)
    return folder


@pytest.fixture
def printed(folder, capsys):
    def run(*words):
        cli.app(["samples", str(folder.root), *words], standalone_mode=False)
        return capsys.readouterr().out

    before = signal.getsignal(signal.SIGPIPE)
    yield run
    signal.signal(signal.SIGPIPE, before)


def test_each_sequence_has_a_line_whose_turns_are_its_own_tokens(printed):
    lines = list(map(json.loads, printed("--step=3").splitlines()))
    places = [(line["sample"], line["sequence"], line["reward"]) for line in lines]
    assert places == [(0, 0, 1), (0, 1, 1), (0, 2, 1), (0, 3, 1), (1, 0, 0)]
    for line, texts in zip(lines, AGENT, strict=False):
        assert bytes(line["prompt_ids"] + line["completion_ids"]).decode() == "".join(texts)
        assert line["prompt"] + "".join(turn["text"] for turn in line["turns"]) == "".join(texts)
        assert [turn["text"] for turn in line["turns"] if turn["by"] == "model"] == texts[1::2]


def test_a_conversation_shows_each_call_once_and_where_it_forks(printed, folder, tmp_path):
    assert printed("--step=3", "--min-reward=1", "--text").split("\n--- ") == [
        "=== step 3, row 0, sample 0: reward 1.0",
        f"prompt (sequence 0)\n{ASKED}",
        "model\nAsk two others.\n",
        "environment\ntool: ok\nassistant: ",
        "model\nWaiting.\n",
        f"context (sequence 1, which forks from sequence 0 after {len(PLANNED)} characters)\n"
        "user: Trains?\nassistant: ",
        "model\nAt nine.\n",
        f"context (sequence 2, which forks from sequence 0 after {len(PLANNED)} characters)\n"
        "user: Hotels?\nassistant: ",
        "model\nNone \\x1b[2J<b>free.\n",
        "context (sequence 3)\nsystem: Sum up.\nassistant: ",
        "model\nGo by day.\n\n\n",
    ]
    write_report([folder], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert (page.count("At nine."), page.count("&lt;b&gt;free")) == (1, 1)
    assert "sequence 2, which forks from sequence 0" in page


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--step=1-2 --min-reward=1", [(1, 1, "yes"), (2, 1, "yes")]),
        ("--step=2 --row=1 --max-reward=0.5", [(2, 1, "no"), (2, 1, "maybe 2")]),
        ("--step=0-2 --contains=2", [(2, 0, "maybe 2"), (2, 1, "maybe 2")]),
        ("--contains=2 --prompt-contains=1?", [(2, 1, "maybe 2")]),
        ("--contains=Question", []),
        ("--min-reward=2 --groups", [(2, 1, text) for text in ("no", "maybe 2", "lost", "yes")]),
        ("--eval --set=code", [(0, 0, "code")]),
    ],
)
def test_filters_choose_the_samples(printed, words, expected):
    lines = map(json.loads, printed(*words.split()).splitlines())
    assert [(line["step"], line["row"], line["completion"]) for line in lines] == expected


def test_a_group_is_printed_with_its_prompt_once(printed):
    text = printed("--step=2", "--row=1", "--groups", "--text")
    assert (text.count("=== step 2, row 1"), text.count("Question 1?")) == (4, 1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--step=9", "no such samples of step 9"),
        ("--step=last", "neither a step nor a range"),
        ("--eval --set=math", "Did you mean maths"),
        ("--min-reward=1 --max-reward=0", "no reward lies"),
        ("--min-reward=nan", "no reward lies"),
        ("--eval --dropped", "not both"),
    ],
)
def test_a_filter_that_cannot_be_met_gets_a_message(printed, words, message):
    with pytest.raises(InputError, match=message):
        printed(*words.split())


def test_finding_no_sample_is_said_beside_the_output(folder, capsys):
    print_samples(folder, Filter("dropped"), whole_groups=False, for_reading=False)
    assert capsys.readouterr() == ("", f"{folder.root} has no such samples.\n")


def test_a_given_chat_of_several_sequences_shows_its_prompt_once():
    given = episode(None, ["Hi.\n", "Hm. Yes.\n"], ["Hi.\nYes.\nWhy?\n", "So.\n"])
    given.transcript = None
    parts = conversation(StoredSample(group_at(0, 0, [given], kind=SUPERVISED), 0))
    assert [part.text for part in parts] == ["Hi.\n", "Hm. Yes.\n", "Yes.\nWhy?\n", "So.\n"]


def test_a_mixtures_samples_and_curves_are_split_by_set(make_config, tmp_path, capsys):
    path = make_config().data.path
    sets = json.dumps({name: {"path": path} for name in ("maths", "code")})
    metrics = [{"step": 0, "policy_version": 0, "sets/code/share": 1, "sets/code/reward": 0.5}]
    folder = write_run(
        tmp_path / "mix", make_config("data.path=null", f"data.sets={sets}"), metrics
    )
    groups = [
        group_at(0, row, [episode(reward, ["?", f"{name} {reward}"]) for reward in (0, 1, 2)], name)
        for row, name in enumerate(["maths", "code"])
    ]
    store(folder, groups)
    print_samples(folder, Filter(set_name="code"), whole_groups=False, for_reading=True)
    assert re.findall(r"set (\w+), row", capsys.readouterr().out) == ["code"] * 3
    with pytest.raises(InputError, match="Did you mean maths"):
        Filter(set_name="math").archives(folder)
    write_report([folder], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r"<pre>(\w+ \d)<", page) == ["code 2", "code 0", "maths 2", "maths 0"]
    assert "<h2>Reward: code</h2>" in page


def test_a_prompts_images_are_shown_beside_it(folder, tmp_path, printed):
    content = io.BytesIO()
    Image.new("RGB", (1000, 500), "red").save(content, "PNG")
    checksum = hashlib.sha256(content.getvalue()).hexdigest()
    group = group_at(4, 0, [episode(1.0, ["<image>" * 64 + "What is it?", "Red."])])
    group.images = (ImageFile(checksum, 1000, 500, content.getvalue()),)
    keep_images([group], folder.archive(4))
    store(folder, [group])
    text = printed("--step=4", "--text")
    assert "[64 x <image>]What is it?" in text
    stored = Path(re.search("--- image (.*)", text)[1])
    assert stored.read_bytes() == content.getvalue()
    write_report([folder], tmp_path / "report.html")
    (shown,) = re.findall(
        'src="data:image/jpeg;base64,(.*?)"', (tmp_path / "report.html").read_text()
    )
    small = Image.open(io.BytesIO(base64.b64decode(shown)))
    assert (small.size, small.getpixel((9, 9))) == ((320, 160), pytest.approx((255, 0, 0), abs=3))
    stored.unlink()
    write_report([folder], tmp_path / "report.html")
    assert "Its images are lost" in (tmp_path / "report.html").read_text()
