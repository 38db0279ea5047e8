"""Matrix products at each processor's full speed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any, cast

import torch
from torch import Tensor

_MATMUL = cast(Any, torch.backends.mkldnn).matmul
_LOCK = Lock()
_earlier: list[str] = []


@contextmanager
def quick_products() -> Iterator[None]:
    """Meanwhile, give float32 products to oneDNN. On AMD's AVX-512 processors it is over twice as fast as MKL.

    The setting is the whole process's, so of threads that overlap, the last one restores it.
    """
    with _LOCK:
        _earlier.append(_MATMUL.fp32_precision)
        if onednn_is_quicker():
            _MATMUL.fp32_precision = "bf16"
    try:
        yield
    finally:
        with _LOCK:
            _MATMUL.fp32_precision = _earlier.pop()


@quick_products()
def inner_products(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b.mT`` at the precision of ``a``: (..., n, c) with (m, c), or (t, n, c) with (t, m, c)."""
    b = b.to(a.dtype)
    return _Batched.apply(a, b) if b.ndim == 3 else a @ b.mT


def pixel_products(a: Tensor, b: Tensor) -> Tensor:
    """Σ abᵀ over the pixels of two batches of images: the weight gradient of a 1×1 convolution from b to a."""
    return inner_products(*(images.movedim(1, 3).flatten(0, 2).mT for images in (a, b)))


def onednn_is_quicker() -> bool:
    """And as exact."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and _stays_exact()


@cache
def _stays_exact() -> bool:
    """PyTorch's one switch for oneDNN's products also permits bfloat16, which oneDNN takes up only with AMX."""
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    before, _MATMUL.fp32_precision = _MATMUL.fp32_precision, "bf16"
    with torch.autocast("cpu", enabled=False):
        fine = torch.full((128, 128), 1 + 2**-20, dtype=torch.float32, device="cpu")
        exact = torch.equal(fine @ torch.eye(128, out=torch.empty_like(fine)), fine)
    _MATMUL.fp32_precision = before
    return exact


class _Batched(torch.autograd.Function):
    """Autograd's own would return the gradient of ``b`` transposed, which is slow to add up."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return a @ b.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return gradient @ b if wanted[0] else None, gradient.mT @ a if wanted[1] else None
