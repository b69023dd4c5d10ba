"""The reward of examples/colours.yaml."""


def names_the_colour(completion_answer, colour, **_):
    """1 for an answer that names the circle's colour. The question does not ask for it."""
    pairs = zip(completion_answer, colour, strict=True)
    return [float(own in answer.lower()) for answer, own in pairs]
