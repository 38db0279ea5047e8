"""A model's loss on fixed data, as a function of some of its weights."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from fsslab.analysis.dependence import BatchLoss, OperandRecorder, bind_loss, is_traceable
from fsslab.analysis.taps import quick_copy, working_copy
from fsslab.errors import InputError
from fsslab.products import quick_products


class Objective:
    """The mean loss over the batches' samples. The batches are drawn once, so every evaluation sees the same data.

    A batch weighs as much as the length of its first tensor, or 1 if it has none.

    Args:
        parameters: Names of the modules or parameters that vary. By default all that require gradients.
        quick: Whether the loss may be rounded at about 1e-5, for speed.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: BatchLoss,
        batches: Iterable[Any],
        parameters: Sequence[str] | None,
        quick: bool = False,
    ) -> None:
        self.batches = list(batches)
        prefixes = tuple(f"{name}." for name in ([parameters] if isinstance(parameters, str) else parameters or ()))
        names = [
            n for n, p in model.named_parameters() if (f"{n}.".startswith(prefixes) if prefixes else p.requires_grad)
        ]
        if unknown := [prefix for prefix in prefixes if not any(f"{name}.".startswith(prefix) for name in names)]:
            raise InputError(f"The model has no parameter under {unknown[0][:-1]!r}. See `model.named_parameters()`.")
        if not names or not self.batches:
            raise InputError("There is no batch, or no trainable parameter. Give `batches`, and name `parameters`.")
        self.model = working_copy(model)
        self.loss = bind_loss(loss, model, self.model, self.batches)
        if quick and self.loss is loss:
            self.model = quick_copy(self.model, lambda copy: loss(copy, self.batches[0]))
        self.weights: list[Tensor] = [self.model.get_parameter(name) for name in names]
        sizes = [_size(batch) or 1 for batch in self.batches]
        self.shares = [size / sum(sizes) for size in sizes]

    @torch.no_grad()
    @quick_products()
    def value(self) -> Tensor:
        parts = zip(self.shares, self.batches, strict=True)
        return torch.stack([share * self.loss(self.model, batch) for share, batch in parts]).sum()

    def are_weights_unused(self) -> bool:
        """Return whether the loss reads none of ``weights`` on any batch."""
        with OperandRecorder() as recorder:
            self.value()
        return is_traceable(self.model) and not recorder.has_read(self.weights)

    @cached_property
    def centre(self) -> list[Tensor]:
        """The weights as they were when this was first read."""
        return [weight.clone() for weight in self.weights]

    def noises(self, seed: int) -> Iterator[list[Tensor]]:
        """Endless unit Gaussian values for each weight. They are drawn on its device, and so differ between devices."""
        generator = torch.Generator(self.weights[0].device).manual_seed(seed)
        draw = partial(torch.randn, generator=generator, device=generator.device)
        while True:
            yield [torch.empty_like(w).copy_(draw(w.shape), non_blocking=True) for w in self.weights]


def _size(batch: Any) -> int | None:
    if torch.is_tensor(batch):
        return len(batch) if batch.ndim else None
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(_size, parts)), None)
