"""A game of five moves, which pays for each that is a bare 7."""


class Sevens:
    def reset(self, **row):
        self.moves = []
        return " Say 7.<|im_end|>"

    def __call__(self, move):
        self.moves.append(move)
        return "Again.<|im_end|>" if len(self.moves) < 5 else None

    def get_reward(self):
        return self.moves.count("7") - 100 * sum("Perhaps" in move for move in self.moves)
