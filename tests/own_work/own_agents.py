"""Agents as people write them for the providers' own APIs. None knows of rankshift."""

import asyncio
import json
import zlib

import anthropic
import openai

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
FOR_OPENAI = [
    {"type": "function", "function": {"name": "add", "description": "Add.", "parameters": SCHEMA}}
]
FOR_ANTHROPIC = [{"name": "add", "description": "Add.", "input_schema": SCHEMA}]


def add(a: int, b: int) -> int:
    """Add."""
    return a + b


def score(*texts):
    return zlib.crc32(json.dumps(texts).encode()) % 100 / 100


def openai_loop(client, prompt, turns, stream=False, **settings):
    """It writes each call anew, and leaves the reasoning out. Returns the last text."""
    messages = [{"role": "user", "content": prompt}]
    request = {"model": "gpt", "messages": messages, "tools": FOR_OPENAI} | settings
    for _ in range(turns):
        if stream:
            with client.chat.completions.stream(**request) as events:
                said = events.until_done().current_completion_snapshot.choices[0].message
        else:
            said = client.chat.completions.create(**request).choices[0].message
        if not said.tool_calls:
            break
        calls = []
        results = []
        for call in said.tool_calls:
            arguments = json.loads(call.function.arguments)
            anew = json.dumps({key: float(arguments[key]) for key in "ba"}, indent=1)
            function = {"name": call.function.name, "arguments": anew}
            calls.append({"id": call.id, "type": "function", "function": function})
            result = {"role": "tool", "tool_call_id": call.id, "content": str(add(**arguments))}
            results.insert(0, result)
        messages += [{"role": "assistant", "content": said.content, "tool_calls": calls}, *results]
    return said.content


def anthropic_loop(client, prompt, turns, stream=False, **settings):
    messages = [{"role": "user", "content": prompt}]
    request = {"model": "claude", "messages": messages, "tools": FOR_ANTHROPIC, "max_tokens": 99}
    for _ in range(turns):
        if stream:
            with client.messages.stream(**request | settings) as events:
                said = events.get_final_message()
        else:
            said = client.messages.create(**request | settings)
        blocks = [block.model_dump() for block in said.content if block.type != "thinking"]
        results = []
        for block in blocks:
            if block["type"] == "tool_use":
                block["input"] = {key: block["input"][key] for key in "ba"}
                result = {"tool_use_id": block["id"], "content": str(add(**block["input"]))}
                results.append({"type": "tool_result"} | result)
        if not results:
            break
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    return "".join(block.text for block in said.content if block.type == "text")


async def committee(client, prompt):
    """One draft, two follow-ups to it and a title side by side, and a verdict on all of them."""

    async def ask(*texts, **settings):
        roles = ("user", "assistant")
        messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
        answer = await client.chat.completions.create(
            model="gpt", messages=messages, max_tokens=12, **settings
        )
        return answer.choices[0].message.content

    draft = await ask(prompt)
    opinions = await asyncio.gather(
        ask(prompt, draft, "Why?"),
        ask(prompt, draft, "Why not?"),
        ask(f"A title for {prompt}", stop=list("aeiou")),
    )
    return await ask("Judge: " + " | ".join(opinions))


def of_every_kind(base_url, api_key, prompt, kind):
    if kind == "committee":
        client = openai.AsyncOpenAI(base_url=base_url, api_key=api_key)
        asyncio.run(committee(client, str(prompt)[-30:]))
        return None
    sdk, _, stream = kind.partition(" ")
    if sdk == "openai":
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        text = openai_loop(client, prompt, 3, bool(stream), max_tokens=15, temperature=0)
    else:
        client = anthropic.Anthropic(base_url=base_url, api_key=api_key)
        text = anthropic_loop(client, prompt, 3, bool(stream), max_tokens=15)
    return {"own": score(text), "none": None}
