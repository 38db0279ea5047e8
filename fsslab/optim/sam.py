"""Sharpness-aware minimisation around any PyTorch optimiser."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fsslab.optim.autocast import restrict_autocast
from fsslab.optim.passes import Loss, all_finite, clear_gradients, shifted, snapshot
from fsslab.optim.perturbations import Perturbation
from fsslab.products import quick_products


class SAM:
    """Takes the gradient at w + ε, and lets ``base`` apply it at w. With no perturbation it is plain training.

    - Both passes cover all micro-batches, so accumulation gives the step of the whole batch.
    - The first pass computes gradients of the perturbed parameters alone.
    - The model's buffers, such as BatchNorm's statistics, advance in the first pass alone.
    - If either pass overflows, weights, buffers and moments stay exactly as they were.
    - Under DistributedDataParallel each rank finds its own ε, and gradients are exchanged once a step.
    - With a ``fused`` base, the host does not wait for the device after the first step.
    - Inside ``torch.autocast``, only the forward passes use the lower precision.

    Args:
        base: An optimiser, or several that share the parameters between them. They may include parameters
            that are not in ``model``.
        scaler: For float16. Attach a scheduler to ``base``.
    """

    def __init__(
        self,
        model: nn.Module,
        base: Optimizer | Sequence[Optimizer],
        perturbation: Perturbation | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.model, self.perturbation = model, perturbation
        self.bases = [base] if isinstance(base, Optimizer) else list(base)
        self.scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for base in self.bases for group in base.param_groups]

    @quick_products()
    def step(self, losses: Loss | Sequence[Loss]) -> Tensor:
        """Returns the sum of the losses at w, or NaN if the step was skipped."""
        parameters = self._list_parameters()
        undo_buffers = snapshot(self.model.buffers())
        with restrict_autocast(losses, parameters[0].device) as losses:
            if self.perturbation:
                loss = self._two_passes(losses, parameters, self.perturbation)
            else:
                loss = self._backward(losses, parameters)
            for base in self.bases:
                self.scaler.unscale_(base)
            finite = all_finite(parameter.grad for parameter in parameters)
            for base in self.bases:
                _step_if(finite, base)
        undo_buffers(unless=finite)
        self.scaler.update()
        return loss.where(finite, torch.nan)

    def state_dict(self) -> dict[str, Any]:
        return {"bases": [base.state_dict() for base in self.bases], "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for base, own in zip(self.bases, state["bases"], strict=True):
            base.load_state_dict(own)
        self.scaler.load_state_dict(state["scaler"])

    def _list_parameters(self) -> list[Tensor]:
        """Return every tensor that is optimised, perturbed or a parameter of ``model``."""
        optimised = [parameter for group in self.param_groups for parameter in group["params"]]
        perturbed = self.perturbation.parameters if self.perturbation else []
        return list(dict.fromkeys([*self.model.parameters(), *optimised, *perturbed]))

    def _two_passes(self, losses: Sequence[Loss], parameters: Sequence[Tensor], perturbation: Perturbation) -> Tensor:
        perturbed = perturbation.parameters
        compute_offsets = perturbation.prepare()
        with _freeze_parameters(set(parameters).difference(perturbed)), self._unsynchronised():
            loss = self._backward(losses, parameters)
        with torch.no_grad():
            gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in perturbed]
            # After an overflow ε is NaN, and so is the second gradient: every rank and the scaler then see it.
            offsets = compute_offsets(gradients)
        keep_first_pass = snapshot(self.model.buffers())
        with shifted(perturbed, offsets):
            self._backward(losses, parameters)
        keep_first_pass()
        return loss

    def _backward(self, losses: Sequence[Loss], parameters: Sequence[Tensor]) -> Tensor:
        clear_gradients(parameters)
        values = []
        for position, compute in enumerate(losses, start=1):
            with self._unsynchronised() if position < len(losses) else nullcontext():
                loss = compute()
                self.scaler.scale(loss).backward()
            values.append(loss.detach())
        return torch.stack(values).sum()

    def _unsynchronised(self) -> Any:
        return getattr(self.model, "no_sync", nullcontext)()


@contextmanager
def _freeze_parameters(parameters: Iterable[Tensor]) -> Iterator[None]:
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def _step_if(finite: Tensor, base: Optimizer) -> None:
    """A fused optimiser decides on the device. But if it skipped its first step, SGD's momentum would be unset."""
    if base.defaults.get("fused") and base.state:
        vars(base)["found_inf"] = (~finite).float()
        base.step()
        del vars(base)["found_inf"]
    elif finite:
        base.step()
