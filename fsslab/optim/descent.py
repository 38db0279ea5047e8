"""The loop that adapts a few tensors to one task."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

from fsslab.graphs import Graph, uses_graphs
from fsslab.products import quick_products
from fsslab.runtime import upload

_WORTH_RECORDING = 4


@torch.enable_grad()
@quick_products()
def descend(
    optimiser: Optimizer, losses: Callable[[], Iterable[Tensor]], steps: int, *, replayable: bool = True
) -> Tensor:
    """Minimise the sum of all that ``losses`` yields, and give those (steps, losses) values from before each step.

    A ``replayable`` step always does the same work on the same tensors, so on CUDA all but the first are one
    graph. The optimised tensors require gradients only meanwhile.
    """
    parameters = [parameter.requires_grad_() for group in optimiser.param_groups for parameter in group["params"]]

    def step() -> Tensor:
        values = []
        for loss in losses():
            loss.sum().backward(inputs=parameters)
            values.append(loss.detach().flatten())
        optimiser.step()
        optimiser.zero_grad()
        torch.clear_autocast_cache()  # an enclosing autocast would reuse its casts of the previous weights
        return torch.cat(values)

    device, history = parameters[0].device, [step()] if steps else []
    later: Callable[[], Tensor] = step
    if replayable and steps >= _WORTH_RECORDING and uses_graphs(device):
        _capturable(optimiser, device)
        later = Graph(step, device)
    history += [later() for _ in range(steps - 1)]
    for parameter in parameters:
        parameter.requires_grad_(False)
    return torch.stack(history) if history else parameters[0].new_zeros(0, 1)


def _capturable(optimiser: Optimizer, device: torch.device) -> None:
    """Keep the count of steps on the device."""
    for group in optimiser.param_groups:
        group["capturable"] = True
    for state in optimiser.state.values():
        state.update({"step": upload(state["step"], device)} if "step" in state else {})
