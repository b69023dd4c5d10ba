"""The adapters against OpenEnv and verifiers themselves, with servers on loopback."""

import asyncio
import json
import os
import random
import re
import site
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path

import pytest

import jobs
import rankshift
import tiny
from chat_templates import base_tokenizer, with_template
from groups import ScriptedSampler
from rankshift.agents.live import LiveAgents
from rankshift.chat.format import ChatFormat
from rankshift.data.dataset import Dataset
from rankshift.environments.adapter import TurnReport
from rankshift.episodes.agent import AgentEpisode
from rankshift.preflight.environment import EnvironmentCheck
from rankshift.preflight.inputs import check_inputs
from rankshift.samples.task import AGENT, SamplingParams, Task
from scripted_episodes import forks_of, play

pytestmark = pytest.mark.long
OWN_WORK = tiny.TOOLS.parent
OPENENV = "rankshift.environments.openenv:OpenEnv"
VERIFIERS = "rankshift.environments.verifiers:Verifiers"
HARNESS = "rankshift.environments.verifiers_harness:harness"
ON_THIS_MACHINE = {"agent": {"runtime": {"type": "subprocess"}}}


def installed(folder, *installs):
    """The variables with which this Python also finds these packages."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
    for words in installs:
        status, output = jobs.finish(jobs.start(folder / "bin/pip", "install", *words.split()), 900)
        assert status == 0, output
    return {
        "PYTHONPATH": f"{packages}:{OWN_WORK}",
        "PATH": f"{os.environ['PATH']}:{folder}/bin",
        "GRADIO_ANALYTICS_ENABLED": "False",
    }


@pytest.fixture(scope="module")
def openenv_variables(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("openenv"), "openenv==0.10.0")


@pytest.fixture(scope="module")
def verifiers_variables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verifiers")
    # The two ask for different versions of mcp, and OpenEnv's client works with either.
    variables = installed(
        folder, "verifiers==0.4.0 fastapi fastmcp uv", "--no-deps openenv==0.10.0"
    )
    # verifiers keeps its harness's packages in the home folder, and fetches them with uv.
    return variables | {"HOME": str(tmp_path_factory.mktemp("home")), "UV_NATIVE_TLS": "1"}


@pytest.fixture
def openenv(openenv_variables, monkeypatch):
    for name, value in openenv_variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def verifiers(verifiers_variables, monkeypatch):
    for name, value in verifiers_variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def serving(openenv_variables, tmp_path):
    """Gives a context in which a server of openenv_servers.py runs, and its address."""

    @contextmanager
    def serve(name, sessions=64, port=0):
        with socket.create_server(("127.0.0.1", port)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            number = listener.fileno()
            command = (sys.executable, OWN_WORK / "openenv_servers.py", name, number, sessions)
            process = jobs.start(*command, env=openenv_variables, cwd=tmp_path, pass_fds=[number])
        try:
            urllib.request.urlopen(f"{url}/health", timeout=120).close()
            yield url
        finally:
            process.kill()
            jobs.finish(process)

    return serve


def config_of(environment, **arguments):
    tools = {"environment": environment, "environment_args": arguments}
    values = {"output": "/run", "steps": 1, "model": {"name": "a/b"}, "tools": tools}
    return rankshift.load_config(values)


def check(config):
    """What a job does before step 0. Returns the tools' schemas."""
    with closing(EnvironmentCheck(config, {}, runs_here=True)) as environment:
        environment.try_out(Dataset.of_tasks(environment.description.task_keys))
        return environment.description.schemas


@pytest.fixture
def job_config(make_config, tmp_path):
    model = tiny.save_model("llama", tmp_path / "model", max_position_embeddings=4096)

    def make(environment, arguments, *overrides):
        tools = {"environment": environment, "environment_args": arguments}
        tools |= {"max_turns": 3, "max_turn_tokens": 4, "timeout_seconds": 120}
        return make_config(
            f"tools={json.dumps(tools)}",
            f"model.name={model}",
            "data.path=null",
            "rewards=[]",
            "rollout={prompts_per_step: 2, max_new_tokens: 2000, keep_special_tokens: false}",
            "steps=2",
            "ranks.workers=2",
            *overrides,
        )

    return make


def run(config, *words, command="run"):
    status, output = jobs.cli(command, jobs.config_file(config), *words)
    assert status == 0, output
    assert not any(line["tools/lost_episodes"] for line in jobs.metrics(config)), output
    return output


