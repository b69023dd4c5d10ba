"""OpenEnv's own echo environment on loopback, played directly and through verifiers' taskset."""

import json
import site
import socket
import subprocess
import sys

import pytest

import jobs
import tiny

pytestmark = pytest.mark.long
SERVER = """
import socket, sys, uvicorn
from pathlib import Path
from openenv.cli.commands import init
from openenv.core.env_server.http_server import create_app

template = Path(init.__file__).parents[1] / "templates/openenv_env"
for name in ("models.py", "server/__ENV_NAME___environment.py"):
    text = (template / name).read_text().replace("__ENV_CLASS_NAME__", "Echo")
    Path(name.replace("server/__ENV_NAME__", "echo")).write_text(text)
from echo_environment import EchoAction, EchoEnvironment, EchoObservation

app = create_app(EchoEnvironment, EchoAction, EchoObservation, max_concurrent_envs=64)
uvicorn.Server(uvicorn.Config(app)).run([socket.socket(fileno=int(sys.argv[1]))])
"""


def installed(folder, *installs):
    """The variables with which this Python also finds these packages."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
    for words in installs:
        status, output = jobs.finish(jobs.start(folder / "bin/pip", "install", *words.split()), 900)
        assert status == 0, output
    return {"PYTHONPATH": str(packages), "GRADIO_ANALYTICS_ENABLED": "False"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    env = installed(folder := tmp_path_factory.mktemp("openenv"), "openenv==0.10.0")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        number = listener.fileno()
        process = jobs.start(
            sys.executable, "-c", SERVER, number, env=env, cwd=folder, pass_fds=[number]
        )
        assert any("startup complete" in line for line in process.stdout)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", env
    process.terminate()
    jobs.finish(process)


def play(make_config, tmp_path, env, name, **args):
    """Each sample, with the texts that the model wrote and those that it was shown."""
    (data := tmp_path / "tasks.csv").write_text("prompt,task\nPlay. ,0\n")
    tools = {"environment": f"rankshift.environments.{name}", "environment_args": args}
    tools |= {"max_turns": 3, "max_turn_tokens": 4, "timeout_seconds": 120}
    model = tiny.save_model("llama", tmp_path / "model", max_position_embeddings=4096)
    sizes = "rollout={prompts_per_step: 2, max_new_tokens: 2000}", "steps=2", "ranks.workers=2"
    config = make_config(
        f"tools={json.dumps(tools)}",
        f"data.path={data}",
        f"model.name={model}",
        "rewards=[]",
        *sizes,
    )
    status, output = jobs.cli("run", jobs.config_file(config), env=env)
    assert status == 0, output
    assert [line["tools/lost_episodes"] for line in jobs.metrics(config)] == [0, 0], output
    tokenizer = tiny.make_tokenizer()
    for sample in jobs.samples(config):
        texts = [turn["text"] for turn in sample.get("turns", [{"text": sample["completion"]}])]
        said = [tokenizer.decode(tokenizer.encode(t), skip_special_tokens=True) for t in texts[::2]]
        yield sample, said, texts[1::2]


def test_openenv(server, make_config, tmp_path):
    url, env = server
    episodes = play(
        make_config, tmp_path, env, "openenv:OpenEnv", url=url, observation="echoed_message"
    )
    for sample, said, shown in episodes:
        assert "environment ready!" in sample["prompt"]
        assert shown == [f"[user]{text}[assistant]" for text in said[:2]]
        assert sample["reward"] == pytest.approx(sum(min(0.1 * len(text), 1) for text in said))


def test_verifiers(server, make_config, tmp_path):
    # The two ask for different versions of mcp, and OpenEnv's client works with either.
    env = installed(
        tmp_path / "venv", "verifiers==0.4.0 fastapi fastmcp", "--no-deps openenv==0.10.0"
    )
    taskset, most = {"id": "openenv", "base_url": server[0]}, 0
    for sample, said, shown in play(
        make_config, tmp_path, env, "verifiers:Verifiers", taskset=taskset
    ):
        assert '"action_schema"' in sample["prompt"]
        for text, answer in zip(said, shown, strict=False):
            assert f'"message_length": {len(text.strip())}' in answer
        assert sample["reward"] == pytest.approx(sum(0.1 * len(text.strip()) for text in said))
        most = max(most, len(said))
    assert most == 3
