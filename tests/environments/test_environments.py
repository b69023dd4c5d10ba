"""Stateful environments in real jobs: isolation, TRL's protocol, and failures."""

import json
import re
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path

import psutil
import pytest
from transformers import AutoTokenizer

import jobs
import rankshift
import reference
import tiny
from own_work.environments import Till

pytestmark = pytest.mark.engines
FILE = tiny.TOOLS.with_name("environments.py")
KINDS = FILE.with_name("environment_kinds.py")
RESIZING = "ranks={policy: scripted, script: [1, 3, 2]}", "checkpoint={every: 1, keep: 9}"
FAULTS = ["hangs", "raises", "exits", "prints"]
CROWDS = [
    ("one session", 1, False, "colocated"),
    ("a group's sessions", 3, False, "scripted"),
    ("a session at the first call", 1, True, "elastic"),
]


@pytest.fixture(scope="module")
def make(make_config):
    def make(name, *overrides, **args):
        tools = json.dumps({"environment": f"{FILE}:{name}", "environment_args": args}, default=str)
        usual = "rewards=[]", "steps=3", "rollout.max_new_tokens=120"
        return make_config(*usual, f"tools={tools}", *overrides, model="tools")

    return make


@pytest.fixture(scope="module")
def runs(make, tmp_path_factory):
    runs, counted = {}, f"rewards=[{FILE}:calls_seen]"
    for order in ("fixed", "first_done"):
        log = tmp_path_factory.mktemp("log") / "calls.jsonl"
        settings = *RESIZING, f"rollout.order={order}"
        runs["till", order] = make("Till", counted, *settings, log=log)
        runs["parrot", order] = make("Parrot", "tools.max_turn_tokens=6", *settings)
    for fault in FAULTS:
        sizes = "rollout={prompts_per_step: 1, samples_per_prompt: 8, lag: 0}", "steps=2"
        limits = "tools={timeout_seconds: 3, max_observation_chars: 9, max_turn_tokens: 4}"
        folder = tmp_path_factory.mktemp(fault)
        runs[fault] = make("Faulty", *sizes, limits, folder=folder, fault=fault)
    held_out = f"eval={{path: {make('Strict').data.path}, samples_per_prompt: 4}}"
    moves = "tools.max_turn_tokens=3", "steps=2", *RESIZING
    runs["strict"] = make("Strict", *moves, held_out, "train.advantage=batch_normalized")
    runs["redrawn"] = make("Strict", *moves, "rollout.drop_flat_groups=true")
    alone = {}
    for name in ("Till", "Parrot"):
        runs[name], alone[name, 1] = (make(name, "reproducible=true", *r) for r in (RESIZING, ()))
    output = jobs.run_together(3, runs.values())
    replay = {"replay_from": runs["strict"].output}
    alone["replayed"] = make(
        "Strict",
        *moves[:2],
        "train.advantage=batch_normalized",
        f"rollout={json.dumps(replay)}",
    )
    jobs.run_together(1, alone.values())
    return runs | alone | {"output": output}


def turns(config):
    """Each sample, with its stretches of text: whether they are the model's, and what they say."""
    tokenizer = AutoTokenizer.from_pretrained(config.model.name)
    for sample in jobs.samples(config):
        pairs = zip(sample["tool_mask"], sample["completion_ids"], strict=True)
        parts = [(own, [pair[1] for pair in part]) for own, part in groupby(pairs, lambda p: p[0])]
        yield sample, [(own, tokenizer.decode(ids)) for own, ids in parts]


def calls_in(text):
    return [(int(a), int(b)) for a, b in re.findall(r'"a": (\d), "b": (\d)', text)]


