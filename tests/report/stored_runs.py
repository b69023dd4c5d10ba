"""Run folders that are written by hand, with groups that went through the real text scorer."""

import json

from rankshift.config.loading import dump_config
from rankshift.samples.group import Group
from rankshift.samples.sample import Sample, Transcript
from rankshift.samples.sequence import VERSION, TokenSequence
from rankshift.samples.task import TOOL_USE, Task
from rankshift.scoring.text import Texts
from rankshift.storage import files, trajectories
from rankshift.storage.run_folder import RunFolder


class _Bytes:
    """As much of a tokenizer as the text scorer uses."""

    def decode(self, ids, skip_special=True):
        return bytes(ids).decode()

    text_of = decode

    def strips(self, ids):
        return False


def sequence_of(*texts):
    """Texts that were given and sampled in turn."""
    pieces = []
    for number, text in enumerate(texts):
        ids = list(text.encode())
        piece = (
            TokenSequence.sampled(ids, [-1] * len(ids)) if number % 2 else TokenSequence.given(ids)
        )
        piece.tokens[VERSION] = piece.ids * 0
        pieces.append(piece)
    return TokenSequence.join(pieces)


def episode(reward, *sequences):
    """Each sequence is a list for `sequence_of`."""
    own = [sequence_of(*texts) for texts in sequences]
    said = own[-1][own[-1].prompt_length :]
    return Sample(own, True, reward=reward, transcript=Transcript("", said, [], []))


def group_at(step, row, samples, set_name="", kind=TOOL_USE):
    task = Task(kind, step, row, row, [0] * len(samples), set_name=set_name)
    group = Group.of(task, samples, 0)
    Texts(_Bytes())(group)
    return group


def write_run(root, config, metrics=(), evaluations=(), workers=2):
    folder = RunFolder(root)
    folder.logs.mkdir(parents=True)
    folder.rewind(0)
    facts = {"format": 1, "versions": {"rankshift": "0"}, "config": config.model_dump()}
    facts |= {"threads": 1, "sha256": {"model": {}, "data": ""}}
    facts["hardware"] = {"nodes": 1, "workers": workers, "device": "cpu"}
    folder.manifest.write_text(json.dumps(facts))
    folder.config.write_text(dump_config(config))
    files.write_lines(folder.metrics, metrics)
    files.write_lines(folder.evaluations, evaluations)
    return folder


def store(folder, groups, kind="step", name=""):
    folder.archive(groups[0].step, kind, name).write_bytes(trajectories.encode(groups))
