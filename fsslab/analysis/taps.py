"""Named activations."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsslab.errors import InputError, require_choice
from fsslab.kernels import quicken
from fsslab.products import quick_products


def working_copy(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model).eval().requires_grad_(False)


@torch.no_grad()
def quick_copy(model: nn.Module, trial: Callable[[nn.Module], object]) -> nn.Module:
    """A working copy with channels-last memory and fsslab's convolutions, unless the ``trial`` shows that it cannot.

    A network that calls ``view`` on its feature maps cannot.
    """
    with suppress(RuntimeError):
        quick: Any = working_copy(model)
        quicken(quick.to(memory_format=torch.channels_last))
        trial(quick)
        return quick
    return working_copy(model)


def activations(model: nn.Module, batches: Iterable[Any], layers: Sequence[str]) -> Iterator[dict[str, Tensor]]:
    """For each batch, the output of each module named in ``layers``. A batch is the model's one argument."""
    yield from map(create_activation_reader(model, layers), batches)


def create_activation_reader(model: nn.Module, layers: Sequence[str]) -> Callable[[Any], dict[str, Tensor]]:
    """Return a function that runs a copy of ``model`` on a batch, and returns the output of each of ``layers``."""
    model = working_copy(model)
    modules = dict(model.named_modules())
    outputs: dict[str, list[Tensor]] = {name: [] for name in layers}

    def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if not torch.is_tensor(output):
            raise InputError(f"The layer {name!r} gives a {type(output).__name__}. Name one that gives a tensor.")
        outputs[name].append(output.clone())  # a later in-place ReLU would change it

    for name in outputs:
        require_choice("layer", name, modules)
        modules[name].register_forward_hook(partial(keep, name))

    def read_activations(batch: Any) -> dict[str, Tensor]:
        for found in outputs.values():
            found.clear()  # a failed pass leaves partial outputs
        with torch.no_grad(), quick_products():
            model(batch)
        for name, found in outputs.items():
            if len(found) != 1:
                raise InputError(f"The layer {name!r} ran {len(found)} times in one pass. Name one that runs once.")
        return {name: found.pop() for name, found in outputs.items()}

    return read_activations
