"""CUDA graphs. These networks are small, so launching their kernels one by one takes longer than running them."""

import gc
import os
from collections.abc import Callable, Hashable
from functools import cache
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_MOST_SHAPES = 6
_LOCK = RLock()
_newest: dict[torch.device, torch.cuda.CUDAGraph] = {}


def uses_graphs(device: torch.device) -> bool:
    return os.environ.get("FSSLAB_CUDA_GRAPHS") != "0" and _can_record(device)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one launch for each type."""
    for dtype in {tensor.dtype for tensor in targets}:
        torch._foreach_copy_([t for t in targets if t.dtype == dtype], [s for s in sources if s.dtype == dtype])


class Graph[T]:
    """The device's part of some work that has run before. Each call repeats it on the same memory.

    A device's graphs share their working memory, so they take turns, and give copies of their results.
    """

    def __init__(self, work: Callable[[], T], device: torch.device) -> None:
        self._graph, self._device, collecting = torch.cuda.CUDAGraph(), device, gc.isenabled()
        with _LOCK, torch.cuda.stream(_stream(device)):
            self._graph.capture_begin(_newest[device].pool() if device in _newest else None, "thread_local")
            gc.disable()  # freeing another graph would spoil the recording
            try:
                self._results = work()
            finally:
                self._graph.capture_end()
                if collecting:
                    gc.enable()
            _newest[device] = self._graph

    def __call__(self, prepare: Callable[[], None] = lambda: None) -> T:
        """``prepare`` writes to the memory that the work reads."""
        caller, (leaves, tree) = torch.cuda.current_stream(self._device), pytree.tree_flatten(self._results)
        with _LOCK:
            caller.wait_stream(_stream(self._device))
            prepare()
            self._graph.replay()
            copies = iter(torch._foreach_mul([leaf for leaf in leaves if leaf is not None], 1))
            _stream(self._device).wait_stream(caller)
        return pytree.tree_unflatten([leaf if leaf is None else next(copies) for leaf in leaves], tree)


class Replay:
    """Calls one function of nested tensors: as a graph, from the second time that it meets their shapes.

    The function may read a ``module``'s tensors, and whatever never changes. A copy starts with no graphs.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[list[Tensor], Graph[Any]] | None] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def __call__[T](self, function: Callable[..., T], *args: Any, module: nn.Module | None = None) -> T:
        tensors, tree = pytree.tree_flatten(args)
        if not uses_graphs(tensors[0].device) or _is_observed(tensors, module):
            return function(*args)
        key = tree, *((t.shape, t.stride(), t.dtype) for t in tensors), _state(module), torch.backends.cudnn.allow_tf32
        with _LOCK, torch.inference_mode(False), torch.no_grad():
            if key not in self._known:
                self._known = dict(list(self._known.items())[1 - _MOST_SHAPES :]) | {key: None}
                return function(*args)
            if not (recorded := self._known.pop(key)):
                own = [tensor.clone() for tensor in tensors]
                recorded = own, Graph(lambda: function(*pytree.tree_unflatten(own, tree)), own[0].device)
            self._known[key] = own, graph = recorded
            return graph(lambda: copy_all(own, tensors))

    def loss(self, function: Callable[..., Tensor], *args: Any, module: nn.Module) -> Tensor:
        """A scalar whose graph also holds its backward pass to the module's parameters."""
        if not (torch.is_grad_enabled() and uses_graphs(pytree.tree_leaves(args)[0].device)):
            return function(*args)
        trained = {f"model.{name}": weight for name, weight in module.named_parameters() if weight.requires_grad}

        @torch.enable_grad()
        def both_passes(*args: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
            # New leaves, since the parameters' own would tie the recording to the caller's stream.
            leaves = {name: weight.detach().requires_grad_() for name, weight in trained.items()}
            loss = torch.func.functional_call(Caller(module), leaves, (function, *args))
            return loss.detach(), torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)

        return _Differentiated.apply(lambda: self(both_passes, *args, module=module), *trained.values())


class Caller(nn.Module):
    """Makes any function that uses a model's parts into that model's ``forward``."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        return function(*args)


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both_passes: Callable[[], Any], *weights: Tensor) -> Tensor:
        loss, ctx.gradients = both_passes()
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        scaled = iter(torch._foreach_mul([gradient for gradient in ctx.gradients if gradient is not None], scale))
        return None, *(gradient if gradient is None else next(scaled) for gradient in ctx.gradients)


def _can_record(device: torch.device) -> bool:
    """Not while operations are being counted or recorded, nor under the caller's autocast."""
    return device.type == "cuda" and not (
        is_in_torch_dispatch_mode() or torch.is_autocast_enabled() or torch.cuda.is_current_stream_capturing()
    )


def _is_observed(tensors: list[Tensor], module: nn.Module | None) -> bool:
    """By autograd or by a hook, which a graph would pass by."""
    parts = list(module.modules()) if module else []
    if torch.is_grad_enabled() and any(t.requires_grad for t in [*tensors, *(module.parameters() if module else ())]):
        return True
    return any(part._forward_hooks or part._forward_pre_hooks for part in parts)


def _state(module: nn.Module | None) -> Hashable:
    parts = list(module.modules()) if module else []
    tensors = (t for part in parts for t in (*part._parameters.values(), *part._buffers.values()) if t is not None)
    return *(part.training for part in parts), *((t.data_ptr(), t.requires_grad) for t in tensors)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
