"""Scoped control of TensorFloat-32, in which CUDA multiplies float32 values with 10-bit mantissas."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def allow_tf32(enabled: bool) -> Iterator[None]:
    """If ``enabled``, allow TF32 in CUDA convolutions and matmuls for the block, and then restore both settings."""
    if not enabled:
        yield
        return
    matmul = torch.backends.cuda.matmul
    previous_convolution_flag = torch.backends.cudnn.allow_tf32
    previous_matmul_precision = matmul.fp32_precision
    torch.backends.cudnn.allow_tf32 = True
    if previous_matmul_precision != "tf32":
        matmul.allow_tf32 = True  # also sets `fp32_precision`; PyTorch raises if the two disagree
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = previous_convolution_flag
        if previous_matmul_precision != "tf32":
            matmul.allow_tf32 = False
            matmul.fp32_precision = previous_matmul_precision