@pytest.mark.parametrize("order", ["fixed", "first_done"])
def test_an_environment_sees_its_own_samples_calls_and_no_others(runs, order):
    config, most = runs["till", order], 0
    for sample, parts in turns(config):
        number, total = 1, 0
        for (_, turn), (_, answer) in zip(parts[::2], parts[1::2], strict=False):
            expected = ""
            for a, b in calls_in(turn):
                number, total = number + 1, total + (a + b if a else 0)
                result = f"{number}:{total}" if a else {"error": "no zeros"}
                expected += f"[tool]{result}</s>"
            assert answer == expected + "[assistant]"
        most = max(most, len(parts) // 2)
        if not calls_in(parts[-1][1]):
            assert sample["rewards"] == {"calls_seen": number + 1, "Till": total / 100}
    assert most >= 2
    closed = Path(config.tools.environment_args["log"]).read_text().splitlines()
    assert len(closed) == len(jobs.samples(config))


@pytest.mark.parametrize("order", ["fixed", "first_done"])
def test_plain_text_answers_follow_each_samples_own_start(runs, order):
    config, starts = runs["parrot", order], set()
    tokenizer = AutoTokenizer.from_pretrained(config.model.name)
    for sample, parts in turns(config):
        whole = sample["prompt"] + "".join(text for _, text in parts)
        starts.add(heard := int(re.search(r" from (\d+)</s>\[assistant\]", whole)[1]))
        pairs = zip(sample["tool_mask"], sample["completion_ids"], strict=True)
        own = [[p[1] for p in part] for is_own, part in groupby(pairs, lambda p: p[0]) if is_own]
        said = []
        for ids in own:
            spoken = ids[:-1] if ids[-1] in tiny.EOS_IDS else ids
            heard += len(tokenizer.decode(spoken))
            said.append(str(heard))
        assert re.findall(r"\[user\](\d+)</s>", whole) == said[:-1]
        assert sample["reward"] == heard / 100 or sample["row"] == 5  # which has one token
    assert len(starts) > 20


@pytest.mark.parametrize("order", ["fixed", "first_done"])
@pytest.mark.parametrize("name", ["till", "parrot"])
def test_only_the_models_own_tokens_are_trained(runs, name, order):
    config = runs[name, order]
    reference.check_run(config, *reference.replay(config, jobs.samples(config)), tolerance=1e-4)
    jobs.check_script(config, [1, 3, 2])


@pytest.mark.parametrize("name", ["Till", "Parrot"])
def test_the_bits_are_the_same_on_1_and_3_workers(runs, name):
    assert jobs.learned(runs[name]) == jobs.learned(runs[name, 1])


@pytest.mark.parametrize("fault", FAULTS)
def test_an_environment_that_fails_costs_its_own_sample_only(runs, fault):
    samples, folder = jobs.samples(runs[fault]), Path(runs[fault].tools.environment_args["folder"])
    scored = [sorted(s["reward"] for s in samples if s["step"] == step) for step in (0, 1)]
    assert scored == [[3, 3, 3, 3, 4, 5, 6, 7], [*range(8, 16)]]
    assert [line["tools/lost_episodes"] for line in jobs.metrics(runs[fault])] == [3, 0]
    assert all(line["grad_norm"] > 0 for line in jobs.metrics(runs[fault]))
    assert "[user]xxxxxxxxx [cut]</s>" in samples[-1]["turns"][1]["text"]
    closed = {path.stem for path in folder.glob("*.closed")}
    assert closed >= set(map(str, range(3 if fault == "exits" else 0, 16)))
    pids = {int(pid) for path in folder.glob("*.pid") for pid in path.read_text().split()}
    alive = [p for p in psutil.process_iter(["status"]) if p.pid in pids]
    assert (len(pids), [p for p in alive if p.info["status"] != psutil.STATUS_ZOMBIE]) == (32, [])
    assert len(runs["output"]) < 300_000


@pytest.fixture(scope="module")
def crowds(make, tmp_path_factory):
    runs = {}
    for name, places, is_lazy, policy in CROWDS:
        folder = tmp_path_factory.mktemp("sessions")
        ranks = RESIZING if policy == "scripted" else (f"ranks.policy={policy}", RESIZING[1])
        sizes = ("rollout.prompts_per_step=2", "tools.max_turns=3")
        runs[name] = make("Kiosk", *ranks, *sizes, folder=folder, places=places, is_lazy=is_lazy)
    return runs | {"output": jobs.run_together(3, runs.values())}


@pytest.mark.parametrize("name", [crowd[0] for crowd in CROWDS])
def test_samples_take_turns_at_a_full_server_and_none_is_lost(crowds, name):
    config = crowds[name]
    for sample, parts in turns(config):
        whole = sample["prompt"] + "".join(text for _, text in parts)
        start = int(re.search(r" Begin at (\d+)\.</s>\[assistant\]", whole)[1])
        totals = [int(total) for total in re.findall(r"\[tool\](\d+)</s>", whole)]
        calls = calls_in("".join(text for own, text in parts if own))
        added = accumulate((a + b for a, b in calls), initial=start)
        assert totals == list(added)[1 : 1 + len(totals)]
        assert "error" not in whole
        assert sample["reward"] >= max([start, *totals]) / 1000
    assert [line["lost_samples"] for line in jobs.metrics(config)] == [0, 0, 0]
    # Two steps are in flight, each with two prompts of three samples.
    assert "The job wants 12 sessions at once" in crowds["output"]
    reference.check_run(config, *reference.replay(config, jobs.samples(config)), tolerance=1e-4)


def test_a_reproducible_run_that_a_full_server_blocks_says_how_many_it_wants(make_config, tmp_path):
    config = make_config(
        f"tools={{environment: {FILE}:Kiosk, timeout_seconds: 2}}",
        f"tools.environment_args={{folder: {tmp_path}, places: 2}}",
        "rewards=[]",
        "reproducible=true",
        model="tools",
    )
    status, output = jobs.finish(jobs.start_commands(1, [["run", jobs.config_file(config)]]))
    assert status == 1, output
    assert "cannot let its samples take turns. The job wants 30 sessions" in output


def whole_prompts(config, kind="step"):
    """Each sample's text before the model's first token."""
    for sample in jobs.samples(config, kind):
        first = sample.get("turns", [{"by": "model"}])[0]
        yield sample["prompt"] + (first["text"] if first["by"] == "environment" else "")


@pytest.fixture(scope="module")
def quizzes(make, tmp_path_factory):
    numbers = tmp_path_factory.mktemp("data") / "tasks.csv"
    numbers.write_text("task\n7\n8\n9\n")
    usual = (f"rewards=[{FILE}:prompt_numbers]", "tools.max_turn_tokens=4", "reproducible=true")
    quiz = partial(make, "Quiz", *usual, "data.path=null")
    runs = {"no data": quiz(f"eval.path={numbers}"), "half": quiz("steps=1")}
    runs["resumed"] = rankshift.load_config(runs["half"], ["steps=3"])
    runs["replayed"] = quiz(f"rollout.replay_from={runs['no data'].output}")
    runs["no prompts"] = quiz(f"data.path={numbers}", "data.system_prompt=Be brief.")
    commands = [["run", jobs.config_file(config)] for config in runs.values()]
    runs["evaluated"] = quiz()
    evaluate = ["evaluate", jobs.config_file(runs["evaluated"]), "eval.samples_per_prompt=5"]
    commands.append([*evaluate, f"output={runs['evaluated'].output}"])
    status, output = jobs.finish(jobs.start_commands(1, commands))
    assert status == 0, output
    return runs


def test_an_environment_with_its_own_tasks_needs_no_data(quizzes):
    config = quizzes["no data"]
    numbers = []
    for prompt, sample in zip(whole_prompts(config), jobs.samples(config), strict=True):
        numbers.append(int(re.fullmatch(r"<s>\[user\]Say (\d+)\.</s>\[assistant\]", prompt)[1]))
        assert sample["rewards"]["prompt_numbers"] == pytest.approx(numbers[-1] / 1e6)
    assert len(set(numbers)) == 45
    held_out = {f"<s>[user]Say {number}.</s>[assistant]" for number in (7, 8, 9)}
    assert set(whole_prompts(config, "eval")) == held_out


def test_a_run_without_data_resumes_replays_and_is_evaluated(quizzes):
    assert jobs.learned(quizzes["resumed"])[::2] == jobs.learned(quizzes["no data"])[::2]
    assert jobs.learned(quizzes["replayed"])[0] == jobs.learned(quizzes["no data"])[0]
    assert len(set(whole_prompts(quizzes["evaluated"], "eval"))) == 5


def test_data_needs_no_prompts_where_reset_gives_them(quizzes):
    template = "<s>[system]Be brief.</s>[user]Say {}.</s>[assistant]"
    assert set(whole_prompts(quizzes["no prompts"])) == set(map(template.format, (7, 8, 9)))


def groups_of(samples, size):
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def is_illegal(sample):
    """Whether `Strict` has raised, and so has given no score."""
    return sample["rewards"]["Strict"] is None


def test_an_illegal_move_is_trained_as_the_worst_of_its_group_also_in_a_replay(runs):
    config = runs["strict"]
    samples = jobs.samples(config)
    punished = 0
    for group in groups_of(samples, 3):
        legal = [sample["rewards"]["Strict"] for sample in group if not is_illegal(sample)]
        for sample in filter(is_illegal, group):
            assert sample["reward"] == min(legal, default=None)
            punished += len(set(legal)) > 1
    assert punished
    for line in jobs.metrics(config):
        lost = sum(is_illegal(sample) for sample in samples if sample["step"] == line["step"])
        assert line["lost_samples"] == line["tools/lost_episodes"] == lost
        assert f"in step {line['step'] + 1}/2, {lost} samples were lost" in runs["output"]
    norms = [[line["grad_norm"] for line in jobs.metrics(c)] for c in (config, runs["replayed"])]
    assert norms[1] == pytest.approx(norms[0], rel=1e-3)


def test_lost_samples_are_counted_in_dropped_groups_too(runs):
    config = runs["redrawn"]
    dropped = sum(map(is_illegal, jobs.samples(config, "dropped")))
    trained = sum(map(is_illegal, jobs.samples(config)))
    assert dropped
    assert sum(line["lost_samples"] for line in jobs.metrics(config)) == dropped + trained


def test_an_evaluation_says_how_many_were_lost_and_none_of_them_passes(runs):
    config = runs["strict"]
    first = [sample for sample in jobs.samples(config, "eval") if sample["step"] == 0]
    lost = sum(map(is_illegal, first))
    line = json.loads(Path(config.output, "eval.jsonl").read_text().splitlines()[0])
    assert line["eval_lost_samples"] == lost > 0
    # Every legal move passes.
    assert line["eval_pass@1"] == pytest.approx(1 - lost / 52)
    assert re.search(rf"evaluation after 0 steps  reward .*  lost {lost} of 52\n", runs["output"])


def test_an_environments_errors_reach_no_terminal_with_their_control_codes(runs):
    for words in ("an illegal move", "no board to clear"):
        assert words in runs["output"]
    assert "\x1b" not in runs["output"]


@pytest.mark.parametrize("command", ["run", "evaluate"])
def test_a_job_that_loses_every_sample_fails_with_the_cause(make_config, command):
    config = make_config(
        f"tools.environment={FILE}:Broken",
        "rewards=[]",
        "steps=12",
        "rollout={prompts_per_step: 1, samples_per_prompt: 2}",
        f"eval={{path: {make_config().data.path}, max_prompts: 2}}",
        model="tools",
    )
    words = [command, jobs.config_file(config), f"output={config.output}"]
    status, output = jobs.finish(jobs.start_commands(1, [words]))
    assert status == 1, output
    assert re.search(r"(?s)every sample was lost.*ConnectionError: the server is down", output)
    assert not Path(config.output, "summary.json").exists()
    if command == "run":
        assert len(jobs.metrics(config)) == 3


def test_samples_and_the_report_show_an_episode_turn_by_turn(runs, tmp_path):
    config = runs["till", "fixed"]
    for sample, parts in turns(config):
        if len(parts) > 1:
            assert [turn["text"] for turn in sample["turns"]] == [text for _, text in parts]
    status, output = jobs.cli("samples", config.output, "--text")
    assert (status, "--- environment\n[tool]" in output) == (0, True), output
    assert jobs.cli("report", config.output, "--output", page := tmp_path / "report.html")[0] == 0
    assert "<small>environment</small><pre>[tool]" in page.read_text()


def test_trl_makes_the_same_calls_in_the_same_order(runs, tmp_path):
    """TRL's trainer is made to write the calls that the job's model wrote."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer, chat_template_utils

    config, made = runs["till", "fixed"], []
    rows = list(map(json.loads, Path(config.data.path).read_text().splitlines()))
    logged = Path(config.tools.environment_args["log"]).read_text().splitlines()
    # TRL's tools need a chat.
    episodes = [
        (rows[sample["row"]], [calls_in(text) for _, text in parts[:-1:2]])
        for sample, parts in turns(config)
        if not calls_in(parts[-1][1]) and sample["row"] % 3 == 0
    ]
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.chat_template = chat_template_utils.qwen3_chat_template
    model = reference.load_model(config.model.name)
    model.config.max_position_embeddings = 9999

    def write_next_turn(prompts, *_, **__):
        calls = [{"name": "add", "arguments": {"a": a, "b": b}} for a, b in next(script, [])]
        text = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
        ids = tokenizer.encode(f"{text or 'Done.'}<|im_end|>", add_special_tokens=False)
        return [ids.copy() for _ in prompts], None, None

    settings = GRPOConfig(
        tmp_path, use_cpu=True, bf16=False, num_generations=2, max_completion_length=9000
    )
    trainer = GRPOTrainer(
        model,
        args=settings,
        train_dataset=Dataset.from_list([rows[0]]),
        processing_class=tokenizer,
        environment_factory=lambda: made.append(Till()) or made[-1],
    )
    trainer._generate_single_turn = write_next_turn
    for row, calls in episodes:
        script = iter(calls)
        for each in made:
            each.calls.clear()
        trainer.model.train()
        trainer._generate_and_score_completions([row | {"max_new_tokens": None}] * 2)
        theirs = [json.dumps(each.calls) for each in made if each.calls]
        assert len(theirs) == 2
        assert theirs[0] in logged
    assert max(len(calls) for _, calls in episodes) >= 2


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (f"{{environment: {FILE}:Loveless}}", "has no method reset"),
        (f"{{environment: {FILE}:Faulty}}", "missing 2 required positional arguments"),
        (f"{{environment: {FILE}:Parot}}", "Did you mean Parrot?"),
        (f"{{environment: {KINDS}:Counting}}", "every episode would get the same task"),
        (f"{{environment: {KINDS}:Targeted}}", "missing a required argument: 'target'"),
        (f"{{environment: {KINDS}:Inner}}", "defines Inner inside another block"),
        (f"{{environment: {KINDS}:BY_NAME}}", "has BY_NAME as a dict"),
    ],
)
def test_an_environment_that_cannot_work_is_refused_before_step_0(make_config, tools, message):
    config = make_config(f"tools={tools}", model="tools")
    with pytest.raises(rankshift.InputError, match=re.escape(message)):
        rankshift.run(config)
    assert not Path(config.output).exists()


@pytest.mark.parametrize(
    ("name", "rows", "setting", "message"),
    [
        ("Strict", None, "steps=1", "the model has no prompt. Set data.path."),
        ("Strict", "question\nWhy?", "steps=1", "Set data.prompt_column=question."),
        ("Broken", None, "steps=1", "ConnectionError: the server is down"),
        ("Quiz", None, "epochs=1", "epochs needs data.path"),
        ("Quiz", None, "data.prompt_column=task", "data.prompt_column has no effect without"),
        ("Quiz", "task\n1", "data.prompt_column=question", 'no column "question"'),
        ("Quiz", '{"task": 1}\n{"prompt": "a"}', "steps=1", "line 2: it has a column"),
    ],
)
def test_a_run_in_which_nothing_gives_a_prompt_is_refused(
    make_config, tmp_path, name, rows, setting, message
):
    path = tmp_path / "rows"
    path.write_text(rows or "")
    data = f"data.path={path if rows else 'null'}"
    config = make_config(f"tools.environment={FILE}:{name}", "rewards=[]", data, setting)
    with pytest.raises(rankshift.InputError, match=re.escape(message)):
        rankshift.run(config)
    assert not Path(config.output).exists()
