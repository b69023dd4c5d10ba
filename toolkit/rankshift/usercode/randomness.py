"""Seeds the random generators that the user's code draws from."""

import gc
import pickle
import random
import sys
from typing import Any


def seed_global_generators(seed: int) -> None:
    """Seed the generators of `random`, NumPy and torch, without importing the last two."""
    random.seed(seed)
    numpy = sys.modules.get("numpy")
    if numpy:
        numpy.random.seed(seed % 2**32)
    torch = sys.modules.get("torch")
    if torch:
        torch.default_generator.manual_seed(seed % 2**63)


def global_states() -> list[bytes]:
    """Return the global generators' states, to tell later whether something has used them."""
    states: list[Any] = [random.getstate()]
    numpy = sys.modules.get("numpy")
    if numpy:
        states.append(numpy.random.get_state())
    torch = sys.modules.get("torch")
    if torch:
        states.append(torch.default_generator.get_state().tolist())
    return [pickle.dumps(state) for state in states]


def own_generators() -> list[Any]:
    """Find all generators but the global ones. In a fork it sees only those made since then."""
    kinds: list[type] = [random.Random]
    shared = [random.seed.__self__]  # type: ignore[attr-defined]
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        # Both Generator and RandomState draw from one of these.
        kinds.append(numpy_random.BitGenerator)
        shared.append(numpy_random.get_bit_generator())
    torch = sys.modules.get("torch")
    if torch:
        kinds.append(torch.Generator)
        shared.append(torch.default_generator)
    wanted = tuple(kinds)
    # The collector does not list every generator, but it lists what refers to one.
    everything = gc.get_referents(*gc.get_objects())
    found = {id(each): each for each in everything if issubclass(type(each), wanted)}
    for generator in shared:
        found.pop(id(generator), None)
    return list(found.values())


def mix_in(seed: int, generators: list[Any]) -> None:
    """Seed each generator from `seed` and its own draw, so that two which differed still do."""
    for generator in {id(each): each for each in generators}.values():
        if isinstance(generator, random.Random):
            generator.seed(_mixed(seed, generator.random()))
        elif hasattr(generator, "random_raw"):
            generator.state = type(generator)(_mixed(seed, generator.random_raw())).state
        else:
            generator.manual_seed(_mixed(seed, generator.initial_seed()))


def mix_into_global_generators(seed: int) -> None:
    seed_global_generators(_mixed(seed, random.random()))


def _mixed(seed: int, draw: float) -> int:
    return random.Random(f"{seed} {draw}").getrandbits(63)
