"""Plays "Simon says" with Pydantic AI, as it would against OpenAI. Nothing here is rankshift's."""

import random

from pydantic_ai import Agent, UnexpectedModelBehavior
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

WORDS = ["apple", "river", "stone", "cloud", "horse", "bread", "light", "table", "green", "music"]


async def simon(base_url: str, api_key: str, rounds: str) -> float:
    """Return the share of the words that the model repeats before its first mistake."""
    provider = OpenAIProvider(base_url=base_url, api_key=api_key)
    model = OpenAIChatModel("policy", provider=provider)
    agent = Agent(model, model_settings={"max_tokens": 1}, retries=0)
    words = random.sample(WORDS, int(rounds))
    history = []
    for right, word in enumerate(words):
        question = f"\nThe word is {word}. Again, the word is"
        try:
            result = await agent.run(question, message_history=history)
        except UnexpectedModelBehavior:
            # The model has said nothing.
            return right / len(words)
        if result.output.strip() != word:
            return right / len(words)
        history = result.all_messages()
    return 1.0
