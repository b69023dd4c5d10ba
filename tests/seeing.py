"""Drives a model that sees in the test's own process, and holds it against transformers."""

import torch
from torch.testing import assert_close

import in_process
from rankshift.chat.tokenizer import Tokenizer
from rankshift.data.images import ImageReader
from rankshift.device import Device
from rankshift.engines.engine import Request
from rankshift.models.files import locate
from rankshift.models.module import Model
from rankshift.models.weights import Weights
from rankshift.samples.image import images_of
from rankshift.train.batching import Example, Piece
from rankshift.train.logprobs import LogprobOptions, completion_logprobs
from tiny_vision import png

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROWS = [[png(1)], [], [png(2, 40, 12), png(3, 15, 33)]]


class Ours:
    def __init__(self, make_config, folder, *settings):
        self.config = make_config(f"model.name={folder}", "model.vision_tower=frozen", *settings)
        files = locate(str(folder))
        self.tokenizer = Tokenizer(files, self.config)
        self.model = Model(files, torch.float32, Device(), run=self.config)
        flat = torch.zeros(self.model.layout.elements)
        self.model.read_pretrained(slice(0, len(flat)), flat)
        self.model.load(Weights(0, flat, self.model.layout))
        self.engine = in_process.make_engine(self.model)

    def request(self, number, contents, samples=3, limit=6, params=None):
        row = ImageReader(len).with_files({"images": contents}, self.model.folder)
        ids = self.tokenizer.encode("What is it?", row)
        seeds = range(10 * number, 10 * number + samples)
        return Request((number,), ids, seeds, limit, params, images=images_of(row))

    def sample(self, requests):
        groups = in_process.generate(self.engine, requests, steps_apart=2)
        return [
            Piece(group.prompt_ids, [Example(each, 1.0, 1) for each in group.sequences], r.images)
            for group, r in zip(groups, requests, strict=True)
        ]


def check_logprobs(ours, theirs, tolerance, **sizes):
    """Returns the trainer's log-probabilities and transformers', for all rows in one batch."""
    requests = [ours.request(number, row, **sizes) for number, row in enumerate(ROWS)]
    pieces = ours.sample(requests)
    expected = []
    for piece, row in zip(pieces, ROWS, strict=True):
        inputs = theirs.ask("What is it?", row)
        assert piece.prompt_ids.tolist() == inputs["input_ids"][0].tolist()
        for sequence in piece.sequences:
            expected.append(theirs.logprobs(inputs, sequence.ids.tolist()))
            assert_close(torch.from_numpy(sequence.logprobs), expected[-1], atol=tolerance, rtol=0)
    found = completion_logprobs(ours.model, pieces, LogprobOptions(1.0))[:, 0]
    assert_close(found, torch.cat(expected), atol=tolerance, rtol=0)

    pieces[0].images = ours.request(0, [png(4)]).images
    with_another = completion_logprobs(ours.model, pieces[:1], LogprobOptions(1.0))[:, 0]
    assert (with_another - found[: len(with_another)]).abs().max() > 20 * tolerance
    return found, torch.cat(expected)
