"""Losses as a user would write them."""


def reinforce(logprobs, advantage):
    return -advantage * logprobs + 0.1 * logprobs.exp()


def fails_without_advantages(logprobs, advantage):
    return reinforce(logprobs, advantage) * (1 if advantage else float("nan"))


def needs_the_batch(logprobs, advantages):
    return logprobs.mean()
