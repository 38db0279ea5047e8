"""The size of a model, and the arithmetic of a pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fsslab.analysis.taps import working_copy


def count_parameters(model: nn.Module, *, trainable: bool = False) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad or not trainable)


def count_flops(model: nn.Module, *inputs: Any) -> int:
    """Of the products and convolutions in one forward pass. A multiply-add is two; many papers count it as one."""
    with torch.no_grad():
        return flops_of(partial(working_copy(model), *inputs))


def flops_of(work: Callable[[], object]) -> int:
    """The same count for any call, such as a training step with its backward passes."""
    # The counter does not see into oneDNN's operators or the CPU's fused attention.
    plain_kernels = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with plain_kernels, sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()