def episodes(config, kind="step"):
    """Each sample, with its whole prompt, the texts that the model wrote and those it was shown."""
    tokenizer = tiny.make_tokenizer()
    for sample in jobs.samples(config, kind):
        prompt = sample["prompt"]
        said = []
        shown = []
        pairs = zip(sample["tool_mask"], sample["completion_ids"], strict=True)
        for is_own, part in groupby(pairs, lambda pair: pair[0]):
            ids = [token for _, token in part]
            if is_own:
                spoken = ids[:-1] if ids[-1] in tiny.EOS_IDS else ids
                said.append(tokenizer.decode(spoken, skip_special_tokens=True))
            elif said:
                shown.append(tokenizer.decode(ids))
            else:
                prompt += tokenizer.decode(ids)
        yield sample, prompt, said, shown


@pytest.mark.parametrize("sessions", [64, 1])
def test_openenvs_own_environment_is_trained_with_many_sessions_or_one(
    openenv, serving, job_config, sessions
):
    with serving("echo", sessions) as url:
        config = job_config(OPENENV, {"url": url, "observation": "echoed_message"})
        output = run(config)
    assert ("The job wants 12 sessions" in output) == (sessions == 1)
    assert len(jobs.samples(config)) == 12
    for sample, prompt, said, shown in episodes(config):
        assert prompt == "<s>[user]Echo environment ready![assistant]"
        assert shown == [f"[user]{text}[assistant]" for text in said[:2]]
        assert sample["reward"] == pytest.approx(sum(min(0.1 * len(text), 1) for text in said))


def test_a_session_outlives_a_long_turn_and_one_that_is_lost_loses_its_episode(openenv, serving):
    start = random.Random(3).randrange(10**6)
    with serving("walk") as url:
        config = config_of(OPENENV, url=url, reset={"seed": 3})
        with forks_of(config) as forks:
            fork = forks.start()
            fork.ask("reset", {}, 0)
            time.sleep(15)
            assert json.loads(fork.ask("reply", TurnReport(1, "1")))["place"] == start + 1
    with forks_of(config) as forks:
        fork = forks.start()
        port = int(url.rpartition(":")[2])
        with serving("walk", port=port):
            fork.ask("reset", {}, 0)
        with serving("walk", port=port), pytest.raises(rankshift.JobError, match="ended the ses"):
            fork.ask("reply", TurnReport(1, "1"))


@pytest.mark.parametrize(
    ("server", "answers"),
    [
        ("walk", [" 2\n", "6"]),
        ("jump", ['{"across": 1, "up": 2}', '```json\n{"across":2,"up":3}```']),
    ],
)
def test_the_models_text_becomes_the_action_that_the_server_takes(
    openenv, serving, server, answers
):
    start = random.Random(3).randrange(10**6)
    with serving(server) as url:
        config = config_of(OPENENV, url=url, observation="place", reset={"seed": 3})
        check(config)
        with forks_of(config) as forks:
            played = play(forks, {}, answers)
    assert played["score"] == (start + 2) + (start + 8)
    assert ("JSON object" in played["shown"][0][1]) == (server == "jump")


@pytest.mark.parametrize(("server", "arguments"), [("walk", {}), ("seedless", {"tasks": 100})])
def test_a_servers_tasks_follow_the_samples_seed(openenv, serving, server, arguments):
    with serving(server) as url:
        config = config_of(OPENENV, url=url, **arguments)
        check(config)
        with forks_of(config) as forks:
            tasks = [play(forks, {}, [], seed)["shown"][0][1] for seed in (1, 2, 3, 1)]
    assert len(set(tasks)) == 3
    assert tasks[0] == tasks[-1]


def test_a_servers_mcp_tools_are_the_models_tools(openenv, serving):
    with serving("shop", sessions=1) as url:
        config = config_of(OPENENV, url=url)
        (schema,) = check(config)
        with forks_of(config) as forks:
            played = play(forks, {}, [("price", {"item": "tea"}), ("steal", {}), "Goodbye."])
    assert schema["function"]["name"] == "price"
    assert schema["function"]["parameters"]["required"] == ["item"]
    assert played["shown"][1] == ["tool", "tea costs 3"]
    assert "error" in played["shown"][2][1]
    assert played["score"] == 2


