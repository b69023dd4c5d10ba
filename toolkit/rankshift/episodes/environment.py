"""The episode with an environment: a live object sets the task, answers each turn and scores."""

from rankshift.environments.adapter import TurnReport
from rankshift.environments.live import LiveEnvironment, LiveEnvironments, LostError
from rankshift.episodes.chat import Chat
from rankshift.episodes.sampler import Sampler
from rankshift.episodes.tool_use import run_calls
from rankshift.errors import InputError
from rankshift.samples.sample import Sample
from rankshift.samples.task import Message, Task


async def play(environments: LiveEnvironments, task: Task, sampler: Sampler, seed: int) -> Sample:
    chat = Chat(task, sampler, seed)
    try:
        async with environments.start(task.row, seed) as environment:
            _begin(chat, environment, sampler)
            while True:
                await chat.sample()
                replies = await _answer(chat, environment)
                if not (replies and chat.add(replies)):
                    break
            score, snapshot = await environment.finish(_last_turn(chat), chat.seed)
    except LostError as error:
        sample = chat.to_sample()
        sample.add_score(environments.name, None)
        sample.lose(str(error))
        sample.counts["lost_episodes"] = 1
        return sample
    sample = chat.to_sample()
    sample.add_score(environments.name, score)
    assert sample.transcript
    sample.transcript.snapshot = snapshot
    return sample


def _begin(chat: Chat, environment: LiveEnvironment, sampler: Sampler) -> None:
    escape = sampler.format.tokenizer.control_tokens.escape
    try:
        chat.begin_with(environment.prompt(chat.prompt), environment.prompt(chat.prompt, escape))
    except InputError as error:
        raise LostError(f"the model cannot read what reset returned: {error}") from None


async def _answer(chat: Chat, environment: LiveEnvironment) -> list[Message]:
    """The results of the last turn's calls, or else the environment's reply. Or nothing."""
    if chat.said[-1].calls:
        return await run_calls(environment.call_tool, chat) if chat.may_go_on else []
    if not chat.is_whole:
        return []
    text = await environment.reply(_last_turn(chat), chat.seed)
    return [] if text is None else [{"role": "user", "content": text}]


def _last_turn(chat: Chat) -> TurnReport:
    sampled = chat.last_turn
    return TurnReport(
        number=len(chat.said),
        content=chat.said[-1].answer,
        reasoning_content=chat.said[-1].thinking or None,
        is_cut_off=not sampled.ended,
        context_tokens=chat.context_tokens - len(sampled),
        tokens=len(sampled),
    )
