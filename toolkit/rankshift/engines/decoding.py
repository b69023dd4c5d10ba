"""What the `torch` engine asks of a decoder: the next logits of a batch whose rows change."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch

from rankshift.device.graphs import Step
from rankshift.engines.engine import Key, Request
from rankshift.models.module import Model


class Row(NamedTuple):
    """An unfinished sample's number, its latest token's position, and its last possible input's."""

    sample: int
    position: int
    last_position: int

    def moved(self, by: int) -> "Row":
        return Row(self.sample, self.position + by, self.last_position + by)


class Decoder(Protocol):
    def join(self, requests: list[Request]) -> torch.Tensor:
        """Read the requests' prompts, and return the logits of each sample's first token."""

    def arrange(self, batch: Mapping[Key, list[Row]], steps: int) -> Step:
        """Fix the rows for at most so many steps. Samples and groups left out have ended.

        The result takes each row's latest token, in order, and gives its next logits. It never
        waits for the device, so a row may run on past its end.
        """

    def clear(self) -> None:
        """Forget every group."""


def with_routes(
    model: Model, logits: torch.Tensor, ends: torch.Tensor | None = None
) -> torch.Tensor:
    """Append the experts of each row's last input to its logits, if routing is replayed.

    `ends` says where those inputs are, if the rows differ in length.
    """
    if not model.routing.replays:
        return logits
    routes = model.routing.last_pass()
    routes = routes.unflatten(0, (len(logits), -1))[:, -1] if ends is None else routes[ends]
    return torch.cat([logits.float(), routes.flatten(1).float()], dim=1)
