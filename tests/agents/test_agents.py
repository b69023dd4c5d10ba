"""Agents in their processes, and in whole jobs."""

import asyncio
import itertools
import json

import psutil
import pytest

import jobs
import rankshift
import reference
import tiny
from chat_templates import base_tokenizer, with_template
from groups import ScriptedSampler
from rankshift.agents.live import LiveAgents
from rankshift.chat.format import ChatFormat
from rankshift.episodes.agent import AgentEpisode
from rankshift.preflight.inputs import check_inputs
from rankshift.samples.task import AGENT, SamplingParams, Task

OWN = jobs.TESTS / "own_work"
UNRULY = f"agent.function={OWN}/unruly_agents.py:agent"
KINDS = ["committee", "openai", "anthropic", "committee", "openai streams", "anthropic streams"]
SAME_BITS = ("reproducible=true", "ranks.threads=1")
CAUSES = {
    "behaves": None,
    "raises": "ValueError: no luck",
    "hangs": "no call for agent.timeout_seconds",
    "dies": "ended",
    "never stops": "more than agent.max_calls, 3",
    "talks": "returned 'well done'",
    "is silent": "no score",
}


def play(config, habit, tmp_path, code=None):
    chat_format = ChatFormat(with_template(base_tokenizer(tmp_path), "qwen2_5"))
    sampler = ScriptedSampler(chat_format, itertools.repeat("Hi<|im_end|>"))
    row = {"habit": habit, "pid_file": str(tmp_path / "pids")}
    task = Task(AGENT, 0, 0, 0, [7], row, params=SamplingParams(1.0, max_tokens=50))

    async def run():
        agents = LiveAgents(config, code or {})
        try:
            sample = await AgentEpisode(config, agents, lambda: None)(task, sampler, 7)
            if config.agent.function:
                pids = (tmp_path / "pids").read_text().split()
                assert not any(psutil.pid_exists(int(pid)) for pid in pids)
            return sample
        finally:
            await asyncio.to_thread(agents.close)

    return asyncio.run(run())


@pytest.mark.parametrize("habit", CAUSES)
def test_an_agent_that_fails_loses_its_episode_and_leaves_no_process(
    make_config, habit, tmp_path, monkeypatch
):
    # Nothing listens there. A call that took the proxy would fail.
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    limit = ["agent.timeout_seconds=2"] if habit == "hangs" else []
    sample = play(make_config(UNRULY, "rewards=[]", "agent.max_calls=3", *limit), habit, tmp_path)
    assert len(sample.sequences) == (3 if habit == "never stops" else 1)
    if CAUSES[habit]:
        assert CAUSES[habit] in sample.lost
    else:
        assert (sample.lost, sample.scores, sample.reward) == (None, {"agent": 0.5}, 0.5)


COMMAND = """
import json, os, sys
import anthropic
row = json.load(sys.stdin)
try:
    secret = open(row["pid_file"]).read()
except OSError:
    secret = os.environ.get("A_SECRET", "nothing")
messages = [{"role": "user", "content": f"I see {secret}."}]
anthropic.Anthropic().messages.create(model="claude", max_tokens=9, messages=messages)
print(1.0)
assert row["habit"] != "raises", "no luck"
"""


def test_a_command_reaches_the_model_from_the_sandbox_as_its_script_was_at_the_start(
    make_config, tmp_path, monkeypatch
):
    monkeypatch.setenv("A_SECRET", "a variable")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pids").write_text("a file")
    (tmp_path / "agent.py").write_text(COMMAND)
    config = make_config("agent.command=python3 agent.py", model="tools")
    code = check_inputs(config).code
    (tmp_path / "agent.py").write_text("raise SystemExit(3)")
    sample = play(config, "behaves", tmp_path, code)
    assert sample.transcript.prompt == [{"role": "user", "content": "I see nothing."}]
    assert (sample.lost, sample.reward) == (None, None)
    assert "AssertionError: no luck" in play(config, "raises", tmp_path, code).lost
    with pytest.raises(rankshift.InputError, match="there is no file agnet"):
        check_inputs(make_config("agent.command=[python3, agnet.py]", model="tools"))


def test_a_reproducible_run_leaves_no_episode_to_chance(make_config, tmp_path):
    with pytest.raises(rankshift.JobError, match="cannot leave an episode to the clock"):
        play(make_config(UNRULY, "reproducible=true"), "dies", tmp_path)


def test_a_function_that_cannot_be_called_is_refused_before_the_job(make_config):
    with pytest.raises(rankshift.InputError, match="takes habit, and can get base_url, api_key, p"):
        check_inputs(make_config(UNRULY, model="tools"))


@pytest.fixture(scope="module")
def agent_config(make_config, tmp_path_factory):
    data = tmp_path_factory.mktemp("agents") / "rows.jsonl"
    rows = [{"prompt": f"Add {n}.", "kind": kind, "flat": False} for n, kind in enumerate(KINDS)]
    data.write_text("\n".join(map(json.dumps, rows)))

    def make(*overrides):
        return make_config(
            f"agent.function={OWN}/own_agents.py:of_every_kind",
            f"data.path={data}",
            "steps=2",
            "rollout={prompts_per_step: 3, samples_per_prompt: 2, max_new_tokens: 150, lag: 0}",
            "rollout.temperature=0.8",
            "checkpoint={every: 1, keep: 9}",
            tiny.STEADY_ADAM,
            *overrides,
            model="tools",
        )

    return make


def check_gradients(config):
    samples = jobs.samples(config)
    reference.check_run(config, *reference.replay(config, samples))
    assert not any("lost" in line for line in samples)
    for episode in reference.episodes(samples):
        lines = reference.sequences(episode)
        turns = sum(own for line in lines for own, _ in itertools.groupby(line["tool_mask"]))
        if KINDS[episode["row"]] == "committee":
            assert (len(lines), turns) == (4, 5)
        else:
            assert len(lines) == 1


@pytest.fixture(scope="module")
def alone(agent_config):
    config = agent_config(*SAME_BITS)
    jobs.run_together(1, [config])
    return config


def test_calls_that_go_on_fork_and_run_side_by_side_have_the_plain_gradient(alone):
    check_gradients(alone)
    sequences = sum(line["agent/mean_sequences"] for line in jobs.metrics(alone))
    assert sequences == pytest.approx((2 * 4 + 4) / 3)


@pytest.mark.long
def test_the_same_bits_on_three_ranks_after_a_kill_and_first_done_with_lora(agent_config, alone):
    killed = agent_config(*SAME_BITS, "ranks={policy: scripted, script: [1, 2]}")
    fault = "rankshift.worker.loop:Worker.update=kill in step 1"
    _, printed = jobs.finish(jobs.start_ranks(3, [killed], fault))
    assert len(jobs.metrics(killed)) < killed.steps, printed
    first_done = agent_config(
        "rollout={order: first_done, lag: 1}",
        f"eval={{path: {alone.data.path}, max_prompts: 2, pass_reward: own}}",
        "lora={rank: 4, alpha: 8}",
    )
    output = jobs.run_together(3, [killed, first_done])
    assert jobs.learned(killed) == jobs.learned(alone)
    check_gradients(first_done)
    assert len(reference.episodes(jobs.samples(first_done, "eval"))) == 4
    assert "later calls forked" in output
    assert not jobs.processes_of(killed)
