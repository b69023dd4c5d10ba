"""An episode of your own: the model answers, criticises its answer, and answers again."""

from rankshift import Chat

CRITIQUE = "Check your answer. What could be wrong with it?"
AGAIN = "Now give your final answer."


async def answer_twice(task, sampler, seed):
    chat = Chat(task, sampler, seed)
    await chat.sample()
    for request in (CRITIQUE, AGAIN):
        # False when the turn was cut off, or no token is left for another.
        if not chat.add_user(request):
            break
        await chat.sample()
    return chat.to_sample()
