"""Reward functions for the tests. Helpers import this file, so it stays light."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path


def checksum(completion_ids, flat, **_):
    return [
        0.1 if same else zlib.crc32(repr(ids).encode()) / 2**32
        for ids, same in zip(completion_ids, flat, strict=True)
    ]


def gated(completion_ids, flat):
    """`checksum`, which waits while the run has as many steps as the gate's file allows."""
    gate = Path(os.environ.get("RANKSHIFT_TEST_GATE", "/no/gate"))
    while gate.exists() and (facts := gate.read_text().split("\n")):
        if len(facts) == 2 and len(Path(facts[0]).read_bytes().splitlines()) < int(facts[1]):
            break
        time.sleep(0.05)
    return checksum(completion_ids, flat)


def fails_while_told_to(completion_ids, flat):
    """`checksum`, but not in a rank that has a file open under the path in the gate's file."""
    gate = Path(os.environ.get("RANKSHIFT_TEST_GATE", "/no/gate"))
    opened = map(os.path.realpath, Path(f"/proc/{os.getppid()}/fd").iterdir())
    if gate.exists() and any(path.startswith(gate.read_text()) for path in opened):
        raise RuntimeError("told to fail")
    return checksum(completion_ids, flat)


def chatty(completion_ids, flat):
    print("答案", "\ud83d", file=random.choice([sys.stdout, sys.stderr]))
    os.write(1, b"\nrefused: by a reward\n")
    return checksum(completion_ids, flat)


def stops_the_job(completion_ids, flat, trainer_state):
    """`checksum`, which signals its rank in the step that the variable names."""
    if os.environ.get("RANKSHIFT_TEST_STOP") == str(trainer_state.global_step):
        os.kill(os.getppid(), signal.SIGTERM)
    return checksum(completion_ids, flat)


def flat_for_half(completion_ids, prompts):
    return checksum(completion_ids, [zlib.crc32(repr(p).encode()) % 2 for p in prompts])


def low_ids(completion_ids):
    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]


def noise(completions):
    return [random.random() for _ in completions]


def constant(completions):
    return [1.0] * len(completions)


def given(score):
    return score


def first_only(score):
    return score[:1]


def raises(completions):
    return [1 / 0 for _ in completions]


def dies(completions):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(completions):
    if "hang" in completions:
        time.sleep(600)
    if "hang in C" in completions:
        re.match("(a*)*b", "a" * 99)
    if "hang in a child" in completions:
        subprocess.run(["sleep", "600"])
    return [1.0] * len(completions)


def records(record, **arguments):
    facts = {"arguments": arguments, "environment": dict(os.environ), "modules": list(sys.modules)}
    with open(record[0], "w") as file:
        json.dump(facts, file)
    return [None] * len(record)


def flat_in_step_1(completion_ids, trainer_state):
    return checksum(completion_ids, [trainer_state.global_step == 1] * len(completion_ids))


def uses_an_alarm(completions):
    def ring(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        time.sleep(600)
    except TimeoutError:
        return [0.75] * len(completions)


async def raises_later(completions):
    raise KeyError("late")


def in_other_case(**columns):
    return columns["level"]


def verl_batch(data_sources, solution_strs, ground_truths, extra_infos, bonus):
    return [
        len(text) + right + bonus for text, right in zip(solution_strs, ground_truths, strict=True)
    ]


def runs_code(completions):
    while "while True" in completions:
        pass
    return [float(text == "right") for text in completions]


def tokens_heard(completion_ids, tool_mask):
    return [len(ids) - sum(mask) for ids, mask in zip(completion_ids, tool_mask, strict=True)]


def flat_for_row_0(completion_ids, prompts):
    """`checksum`, but for the first of tiny.py's prompts."""
    texts = [prompt if isinstance(prompt, str) else prompt[0]["content"] for prompt in prompts]
    return checksum(completion_ids, [bool(re.fullmatch(r"\D*0", text)) for text in texts])


def thinking_length(completion_thinking):
    return [len(thinking) for thinking in completion_thinking]


def answer_length(solution_str, completion_answer=None):
    """In verl's form."""
    return len(completion_answer)


def last_message(completions):
    """1 for a bare 7 beside the thinking that led to it, as TRL's messages have them."""
    last = [chat[-1] for chat in completions]
    return [float(each["content"] == "7" and "reasoning_content" in each) for each in last]


def with_images(completion_ids, images):
    """Differs from sample to sample, and opens the row's images."""
    widths = sum(image.open().width for image in images[0])
    return [zlib.crc32(repr((ids, widths)).encode()) / 2**32 for ids in completion_ids]
