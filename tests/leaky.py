"""An environment and a reward that get a secret, and quote it when they fail."""


class Door:
    def __init__(self, login):
        self.token = login["tokens"][0]

    def reset(self, flat, **_):
        if flat:
            raise ConnectionError(f"\x1b[2Jhttps://door.invalid/?token={self.token}")

    def knock(self) -> str:
        """Knock on the door."""
        return "no answer"


def judged(completion_ids, key, stored):
    assert key.endswith("variable")
    assert stored.endswith("reward")
    return [sum(ids) % 7 for ids in completion_ids]


def crashes(completions, key):
    raise ValueError(f"\x1b[31mthe judge refuses {key}")
