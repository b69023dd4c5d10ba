"""Simon says a word, and goes on for as long as the player repeats it."""

import random

WORDS = ["apple", "river", "stone", "cloud", "horse", "bread", "light", "table", "green", "music"]


class Simon:
    def reset(self, rounds: str, **_: object) -> str:
        self.words, self.right = random.sample(WORDS, int(rounds)), 0
        return self._ask()

    def __call__(self, text: str) -> str | None:
        if text.strip() != self.words[self.right]:
            return None
        self.right += 1
        return self._ask() if self.right < len(self.words) else None

    def get_reward(self) -> float:
        return self.right / len(self.words)

    def _ask(self) -> str:
        return f"\nThe word is {self.words[self.right]}. Again, the word is"
