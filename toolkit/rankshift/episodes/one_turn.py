"""The plain episode: the model answers its prompt."""

from rankshift.episodes.chat import Chat
from rankshift.episodes.sampler import Sampler
from rankshift.samples.sample import Sample
from rankshift.samples.task import Task


async def answer_once(task: Task, sampler: Sampler, seed: int) -> Sample:
    chat = Chat(task, sampler, seed)
    await chat.sample()
    return chat.to_sample()