def test_a_server_that_cannot_be_played_as_it_is_set_up_is_refused(openenv, serving):
    refusals = [
        ({"action": "message"}, "the server's action has the fields steps"),
        ({"observation": "text"}, "the server's observation has the fields metadata, place"),
        ({"columns": ["level"]}, 'columns names "level"'),
        ({}, "every episode would get the same task"),
    ]
    with serving("seedless") as url:
        for arguments, message in refusals:
            with pytest.raises(rankshift.InputError, match=re.escape(message)):
                check(config_of(OPENENV, url=url, **arguments))
    config = config_of(OPENENV, url=url)
    with pytest.raises(rankshift.InputError, match=r"environment_args\.url cannot be used"):
        check(config)
    # It may be started with the job, so a submission does not ask for it.
    with closing(EnvironmentCheck(config, {}, runs_here=False)) as environment:
        environment.try_out(Dataset.of_tasks(None))


def own_tasks(**settings):
    return {"taskset": {"id": "verifiers_tasks", **settings}}


def by_the_library(plays, folder):
    path = folder / "plays.json"
    path.write_text(json.dumps(plays))
    script = jobs.TESTS / "verifiers_library.py"
    status, output = jobs.finish(jobs.start(sys.executable, script, path), 900)
    assert status == 0, output
    return json.loads(Path(f"{path}.out").read_text())


def test_verifiers_scores_and_messages_are_the_librarys_own(verifiers, tmp_path):
    thought = {"content": "river", "reasoning_content": "hm", "tokens": 7}
    cases = [
        (own_tasks(turns=3), [["stone"], ["sto", "n", "e"]]),
        (own_tasks(case="Hooked", turns=5), [["a", "b", "c"], ["I give up", "d"]]),
        (own_tasks(case="Thrifty"), [[thought], [{"content": "riv", "is_cut_off": True}]]),
        (own_tasks(case="Running") | ON_THIS_MACHINE, [["four"]]),
        (own_tasks(case="Running"), [["eleven"]]),
        (own_tasks(case="Scripted"), [["in a script"]]),
    ]
    plays = []
    ours = []
    for env, scripts in cases:
        with forks_of(config_of(VERIFIERS, **env)) as forks:
            for task, answers in enumerate(scripts):
                plays.append({"env": env, "task": task, "answers": answers})
                ours.append(play(forks, {"task": task}, answers))
    theirs = by_the_library(plays, tmp_path)
    assert ours == theirs
    assert len({each["score"] for each in theirs}) == len(plays)
    assert theirs[0]["shown"] == [["system", "Be brief."], ["user", "Say stone."]]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (own_tasks(case="Hiding"), "pip install not-installed"),
        (own_tasks(case="Boxed"), "container is for the agent's use of tools"),
        (own_tasks(case="Calling"), "looks at the agent's use of tools"),
        (own_tasks(attempts=2), "several runs of its agent"),
        (own_tasks() | {"agent": {"harness": {"id": "codex"}}}, "needs the harness codex"),
        (own_tasks() | {"id": "user-sim"}, "needs several agents"),
        ({"taskset": {"id": "nonesuch"}}, "taskset 'nonesuch' not found"),
    ],
)
def test_what_verifiers_would_score_in_another_way_is_refused(verifiers, env, message):
    with pytest.raises(rankshift.InputError, match=re.escape(message)):
        check(config_of(VERIFIERS, **env))


def test_a_reward_that_fails_loses_its_episode_where_verifiers_would_give_0(verifiers):
    failure = pytest.raises(rankshift.JobError, match="the judge is away")
    with forks_of(config_of(VERIFIERS, **own_tasks(case="Failing"))) as forks, failure:
        play(forks, {"task": 0}, ["stone"])


def test_a_task_set_is_trained_resumed_and_evaluated_without_data(verifiers, job_config, tmp_path):
    held_out = tmp_path / "held-out.csv"
    held_out.write_text("task\n2\n")
    env = own_tasks(case="Hooked", turns=5)
    config = job_config(VERIFIERS, env, "steps=1", f"eval.path={held_out}", "reproducible=true")
    run(config)
    run(config, "epochs=2")
    assert len(jobs.metrics(config)) == 3

    words = ["stone", "river", "cloud"]
    played = list(episodes(config))
    for sample, prompt, _, _ in played:
        assert prompt == f"<s>[system]Be brief.[user]Say {words[sample['row']]}.[assistant]"
    assert all("cloud" in prompt for _, prompt, _, _ in episodes(config, "eval"))
    plays = [
        {"env": env, "task": sample["row"], "answers": [*said, ""]} for sample, _, said, _ in played
    ]
    scores = [each["score"] for each in by_the_library(plays[:4], tmp_path)]
    assert [sample["reward"] for sample, *_ in played[:4]] == pytest.approx(scores)

    evaluated = job_config(VERIFIERS, env)
    words = ["evaluate", jobs.config_file(evaluated), f"output={evaluated.output}"]
    status, output = jobs.cli(*words)
    assert status == 0, output
    assert [sample["row"] for sample in jobs.samples(evaluated, "eval")] == [0, 1, 2]

    held_out.write_text("task\n2\n3\n")
    status, output = jobs.cli("run", jobs.config_file(config), "steps=4")
    assert status == 2
    assert 'line 3: "task" must be the number of a task, from 0 to 2' in output


