"""Rounds a merged weight to bfloat16 without losing an adapter's change.

An adapter often moves a weight by a hundredth of the gap to the next bfloat16 value, so rounding to
the nearest gives the old weight back. Here it goes to that next value once in a hundred times, and
a layer's many weights keep the whole change between them. This is stochastic rounding.
"""

import zlib

import numpy as np
import torch

# A bfloat16 is the upper half of a float32.
_LOWER_HALF = 2**16


def rounded(exact: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Round float32 values to `dtype`. The parameter's `name` seeds the draws on any device."""
    if dtype != torch.bfloat16:
        return exact.to(dtype)
    table = exact.reshape(-1, exact.shape[-1])
    rows, columns = table.shape
    # A draw for each row plus one for each column makes any two weights independent, which is all
    # that their sum needs. A draw for each weight would take minutes at 70B.
    generator = np.random.RandomState(zlib.crc32(name.encode()))
    draws = torch.from_numpy(generator.randint(_LOWER_HALF, size=rows + columns, dtype=np.int32))
    row_draws, column_draws = draws.to(exact.device).split([rows, columns])
    bits = (row_draws[:, None] + column_draws).bitwise_and_(_LOWER_HALF - 1)
    bits.add_(table.view(torch.int32)).bitwise_and_(-_LOWER_HALF)
    return bits.view(torch.float32).to(dtype).view(exact.shape)
