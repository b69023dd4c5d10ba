"""The first scorer: it gives a group the texts that rewards and people read."""

from rankshift.chat.tokenizer import Tokenizer
from rankshift.samples.group import Group
from rankshift.samples.sample import Sample
from rankshift.samples.sequence import IDS, TokenSequence
from rankshift.samples.task import SUPERVISED


class Texts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __call__(self, group: Group) -> None:
        assert group.task
        group.prompt = self._tokenizer.decode(group.prompt_ids.tolist(), skip_special=False)
        for sample in group.samples:
            if group.task.episode == SUPERVISED and _said(sample) > 1:
                sample.turns = self._turns_of(sample)
            # A sample that is replayed or given has its text already.
            if sample.transcript is None:
                continue
            completion = sample.transcript.completion
            sample.text = self._text_of(completion)
            sample.counts["stripped"] = self._tokenizer.strips(completion.of_trained(IDS).tolist())
            if not group.task.ends_with_its_turn:
                sample.turns = self._turns_of(sample)

    def _text_of(self, completion: TokenSequence) -> str:
        """Only the special tokens that the model has sampled itself stay in it."""
        return "".join(
            self._tokenizer.text_of(ids) if is_own else self._tokenizer.decode(ids)
            for is_own, ids in completion.stretches()
        )

    def _turns_of(self, sample: Sample) -> list[tuple[bool, str]]:
        """Each sequence begins with the part of its context that the group does not share."""
        return [
            (is_own, self._tokenizer.decode(ids, skip_special=False))
            for sequence in sample.sequences
            for is_own, ids in sequence.stretches()
        ]


def _said(sample: Sample) -> int:
    """How many turns of it are the model's."""
    return sum(is_own for sequence in sample.sequences for is_own, _ in sequence.stretches())
