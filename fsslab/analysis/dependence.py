"""Which weights a loss function reads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fsslab.errors import InputError
from fsslab.graphs import Caller

BatchLoss = Callable[[Any, Any], Tensor]
"""Takes the model and a batch, and returns that batch's mean loss."""


class OperandRecorder(TorchFunctionMode):
    """A context that records the ``id`` of every tensor from which an operation computes a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._operand_ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(map(torch.is_tensor, tree_leaves(result))):
            self._operand_ids.update(id(leaf) for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf))
        return result

    def has_read(self, tensors: Iterable[Tensor]) -> bool:
        """Return whether any of ``tensors``, which must predate the context, was an operand."""
        return not self._operand_ids.isdisjoint(map(id, tensors))


def is_traceable(model: nn.Module) -> bool:
    """Return whether ``OperandRecorder`` sees all operations of ``model``. TorchScript bypasses it."""
    return not any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())


@torch.no_grad()
def bind_loss(loss: BatchLoss, original: nn.Module, copy: nn.Module, batches: Iterable[Any]) -> BatchLoss:
    """Return ``loss`` as a function of the weights of ``copy``, a copy of ``original``.

    A loss that reads only ``original``, through a closure, is evaluated with the tensors of ``copy`` substituted. One
    that reads both is returned unchanged, so ``original`` can be a fixed reference.

    Raises:
        InputError: If ``loss`` reads neither model's parameters.
    """

    def compute_substituted_loss(model: nn.Module, batch: Any) -> Tensor:
        tensors = dict(chain(model.named_parameters("model"), model.named_buffers("model")))
        with _use_eval_mode(original):
            return torch.func.functional_call(Caller(original), tensors, (loss, model, batch))

    def reads_weights(function: BatchLoss, batch: Any) -> bool:
        with _use_eval_mode(original), OperandRecorder() as recorder:
            function(copy, batch)
        return recorder.has_read(copy.parameters())

    if not is_traceable(copy):
        return loss
    for batch in batches:
        for function in (loss, compute_substituted_loss):
            if reads_weights(function, batch):
                return function
    raise InputError("`loss` does not depend on the weights of `model`. Compute it from its first argument.")


@contextmanager
def _use_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
