"""What the two-pass optimisers share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from fsslab.graphs import copy_all

Loss = Callable[[], Tensor]
"""Runs the model on one micro-batch, and returns that micro-batch's share of the batch's loss."""


class Stepper(Protocol):
    """An optimiser that runs the forward and backward passes itself."""

    @property
    def param_groups(self) -> list[dict[str, Any]]: ...

    def step(self, losses: Loss | Sequence[Loss]) -> Tensor: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def snapshot(tensors: Iterable[Tensor]) -> Callable[..., None]:
    """Returns a function that puts the present values back, by copying, so that no rounding builds up.

    Given a bool tensor, it does so only if that is false, which the host then need not know.
    """
    live = [tensor.detach() for tensor in tensors]
    saved = [torch.empty_like(tensor) for tensor in live]
    copy_all(saved, live)

    def restore(unless: Tensor | None = None) -> None:
        if unless is not None:
            for now, before in zip(live, saved, strict=True):
                torch.where(unless, now, before, out=now)
        else:
            copy_all(live, saved)

    return restore


@contextmanager
def shifted(parameters: Sequence[Tensor], offsets: Sequence[Tensor]) -> Iterator[None]:
    restore = snapshot(parameters)
    try:
        torch._foreach_add_([parameter.detach() for parameter in parameters], list(offsets))
        yield
    finally:
        restore()


def all_finite(tensors: Iterable[Tensor | None]) -> Tensor:
    return torch.nn.utils.get_total_norm([tensor for tensor in tensors if tensor is not None]).isfinite()


def clear_gradients(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None
