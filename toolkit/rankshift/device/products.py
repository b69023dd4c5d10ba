"""The matrix products of a training pass, without autograd, in the library that suits the device.

On AMD's processors torch's own choice, MKL, leaves AVX-512 unused. oneDNN is about twice as fast.
"""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

# oneDNN compiles a kernel for each new shape, which a small product cannot repay.
_LEAST_SIDE = 128


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_onednn(inputs, weight):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if _suits_onednn(left, right.t()):
        total.add_(linear(left, right.t()))
    else:
        total.addmm_(left, right)


def _suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    is_large = min(inputs.shape[:-1].numel(), *weight.shape) >= _LEAST_SIDE
    return inputs.is_cpu and inputs.dtype == torch.float32 and is_large and _is_amd_with_avx512()


@cache
def _is_amd_with_avx512() -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return is_amd and has_avx512 and torch.backends.mkldnn.is_available()
