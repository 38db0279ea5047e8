"""Where a model runs, and at which precision."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsslab.errors import InputError, require_choice
from fsslab.storage.memory_cache import reuse_freed_memory

BATCHED_GPU_VARIABLE = "FSSLAB_BATCHED_GPU"


@dataclass(frozen=True)
class Runtime:
    """A device, and the type of activations on it. Trained weights always stay in float32."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str | torch.device | None = None, precision: str = "auto") -> "Runtime":
        """By default an accelerator that works, and bfloat16 where the hardware computes it natively."""
        require_choice("precision", precision, ("auto", "float32", "bfloat16"))
        try:
            chosen = torch.device(device or _default_device())
            torch.empty(0, device=chosen)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"The device {device!r} is not available here. Try device='cpu'.") from error
        if precision == "auto":
            precision = "bfloat16" if _has_bfloat16(chosen) else "float32"
        if chosen.type == "cpu":
            reuse_freed_memory()
        if chosen.type == "cuda" and precision == "float32":
            torch.backends.cudnn.allow_tf32 = False  # or convolutions would keep only ten bits
        return cls(chosen, getattr(torch, precision))

    @property
    def record(self) -> dict[str, str]:
        return {"device": self.device.type, "precision": str(self.dtype).removeprefix("torch.")}

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


def upload(values: Any, device: torch.device) -> Tensor:
    """A tensor, or a copy of an array or of numbers, on a device. The host does not wait for the device's queue."""
    tensor = values if torch.is_tensor(values) else torch.tensor(values)
    pinned = tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor
    return pinned.to(device, non_blocking=device.type != "mps")  # MPS could read the source after it is freed


def upload_stack(arrays: Sequence[np.ndarray] | Tensor, device: torch.device) -> Tensor:
    """Stack arrays of one shape and type on a device, through one transfer. A tensor is only moved."""
    if torch.is_tensor(arrays):
        return upload(arrays, device)
    dtype = torch.from_numpy(np.empty(0, arrays[0].dtype)).dtype
    stacked = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=device.type == "cuda")
    np.stack(arrays, out=stacked.numpy())
    return upload(stacked, device)


def uses_batched_paths(device: torch.device) -> bool:
    """Return whether ``device`` takes the batched GPU paths. They have not run on CUDA yet, so they are opt-in."""
    return device.type not in ("cpu", "mps") and os.environ.get(BATCHED_GPU_VARIABLE) == "1"


def get_free_bytes(device: torch.device) -> int:
    """Return the memory that PyTorch can still allocate on a CUDA device, and 0 for any other device."""
    if device.type != "cuda":
        return 0
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def choose_batch_size(device: torch.device, item_bytes: float, maximum: int, default: int = 1) -> int:
    """Return how many items one pass should process on a device.

    Args:
        device: The device that runs the pass.
        item_bytes: The peak working memory of one item.
        maximum: The batch size beyond which throughput no longer improves.
        default: The batch size without the batched CUDA paths.

    Returns:
        The largest power of two, or ``maximum``, whose items fit in half of the free memory. Rounding keeps the
        result stable when the free memory varies slightly.
    """
    if device.type != "cuda" or not uses_batched_paths(device):
        return default
    item_count = max(int(get_free_bytes(device) / 2 / item_bytes), 1)
    return maximum if item_count >= maximum else 1 << (item_count.bit_length() - 1)


def exact(tensor: Tensor) -> Tensor:
    """In float64, and so on the CPU if the device has no such type."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def aside[T](work: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """Start work that has to wait for the device, on a thread and a stream of its own. Call the result to collect it.

    Only CUDA gains from that. Elsewhere the work runs when it is collected.
    """
    if device.type != "cuda":
        return work
    queued_work = torch.cuda.current_stream(device).record_event()

    def run_on_side_stream() -> T:
        stream = _get_side_stream(device, threading.get_ident())
        stream.wait_event(queued_work)
        with torch.cuda.stream(stream):
            value = work()
        stream.synchronize()
        return value

    return _get_thread_pool(3 if uses_batched_paths(device) else 1).submit(run_on_side_stream).result


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator for the block, and leave the caller's random stream as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@functools.cache
def _get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count)


@functools.cache
def _get_side_stream(device: torch.device, thread_id: int) -> torch.cuda.Stream:
    """Return one high-priority stream for each thread. It is reused, since each stream keeps its own workspaces."""
    return torch.cuda.Stream(device, priority=-1)


@functools.cache
def _default_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() and _has_kernels("mps") else "cpu"


def _has_kernels(device: str) -> bool:
    """Whether it has the rarer operations that the methods use. Which ones MPS has depends on macOS and torch."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            x = torch.ones(1, 1, 5, 5, 5, device=device, requires_grad=True)
            plane = F.avg_pool3d(F.conv3d(x, x[..., :3, :3, :1], padding=(1, 1, 0)), 3, 1, 1)[..., 0]
            F.adaptive_avg_pool2d(plane, 3).sum().backward()
            F.interpolate(plane, 3, mode="bilinear", antialias=True)
            square = torch.linalg.cholesky(torch.eye(2, device=device))
            torch.linalg.solve(square, torch.cholesky_solve(square, square)).nanmedian().item()
    except RuntimeError:
        return False
    return True


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
