"""Sharing work between the processes that ``torchrun`` starts. Until ``join_ranks`` is called there is one rank."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fsslab.errors import InputError

_together = ContextVar("together", default=False)


def join_ranks() -> None:
    """Under ``torchrun``, share all later training, evaluation and studies. All ranks must make the same calls."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    if not dist.is_initialized():
        if cuda := torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        # A rank may wait while another trains.
        dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=timedelta(days=14))
        atexit.register(dist.destroy_process_group)
    _together.set(True)


def rank() -> int:
    return dist.get_rank() if _together.get() else 0


def size() -> int:
    return dist.get_world_size() if _together.get() else 1


@contextmanager
def alone() -> Iterator[None]:
    """Each process acts as the only one."""
    token = _together.set(False)
    try:
        yield
    finally:
        _together.reset(token)


def share[T](items: Sequence[T]) -> Sequence[T]:
    return items[rank() :: size()]


def gathered[T](value: T) -> list[T]:
    """Every rank's value, in their order."""
    values = [value] * size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def sharded[T](work: Callable[[T], Any], items: Sequence[T], shown: Callable[[Any], Iterable[T]] = iter) -> list[Any]:
    """``work`` of every item, of which each rank does its share alone. Bad input on one rank is raised on all."""
    own = shown(share(items))
    try:
        with alone():
            done: Any = [work(item) for item in own]
    except InputError as error:
        done = error
    parts = gathered(done)
    for part in parts:
        if isinstance(part, InputError):
            raise part
    return [parts[i % len(parts)][i // len(parts)] for i in range(len(items))]
