"""AdamW through PyTorch's functional interface."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class FunctionalAdamW:
    """The same steps as ``torch.optim.AdamW(fused=True)``, with the attributes that ``descend`` uses.

    Constructing any ``torch.optim.Optimizer`` imports PyTorch's compiler, which takes longer than fitting the refiner.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        self.parameters = list(parameters)
        self.lr = lr
        self.weight_decay = weight_decay
        self.param_groups = [{"params": self.parameters}]
        self.state = {
            parameter: {
                "step": parameter.new_zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            for parameter in self.parameters
        }

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters, each of which must have a gradient."""
        adamw(
            self.parameters,
            [parameter.grad for parameter in self.parameters if parameter.grad is not None],
            exp_avgs=[state["exp_avg"] for state in self.state.values()],
            exp_avg_sqs=[state["exp_avg_sq"] for state in self.state.values()],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in self.state.values()],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.lr,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
