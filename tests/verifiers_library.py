"""Plays scripted answers in a verifiers environment, with nothing of rankshift in between.

The library's own `null` harness talks to a model server on loopback that gives those answers.
Usage: `verifiers_library.py PLAYS.json`. Each play has `env`, `task` and `answers`. The scores and
what the model was shown go to PLAYS.json.out.
"""

import asyncio
import json
import os
import sys
from itertools import islice
from pathlib import Path

from aiohttp import web
from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.loaders import load_environment, resolve_env_config


def completion_chunk(answer):
    """An answer is text, or has `content` and what else a server would say of it."""
    answer = {"content": answer} if isinstance(answer, str) else answer
    delta = {"role": "assistant", "content": answer["content"]}
    delta["reasoning_content"] = answer.get("reasoning_content")
    reason = "length" if answer.get("is_cut_off") else "stop"
    if "command" in answer:
        function = {"name": "bash", "arguments": json.dumps({"command": answer["command"]})}
        delta["tool_calls"] = [{"index": 0, "id": "a", "type": "function", "function": function}]
        reason = "tool_calls"
    tokens = answer.get("tokens", 0)
    return {
        "id": "scripted",
        "object": "chat.completion.chunk",
        "created": 0,
        "model": "scripted",
        "choices": [{"index": 0, "delta": delta, "finish_reason": reason}],
        "usage": {"prompt_tokens": 0, "completion_tokens": tokens, "total_tokens": tokens},
    }


async def play(env, task, answers):
    requests = []

    async def answer(request):
        requests.append((await request.json())["messages"])
        chunk = json.dumps(completion_chunk(answers[len(requests) - 1]))
        text = f"data: {chunk}\n\ndata: [DONE]\n\n"
        return web.Response(text=text, content_type="text/event-stream")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    context = ModelContext("scripted", EvalClientConfig(base_url=url, api_key_var="NO_KEY"))

    (name,) = agent_config_fields(resolve_env_config(json.loads(json.dumps(env))))
    seat = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}, "max_turns": len(answers)}
    library = load_environment(resolve_env_config(env | {name: seat | env.get(name, {})}))
    async with library.serving():
        episode = await library.run_episode(next(islice(library.taskset, task, None)), context)
    await runner.cleanup()
    assert episode.ok, [episode.errors, *(trace.errors for trace in episode.traces)]
    shown = [[m["role"], m["content"]] for m in requests[-1] if m["role"] != "assistant"]
    return {"score": episode.traces[0].reward, "shown": shown}


async def main(path):
    results = [await play(**each) for each in json.loads(path.read_text())]
    Path(f"{path}.out").write_text(json.dumps(results))


if __name__ == "__main__":
    # The harness is a program with packages of its own.
    os.environ.pop("PYTHONPATH", None)
    asyncio.run(main(Path(sys.argv[1])))
