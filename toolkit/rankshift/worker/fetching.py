"""Gets a trainer the micro-batches of its seat, from wherever their groups were scored."""

from rankshift.comm.messages import ToTrain
from rankshift.comm.node_store import NodeStore
from rankshift.schedule.messages import GroupId
from rankshift.storage import trajectories
from rankshift.train.batching import Piece
from rankshift.train.cut import Cut

# About 70 MB on each rank.
_MOST_KEPT_TOKENS = 2**22


class Fetcher:
    """Keeps a step's latest groups, since the same rank may get more of their micro-batches."""

    def __init__(self, store: NodeStore, cut: Cut) -> None:
        self._store = store
        self._cut = cut
        self._kept: dict[GroupId, list[Piece]] = {}
        self._kept_tokens = 0

    def pieces_of(self, groups: list[ToTrain], reward_std: float) -> dict[GroupId, list[Piece]]:
        """Return each of these groups, cut into its micro-batches."""
        missing = [each for each in groups if each.name not in self._kept]
        images = self._store.fetch([each.address for each in missing])
        for each, image in zip(missing, images, strict=True):
            (group,) = trajectories.decode(image)
            group.step_reward_std = reward_std
            group.advantages = each.advantages
            self._kept[each.name] = self._cut.pieces(group)
            self._kept_tokens += _tokens(self._kept[each.name])
        found = {each.name: self._kept[each.name] for each in groups}
        while self._kept_tokens > _MOST_KEPT_TOKENS:
            self._kept_tokens -= _tokens(self._kept.pop(next(iter(self._kept))))
        return found

    def finish_step(self) -> None:
        self._kept = {}
        self._kept_tokens = 0


def _tokens(pieces: list[Piece]) -> int:
    return sum(piece.tokens() for piece in pieces)
