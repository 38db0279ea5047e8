"""A whole SAM step as one CUDA graph: both passes, the perturbation and the update."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsslab.graphs import Replay, uses_graphs
from fsslab.optim.passes import Loss, clear_gradients
from fsslab.optim.perturbations import Ball
from fsslab.optim.sam import SAM
from fsslab.runtime import upload


@dataclass(frozen=True)
class ReplayableLoss:
    """The loss ``function(inputs)``, where ``function`` does the same work at every step.

    Attributes:
        function: Returns a scalar. It reads only ``inputs``, the tensors of ``module``, and constants.
        inputs: Nested tensors on the module's device.
        module: The trained model.
        replay: Holds the graph of one forward and backward pass, for an optimiser that calls this loss.
    """

    function: Callable[[Any], Tensor]
    inputs: Any
    module: nn.Module
    replay: Replay

    def __call__(self) -> Tensor:
        return self.replay.loss(self.function, self.inputs, module=self.module)


class GraphedSAM(SAM):
    """``SAM`` whose step is one CUDA graph if every loss is a ``ReplayableLoss``. Any other step is ``SAM.step``.

    The first two steps run eagerly, and the third records. Of the optimiser's settings, only ``lr`` may change later.

    Args:
        model: The trained model.
        base: SGD with momentum and ``fused=True``, which reads its learning rate from a device tensor.
        perturbation: A ``Ball``, or None for plain training.
    """

    def __init__(self, model: nn.Module, base: torch.optim.SGD, perturbation: Ball | None = None) -> None:
        super().__init__(model, base, perturbation)
        self._replay = Replay()

    def step(self, losses: Loss | Sequence[Loss]) -> Tensor:
        """Update the weights, and return the sum of the losses before it, or NaN if the step was skipped."""
        losses = [losses] if callable(losses) else losses
        replayable_losses = [loss for loss in losses if isinstance(loss, ReplayableLoss)]
        device = self.param_groups[0]["params"][0].device
        if len(replayable_losses) < len(losses) or not uses_graphs(device):
            return super().step(losses)
        learning_rates = [group["lr"] for group in self.param_groups]
        run_step = partial(self._run_step, [loss.function for loss in replayable_losses])
        arguments = upload([float(lr) for lr in learning_rates], device), [loss.inputs for loss in replayable_losses]
        try:
            if not self.bases[0].state:  # the step that creates the momentum waits for the device
                return run_step(*arguments)
            with torch.no_grad():
                return self._replay(run_step, *arguments, module=self.model)
        finally:
            for group, lr in zip(self.param_groups, learning_rates, strict=True):
                group["lr"] = lr

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load what ``state_dict`` returned, and discard the graphs, which would update the replaced momentum."""
        super().load_state_dict(state)
        self._replay = Replay()

    @torch.enable_grad()
    def _run_step(self, functions: list[Callable[[Any], Tensor]], learning_rates: Tensor, inputs: list[Any]) -> Tensor:
        for group, lr in zip(self.param_groups, learning_rates, strict=True):
            group["lr"] = lr
        loss = super().step([partial(function, tensors) for function, tensors in zip(functions, inputs, strict=True)])
        clear_gradients(self._list_parameters())  # or they would keep referring to the graph's working memory
        return loss
