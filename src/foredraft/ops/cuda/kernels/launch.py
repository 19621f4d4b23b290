"""The options with which the kernels of a pass are launched.

With programmatic dependent launch (PDL), a kernel starts while the one before it is still running. A decoding step is
some 300 kernels, many of which take a microsecond or two, so the gaps between them count. A kernel that is launched
with `options` must call `wait_for_inputs` before it writes anything, and before it reads anything but the weights and
the layout of the pass. PDL needs compute capability 9.0. On older GPUs the kernels run one by one.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

ALL_REGISTERS = {"maxnreg": 255}
"""For a large kernel of up to 8 warps. Otherwise ptxas spills a few registers in order to fit one more program."""


@cache
def options(device: torch.device) -> dict[str, bool]:
    """The launch arguments for a kernel that takes a `PDL` constant.

    A multiply and an add that the compiler fused for one tile and not for another would break row invariance.
    """
    has_pdl = capability(device) >= (9, 0)
    return {"PDL": has_pdl, "launch_pdl": has_pdl, "enable_fp_fusion": False}


@cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """Let the next kernel start, and wait until the previous one has finished and its results are visible."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
