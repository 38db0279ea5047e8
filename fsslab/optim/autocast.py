"""Optimiser steps inside the caller's ``torch.autocast``."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsslab.optim.passes import Loss


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which operations on ``device`` keep the dtype of their inputs."""
    return torch.autocast(device.type, enabled=False) if _is_autocast_enabled(device) else nullcontext()


@contextmanager
def restrict_autocast(losses: Loss | Sequence[Loss], device: torch.device) -> Iterator[list[Loss]]:
    """Disable the caller's autocast, and yield ``losses`` as functions that enable it for their forward pass.

    Autocast caches its casts of the weights until the outermost context exits, and ignores in-place updates. The cache
    is therefore cleared before each forward pass and on exit.
    """
    dtype = torch.get_autocast_dtype(device.type) if _is_autocast_enabled(device) else None

    def compute_loss(loss: Loss) -> Tensor:
        torch.clear_autocast_cache()
        with torch.autocast(device.type, dtype) if dtype else nullcontext():
            return loss()

    try:
        with disable_autocast(device):
            yield [partial(compute_loss, loss) for loss in ([losses] if callable(losses) else losses)]
    finally:
        torch.clear_autocast_cache()


def _is_autocast_enabled(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