def with_a_harness(env):
    return {"function": HARNESS, "args": {"env": env}}


def test_a_harness_in_the_sandbox_gets_the_librarys_own_scores(verifiers, make_config, tmp_path):
    env = own_tasks(case="Filing") | {"agent": {"harness": {"id": "bash"}}}
    config = make_config(f"agent={json.dumps(with_a_harness(env))}", "rewards=[]")
    chat_format = ChatFormat(with_template(base_tokenizer(tmp_path), "qwen2_5"))
    (tmp_path / "word").write_text("river")

    async def play_all(scripts):
        agents = LiveAgents(config, {})
        episode = AgentEpisode(config, agents, lambda: None)
        samples = []
        try:
            for commands, room in scripts:
                calls = [{"name": "bash", "arguments": {"command": each}} for each in commands]
                texts = [f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls]
                turns = [f"{text}<|im_end|>" for text in [*texts, "Done."]]
                params = SamplingParams(1.0, max_tokens=room)
                task = Task(AGENT, 0, 0, 0, [7], {"task": 1}, params=params)
                samples.append(await episode(task, ScriptedSampler(chat_format, turns), 7))
        finally:
            await asyncio.to_thread(agents.close)
        return samples

    right, wrong = ["cat answer", "printf river > answer"], ["printf sea > answer"]
    outside, long = [f"cp {tmp_path}/word answer"], ["printf river > answer; seq 999"]
    scripts = [(right, 900), (wrong, 900), (outside, 900), (long, 300)]
    samples = asyncio.run(play_all(scripts))
    assert [(sample.lost, len(sample.sequences)) for sample in samples] == [(None, 1)] * 4
    plays = [
        {
            "env": env,
            "task": 1,
            "answers": [*({"content": "", "command": c} for c in each), "Done."],
        }
        for each in (right, wrong)
    ]
    theirs = [each["score"] for each in by_the_library(plays, tmp_path)]
    assert [sample.reward for sample in samples[:2]] == theirs
    assert [sample.reward // 10 % 10 for sample in samples] == [1, 0, 0, 1]


def test_a_harness_is_trained_on_its_task_set(verifiers, make_config, tmp_path):
    env = own_tasks(case="Running") | {"agent": {"harness": {"id": "null"}}}
    agent = f"agent={json.dumps(with_a_harness(env))}"
    small = "rollout={prompts_per_step: 1, samples_per_prompt: 2}"
    config = make_config(agent, small, "rewards=[]", "data=null", "steps=1", model="tools")
    run(config, "reproducible=true")
    samples = jobs.samples(config)
    plays = [{"env": env, "task": s["row"], "answers": [s["completion"]]} for s in samples]
    scores = [each["score"] for each in by_the_library(plays, tmp_path)]
    assert [sample["reward"] for sample in samples] == pytest.approx(scores)

    env["agent"]["harness"]["id"] = "mini-swe-agent"
    with pytest.raises(rankshift.InputError, match=r"pip install .* litellm"):
        check_inputs(make_config(f"agent={json.dumps(with_a_harness(env))}", model="tools"))


def test_verifiers_own_openenv_task_set_is_trained(verifiers, serving, job_config, tmp_path):
    data = tmp_path / "tasks.csv"
    data.write_text("prompt,task\nPlay. ,0\n")
    with serving("echo", sessions=4) as url:
        env = {"taskset": {"id": "openenv", "base_url": url}}
        config = job_config(VERIFIERS, env, f"data.path={data}")
        run(config)
    most = 0
    for sample, prompt, said, shown in episodes(config):
        assert prompt.startswith('<s>[user]Play. {"observation"')
        for text, answer in zip(said, shown, strict=False):
            assert f'"message_length": {len(text.strip())}' in answer
        assert sample["reward"] == pytest.approx(sum(0.1 * len(text.strip()) for text in said))
        most = max(most, len(said))
    assert most == 3
